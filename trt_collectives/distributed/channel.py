"""One group's part of a meeting.

The group's first rank is its host. It opens a room with a random name and posts that name on the group's door, so no
key of a meeting is ever used again. In each step every member leaves a message in the room, and the host leaves one
answer. Nothing is an answer unless the host wrote it after this rank's message, so a dead job's keys pair with no one.

Whatever waits is a generator that yields while there is nothing to do, so that a rank can serve all its groups at once.
"""

from __future__ import annotations

import dataclasses
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from trt_collectives.distributed.attendance import Attendance, Call, Failure, Notice, fingerprint
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
# From every member's message, in the group's order, to the answer.
Combine = Callable[[list[Any]], Any]
# How long a rank has to show that a call which it gave up at another line was not its peers' call.
_DOUBT_SECONDS = 3.0


class _Arrival(NamedTuple):
    life: str
    number: int
    purpose: str
    # Its fingerprint.
    place: str
    # Its last call came too late, and it has since been through a barrier with its peers.
    is_back_in_step: bool


class Channel:
    def __init__(self, ranks: Ranks, own: Attendance, call: Call, timeout: timedelta, use: str | None = None) -> None:
        self._advice = "every member of a group must make the same calls" if use is None else f"it is needed for {use}"
        self.ranks, self.name = ranks, fingerprint(ranks)
        # Empty outside a room. Once all have gathered, it is the same on all members and unique to this meeting.
        self.room = ""
        self.has_gathered = False
        # A peer gave up this call before all had gathered, and its notice tells the other members too.
        self.is_called_off = False
        self._own, self._call, self._seconds = own, call, timeout.total_seconds()
        self._store, self._is_host = own.find_store(), own.rank == ranks[0]
        self._door = f"trt_collectives/doors/{self.name}"
        self._number = own.take_number(self.name)
        self._step = 0
        self._doubted_since: dict[int, float] = {}

    def combine(self, subject: str, message: Any, combine: Combine, *, patient: bool = False) -> Waiting[Any]:
        """Returns the host's answer. ``patient`` waits beyond the timeout for members whose pulse still beats."""
        if not self.has_gathered:
            yield from self._gather()
        deadline, beats = time.monotonic() + self._seconds, dict[int, bytes]()

        def keeps_waiting() -> bool:
            nonlocal deadline, beats
            if time.monotonic() > deadline:
                # A host that is itself waiting for a silent member says so. Members need only watch the host.
                missing, earlier = [self.ranks[0]] if patient and not self._is_host else self._missing(), beats
                beats = {rank: self._own.last_beat(rank) for rank in missing if patient}
                if not patient:
                    raise self._timeout(missing)
                if silent := [rank for rank in missing if beats[rank] == earlier.get(rank)]:
                    raise self._timeout(silent, "gave no sign of life in")
                deadline = time.monotonic() + self._seconds
            return True

        if patient:
            # The first look at the pulses is at once, and each later one after another timeout.
            deadline = 0.0
        answer = yield from self._take_step(subject, message, combine, keeps_waiting)
        if isinstance(answer, Failure):
            raise answer.as_error(self.ranks)
        return answer

    def exchange(self, subject: str, message: Any) -> Waiting[dict[int, Any]]:
        """Every member's message, by global rank. Equal messages come back only once."""
        common, others = yield from self.combine(subject, message, self._without_repeats)
        return dict.fromkeys(self.ranks, common) | {rank: other for other, ranks in others for rank in ranks}

    def leave(self, failure: Failure | None) -> None:
        """The last one to leave empties the room."""
        if not self.room:
            return
        if failure is not None:
            self._store.compare_set(self._key("failure"), "", json.dumps(dataclasses.asdict(failure)))
        if self._store.add(self._key("left"), 1) == len(self.ranks):
            for name in (self._step - 1, self._step, "failure", "left"):
                self._store.delete_key(self._key(name))

    def is_empty(self) -> bool:
        """After this rank has left: whether all that are known to have come have left too."""
        return not self.has_gathered or not self._store.check([self._key("left")])

    def _gather(self) -> Waiting[None]:
        """Finds a room in which all members are in the same call."""
        deadline = time.monotonic() + self._seconds
        place = self._call.place
        is_back_in_step = self._own.was_late_in.pop(self.name, place.epoch) != place.epoch
        arrival = _Arrival(self._own.life, self._number, self._call.purpose, fingerprint(place), is_back_in_step)

        def keeps_waiting() -> bool:
            self._heed_notices()
            if time.monotonic() > deadline:
                raise self._timeout(self._missing())
            # The door may have named the room of a host that has since died. A host that lives answers first.
            return self._posted_room() in ("", self.room) or self._store.check([self._key(self._step)])

        while True:
            while not self._enter_a_room():
                keeps_waiting()
                yield
            verdict = yield from self._take_step("arrival", arrival, self._judge, keeps_waiting)
            if isinstance(verdict, dict) and not verdict["late"]:
                break
            self.leave(None)
            self.room, self._step = "", 0
            if isinstance(verdict, dict) and (index := verdict["late"].get(str(self._own.rank))) is not None:
                raise self._call_off(index)
            keeps_waiting()

        self.has_gathered = True
        self._own.catch_up(self.name, verdict["number"])
        if verdict["problem"]:
            raise CollectiveError(verdict["problem"])

    def _enter_a_room(self) -> bool:
        if self._is_host:
            self.room = uuid.uuid4().hex[:16]
            self._store.set(self._door, self.room)
        else:
            self.room = self._posted_room()
            if self._store.check([self._key("failure")]):
                self.room = ""
        return bool(self.room)

    def _posted_room(self) -> str:
        return self._store.get(self._door).decode() if self._store.check([self._door]) else ""

    def _judge(self, messages: list[Any]) -> dict[str, Any]:
        """The host's verdict on the arrivals. A member is late if it has come for a call that a peer gave up."""
        # Before the answer is out, so that no one enters a room that has one.
        self._store.set(self._door, "")
        arrivals = dict(zip(self.ranks, map(_Arrival._make, messages), strict=True))
        lives, number = {each.life for each in arrivals.values()}, max(each.number for each in arrivals.values())
        current_places = {each.place for each in arrivals.values() if each.number == number}
        notices = [(index, notice) for index, notice in enumerate(self._own.notices()) if notice.life in lives]
        late = {}
        for rank, each in arrivals.items():
            missed = [(i, notice) for i, notice in notices if notice.may_be(each.purpose, self.name, each.number)]
            certain = [index for index, notice in missed if fingerprint(notice.place) == each.place]
            # A member that stands at the same line as those ahead has left out the calls between, and may stay.
            if certain or (missed and each.place not in current_places and not each.is_back_in_step):
                late[rank] = certain[0] if certain else missed[0][0]
        purposes = {each.purpose: rank for rank, each in arrivals.items()}
        return {"number": number, "late": late, "problem": self._different_calls(purposes)}

    def _heed_notices(self) -> None:
        """Raises if a member gave up this very call. Doubtful notices wait for the host's verdict."""
        for index, notice in enumerate(self._own.notices()):
            if self._is_about_this_call(index, notice) and self._own.is_of_this_job(index):
                raise self._call_off(index)

    def _is_about_this_call(self, index: int, notice: Notice) -> bool:
        call = self._call
        if not notice.may_be(call.purpose, self.name, self._number) or notice.failure.rank not in self.ranks:
            return False
        if self._own.has_been_at(notice.place):
            return notice.place == call.place
        # Its writer came by another line. One that fails in capture may do so before this rank has begun.
        is_level = (notice.place.epoch, notice.turn) == (call.place.epoch, call.turn)
        is_now = index >= call.earlier_notices or (is_level and notice.number_elsewhere is not None)
        if not is_now or notice.number_in(self.name) != self._number:
            return False
        if notice.number_elsewhere is None:
            return True
        # Or it failed in a model of its own, and comes to this call next.
        doubted_for = time.monotonic() - self._doubted_since.setdefault(index, time.monotonic())
        has_waited = doubted_for > min(_DOUBT_SECONDS, self._seconds / 2)
        return has_waited and not self._own.has_gone_on_to(notice, call.place)

    def _call_off(self, index: int) -> Exception:
        notice = self._own.notices()[index]
        self.is_called_off = True
        self._own.was_late_in[self.name] = self._call.place.epoch
        self._own.catch_up(self.name, notice.number_in(self.name) or self._number)
        return notice.failure.as_error(self.ranks)

    def _take_step(self, subject: str, message: Any, combine: Combine, go_on: Callable[[], bool]) -> Waiting[Any]:
        """The answer; or the ``Failure`` with which a member left; or None once ``go_on`` says no."""
        self._store.set(self._key(self._step, self._own.rank), json.dumps([subject, message]))
        while True:
            # In this order, a member that did its part and then failed does not hide the answer.
            has_failed = self._store.check([self._key("failure")])
            if self._is_host and self._store.check(keys := [self._key(self._step, rank) for rank in self.ranks]):
                self._answer([json.loads(text) for text in self._store.multi_get(keys)], combine)
            if self._store.check([self._key(self._step)]):
                answer = json.loads(self._store.get(self._key(self._step)))
                self._store.delete_key(self._key(self._step, self._own.rank))
                self._step += 1
                return answer
            if has_failed:
                return Failure(**json.loads(self._store.get(self._key("failure"))))
            if not go_on():
                return None
            yield

    def _answer(self, sent: list[Any], combine: Combine) -> None:
        subjects = {f"the step {subject!r}": rank for rank, (subject, _) in zip(self.ranks, sent, strict=True)}
        if problem := self._different_calls(subjects):
            raise CollectiveError(problem)
        self._store.set(self._key(self._step), json.dumps(combine([message for _, message in sent])))
        self._store.delete_key(self._key(self._step - 1))

    def _different_calls(self, rank_in: dict[str, int]) -> str | None:
        if len(rank_in) == 1:
            return None
        where = ", ".join(f"rank {rank} is in {what}" for what, rank in rank_in.items())
        return f"the ranks of group {list(self.ranks)} make different calls, or have different options: {where}"

    def _without_repeats(self, messages: list[Any]) -> list[Any]:
        senders = defaultdict(list)
        for rank, message in zip(self.ranks, messages, strict=True):
            senders[json.dumps(message)].append(rank)
        *others, (common, _) = sorted(senders.items(), key=lambda item: len(item[1]))
        return [json.loads(common), [[json.loads(text), ranks] for text, ranks in others]]

    def _missing(self) -> list[int]:
        """Until the host has come, no one can tell who else has."""
        missing = [rank for rank in self.ranks if self.room and not self._store.check([self._key(self._step, rank)])]
        return missing or [self.ranks[0]]

    def _timeout(self, ranks: list[int], what: str = "did not arrive at") -> TimeoutError:
        return TimeoutError(
            f"rank {', '.join(map(str, ranks))} of group {list(self.ranks)} {what} {self._call.purpose} "
            f"within {self._seconds:g} s; {self._advice}"
        )

    def _key(self, *parts: object) -> str:
        return "/".join(["trt_collectives", self.room, *map(str, parts)])
