"""Keeps files from before and after a refit apart, though in memory one rank may refit alone.

A module in memory is what its program made it. A file may be a leftover, and only its peers can tell.
"""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from trt_collectives.distributed.aborts import abort_log, has_peers
from trt_collectives.distributed.fingerprint import fingerprint
from trt_collectives.distributed.ranks import RankMap
from trt_collectives.distributed.rendezvous import Rendezvous, call_of_user
from trt_collectives.errors import ScheduleMismatch
from trt_collectives.ops.groups import Ranks
from trt_collectives.schedule import Schedule, Stamps, compiled_schedule

# In a module's ``meta``, which copies keep and no file does.
_ORIGIN = "trt_collectives.origin"
_refits: Counter[tuple[str, str]] = Counter()


@dataclasses.dataclass
class Origin:
    """Shared by a module and its copies, the refitted ones included."""

    # None if it was compiled in this process, or has since been connected.
    stamps_in_file: Stamps | None

    @staticmethod
    def of(module: Any) -> Origin:
        if not isinstance(module.meta.get(_ORIGIN), Origin):
            schedule = compiled_schedule(module)
            module.meta[_ORIGIN] = Origin(None if schedule is None else schedule.stamps)
        origin: Origin = module.meta[_ORIGIN]
        return origin

    def __deepcopy__(self, _: object) -> Origin:
        return self

    def __reduce__(self) -> tuple[type[bool], tuple[()]]:
        return bool, ()


def after_refit(schedule: Schedule) -> Schedule:
    """No peer is asked. Ranks arrive at the same name if they refit equally often in the same job."""
    job = _name_of_job()
    key = job, fingerprint(schedule.as_compiled().to_plain())
    number, _, earlier_job = schedule.refit.partition(" ")
    # Two refits of one original differ too, so the process counts them.
    _refits[key] = 1 + max(_refits[key], int(number) if earlier_job == job else 0)
    return schedule.after_refit(f"{_refits[key]} {job}")


def compare(rendezvous: Rendezvous, ranks: RankMap, modules: Sequence[tuple[Schedule, Origin]]) -> None:
    """Raises ``ScheduleMismatch`` in each group where some rank's file does not belong with what its peers have."""
    now = [stamp for schedule, _ in modules for stamp in schedule.stamps]
    files = [(schedule, origin.stamps_in_file) for schedule, origin in modules]
    loaded = [stamp for schedule, in_file in files for stamp in (schedule.stamps if in_file is None else in_file)]
    from_files = {ranks[x.ranks] for schedule, in_file in files if in_file is not None for x in schedule.groups()}

    def offer(group: Ranks) -> dict[str, Any]:
        own_now, own_loaded = ([stamp for key, stamp in each if ranks[key] == group] for each in (now, loaded))
        return {
            "is_file": group in from_files,
            "has_met": any(stamp.partition("+")[0] for stamp in own_now),
            "now": _describe_refits(own_now),
            "loaded": _describe_refits(own_loaded),
        }

    for group, offers in rendezvous.all_gather("origins", {each: offer(each) for each in rendezvous.groups}).items():
        if (difference := _difference(offers)) is not None:
            raise ScheduleMismatch(f"at {call_of_user('').line}, the ranks of group {list(group)} {difference}")


def _difference(offers: Mapping[int, Mapping[str, Any]]) -> str | None:
    files = {rank: offer["has_met"] for rank, offer in offers.items() if offer["is_file"]}
    if len(set(files.values())) > 1:
        return (
            f"differ in the compilation that made their programs: rank {min(files, key=files.__getitem__)} has a file "
            "that was compiled alone; give each rank its file from one and the same compile"
        )
    # One rank may refit what all have loaded, and all may refit what differs.
    if files and all(len({offer[when] for offer in offers.values()}) > 1 for when in ("now", "loaded")):
        values = ", ".join(f"rank {rank} has {offer['loaded']}" for rank, offer in offers.items())
        return (
            f"differ in the refit that gave them their weights: {values}; give each rank its file from after the same "
            "refit. Before they save, all ranks must refit equally often, even those that keep their weights"
        )
    return None


def _describe_refits(stamps: Sequence[str]) -> str:
    names = [stamp.partition("+")[2].split() for stamp in stamps if "+" in stamp]
    return " and ".join(f"refit {number} of job {job}" for number, job in names) or "no refit"


def _name_of_job() -> str:
    """The first rank to ask chooses it."""
    with contextlib.suppress(dist.DistError):
        if has_peers():
            return str(abort_log().find_store().compare_set("trt_collectives/job", "", uuid.uuid4().hex[:8]).decode())
    return "unknown"
