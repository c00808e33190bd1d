"""From the ranks that a program was compiled for to those that run it in this job."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import torch.distributed as dist

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations.torch.distributed import device_types, process_groups
from trt_collectives.ops.groups import Group, Ranks
from trt_collectives.schedule import Schedule, ScheduledCollective

# As ``connect`` takes them: a process group for some compiled ranks.
Groups = Mapping[Sequence[int], dist.ProcessGroup]


class RankMap(dict[Ranks, Ranks]):
    """A group that it does not hold runs on its own ranks."""

    def __missing__(self, compiled: Ranks) -> Ranks:
        return compiled

    def of(self, used: Iterable[Group], links: Sequence[Ranks] = (), groups: Groups | None = None) -> RankMap:
        """A map of the ``used`` groups, in which ``groups`` moves some. Raises unless this rank is in each."""
        wanted = RankMap({group.ranks: self[group.ranks] for group in used})
        compiled_for = list(wanted)
        for key, process_group in (groups or {}).items():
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
                if self.get(ranks, wanted[ranks]) != wanted[ranks]:
                    raise CollectiveError(f"ranks {ranks} already run on ranks {self[ranks]}; call disconnect() first")
        for compiled in wanted:
            wanted._own_position(compiled)
        return wanted

    def as_run(self, schedule: Schedule) -> Schedule:
        """The schedule on the ranks of this job."""
        for group in schedule.groups():
            self.require_position(group)

        def ranks_of(collective: ScheduledCollective) -> Ranks:
            pairs = (zip(each.ranks, self[each.ranks], strict=True) for each in collective.counterparts())
            moved = {compiled: rank for pair in pairs for compiled, rank in pair}
            return tuple(moved[rank] for rank in collective.ranks)

        return dataclasses.replace(
            schedule,
            collectives=[dataclasses.replace(c, ranks=ranks_of(c)) for c in schedule.collectives],
            stamps=tuple((self[ranks], stamp) for ranks, stamp in schedule.stamps),
        )

    def require_position(self, group: Group) -> None:
        if (position := self._own_position(group.ranks)) != group.position:
            raise CollectiveError(
                f"the program was compiled for position {group.position} of group {list(group.ranks)}, but rank "
                f"{dist.get_rank()} has position {position}; load the file that was saved for position {position}"
            )

    def process_group(self, group: Group, device_type: str) -> dist.ProcessGroup:
        """The oldest process group with these ranks, so that every member picks the same one."""
        self.require_position(group)
        candidates = [
            candidate
            for candidate, ranks in process_groups().items()
            if tuple(ranks) == self[group.ranks] and device_type in device_types(candidate)
        ]
        if not candidates:
            raise CollectiveError(
                f"no process group has ranks {list(self[group.ranks])} and takes {device_type} tensors; "
                "create one with torch.distributed.new_group"
            )
        # gloo accepts CUDA tensors too, but moves them through the host.
        return min(candidates, key=lambda candidate: device_type == "cuda" and dist.get_backend(candidate) == "gloo")

    def _own_position(self, compiled: Ranks) -> int:
        require_process_group()
        actual = self[compiled]
        if dist.get_rank() not in actual or max(actual) >= dist.get_world_size():
            raise CollectiveError(
                f"the program was compiled for ranks {list(compiled)}, but this is rank {dist.get_rank()} of "
                f"{dist.get_world_size()}; to run it on other ranks, call connect(module, groups={{{compiled}: group}})"
            )
        return actual.index(dist.get_rank())


def require_process_group() -> None:
    if not dist.is_initialized():
        raise CollectiveError("torch.distributed is not initialized; call trt_collectives.init_distributed() first")
