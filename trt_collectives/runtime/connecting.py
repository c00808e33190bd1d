"""``connect``: works out which groups its arguments use, and has the runtime connect them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.ops.groups import (
    Group,
    require_process_group,
)
from trt_collectives.options import timeout_or_default
from trt_collectives.runtime import connection, device
from trt_collectives.runtime.engine_guard import guard_of
from trt_collectives.runtime.joining import verified_and_connected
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
    connection.start_afresh()
    with verified_and_connected(everything, limit, used, groups) as meeting:
        for module, schedule in programs:
            if schedule.collectives and device.is_available():
                connection.give_buffers(guard_of(module, schedule), schedule, meeting, limit)


def _is_foreign_group(argument: object) -> bool:
    """What ``new_group`` returns to a rank outside the group."""
    return isinstance(argument, int) and argument == dist.GroupMember.NON_GROUP_MEMBER
