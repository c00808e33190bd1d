"""Keeps a late rank from joining its peers' next rendezvous, and tells them of a failure before they have gathered.

A rank that gives up a call before its group has gathered keeps an abort record, until that group next gathers. So a
member with fewer records than a peer is in a call that the peer has given up. It raises that error, which gives it a
record too, and both are in step again.

A member that left the call out has fewer records too. Two things show that: it calls from the same line as the peer
now does, and not from that of the aborted call; or the peer has passed a barrier, which drops its records.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from trt_collectives.distributed.heartbeat import Heartbeat
from trt_collectives.errors import CollectiveError, ScheduleMismatch
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.dispatch import is_tracing
from trt_collectives.integrations.torch.distributed import Store, default_store
from trt_collectives.ops.groups import Ranks

_LONGEST_MESSAGE = 20_000


class Call(NamedTuple):
    """One call of ``compile``, ``verify`` or ``connect``, and the user's line that made it."""

    purpose: str
    line: str


_NO_CALL = Call("", "")


class Failure(NamedTuple):
    rank: int
    purpose: str
    kind: str
    message: str

    @staticmethod
    def of(rank: int, purpose: str, error: BaseException) -> Failure:
        return Failure(rank, purpose, type(error).__name__, str(error)[:_LONGEST_MESSAGE])

    def as_error(self, ranks: Ranks) -> Exception:
        """What a peer in the group ``ranks`` raises."""
        if self.kind == ScheduleMismatch.__name__:
            return ScheduleMismatch(self.message)
        error = TimeoutError if self.kind == TimeoutError.__name__ else CollectiveError
        return error(f"rank {self.rank} of group {list(ranks)} failed in {self.purpose}: {self.kind}: {self.message}")


class Abort(NamedTuple):
    failure: Failure
    line: str
    # None if the call failed before it knew its groups. Then it counts for any that has not gathered since.
    groups: list[list[int]] | None
    gathered_since: list[list[int]]

    @staticmethod
    def from_plain(plain: list[Any]) -> Abort:
        return Abort(Failure(*plain[0]), *plain[1:])

    def counts_for(self, ranks: Ranks) -> bool:
        return (self.groups is None or list(ranks) in self.groups) and list(ranks) not in self.gathered_since


@dataclasses.dataclass
class Status:
    """What a rank tells its peers of itself."""

    # Tells this process from whichever had its rank before a restart.
    incarnation: str
    rank: int
    call: Call = _NO_CALL
    aborts: Sequence[Abort] = ()
    is_in_barrier: bool = False

    def to_plain(self) -> list[Any]:
        return list(vars(self).values())

    @staticmethod
    def from_plain(plain: list[Any]) -> Status:
        incarnation, rank, call, aborts, is_in_barrier = plain
        return Status(incarnation, rank, Call(*call), list(map(Abort.from_plain, aborts)), is_in_barrier)

    def missed(self, peer: Status, ranks: Ranks) -> Abort | None:
        """The peer's record of the call that this rank is in, if there is one."""
        own, theirs = (
            [each for each in status.aborts if each.counts_for(ranks) and each.failure.purpose == self.call.purpose]
            for status in (self, peer)
        )
        # Records of one line cancel each other first, and then any do.
        unmatched = 0
        for line in (each.line for each in own):
            if (same := next((each for each in theirs if each.line == line), None)) is None:
                unmatched += 1
            else:
                theirs.remove(same)
        elsewhere = () if peer.call == self.call else theirs[unmatched:]
        return next(iter([*(each for each in theirs if each.line == self.call.line), *elsewhere]), None)


class AbortLog:
    """One rank's records in one default process group, and what its peers have posted of theirs."""

    def __init__(self, rank: int, world_size: int, find_store: Callable[[], Store]) -> None:
        self.rank, self._world_size, self.find_store = rank, world_size, find_store
        self.status = Status(uuid.uuid4().hex[:16], rank)
        # Holds the patch of ``dist.barrier`` while there are records.
        self._watch: contextlib.ExitStack | None = None
        self._heartbeat: Heartbeat | None = None
        self._entries = 0
        self._posted: dict[int, Status] = {}
        self._doubted: dict[str, bytes] = {}
        # What is there already may be from before a restart, unless its writer's heart still beats.
        self._doubted = {each.incarnation: self.last_beat(each.rank) for each in self.posted()}

    def begin(self, call: Call) -> None:
        self.status.call = call
        if self.status.aborts:
            self._post()

    def abort(self, record: Abort, timeout: timedelta) -> None:
        self.status.call = _NO_CALL
        self._keep([*self.status.aborts, record])
        if self._heartbeat is not None:
            self._heartbeat.stop()
        self._heartbeat = Heartbeat(self.beat, timeout, timeout.total_seconds())

    def note_gathered(self, ranks: Ranks) -> None:
        if records := [each for each in self.status.aborts if each.counts_for(ranks)]:
            for record in records:
                record.gathered_since.append(list(ranks))
            still_open = [x for x in self.status.aborts if x.groups is None or len(x.gathered_since) < len(x.groups)]
            # A gathering of all ranks is as good as a barrier.
            self._keep([] if len(ranks) == self._world_size else still_open)

    @contextlib.contextmanager
    def in_barrier(self) -> Iterator[None]:
        """Announced first, since a peer may leave the barrier, and read the records, before this rank drops them."""
        remaining, self.status.is_in_barrier = self.status.aborts, True
        try:
            self._post()
            yield
            remaining = []
        finally:
            self.status.is_in_barrier = False
            self._keep(remaining)

    def posted(self) -> list[Status]:
        """The latest status of each rank of this job that has posted one."""
        store = self.find_store()
        while store.check([key := _entry_key(self._entries)]):
            status = Status.from_plain(json.loads(store.get(key)))
            self._posted[status.rank], self._entries = status, self._entries + 1
            self._doubted.pop(status.incarnation, None)
        return [each for each in self._posted.values() if each.aborts and self._is_alive(each)]

    def beat(self) -> None:
        self.find_store().set(_heartbeat_key(self.rank), f"{self.status.incarnation} {uuid.uuid4().hex[:8]}")

    def last_beat(self, rank: int) -> bytes:
        store = self.find_store()
        return store.get(_heartbeat_key(rank)) if store.check([_heartbeat_key(rank)]) else b""

    def _is_alive(self, status: Status) -> bool:
        if status.incarnation not in self._doubted:
            return True
        beat = self.last_beat(status.rank)
        return beat != self._doubted[status.incarnation] and beat.startswith(status.incarnation.encode())

    def _keep(self, aborts: Sequence[Abort]) -> None:
        self.status.aborts = aborts
        if aborts and self._watch is None:
            self._watch = contextlib.ExitStack()
            self._watch.enter_context(patches.RECOVERY.entered())
            weakref.finalize(self, self._watch.close)
        elif not aborts and self._watch is not None:
            self._watch.close()
            self._watch = None
        self._post()

    def _post(self) -> None:
        text = json.dumps(self.status.to_plain())
        while self.find_store().compare_set(_entry_key(self._entries), "", text) != text.encode():
            self.posted()
        self.posted()


def _entry_key(index: int) -> str:
    return f"trt_collectives/aborts/{index}"


def _heartbeat_key(rank: int) -> str:
    return f"trt_collectives/heartbeat/{rank}"


def barrier(stock: Callable[..., Any], group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
    log = _by_world.get(dist.group.WORLD) if dist.is_initialized() else None
    counts = group in (None, dist.group.WORLD) and not async_op and not is_tracing()
    with log.in_barrier() if counts and log is not None and log.status.aborts else contextlib.nullcontext():
        return stock(group, async_op, *args, **kwargs)


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_backend() != "fake"


def abort_log() -> AbortLog:
    """This rank's, in today's default process group."""
    if not has_peers():
        raise CollectiveError("there are no peers to meet; start a real process group, as init_distributed() does")
    world = dist.group.WORLD
    if world not in _by_world:
        # A store that outlived its group would keep its port or its file from the next one.
        own_world = weakref.ref(world)

        def find_store() -> Store:
            if not dist.is_initialized() or dist.group.WORLD is not own_world():
                raise CollectiveError("the default process group was destroyed")
            return default_store()

        _by_world[world] = AbortLog(dist.get_rank(), dist.get_world_size(), find_store)
    return _by_world[world]


_by_world: weakref.WeakKeyDictionary[object, AbortLog] = weakref.WeakKeyDictionary()
