"""This process's communicators, and the buffers that modules hold with them."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives.errors import CollectiveError
from trt_collectives.ops import eager
from trt_collectives.ops.groups import (
    Ranks,
    actual_ranks,
    assignments,
)
from trt_collectives.peers.attendance import Attendance, attendance
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime import buffers, device
from trt_collectives.runtime.call_guard import guard_of
from trt_collectives.runtime.core import EagerCore, cpp
from trt_collectives.schedule import Schedule

# The groups that have a communicator, by their ranks in this job.
_connected: set[Ranks] = set()
# Counts disconnects, which end every reservation.
_generation = 0
# Stands for the default process group whose ranks all of the above mean.
_world: Attendance | None = None


def disconnect() -> None:
    """Frees every communicator and staging buffer. Call it on all ranks, after destroying CUDA graphs that use them."""
    global _generation
    if _connected:
        cpp.disconnect()
    _generation += 1
    _connected.clear()
    assignments.clear()
    eager.cores.clear()
    buffers.forget()


def forget_destroyed_world() -> None:
    """In a new default process group, the same ranks may be other processes."""
    global _world
    if _world not in (None, attendance()):
        disconnect()
    _world = attendance()


def is_connected(ranks: Ranks) -> bool:
    return ranks in eager.cores


def open_groups(
    meeting: Rendezvous, wanted: Mapping[Ranks, Ranks], timeout: timedelta, *, needs_core: bool = True
) -> None:
    """``wanted`` maps compiled ranks to ranks of this job, which are the meeting's groups."""
    creates = needs_core and device.is_available()
    rank = dist.get_rank()
    offers = {
        ranks: {
            "connected": ranks in _connected,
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

    assignments.update(wanted)
    if creates:
        cpp.set_timeout(timeout)
        for compiled, actual in wanted.items():
            cpp.assign(compiled, actual)
            eager.cores[compiled] = EagerCore()


def groups_with_windows(meeting: Rendezvous, schedule: Schedule, timeout: timedelta) -> set[Ranks]:
    """Connects the schedule's groups, and returns those of them that have symmetric memory."""
    wanted = _assigned(schedule)
    open_groups(meeting, wanted, timeout)
    supported = buffers.probe_windows(meeting)
    return {compiled for compiled, actual in wanted.items() if supported[actual]}


def connect_to_compile(meeting: Rendezvous, schedule: Schedule, timeout: timedelta, *, may_be_alone: bool) -> int:
    """Connects the meeting's groups, and returns the reservation for the module that is about to be built."""
    wanted = {ranks: actual for ranks, actual in _assigned(schedule).items() if actual in meeting.groups}
    open_groups(meeting, wanted, timeout)
    reservation = buffers.reserve(schedule, None if may_be_alone else meeting)
    meeting.exchange("ready", {})
    return reservation


def install(module: torch.nn.Module, reservation: int) -> None:
    guard = guard_of(module)
    guard.reservation, guard.generation = reservation, _generation


def give_buffers(module: fx.GraphModule, schedule: Schedule, meeting: Rendezvous) -> None:
    if guard_of(module).generation == _generation:
        # It keeps its buffers, whose addresses a CUDA graph may hold, but peers still expect the exchange.
        buffers.reserve(Schedule([]), meeting)
    else:
        install(module, buffers.reserve(schedule, meeting))


def _assigned(schedule: Schedule) -> dict[Ranks, Ranks]:
    return {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
