"""How a rank learns which rewrites its peers take: by asking them, from the record of when it asked, or not at all."""

import dataclasses
from typing import Any

from trt_collectives.distributed import verification
from trt_collectives.distributed.differences import BUCKET_SHAPES
from trt_collectives.distributed.ranks import RankMap
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.options import Options, to_plain
from trt_collectives.passes.context import Agree, Proposals
from trt_collectives.passes.table import PASSES
from trt_collectives.schedule import Schedule

# By subject, such as "buckets": the proposals that all members of their group made.
Accepted = dict[str, Proposals]


class Agreement:
    """The form for a rank that is alone. It asks no one, and takes its own proposals."""

    # For the passes. Without it, they leave out whatever is safe only if peers are asked.
    agree: Agree | None = None
    accepted: Accepted | None = None

    def require_same(self, schedule: Schedule, options: Options | None = None) -> None:
        """Raises ``ScheduleMismatch`` if a peer has other collectives, or other options of those that must match."""

    def stamped(self, schedule: Schedule) -> Schedule:
        """With the marks by which ``connect`` knows the programs of one compilation. A rank alone has none."""
        return schedule


class LiveAgreement(Agreement):
    def __init__(self, rendezvous: Rendezvous, ranks: RankMap) -> None:
        self._rendezvous, self._ranks = rendezvous, ranks
        self.accepted: Accepted = {}
        self.agree = self._ask

    def require_same(self, schedule: Schedule, options: Options | None = None) -> None:
        settings = None if options is None else _shared(options)
        verification.compare(self._rendezvous, self._ranks.as_run(schedule), settings, [BUCKET_SHAPES])

    def stamped(self, schedule: Schedule) -> Schedule:
        return stamped_by(self._rendezvous, self._ranks, schedule)

    def _ask(self, subject: str, proposals: Proposals) -> Proposals:
        assert subject not in self.accepted, f"two passes have the subject {subject!r}, so refit would confuse them"
        own = {self._ranks[ranks]: sorted(keys) for ranks, keys in proposals.items()}
        common = self._rendezvous.in_each_group(lambda each: each.reduce(subject, own.get(each.ranks, []), _in_all))
        self.accepted[subject] = {ranks: set(map(tuple, common[self._ranks[ranks]])) for ranks in proposals}
        return self.accepted[subject]


class ReplayedAgreement(Agreement):
    def __init__(self, accepted: Accepted) -> None:
        self.accepted: Accepted = accepted
        self.agree = self.recall

    def recall(self, subject: str, proposals: Proposals) -> Proposals:
        return self.accepted.get(subject, {})


def stamped_by(rendezvous: Rendezvous, ranks: RankMap, schedule: Schedule) -> Schedule:
    """After a step of the rendezvous that compiles it."""
    ids = rendezvous.ids()
    stamps = tuple((group.ranks, ids[ranks[group.ranks]]) for group in schedule.groups())
    return dataclasses.replace(schedule, stamps=stamps)


def _in_all(sent: list[Any]) -> list[tuple[int, ...]]:
    return sorted(set.intersection(*(set(map(tuple, keys)) for keys in sent)))


def _shared(options: Options) -> dict[str, Any]:
    """What decides which agreements a rank takes part in, by the name that a message gives it."""
    plain = to_plain(options)
    switches = [name for each in PASSES.values() if each.is_observable for name in each.switches]
    names = ["connect", "skip_passes", *switches]
    # Sizes may differ. The agreements take care of that.
    sizes = {f"whether {name} is 0": plain[name] == 0 for name in names if name.endswith("_bytes")}
    return {f"the option {name}": plain[name] for name in names if not name.endswith("_bytes")} | sizes
