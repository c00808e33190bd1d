"""How a rank learns which rewrites its peers take: by asking them, from the record of when it asked, or not at all."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from trt_collectives.distributed import verification
from trt_collectives.distributed.differences import BUCKET_SHAPES
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.ops.groups import Ranks, actual_ranks
from trt_collectives.options import Options, to_plain
from trt_collectives.passes.context import Agree, Proposals
from trt_collectives.passes.table import PASSES
from trt_collectives.schedule import Schedule

# By the subject of each exchange, such as "buckets": the proposals that all members of their group made.
Accepted = dict[str, Proposals]


class Agreement:
    """The form for a rank that is alone. It asks no one, and takes its own proposals."""

    # For the passes. Without it, they leave out whatever is safe only if peers are asked.
    agree: Agree | None = None
    accepted: Accepted | None = None
    meeting: Rendezvous | None = None

    def require_same(self, schedule: Schedule, options: Options | None = None) -> None:
        """Raises ``ScheduleMismatch`` if a peer has other collectives, or other options of those that must match."""

    def stamped(self, schedule: Schedule) -> Schedule:
        """With the marks by which ``connect`` knows the programs of one compilation. A rank alone has none."""
        return schedule


class LiveAgreement(Agreement):
    def __init__(self, meeting: Rendezvous) -> None:
        self.meeting: Rendezvous = meeting
        self.accepted: Accepted = {}
        self.agree = self._ask

    def require_same(self, schedule: Schedule, options: Options | None = None) -> None:
        settings = None if options is None else _shared(options)
        verification.compare(self.meeting, verification.as_run(schedule), settings, [BUCKET_SHAPES])

    def stamped(self, schedule: Schedule) -> Schedule:
        names = self.meeting.names()
        stamps = tuple((group.ranks, names[actual_ranks(group.ranks)]) for group in schedule.groups())
        return dataclasses.replace(schedule, stamps=stamps)

    def _ask(self, subject: str, proposals: Proposals) -> Proposals:
        assert subject not in self.accepted, f"two exchanges have the subject {subject!r}, so refit would confuse them"
        self.accepted[subject] = verification.agree(self.meeting, subject, proposals)
        return self.accepted[subject]


class ReplayedAgreement(Agreement):
    """``counts`` is for subjects of which a record tells only how many proposals each group accepted."""

    def __init__(self, accepted: Accepted, counts: Mapping[str, Counter[Ranks]]) -> None:
        self.accepted: Accepted = accepted
        self._counts = counts
        self.agree = self._recall

    def _recall(self, subject: str, proposals: Proposals) -> Proposals:
        if subject in self._counts:
            # That settles it if it was all or none of them.
            return {ranks: keys for ranks, keys in proposals.items() if self._counts[subject][ranks] >= len(keys)}
        return self.accepted.get(subject, {})


def _shared(options: Options) -> dict[str, Any]:
    """What decides which exchanges a rank takes part in, by the name that a message gives it."""
    plain = to_plain(options)
    names = ["connect", "skip_passes", *(name for each in PASSES if each.is_observable for name in each.switches)]
    # Sizes may differ. The exchanges take care of that.
    sizes = {f"whether {name} is 0": plain[name] == 0 for name in names if type(plain[name]) is int}
    return {f"the option {name}": plain[name] for name in names if type(plain[name]) is not int} | sizes
