"""This process's communicators, and the buffers that modules hold with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch.distributed as dist

from trt_collectives.errors import CollectiveError
from trt_collectives.ops import eager
from trt_collectives.ops.groups import (
    Ranks,
    actual_ranks,
    assignments,
)
from trt_collectives.peers.attendance import Attendance, attendance, fingerprint
from trt_collectives.peers.refusals import Refusals
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime import buffers, device, leases
from trt_collectives.runtime.call_guard import CallGuard, refusals, refused_before_connecting
from trt_collectives.runtime.core import EagerCore, cpp
from trt_collectives.schedule import Schedule

# The groups that have a communicator, by their ranks in this job.
_connected: set[Ranks] = set()
# Counts disconnects, which end every reservation.
_generation = 0
# Stands for the default process group whose ranks all of the above mean.
_world: Attendance | None = None
# The fingerprints of the schedules that have been connected together with the peers'.
_joined: set[str] = set()
# For the layers above, which hold other things that end with a connection.
on_disconnect: list[Callable[[], None]] = []


def disconnect() -> None:
    """Frees every communicator and staging buffer. Call it on all ranks, after destroying CUDA graphs that use them."""
    _disconnect(cpp.disconnect)


def _disconnect(close_core: Callable[[], None]) -> None:
    global _generation
    if _connected:
        close_core()
    for release in on_disconnect:
        release()
    _generation += 1
    _joined.clear()
    refusals.clear()
    start_afresh()
    _connected.clear()
    assignments.clear()
    eager.cores.clear()
    buffers.forget()
    leases.forget()


def forget_destroyed_world() -> None:
    """In a new default process group, the same ranks may be other processes."""
    global _world
    if _world not in (None, attendance()):
        # The old peers may be gone, or disconnect at another time.
        _disconnect(cpp.abandon)
    _world = attendance()


def start_afresh() -> None:
    """Ranks that compile or connect together are in step, whatever calls they refused before."""
    refused_before_connecting.clear()


def is_connected(ranks: Ranks, *, needs_core: bool = True) -> bool:
    return ranks in eager.cores if needs_core else actual_ranks(ranks) in refusals


def can_join_alone(schedule: Schedule) -> bool:
    """A copy of a module that is connected, such as one that a single rank has refitted, unless it needs windows."""
    return _fingerprint_of(schedule) in _joined and all(each.strategy == "direct" for each in schedule.collectives)


def open_groups(
    meeting: Rendezvous, wanted: Mapping[Ranks, Ranks], timeout: timedelta, *, needs_core: bool = True
) -> None:
    """``wanted`` maps compiled ranks to ranks of this job, which are the meeting's groups."""
    creates = needs_core and device.is_available()
    rank = dist.get_rank()
    offers = {
        ranks: {
            "connected": ranks in _connected,
            "open": ranks in refusals,
            "refused": refused_before_connecting[ranks],
            "id": cpp.unique_id().hex() if creates and ranks[0] == rank and ranks not in _connected else None,
        }
        for ranks in meeting.groups
    }
    # After this step every member is here, so that NCCL's own rendezvous cannot hang.
    replies = meeting.exchange("communicators", offers)
    for ranks in meeting.groups:
        if len({reply["connected"] for reply in replies[ranks].values()}) > 1:
            raise CollectiveError(
                f"only some ranks of group {list(ranks)} have disconnected; disconnect on all of them"
            )
        if creates and ranks not in _connected:
            cpp.connect(ranks, ranks.index(rank), bytes.fromhex(replies[ranks][ranks[0]]["id"]), timeout)
            _connected.add(ranks)
        if not all(reply["open"] for reply in replies[ranks].values()):
            refusals[ranks] = Refusals(ranks, meeting.names()[ranks], timeout)
            refusals[ranks].compare_earlier({peer: reply["refused"] for peer, reply in replies[ranks].items()})
        del refused_before_connecting[ranks]
        refusals[ranks].timeout = timeout

    assignments.update(wanted)
    if creates:
        cpp.set_timeout(timeout)
        for compiled, actual in wanted.items():
            cpp.assign(compiled, actual)
            eager.cores[compiled] = EagerCore()


def groups_with_windows(meeting: Rendezvous, schedule: Schedule, timeout: timedelta) -> set[Ranks]:
    """Connects the schedule's groups, and returns those of them that have symmetric memory."""
    start_afresh()
    wanted = _assigned(schedule)
    open_groups(meeting, wanted, timeout)
    supported = buffers.probe_windows(meeting)
    return {compiled for compiled, actual in wanted.items() if supported[actual]}


def connect_to_compile(meeting: Rendezvous, schedule: Schedule, timeout: timedelta, *, may_be_alone: bool) -> int:
    """Connects the meeting's groups, and returns the reservation for the module that is about to be built."""
    start_afresh()
    wanted = {ranks: actual for ranks, actual in _assigned(schedule).items() if actual in meeting.groups}
    open_groups(meeting, wanted, timeout, needs_core=schedule.emitter != "native")
    return _reserve(schedule, None if may_be_alone else meeting)


def install(guard: CallGuard, schedule: Schedule, reservation: int) -> None:
    guard.reservation, guard.generation = reservation, _generation
    weakref.finalize(guard, leases.end, reservation)
    _joined.add(_fingerprint_of(schedule))


def give_buffers(guard: CallGuard, schedule: Schedule, meeting: Rendezvous | None) -> None:
    if guard.generation == _generation:
        # It keeps its buffers, whose addresses a CUDA graph may hold, but peers still expect the exchange.
        _reserve(Schedule([], schedule.emitter), meeting)
    else:
        install(guard, schedule, _reserve(schedule, meeting))


def _reserve(schedule: Schedule, meeting: Rendezvous | None) -> int:
    return buffers.NO_RESERVATION if schedule.emitter == "native" else buffers.reserve(schedule, meeting)


def _fingerprint_of(schedule: Schedule) -> str:
    return fingerprint(schedule.to_plain())


def _assigned(schedule: Schedule) -> dict[Ranks, Ranks]:
    return {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
