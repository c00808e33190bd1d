"""Passes small messages among the members of groups, through the c10d store.

The store works on every backend, involves no rank outside a group, and can tell who is missing.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from trt_collectives.capture.interception import users_line
from trt_collectives.distributed.aborts import Abort, AbortLog, Call, Failure, abort_log
from trt_collectives.distributed.channel import Channel, Result, Waiting
from trt_collectives.distributed.heartbeat import Heartbeat
from trt_collectives.ops.groups import Ranks

# How long rank 0 lingers for its peers to read the last messages, since its exit takes the store with it.
_LINGER_SECONDS = 5.0
# Each step carries news one group further, so this many cross a mesh of as many dimensions.
_STEPS_ACROSS_A_MESH = 4


def call_of_user(purpose: str) -> Call:
    # Hosts may keep the script in different folders.
    return Call(purpose, os.path.basename(users_line()))


class Rendezvous:
    """A rendezvous of each of some groups. If a rank leaves it with an exception, its peers raise too.

    With no groups it waits for no one, and needs no process group. ``uses`` says for some groups what this rank needs
    them for. ``log`` is by default this process's.
    """

    def __init__(
        self,
        groups: Iterable[Ranks],
        timeout: timedelta,
        purpose: str,
        uses: Mapping[Ranks, str] | None = None,
        log: AbortLog | None = None,
    ) -> None:
        self.groups, self.timeout, self._purpose = sorted(set(groups)), timeout, purpose
        self._channels: list[Channel] = []
        if self.groups:
            self._log = log or abort_log()
            self.rank = self._log.rank
            self._call = call_of_user(purpose)
            self._log.begin(self._call)
            self._channels = [Channel(ranks, self._log, timeout, (uses or {}).get(ranks)) for ranks in self.groups]

    def all_gather(self, step: str, messages: Mapping[Ranks, Any]) -> dict[Ranks, dict[int, Any]]:
        """Sends each group its message, None by default, and returns every member's by global rank."""
        return self.in_each_group(lambda channel: channel.all_gather(step, messages.get(channel.ranks)))

    def all_reduce(self, step: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Combines the values of all ranks that the groups link. ``combine`` must not mind a value that comes twice."""
        for turn in range(_STEPS_ACROSS_A_MESH):
            replies = self.all_gather(f"{step} {turn}", dict.fromkeys(self.groups, value))
            value = combine([value, *(reply for of_group in replies.values() for reply in of_group.values())])
        return value

    def in_each_group(self, talk: Callable[[Channel], Waiting[Result]]) -> dict[Ranks, Result]:
        """Runs ``talk`` for all groups side by side, so that one which stalls keeps no other from raising."""
        running, results = {channel.ranks: talk(channel) for channel in self._channels}, {}
        for _ in self._polls():
            for ranks, each in list(running.items()):
                try:
                    next(each)
                except StopIteration as end:
                    results[ranks] = end.value
                    del running[ranks]
            if not running:
                break
        return {ranks: results[ranks] for ranks in self.groups}

    def among(self, groups: Collection[Ranks]) -> Rendezvous:
        """For steps that only some of the groups take."""
        part = copy.copy(self)
        part.groups = [ranks for ranks in self.groups if ranks in groups]
        part._channels = [each for each in self._channels if each.ranks in groups]
        return part

    def ids(self) -> dict[Ranks, str]:
        """After a step: for each group, a name that all its members have, and that no other rendezvous has."""
        return {channel.ranks: channel.id for channel in self._channels}

    @contextlib.contextmanager
    def long_work(self) -> Iterator[None]:
        """Around work of any length, which all ranks leave together. They wait for each other while they live."""

        def finish(step: int, channel: Channel) -> Waiting[None]:
            yield from channel.reduce(f"finished {step}", None, lambda _: None, patient=True)

        # Heartbeats count only among ranks that have gathered.
        self.all_gather("beginning", {})
        with contextlib.ExitStack() as stack:
            if self.groups:
                stack.callback(Heartbeat(self._log.beat, self.timeout).stop)
            yield
            for step in range(_STEPS_ACROSS_A_MESH):
                self.in_each_group(functools.partial(finish, step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.groups:
            return
        failure = None if error is None else Failure.of(self.rank, self._purpose, error)
        # The store may be gone with a failed rank 0, and that is no reason to hide the first error.
        with contextlib.suppress(dist.DistError):
            for channel in self._channels:
                channel.leave(failure)
            if failure is not None and not all(each.has_gathered for each in self._channels):
                self._log.abort(self._record_of(failure), self.timeout)
            if self.rank == 0 and not isinstance(error, TimeoutError):
                deadline = time.monotonic() + _LINGER_SECONDS
                for _poll in self._polls():
                    if all(channel.is_empty() for channel in self._channels) or time.monotonic() > deadline:
                        break

    def _record_of(self, failure: Failure) -> Abort:
        """That of a late rank is like its peer's, so that the two cancel in any group and at any line."""
        missed = next((each.missed for each in self._channels if each.missed is not None), None)
        groups = None if missed and missed.groups is None else list(map(list, self.groups))
        gathered = [list(each.ranks) for each in self._channels if each.has_gathered]
        return Abort(failure, missed.line if missed else self._call.line, groups, gathered)

    def _polls(self) -> Iterator[None]:
        # Larger groups ask less often, so that the store's load has a bound.
        began, longest = time.monotonic(), 0.02 + 2e-4 * max(map(len, self.groups), default=0)
        while True:
            yield
            time.sleep(min(longest / 100 + (time.monotonic() - began) / 2, longest))
