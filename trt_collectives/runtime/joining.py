"""Verifies a schedule with the peers, and connects its groups."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta

import torch.distributed as dist

from trt_collectives.distributed import verification
from trt_collectives.distributed.differences import BUCKET_SHAPES
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import (
    Group,
    Ranks,
    assignments,
    require_member,
    require_process_group,
)
from trt_collectives.runtime import connection, native_communicator
from trt_collectives.schedule import Schedule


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
    links = [link.ranks for link in schedule.links()]
    wanted = resolve_groups([*further, *schedule.groups()], links, groups or {})
    if any(c.placement == "native" and wanted[c.ranks] != c.ranks for c in schedule.collectives):
        raise CollectiveError("an engine of the native emitter runs only on the ranks that it was compiled for")

    with Rendezvous(wanted.values(), timeout, "connect", uses=verification.uses_of(schedule, wanted)) as meeting:
        # Ranks that chose different strategies fall back to plain NCCL when they reserve their buffers. Placements
        # stand for the emitter, of which several modules in sequence have no single one.
        own = dataclasses.replace(verification.as_run(schedule, wanted), emitter=None)
        verification.compare(meeting, own, tolerated=["strategy", BUCKET_SHAPES])
        # TensorRT's own layers use torch's communicator.
        needs_core = bool(further or groups) or schedule.emitter != "native"
        only_links = set(links) - {*(group.ranks for group in further), *schedule.whole_groups()}
        connection.open_groups(meeting, wanted, timeout, needs_core=needs_core, only_links=only_links)
        native_communicator.prepare(schedule)
        yield meeting
        meeting.spread("ready", True, all)


def resolve_groups(
    used: Iterable[Group], links: Sequence[Ranks], groups: Mapping[Sequence[int], dist.ProcessGroup]
) -> dict[Ranks, Ranks]:
    """From the ranks that each group was compiled for to those of this job that run it."""
    wanted = {group.ranks: assignments.get(group.ranks, group.ranks) for group in used}
    compiled_for = list(wanted)
    for key, process_group in groups.items():
        if not isinstance(key, tuple) or not isinstance(process_group, dist.ProcessGroup):
            raise TypeError("groups must map tuples of ranks to process groups that this rank belongs to")
        actual = Group.of(process_group).ranks
        inside = [link for link in links if set(link) <= set(key)]
        if compiled_for and key not in compiled_for and not inside:
            raise CollectiveError(f"nothing was compiled for ranks {key}; the groups in use are {compiled_for}")
        if len(actual) != len(key):
            raise CollectiveError(
                f"what was compiled for the {len(key)} ranks {key} cannot run on a group of {len(actual)}"
            )
        # Ranks that only send and receive need no group of them all.
        for ranks in inside if inside and key not in compiled_for else [key, *inside]:
            wanted[ranks] = tuple(actual[key.index(rank)] for rank in ranks)
            if assignments.get(ranks, wanted[ranks]) != wanted[ranks]:
                raise CollectiveError(
                    f"ranks {ranks} already run on ranks {assignments[ranks]}; call disconnect() first"
                )
    for compiled, actual in wanted.items():
        require_member(compiled, actual)
    return wanted
