"""This process's communicators, and the buffers that modules hold with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Protocol

from trt_collectives.distributed.attendance import Attendance, attendance, fingerprint, has_peers
from trt_collectives.distributed.refusals import Refusals
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.ops.groups import (
    Ranks,
    actual_ranks,
    assignments,
)
from trt_collectives.runtime import buffers, carriers, communicators, device, eager, leases
from trt_collectives.runtime.call_guard import CallGuard, refusals, refused_before_connecting
from trt_collectives.runtime.core import EagerCore, cpp
from trt_collectives.schedule import Schedule

# Counts disconnects, which end every reservation.
_generation = 0
# Stands for the default process group whose ranks all of the above mean.
_world: Attendance | None = None
# The fingerprints of the schedules that have been connected together with the peers'.
_joined: set[str] = set()
# Likewise by fingerprint, the ranks of the communicator that carries a schedule's exchanges.
_carriers: dict[str, Ranks] = {}
# For the layers above, which hold other things that end with a connection.
on_disconnect: list[Callable[[], None]] = []


class GraphHolder(Protocol):
    def release_graphs(self) -> None: ...


# Whatever keeps CUDA graphs of its own between calls. NCCL frees no communicator that one of them uses.
graph_holders: weakref.WeakSet[GraphHolder] = weakref.WeakSet()


def release_graphs() -> None:
    while graph_holders:
        graph_holders.pop().release_graphs()


def disconnect() -> None:
    """Frees every communicator and staging buffer. Call it on all ranks, after destroying CUDA graphs that use them."""
    _disconnect(cpp.disconnect)


def _disconnect(close_core: Callable[[], None]) -> None:
    global _generation
    release_graphs()
    if communicators.existing:
        close_core()
    for release in on_disconnect:
        release()
    _generation += 1
    _joined.clear()
    refusals.clear()
    start_afresh()
    _carriers.clear()
    communicators.existing.clear()
    assignments.clear()
    eager.cores.clear()
    buffers.forget()
    leases.forget()


def forget_destroyed_world() -> None:
    """In a new default process group, the same ranks may be other processes."""
    global _world
    world = attendance() if has_peers() else None
    if _world not in (None, world):
        # The old peers may be gone, or disconnect at another time.
        _disconnect(cpp.abandon)
    _world = world


def start_afresh() -> None:
    """Ranks that compile or connect together are in step, whatever calls they refused before."""
    refused_before_connecting.clear()


def is_connected(ranks: Ranks, *, needs_core: bool = True) -> bool:
    return ranks in eager.cores if needs_core else actual_ranks(ranks) in refusals


def can_join_alone(schedule: Schedule) -> bool:
    """A copy of a module that is connected, such as one that a single rank has refitted, unless it needs windows."""
    return _fingerprint_of(schedule) in _joined and all(each.strategy == "direct" for each in schedule.collectives)


def open_groups(
    meeting: Rendezvous,
    wanted: Mapping[Ranks, Ranks],
    timeout: timedelta,
    *,
    needs_core: bool = True,
    only_links: Collection[Ranks] = (),
) -> None:
    """``wanted`` maps compiled ranks to ranks of this job, which are the meeting's groups.

    Those that are ``only_links`` get no communicator, since their messages travel on their module's carrier.
    """
    creates = needs_core and device.is_available()
    with_core = {compiled: actual for compiled, actual in wanted.items() if creates and compiled not in only_links}
    communicators.create(meeting, with_core.values(), timeout)
    offers = {ranks: [ranks in refusals, refused_before_connecting.pop(ranks, 0)] for ranks in meeting.groups}
    for ranks, replies in meeting.exchange("refusals", offers).items():
        if not all(is_open for is_open, _ in replies.values()):
            refusals[ranks] = Refusals(ranks, meeting.names()[ranks], timeout)
            refusals[ranks].compare_earlier({peer: count for peer, (_, count) in replies.items()})
        refusals[ranks].timeout = timeout

    assignments.update(wanted)
    if creates:
        cpp.set_timeout(timeout)
    for compiled, actual in with_core.items():
        cpp.assign(compiled, actual)
        eager.cores[compiled] = EagerCore()


def groups_with_windows(meeting: Rendezvous, schedule: Schedule, timeout: timedelta) -> set[Ranks]:
    """Connects the schedule's groups, and returns those of them that have symmetric memory."""
    start_afresh()
    wanted = _assigned(schedule)
    open_groups(meeting, wanted, timeout, only_links=_only_links(schedule))
    supported = buffers.probe_windows(meeting, {wanted[ranks] for ranks in schedule.whole_groups()})
    return {ranks for ranks in schedule.whole_groups() if supported[wanted[ranks]]}


def connect_to_compile(meeting: Rendezvous, schedule: Schedule, timeout: timedelta, *, may_be_alone: bool) -> int:
    """Connects the meeting's groups, and returns the reservation for the module that is about to be built."""
    start_afresh()
    wanted = {ranks: actual for ranks, actual in _assigned(schedule).items() if actual in meeting.groups}
    open_groups(meeting, wanted, timeout, needs_core=schedule.emitter != "native", only_links=_only_links(schedule))
    _connect_carrier(schedule, meeting, timeout)
    return _reserve(schedule, None if may_be_alone else meeting)


def install(guard: CallGuard, schedule: Schedule, reservation: int) -> None:
    guard.reservation, guard.generation = reservation, _generation
    weakref.finalize(guard, leases.end, reservation)
    _joined.add(_fingerprint_of(schedule))


def give_buffers(guard: CallGuard, schedule: Schedule, meeting: Rendezvous | None, timeout: timedelta) -> None:
    _connect_carrier(schedule, meeting, timeout)
    keeps_buffers = guard.generation == _generation
    # A peer's module may be a new copy, or its last connect may have failed after this rank's had succeeded.
    all_keep = keeps_buffers if meeting is None else meeting.spread("keeps buffers", keeps_buffers, all)
    if keeps_buffers and not all_keep and any(each.strategy != "direct" for each in schedule.collectives):
        # A window serves only together with the peers' own.
        release_graphs()
        leases.end(guard.reservation)
        keeps_buffers, guard.generation = False, -1
    if keeps_buffers:
        # It keeps its buffers, whose addresses a CUDA graph may hold, but peers still expect the exchange.
        _reserve(Schedule([], schedule.emitter), meeting)
        # Its peers may now have further peers, and so another carrier.
        _attach_carrier(guard.reservation, schedule)
    else:
        install(guard, schedule, _reserve(schedule, meeting))


def _connect_carrier(schedule: Schedule, meeting: Rendezvous | None, timeout: timedelta) -> None:
    """A module that joins alone takes the carrier of its original."""
    if meeting is not None and schedule.emitter != "native" and schedule.links():
        _carriers[_fingerprint_of(schedule)] = carriers.connect(meeting, schedule, timeout)
        eager.cores[eager.ANY_PEERS] = EagerCore()


def _reserve(schedule: Schedule, meeting: Rendezvous | None) -> int:
    if schedule.emitter == "native":
        return buffers.NO_RESERVATION
    reservation = buffers.reserve(schedule, meeting)
    _attach_carrier(reservation, schedule)
    return reservation


def _attach_carrier(reservation: int, schedule: Schedule) -> None:
    if schedule.emitter != "native" and schedule.links():
        carriers.attach(reservation, schedule, _carriers[_fingerprint_of(schedule)])


def _only_links(schedule: Schedule) -> set[Ranks]:
    return {link.ranks for link in schedule.links()} - schedule.whole_groups()


def _fingerprint_of(schedule: Schedule) -> str:
    return fingerprint(schedule.to_plain())


def _assigned(schedule: Schedule) -> dict[Ranks, Ranks]:
    return {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
