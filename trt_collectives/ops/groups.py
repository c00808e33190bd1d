"""Groups as programs store them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch.distributed as dist

from trt_collectives.integrations.torch.distributed import process_group_named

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
