"""The ranks that share a model, as they serve its requests."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch

from trt_collectives import options
from trt_collectives.distributed.requests import FOLLOW, Request, Team
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_REDUCE, BROADCAST, Collective
from trt_collectives.runtime import connection, eager

_NO_LIMIT = timedelta(days=365 * 30)


class Peers:
    def __init__(self, groups: Sequence[Group], *, can_follow: bool = True) -> None:
        self._can_follow = can_follow
        members = [set(group.ranks) for group in groups]
        self._groups = [group for group in groups if group.size > 1 and not any(set(group.ranks) < x for x in members)]
        self.is_first = all(group.position == 0 for group in self._groups)
        # A new connection numbers its requests anew, which puts any ranks back in step.
        self._teams: weakref.WeakKeyDictionary[connection.Connection, Team] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def team(self, purpose: str) -> Team:
        """The first use is collective."""
        current = connection.in_this_world()
        with self._lock:
            if current not in self._teams:
                groups = current.ranks.of(self._groups).values()
                self._teams[current] = Team(groups, self.is_first, _NO_LIMIT if purpose == FOLLOW else _timeout())
        return self._teams[current]

    def request(self, purpose: str) -> Request:
        return Request(self.team(purpose) if self else None, purpose, _timeout(), can_follow=self._can_follow)

    def all_reduce_max(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._over_all(lambda group: Collective(ALL_REDUCE, group, "max"), tensor)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's."""
        return self._over_all(lambda group: Collective(BROADCAST, group), tensor)

    def _over_all(self, collective_in: Callable[[Group], Collective], tensor: torch.Tensor) -> torch.Tensor:
        """On a mesh, a collective over each group in turn reaches all. Our communicators run it where there are any."""
        current = connection.current()
        for group in self._groups:
            with contextlib.nullcontext() if group.ranks in current.in_core else current.native.timing():
                [tensor] = eager.run(collective_in(group), [tensor])
        return tensor


def _timeout() -> timedelta:
    current = connection.current()
    return current.timeout if current.refusals else options.timeout_or_default()
