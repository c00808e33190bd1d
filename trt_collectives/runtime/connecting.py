"""``connect`` and ``verify``."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.export import ExportedProgram

from trt_collectives.distributed import origins, verification
from trt_collectives.distributed.ranks import Groups, require_process_group
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.ops.groups import Group
from trt_collectives.options import timeout_or_default
from trt_collectives.runtime import connection
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.runtime.engine_guard import guard_of
from trt_collectives.schedule import graphs_in, schedule_of


def connect(
    *modules_or_groups: torch.nn.Module | dist.ProcessGroup,
    groups: Groups | None = None,
    timeout: timedelta | float | None = None,
) -> None:
    """Verifies modules and creates their communicators and buffers. Collective over the groups used, and repeatable.

    Args:
        modules_or_groups: Lowered, compiled or loaded modules, and process groups that need a communicator.
        groups: Moves programs to other ranks: ``{(0, 1): group}`` runs on ``group`` what was compiled for 0 and 1.
        timeout: How long to wait for a peer, here and in every later collective. By default, that of ``enable``.
    """
    limit = timeout_or_default(timeout)
    require_process_group()
    further: list[Group] = []
    guards: list[CallGuard] = []
    for argument in modules_or_groups:
        if isinstance(argument, dist.ProcessGroup):
            further.append(Group.of(argument))
        elif isinstance(argument, ExportedProgram):
            raise TypeError("connect the module that will run: call program.module() once, and pass its result")
        elif not _is_foreign_group(argument):
            guards += [
                guard_of(graph, each) for graph in graphs_in(argument) if (each := schedule_of(graph)).collectives
            ]
    if guards or further or groups:
        current = connection.in_this_world()
        # Ranks that connect together are in step, whatever calls they refused before.
        current.refused_before.clear()
        current.connect(guards, limit, further, groups)


def verify(module: torch.nn.Module | ExportedProgram, *, timeout: timedelta | float | None = None) -> None:
    """Raises ``ScheduleMismatch`` on every member of a group whose ranks disagree on its collectives. Collective.

    Args:
        module: An exported, lowered or compiled program, or a module that holds some.
        timeout: How long to wait for a peer. By default, that of ``enable``.
    """
    for graph in graphs_in(module):
        schedule = schedule_of(graph)
        ranks = connection.current().ranks.of(schedule.groups())
        uses = verification.uses_of(schedule, ranks)
        with Rendezvous(ranks.values(), timeout_or_default(timeout), "verify", uses) as rendezvous:
            verification.compare(rendezvous, ranks.as_run(schedule))
            origins.compare(rendezvous, ranks, [(schedule, origins.Origin.of(graph))])
            rendezvous.all_reduce("same origins", True, all)


def _is_foreign_group(argument: object) -> bool:
    """What ``new_group`` returns to a rank outside the group."""
    return isinstance(argument, int) and argument == dist.GroupMember.NON_GROUP_MEMBER
