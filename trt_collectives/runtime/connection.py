"""``connect`` and ``disconnect``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.errors import CollectiveError
from trt_collectives.ops import eager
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
from trt_collectives.runtime import buffers, device
from trt_collectives.runtime.core import EagerCore, native
from trt_collectives.runtime.error_check import check_of
from trt_collectives.schedule import Schedule, graphs_in, schedule_of

# The groups that have a communicator, by their ranks in this job.
_connected: set[Ranks] = set()
# Counts disconnects, which end every reservation.
_generation = 0
# Set by enable(), since it needs Torch-TensorRT.
create_torchs_communicator: Callable[[], None] | None = None


def connect(
    *modules_or_groups: torch.nn.Module | dist.ProcessGroup,
    groups: Mapping[Sequence[int], dist.ProcessGroup] | None = None,
    timeout: timedelta | float | None = None,
) -> None:
    """Creates the communicators that the arguments use; for a module, also its buffers and its error check.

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
        open_groups(meeting, wanted, limit, needs_core=needs_core)
        for module, schedule in programs:
            if schedule.emitter == "native":
                prepare_native(schedule)
            elif schedule.collectives and device.is_available():
                _prepare(module, schedule, meeting)
        meeting.exchange("ready", {})


def disconnect() -> None:
    """Frees every communicator and staging buffer. Call it on all ranks, after destroying CUDA graphs that use them."""
    global _generation
    if _connected:
        native.disconnect()
    _generation += 1
    _connected.clear()
    assignments.clear()
    eager.cores.clear()
    buffers.forget()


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
            "id": native.unique_id().hex() if creates and ranks[0] == rank and ranks not in _connected else None,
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
            native.connect(ranks, ranks.index(rank), bytes.fromhex(replies[ranks][ranks[0]]["id"]), timeout)
            _connected.add(ranks)

    assignments.update(wanted)
    if creates:
        native.set_timeout(timeout)
        for compiled, actual in wanted.items():
            native.assign(compiled, actual)
            eager.cores[compiled] = EagerCore()


def prepare_native(schedule: Schedule) -> None:
    if device.is_available() and any(collective.placement == "native" for collective in schedule.collectives):
        if create_torchs_communicator is None:
            raise CollectiveError("call trt_collectives.enable() before connecting an engine of the native emitter")
        create_torchs_communicator()


def install(module: torch.nn.Module, reservation: int) -> None:
    check = check_of(module)
    check.reservation, check.generation = reservation, _generation


def _is_foreign_group(argument: object) -> bool:
    """What ``new_group`` returns to a rank outside the group."""
    return isinstance(argument, int) and argument == dist.GroupMember.NON_GROUP_MEMBER


def _prepare(module: fx.GraphModule, schedule: Schedule, meeting: Rendezvous) -> None:
    if check_of(module).generation == _generation:
        # It keeps its buffers, whose addresses a CUDA graph may hold, but peers still expect the exchange.
        buffers.reserve(Schedule([]), meeting)
    else:
        install(module, buffers.reserve(schedule, meeting))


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
