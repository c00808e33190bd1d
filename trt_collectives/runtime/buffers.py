"""Reserves the modules' staging buffers, registers those that are windows, and frees those of modules that are gone.

A module may be collected at any time, even during a graph capture, and at another time on each rank. So its end is
only noted, and its buffers go when the next module reserves some.
"""

import dataclasses
import logging
import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist

from trt_collectives.distributed.ranks import RankMap
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks
from trt_collectives.passes.strategies import STRATEGIES
from trt_collectives.runtime import self_check
from trt_collectives.runtime.core import cpp, nccl_version
from trt_collectives.runtime.self_check import SelfTest
from trt_collectives.schedule import Schedule

logger = logging.getLogger("trt_collectives")

NO_RESERVATION = 0
# For each group, the size of each slot.
_Windows = Mapping[Ranks, Mapping[int, int]]


@dataclasses.dataclass(eq=False)
class Lease:
    """The slots of one reservation in the core."""

    reservation: int = NO_RESERVATION
    plain: set[int] = dataclasses.field(default_factory=set)
    # For each group: the name that its members gave their windows, and the slots.
    windows: dict[Ranks, tuple[str, list[int]]] = dataclasses.field(default_factory=dict)
    self_tests: list[SelfTest] = dataclasses.field(default_factory=list)
    has_ended: bool = False

    def end(self) -> None:
        self.has_ended = True


class Buffers:
    def __init__(self, ranks: RankMap) -> None:
        self._ranks = ranks
        self._leases: list[Lease] = []
        self._has_windows: dict[Ranks, bool] = {}
        self._announced: set[tuple[Ranks, str]] = set()

    def groups_with_windows(self, rendezvous: Rendezvous, groups: Collection[Ranks]) -> set[Ranks]:
        """Of these open groups, by compiled ranks. NCCL tells of symmetric memory only by registering some."""
        unknown = sorted({self._ranks[ranks] for ranks in groups} - self._has_windows.keys())
        probes = {ranks: {slot: 1} for slot, ranks in enumerate(unknown)}
        failures = self._register(rendezvous, self._begin(range(len(probes))) if probes else Lease(), probes, {})
        self._has_windows.update({ranks: ranks not in failures for ranks in unknown})
        return {ranks for ranks in groups if self._has_windows[self._ranks[ranks]]}

    def reserve(self, rendezvous: Rendezvous, schedule: Schedule) -> Lease:
        """A group that is not at the rendezvous gets no windows."""
        windows: dict[Ranks, dict[int, int]] = {}
        plain: dict[int, int] = {}
        layouts: dict[Ranks, list[Any]] = {}
        # A group has one slot of mailboxes.
        mailboxes: dict[Ranks, int] = {}
        turns: Counter[Ranks] = Counter()
        if not schedule.uses_core:
            return Lease()
        for collective in schedule.collectives:
            ranks, slot, size = self._ranks[collective.ranks], collective.slot, collective.staging_bytes
            turns[ranks] += not collective.is_exchange
            if slot >= 0:
                # Without its window, only an overlapped collective still needs a buffer.
                plain[slot] = max(plain.get(slot, 0), size if collective.overlapped else 0)
            if collective.needs_window and ranks in rendezvous.groups:
                sizes = windows.setdefault(ranks, {})
                sizes[slot] = max(sizes.get(slot, 0), size)
                layouts.setdefault(ranks, []).append([turns[ranks], collective.strategy, list(sizes).index(slot), size])
                if STRATEGIES[collective.strategy].has_mailboxes:
                    mailboxes[ranks] = slot

        if any(collective.epilogue for collective in schedule.collectives):
            # If it raises, the rendezvous tells the peers.
            cpp.require_right_epilogue()
        for ended in self._ended():
            if (slots := sorted(ended.plain)) or not ended.windows:
                ended.plain.clear()
                self._release(ended, slots)
        # A reservation also names the P2P communicator.
        lease = self._begin(plain) if plain or schedule.links() else Lease()
        try:
            failures = self._register(rendezvous, lease, windows, layouts)
            registered = {slot for ranks, sizes in windows.items() if ranks not in failures for slot in sizes}
            usable = {ranks: (slot, windows[ranks][slot]) for ranks, slot in mailboxes.items() if ranks not in failures}
            tests = self_check.open_mailboxes(rendezvous, lease.reservation, usable)
            self._announce({ranks: test.fallback for ranks, test in tests.items() if test.fallback})
            registered -= {mailboxes[ranks] for ranks, test in tests.items() if test.fallback}
            lease.self_tests = [tests.get(ranks) or SelfTest(ranks, failures.get(ranks, "")) for ranks in windows]
            for slot in plain.keys() - registered:
                cpp.allocate_slot(lease.reservation, slot, plain[slot], None)
        except BaseException:
            lease.end()
            raise
        return lease

    def _register(
        self, rendezvous: Rendezvous, lease: Lease, windows: _Windows, layouts: Mapping[Ranks, Any]
    ) -> dict[Ranks, str]:
        """Returns why each group that gets no windows does not. All of its members get the same answer."""
        used = {ranks: [STRATEGIES[entry[1]] for entry in layouts.get(ranks, ())] for ranks in rendezvous.groups}
        offers = {
            ranks: {
                "layout": layouts.get(ranks),
                "error": _allocate(lease.reservation, ranks, windows.get(ranks, {})),
                "fault": cpp.fault_of_sum_kernel() if any(each.needs_sum_kernel for each in used[ranks]) else "",
                "name": uuid.uuid4().hex if ranks[0] == dist.get_rank() else None,
                "unused": [each.windows[ranks][0] for each in self._ended() if ranks in each.windows],
            }
            for ranks in rendezvous.groups
        }
        failures: dict[Ranks, str] = {}
        for ranks, replies in rendezvous.all_gather("windows", offers).items():
            self._free_windows(ranks, set.intersection(*(set(reply["unused"]) for reply in replies.values())))
            errors = [f"rank {n} could not allocate a window: {x['error']}" for n, x in replies.items() if x["error"]]
            errors += [f"on rank {rank}, {reply['fault']}" for rank, reply in replies.items() if reply["fault"]]
            errors += filter(None, (each.unsupported_reason(len(ranks), nccl_version()) for each in used[ranks]))
            if any(reply["layout"] != layouts.get(ranks) for reply in replies.values()):
                failures[ranks] = "its ranks chose different windows"
            elif errors:
                failures[ranks] = errors[0]
            elif slots := list(windows.get(ranks, ())):
                lease.windows[ranks] = replies[ranks[0]]["name"], slots
                lease.plain -= set(slots)

        # Registration is collective, so it goes on to the end even after a window has been refused.
        supported = {
            ranks: [cpp.register_window(lease.reservation, slot) for slot in windows.get(ranks, {})]
            for ranks in rendezvous.groups
            if ranks not in failures
        }
        for ranks, replies in rendezvous.all_gather("registered", supported).items():
            if ranks not in failures and not all(all(reply) for reply in replies.values()):
                failures[ranks] = "NCCL has no symmetric memory in which its GPUs can address each other"
        self._announce(failures)
        return failures

    def _begin(self, slots: Collection[int]) -> Lease:
        self._leases.append(Lease(cpp.new_reservation(), set(slots)))
        return self._leases[-1]

    def _ended(self) -> list[Lease]:
        return [lease for lease in self._leases if lease.has_ended and cpp.can_release(lease.reservation)]

    def _free_windows(self, ranks: Ranks, names: Collection[str]) -> None:
        """All members must free the same ones, since NCCL places a new window by those that exist."""
        for lease in list(self._leases):
            if ranks in lease.windows and lease.windows[ranks][0] in names:
                self._release(lease, lease.windows.pop(ranks)[1])

    def _release(self, lease: Lease, slots: list[int]) -> None:
        cpp.release_slots(lease.reservation, slots)
        if not lease.plain and not lease.windows:
            self._leases.remove(lease)

    def _announce(self, failures: Mapping[Ranks, str]) -> None:
        for failure in failures.items() - self._announced:
            self._announced.add(failure)
            logger.warning("group %s falls back to plain NCCL: %s", list(failure[0]), failure[1])


def _allocate(reservation: int, ranks: Ranks, sizes: Mapping[int, int]) -> str | None:
    try:
        for slot, size in sizes.items():
            cpp.allocate_slot(reservation, slot, size, ranks)
    except CollectiveError as error:
        return str(error)
    return None
