"""Which call of the program a rank is in, and which calls ranks gave up before their peers came.

All counts live in the process and end with its default process group. So neither a restart nor a new group on the same
store inherits any. Only notices stay in the store, and they count only while their writer is seen to live.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import traceback
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from trt_collectives.distributed.heartbeat import Pulse
from trt_collectives.errors import CollectiveError, ScheduleMismatch
from trt_collectives.integrations.torch.distributed import Store, collectives_issued, default_store
from trt_collectives.ops.groups import Ranks

_LONGEST_MESSAGE = 20_000


def fingerprint(value: object) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=12).hexdigest()


class Place(NamedTuple):
    """Ranks with the same place are in the same call, but ranks in the same call may have come by different lines."""

    # How many collectives torch has issued on the default group. So after a barrier all ranks count afresh.
    epoch: int
    stack: str
    # How often the rank has had this Python stack in this epoch.
    visit: int


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of ``compile``, ``verify`` or ``connect`` on this rank."""

    purpose: str
    place: Place
    # Its index among this rank's calls in the epoch.
    turn: int
    # How many notices the store held when the call began.
    earlier_notices: int


@dataclasses.dataclass(frozen=True)
class Failure:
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


@dataclasses.dataclass(frozen=True)
class Notice:
    """A rank gave up a call at which some of its groups had not yet gathered."""

    failure: Failure
    life: str
    place: Place
    turn: int
    # The call's number in each such group, by the group's fingerprint.
    numbers: dict[str, int]
    # For a call that failed before it knew its groups: its number in any group that is not listed.
    number_elsewhere: int | None

    def may_be(self, purpose: str, group: str, number: int) -> bool:
        """Whether it could tell of the call that a peer counts as ``number``. The peer may have left out others."""
        return self.failure.purpose == purpose and (self.number_in(group) or 0) >= number

    def number_in(self, group: str) -> int | None:
        return self.numbers.get(group, self.number_elsewhere)


class Attendance:
    """One rank's part in one default process group."""

    def __init__(self, rank: int, find_store: Callable[[], Store], epoch: Callable[[], int]) -> None:
        self.rank, self.find_store, self._read_epoch = rank, find_store, epoch
        # Tells this rank from whichever process had its number before.
        self.life = uuid.uuid4().hex[:16]
        # By group: the epoch in which this rank came too late, if that was its last call there.
        self.was_late_in: dict[str, int] = {}
        self._epoch = epoch()
        self._visits: Counter[str] = Counter()
        # A group's count of calls is the sum of these, since a call with unknown groups may have been for any.
        self._calls: Counter[str] = Counter()
        self._calls_without_groups = 0
        self._notices: list[Notice] = []
        self._inherited = len(self.notices())
        self._first_beats: dict[str, bytes] = {}
        self._vouching: Pulse | None = None

    def begin(self, purpose: str) -> Call:
        if (epoch := self._read_epoch()) != self._epoch:
            self._epoch, self._visits = epoch, Counter()
        frames = traceback.walk_stack(inspect.currentframe())
        stack = fingerprint([(frame.f_code.co_qualname, line) for frame, line in frames])
        self._visits[stack] += 1
        place = Place(epoch, stack, self._visits[stack])
        if self._calls_without_groups:
            self.find_store().set(_place_key(self.life), fingerprint(place))
        return Call(purpose, place, self._visits.total(), len(self.notices()))

    def has_gone_on_to(self, notice: Notice, place: Place) -> bool:
        """Whether the writer of a notice without groups has since begun the call at ``place``."""
        store, key = self.find_store(), _place_key(notice.life)
        return store.check([key]) and store.get(key).decode() == fingerprint(place)

    def has_been_at(self, place: Place) -> bool:
        return place.epoch == self._epoch and self._visits[place.stack] >= place.visit

    def take_number(self, group: str) -> int:
        """Counts a call on the group, from 1."""
        self._calls[group] += 1
        return self._calls[group] + self._calls_without_groups

    def catch_up(self, group: str, number: int) -> None:
        self._calls[group] = number - self._calls_without_groups

    def give_up(self, call: Call, failure: Failure, groups: Collection[str] | None, timeout: timedelta) -> None:
        """Leaves a notice for the members of ``groups``, or for all ranks if the call did not learn its groups."""
        if groups is None:
            self._calls_without_groups += 1
        numbers = {name: self._calls[name] + self._calls_without_groups for name in groups or self._calls}
        elsewhere = self._calls_without_groups if groups is None else None
        notice = Notice(failure, self.life, call.place, call.turn, numbers, elsewhere)
        text = json.dumps(dataclasses.asdict(notice))
        while self.find_store().compare_set(_notice_key(len(self.notices())), "", text) != text.encode():
            pass
        if self._vouching is not None:
            self._vouching.stop()
        self._vouching = Pulse(self.beat, timeout, timeout.total_seconds())

    def notices(self) -> list[Notice]:
        """Those of all ranks, oldest first."""
        store = self.find_store()
        while store.check([key := _notice_key(len(self._notices))]):
            plain = json.loads(store.get(key))
            parts = {"failure": Failure(**plain["failure"]), "place": Place(*plain["place"])}
            self._notices.append(Notice(**plain | parts))
        return self._notices

    def is_of_this_job(self, index: int) -> bool:
        """A notice from before this rank's first call may be from before a restart, unless its writer still beats."""
        if index >= self._inherited:
            return True
        notice = self._notices[index]
        beat = self.last_beat(notice.failure.rank)
        return beat != self._first_beats.setdefault(notice.life, beat) and beat.startswith(notice.life.encode())

    def beat(self) -> None:
        self.find_store().set(_pulse_key(self.rank), f"{self.life} {uuid.uuid4().hex[:8]}")

    def last_beat(self, rank: int) -> bytes:
        store = self.find_store()
        return store.get(_pulse_key(rank)) if store.check([_pulse_key(rank)]) else b""


def _notice_key(index: int) -> str:
    return f"trt_collectives/notices/{index}"


def _place_key(life: str) -> str:
    return f"trt_collectives/places/{life}"


def _pulse_key(rank: int) -> str:
    return f"trt_collectives/pulse/{rank}"


def has_peers() -> bool:
    return dist.is_initialized() and dist.get_backend() != "fake"


def attendance() -> Attendance:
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

        _by_world[world] = Attendance(dist.get_rank(), find_store, collectives_issued)
    return _by_world[world]


_by_world: weakref.WeakKeyDictionary[object, Attendance] = weakref.WeakKeyDictionary()
