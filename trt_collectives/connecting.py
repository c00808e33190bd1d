"""``connect``: works out which groups its arguments use, and has the runtime connect them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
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
    require_position,
    require_process_group,
)
from trt_collectives.options import timeout_or_default
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime import connection, device
from trt_collectives.schedule import Schedule, graphs_in, schedule_of


def connect(
    *modules_or_groups: torch.nn.Module | dist.ProcessGroup,
    groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None,
    timeout: timedelta | float | None = None,
) -> None:
    """Creates the communicators that the arguments use; for a module, also its buffers and its call guard.

    Collective over those groups alone, and repeatable. ``groups={(0, 1): pg}`` runs what was compiled
    for ranks 0 and 1 on ``pg``. Without a GPU there is nothing to create, and only ``groups`` takes effect.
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
    in_programs = [group for _, schedule in programs for group in schedule.groups()]
    wanted = _resolve([*used, *in_programs], groups or {})
    if not wanted:
        return
    if any(s.emitter == "native" and wanted[g.ranks] != g.ranks for _, s in programs for g in s.groups()):
        raise CollectiveError("an engine of the native emitter runs only on the ranks that it was compiled for")

    with Rendezvous(wanted.values(), limit, "connect") as meeting:
        for group in in_programs:
            require_position(group, wanted[group.ranks])
        # TensorRT's own layers use torch's communicator.
        needs_core = bool(used or groups) or any(schedule.emitter != "native" for _, schedule in programs)
        connection.open_groups(meeting, wanted, limit, needs_core=needs_core)
        for module, schedule in programs:
            if schedule.emitter == "native":
                native_communicator.prepare(schedule)
            elif schedule.collectives and device.is_available():
                connection.give_buffers(module, schedule, meeting)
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
