"""``connect``: works out which groups its arguments use, and has the runtime connect them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.engine import native_communicator
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import (
    Group,
    Ranks,
    assignments,
    require_member,
    require_process_group,
)
from trt_collectives.options import timeout_or_default
from trt_collectives.peers import verification
from trt_collectives.peers.differences import BUCKET_SHAPES
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime import connection, device
from trt_collectives.schedule import Schedule, graphs_in, schedule_of


def connect(
    *modules_or_groups: torch.nn.Module | dist.ProcessGroup,
    groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None,
    timeout: timedelta | float | None = None,
) -> None:
    """Verifies modules, and creates the communicators that the arguments use; for a module, also buffers and a guard.

    Collective over those groups alone, and repeatable. ``groups={(0, 1): pg}`` runs what was compiled
    for ranks 0 and 1 on ``pg``. Without a GPU there is nothing to create.
    """
    limit = timeout_or_default(timeout)
    require_process_group()
    used: list[Group] = []
    programs: list[tuple[fx.GraphModule, Schedule]] = []
    for argument in modules_or_groups:
        if isinstance(argument, dist.ProcessGroup):
            used.append(Group.of(argument))
        elif isinstance(argument, ExportedProgram):
            raise TypeError("connect the module that will run: call program.module() once, and pass its result")
        elif not _is_foreign_group(argument):
            programs += [(graph, schedule_of(graph)) for graph in graphs_in(argument)]
    everything = Schedule.in_sequence([schedule for _, schedule in programs] or [Schedule([])])
    if not (everything.collectives or used or groups):
        return
    if any(schedule.collectives and schedule.emitter != "native" for _, schedule in programs):
        everything = dataclasses.replace(everything, emitter=None)
    with verified_and_connected(everything, limit, used, groups) as meeting:
        for module, schedule in programs:
            if schedule.emitter != "native" and schedule.collectives and device.is_available():
                connection.give_buffers(module, schedule, meeting)


@contextlib.contextmanager
def verified_and_connected(
    schedule: Schedule,
    timeout: timedelta,
    further: Sequence[Group] = (),
    groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None,
) -> Iterator[Rendezvous]:
    """Compares the schedule with the peers', and connects its groups and the ``further`` ones.

    Yields the meeting, in which to reserve buffers. No rank leaves it before all are ready.
    """
    require_process_group()
    connection.forget_destroyed_world()
    wanted = _resolve([*further, *schedule.groups()], groups or {})
    if any(c.placement == "native" and wanted[c.ranks] != c.ranks for c in schedule.collectives):
        raise CollectiveError("an engine of the native emitter runs only on the ranks that it was compiled for")

    with Rendezvous(wanted.values(), timeout, "connect") as meeting:
        # Ranks that chose different strategies fall back to plain NCCL when they reserve their buffers. Placements
        # stand for the emitter, of which several modules in sequence have no single one.
        own = dataclasses.replace(verification.as_run(schedule, wanted), emitter=None)
        verification.compare(meeting, own, tolerated=["strategy", BUCKET_SHAPES])
        # TensorRT's own layers use torch's communicator.
        needs_core = bool(further or groups) or schedule.emitter != "native"
        connection.open_groups(meeting, wanted, timeout, needs_core=needs_core)
        native_communicator.prepare(schedule)
        yield meeting
        meeting.exchange("ready", {})


def _is_foreign_group(argument: object) -> bool:
    """What ``new_group`` returns to a rank outside the group."""
    return isinstance(argument, int) and argument == dist.GroupMember.NON_GROUP_MEMBER


def _resolve(used: Iterable[Group], groups: Mapping[Sequence[int], dist.ProcessGroup]) -> dict[Ranks, Ranks]:
    wanted = {group.ranks: assignments.get(group.ranks, group.ranks) for group in used}
    compiled_for = list(wanted)
    for key, process_group in groups.items():
        if not isinstance(key, tuple) or not isinstance(process_group, dist.ProcessGroup):
            raise TypeError("groups must map tuples of ranks to process groups that this rank belongs to")
        actual = Group.of(process_group).ranks
        if compiled_for and key not in compiled_for:
            raise CollectiveError(f"nothing was compiled for ranks {key}; the groups in use are {compiled_for}")
        if len(actual) != len(key):
            raise CollectiveError(
                f"what was compiled for the {len(key)} ranks {key} cannot run on a group of {len(actual)}"
            )
        if assignments.get(key, actual) != actual:
            raise CollectiveError(f"ranks {key} already run on ranks {assignments[key]}; call disconnect() first")
        wanted[key] = actual
    for compiled, actual in wanted.items():
        require_member(compiled, actual)
    return wanted
