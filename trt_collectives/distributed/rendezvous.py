"""Exchanges small messages among the members of groups, through the c10d store.

The store works on every backend, involves no rank outside a group, and can tell who is missing.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from trt_collectives import options
from trt_collectives.distributed.attendance import Attendance, Call, Failure, attendance, has_peers
from trt_collectives.distributed.channel import Channel, Result, Waiting
from trt_collectives.distributed.heartbeat import Pulse
from trt_collectives.ops.groups import Ranks

# How long rank 0 lingers for its peers to read the last messages, since its exit takes the store with it.
_LINGER_SECONDS = 5.0
# Each step carries news one group further, so this many cross a mesh of as many dimensions.
_STEPS_ACROSS_A_MESH = 4


class Rendezvous:
    """One meeting of each of some groups. If a rank leaves it with an exception, its peers raise too.

    ``call`` is what the meeting is for, or a call that began earlier. ``own`` is by default this process's attendance.
    ``uses`` says for some groups what this rank needs them for.

    Meetings are counted, so that a late rank does not join its peers' next one.
    """

    def __init__(
        self,
        groups: Iterable[Ranks],
        timeout: timedelta,
        call: str | Call,
        own: Attendance | None = None,
        uses: Mapping[Ranks, str] | None = None,
    ) -> None:
        self.groups = sorted(set(groups))
        self._timeout, self._own = timeout, own or attendance()
        self._call = self._own.begin(call) if isinstance(call, str) else call
        self.rank = self._own.rank
        self._channels = [
            Channel(ranks, self._own, self._call, timeout, (uses or {}).get(ranks)) for ranks in self.groups
        ]

    def exchange(self, step: str, messages: Mapping[Ranks, Any]) -> dict[Ranks, dict[int, Any]]:
        """Sends each group its message, None by default, and returns every member's by global rank."""
        return self.in_each_group(lambda channel: channel.exchange(step, messages.get(channel.ranks)))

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

    def spread(self, step: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Combines the values of all ranks that the groups link. ``combine`` must not mind a value that comes twice."""
        for turn in range(_STEPS_ACROSS_A_MESH):
            replies = self.exchange(f"{step} {turn}", dict.fromkeys(self.groups, value))
            value = combine([value, *(reply for of_group in replies.values() for reply in of_group.values())])
        return value

    def names(self) -> dict[Ranks, str]:
        """After an exchange: for each group, a name that all its members have, and that no other meeting has."""
        return {channel.ranks: channel.room for channel in self._channels}

    @contextlib.contextmanager
    def long_work(self) -> Iterator[None]:
        """Around work of any length, which all ranks leave together. They wait for each other while they live."""

        def finish(step: int, channel: Channel) -> Waiting[None]:
            yield from channel.combine(f"finished {step}", None, lambda _: None, patient=True)

        pulse = Pulse(self._own.beat, self._timeout)
        try:
            yield
            for step in range(_STEPS_ACROSS_A_MESH):
                self.in_each_group(functools.partial(finish, step))
        finally:
            pulse.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        """Only the first call has an effect."""
        channels, self._channels = self._channels, []
        failure = None if error is None else Failure.of(self._own.rank, self._call.purpose, error)
        untold = [channel.name for channel in channels if not channel.has_gathered and not channel.is_called_off]
        # The store may be gone with a failed rank 0, and that is no reason to hide the first error.
        with contextlib.suppress(dist.DistError):
            if failure is not None and untold:
                self._own.give_up(self._call, failure, untold, self._timeout)
            for channel in channels:
                channel.leave(failure)
            if self._own.rank == 0 and not isinstance(error, TimeoutError):
                deadline = time.monotonic() + _LINGER_SECONDS
                for _ in self._polls():
                    if all(channel.is_empty() for channel in channels) or time.monotonic() > deadline:
                        break

    def _polls(self) -> Iterator[None]:
        # Larger groups ask less often, so that the store's load has a bound.
        began, longest = time.monotonic(), 0.02 + 2e-4 * max(map(len, self.groups), default=0)
        while True:
            yield
            time.sleep(min(longest / 100 + (time.monotonic() - began) / 2, longest))


class Alone:
    """What a rank without peers has in place of a ``Rendezvous``."""

    def spread(self, step: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        return value

    def long_work(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def meeting_of(groups: Collection[Ranks], call: str | Call) -> contextlib.AbstractContextManager[Rendezvous | Alone]:
    if groups and has_peers():
        return Rendezvous(groups, options.timeout_or_default(None), call)
    return contextlib.nullcontext(Alone())
