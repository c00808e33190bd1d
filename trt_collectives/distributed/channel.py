"""One group's part of a rendezvous.

The group's first rank is its leader. It posts a random id for each rendezvous, so no key is ever used again. In each
step every member writes a message under that id, and the leader writes one answer. Nothing is an answer unless the
leader wrote it after this rank's message, so a dead job's keys pair with no one.

Whatever waits is a generator that yields while there is nothing to do, so that a rank can serve all its groups at once.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any, TypeVar

from trt_collectives.distributed.aborts import Abort, AbortLog, Failure, Status
from trt_collectives.distributed.fingerprint import fingerprint
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
# From every member's message, in the group's order, to the answer.
Combine = Callable[[list[Any]], Any]
# How long a peer has to show that the call which it aborted was not this one.
_DOUBT_SECONDS = 3.0


class Channel:
    def __init__(self, ranks: Ranks, log: AbortLog, timeout: timedelta, use: str | None = None) -> None:
        self._advice = "every member of a group must make the same calls" if use is None else f"it is needed for {use}"
        self.ranks = ranks
        # Once all have gathered, it is the same on all members and unique to this rendezvous.
        self.id = ""
        self.has_gathered = False
        # A peer's record of this very call, once this rank has raised its error.
        self.missed: Abort | None = None
        self._log, self._seconds, self._purpose = log, timeout.total_seconds(), log.status.call.purpose
        self._store, self._is_leader = log.find_store(), log.rank == ranks[0]
        self._id_key = f"trt_collectives/rendezvous/{fingerprint(ranks)}"
        self._step = 0
        self._doubted_since: dict[int, float] = {}

    def reduce(self, subject: str, message: Any, combine: Combine, *, patient: bool = False) -> Waiting[Any]:
        """Returns the leader's answer. ``patient`` waits beyond the timeout for members with a heartbeat."""
        if not self.has_gathered:
            yield from self._gather()
        # The first look at the heartbeats is at once, and each later one after another timeout.
        deadline, beats = 0.0 if patient else time.monotonic() + self._seconds, dict[int, bytes]()

        def keeps_waiting() -> bool:
            nonlocal deadline, beats
            if time.monotonic() > deadline:
                if not patient:
                    raise self._timeout(self._missing())
                # A leader that is itself waiting for a silent member says so. Members need only watch the leader.
                missing, earlier = self._missing() if self._is_leader else [self.ranks[0]], beats
                beats = {rank: self._log.last_beat(rank) for rank in missing}
                if silent := [rank for rank in missing if beats[rank] == earlier.get(rank)]:
                    raise self._timeout(silent, "gave no sign of life in")
                deadline = time.monotonic() + self._seconds
            return True

        return (yield from self._take_step(subject, message, combine, keeps_waiting))

    def all_gather(self, subject: str, message: Any) -> Waiting[dict[int, Any]]:
        """Every member's message, by global rank. Equal messages come back only once."""
        common, others = yield from self.reduce(subject, message, self._without_repeats)
        return dict.fromkeys(self.ranks, common) | {rank: other for other, ranks in others for rank in ranks}

    def leave(self, failure: Failure | None) -> None:
        """The last one to leave deletes the keys."""
        if not self.id:
            return
        if not self.has_gathered:
            # Of this and the leader's verdict, the first to be written holds for all.
            self._note(json.loads(self._store.compare_set(self._key(0), "", "null")))
        if failure is not None and self.has_gathered:
            self._store.compare_set(self._key("failure"), "", json.dumps(failure))
        if self._store.add(self._key("left"), 1) == len(self.ranks):
            for name in (self._step - 1, self._step, "failure", "left"):
                self._store.delete_key(self._key(name))

    def is_empty(self) -> bool:
        """After this rank has left: whether all that are known to have come have left too."""
        return not self.has_gathered or not self._store.check([self._key("left")])

    def _gather(self) -> Waiting[None]:
        """Finds a rendezvous at which all members are in the same call."""
        deadline, absent = time.monotonic() + self._seconds, [self.ranks[0]]

        def keeps_waiting() -> bool:
            self._raise_if_aborted()
            if time.monotonic() > deadline:
                raise self._timeout(self._missing() if self.id else absent)
            # The id may be that of a leader that has since died. A leader that lives answers first.
            return self._posted_id() in ("", self.id) or self._store.check([self._key(0)])

        while True:
            while not self._join():
                keeps_waiting()
                yield
            verdict = yield from self._take_step("arrival", self._log.status.to_plain(), self._judge, keeps_waiting)
            if self._note(verdict):
                break
            self._step = 0
            if verdict is None:
                # A member has given up, perhaps on those who had not come.
                absent = self._missing()
            self.leave(None)
            self.id = ""
            if verdict and (record := verdict["late"].get(str(self._log.rank))):
                self.missed = Abort.from_plain(record)
                raise self.missed.failure.as_error(self.ranks)
            keeps_waiting()
        if verdict["problem"]:
            raise CollectiveError(verdict["problem"])

    def _note(self, verdict: Any) -> bool:
        if verdict and not verdict["late"]:
            self.has_gathered = True
            self._log.note_gathered(self.ranks)
        return self.has_gathered

    def _join(self) -> bool:
        if self._is_leader:
            self._store.set(self._id_key, uuid.uuid4().hex[:16])
        self.id = self._posted_id()
        if self._store.check([self._key(0)]):
            self.id = ""
        return bool(self.id)

    def _posted_id(self) -> str:
        return self._store.get(self._id_key).decode() if self._store.check([self._id_key]) else ""

    def _judge(self, messages: list[Any]) -> dict[str, Any]:
        """The leader's verdict on the arrivals. Unlike the posted records, these are never stale."""
        # Before the answer is out, so that no one joins a rendezvous that has one.
        self._store.set(self._id_key, "")
        members = list(map(Status.from_plain, messages))
        ahead = [each for each in members if each.aborts]
        late = {own.rank: abort for own in members for x in ahead if (abort := own.missed(x, self.ranks))}
        return {"late": late, "problem": self._different_calls({each.call.purpose: each.rank for each in members})}

    def _raise_if_aborted(self) -> None:
        """So that this rank need not wait for the verdict, which may never come."""
        own = self._log.status
        for peer in self._log.posted():
            if peer.rank not in self.ranks or (abort := own.missed(peer, self.ranks)) is None:
                continue
            is_here = abort.line == own.call.line
            doubted_for = time.monotonic() - self._doubted_since.setdefault(peer.rank, time.monotonic())
            # After a timeout at another line, the peer may take any time to come to this one.
            is_urgent = is_here or abort.failure.kind != TimeoutError.__name__
            is_certain = is_here and not peer.is_in_barrier
            if is_certain or (is_urgent and doubted_for > min(_DOUBT_SECONDS, self._seconds / 2)):
                self.missed = abort
                raise abort.failure.as_error(self.ranks)

    def _take_step(self, subject: str, message: Any, combine: Combine, go_on: Callable[[], bool]) -> Waiting[Any]:
        """The answer, or None once ``go_on`` says no. Raises if a member has left with a failure."""
        self._store.set(self._key(self._step, self._log.rank), json.dumps([subject, message]))
        while True:
            # In this order, a member that did its part and then failed does not hide the answer.
            has_failed = self._store.check([self._key("failure")])
            if self._is_leader and self._store.check(keys := [self._key(self._step, rank) for rank in self.ranks]):
                self._answer([json.loads(text) for text in self._store.multi_get(keys)], combine)
            if self._store.check([self._key(self._step)]):
                answer = json.loads(self._store.get(self._key(self._step)))
                # A member that gave up has written this answer, and the leader may be about to read the messages.
                if answer is not None or self._step > 0:
                    self._store.delete_key(self._key(self._step, self._log.rank))
                self._step += 1
                return answer
            if has_failed:
                raise Failure(*json.loads(self._store.get(self._key("failure")))).as_error(self.ranks)
            if not go_on():
                return None
            yield

    def _answer(self, sent: list[Any], combine: Combine) -> None:
        subjects = {f"the step {subject!r}": rank for rank, (subject, _) in zip(self.ranks, sent, strict=True)}
        if problem := self._different_calls(subjects):
            raise CollectiveError(problem)
        answer = json.dumps(combine([message for _, message in sent]))
        if self._step == 0:
            self._store.compare_set(self._key(0), "", answer)
        else:
            self._store.set(self._key(self._step), answer)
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
        """If all have sent their messages, it is the leader's answer."""
        missing = [rank for rank in self.ranks if not self._store.check([self._key(self._step, rank)])]
        return missing or [self.ranks[0]]

    def _timeout(self, ranks: list[int], what: str = "did not arrive at") -> TimeoutError:
        return TimeoutError(
            f"rank {', '.join(map(str, ranks))} of group {list(self.ranks)} {what} {self._purpose} "
            f"within {self._seconds:g} s; {self._advice}"
        )

    def _key(self, *parts: object) -> str:
        return "/".join(["trt_collectives", self.id, *map(str, parts)])
