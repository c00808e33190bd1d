"""Groups as programs store them, and the way back to this job's process groups."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch.distributed as dist

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations.torch.distributed import device_types, process_group_named, process_groups

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Group:
    """Global ranks in the group's own order, and this rank's index among them.

    torch's names for groups differ between ranks and between jobs, so they are never stored.
    """

    ranks: Ranks
    position: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    @staticmethod
    def of(process_group: dist.ProcessGroup | str | None) -> Group:
        """From a process group, its name, or None for the world."""
        ranks = tuple(dist.get_process_group_ranks(process_group_of(process_group)))
        return Group(ranks, ranks.index(dist.get_rank()))


def link_between(ranks: Ranks, position: int, peer: int) -> Group:
    """The group of the two ends of a message, which needs no process group. Both are positions in ``ranks``."""
    return Group((ranks[min(position, peer)], ranks[max(position, peer)]), int(position > peer))


def process_group_of(argument: dist.ProcessGroup | str | None) -> dist.ProcessGroup:
    if isinstance(argument, str):
        return process_group_named(argument)
    return cast(dist.ProcessGroup, dist.group.WORLD) if argument is None else argument


# Compiled ranks to the ranks that run them in this job. Filled by connect().
assignments: dict[Ranks, Ranks] = {}


def actual_ranks(compiled: Ranks) -> Ranks:
    return assignments.get(compiled, compiled)


def require_process_group() -> None:
    if not dist.is_initialized():
        raise CollectiveError("torch.distributed is not initialized; call trt_collectives.init_distributed() first")


def require_member(compiled: Ranks, actual: Ranks) -> int:
    """This rank's position among ``actual``."""
    require_process_group()
    if dist.get_rank() not in actual or max(actual) >= dist.get_world_size():
        raise CollectiveError(
            f"the program was compiled for ranks {list(compiled)}, but this is rank {dist.get_rank()} of "
            f"{dist.get_world_size()}; to run it on other ranks, call connect(module, groups={{{compiled}: group}})"
        )
    return actual.index(dist.get_rank())


def require_position(group: Group, actual: Ranks) -> None:
    position = require_member(group.ranks, actual)
    if position != group.position:
        raise CollectiveError(
            f"the program was compiled for position {group.position} of group {list(group.ranks)}, but rank "
            f"{dist.get_rank()} has position {position}; load the file that was saved for position {position}"
        )


def process_group_for(group: Group, device_type: str) -> dist.ProcessGroup:
    """The oldest process group with these ranks, so that every member picks the same one."""
    actual = actual_ranks(group.ranks)
    require_position(group, actual)
    candidates = [
        candidate
        for candidate, ranks in process_groups().items()
        if tuple(ranks) == actual and device_type in device_types(candidate)
    ]
    if not candidates:
        raise CollectiveError(
            f"no process group has ranks {list(actual)} and takes {device_type} tensors; "
            "create one with torch.distributed.new_group"
        )
    # gloo accepts CUDA tensors too, but moves them through the host.
    return min(candidates, key=lambda candidate: device_type == "cuda" and dist.get_backend(candidate) == "gloo")


def copy_engines_can_hang(group_size: int, nccl_version: tuple[int, ...]) -> bool:
    """Before 2.31.2, NCCL can hang in a copy-engine collective of two ranks (NVIDIA/nccl#2290)."""
    return group_size == 2 and nccl_version < (2, 31, 2)
