"""The protocol by which the ranks that share a model begin each request together, or not at all.

Requests are numbered. Each has a log in the store, to which a rank appends its arrival or its failure. The request runs
if all ranks have arrived before any has failed. All read the same log, so they decide alike, and a rank that fails
waits for no one. That takes two calls of the store, where a rendezvous would add milliseconds to each first token.
"""

import dataclasses
import functools
import itertools
import json
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from typing import Any, NoReturn

from trt_collectives.distributed.aborts import Failure, abort_log
from trt_collectives.distributed.components import flood
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.distributed.shield import Shield
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations.torch.distributed import TCPStore, default_store, is_in_a_file
from trt_collectives.ops.groups import Ranks

FOLLOW, RELEASE = "follow", "release"
_LONGEST_POLL_SECONDS = 0.002
_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A rank's arrival at a request, or its failure."""

    rank: int
    is_first: bool
    # The user's call. A rank in ``follow`` takes the first rank's.
    purpose: str
    # What all ranks must ask for alike, by the name that an error gives it; and what may differ.
    terms: Mapping[str, Any]
    preferences: Mapping[str, Any]
    failure: Failure | None = None

    @staticmethod
    def from_json(text: bytes) -> "Entry":
        plain = json.loads(text)
        return Entry(**plain | {"failure": plain["failure"] and Failure(*plain["failure"])})


class Team:
    """All ranks that a model's groups join, and their logs. Making one is collective."""

    def __init__(self, groups: Collection[Ranks], is_first: bool, timeout: timedelta) -> None:
        # A file store grows with each write, and a server writes for ever. So on one host the first rank hosts one.
        served = _served_on_loopback() if is_first and is_in_a_file(default_store()) else None
        # The id is random, so that nothing that a dead job left can be taken for a request.
        offer = [uuid.uuid4().hex[:16], socket.gethostname(), served and served.port]
        with Rendezvous(groups, timeout, "a model's first request") as rendezvous:
            offers = flood(rendezvous, rendezvous.groups, "team", offer)
            ids, hosts, ports = zip(*offers.values(), strict=True)
            self._find_store = abort_log().find_store
            if len(set(hosts)) == 1 and any(ports):
                own = served or TCPStore(_LOOPBACK, next(filter(None, ports)))
                self._find_store = lambda: own
            rendezvous.all_reduce("has a store", True, all)
        self.ranks, self.rank, self.is_first, self._name = tuple(offers), rendezvous.rank, is_first, ids[0]
        self._next = self._oldest = 0
        self._lock = threading.Lock()

    def take_number(self) -> int:
        # A server's second thread takes one too, for the request that it is refused.
        with self._lock:
            self._next += 1
            return self._next - 1

    def append(self, number: int, entry: Entry) -> None:
        self._find_store().append(self._key(number), json.dumps(vars(entry)) + "\n")  # type: ignore[attr-defined]

    def read(self, number: int) -> list[Entry]:
        return list(map(Entry.from_json, self._find_store().get(self._key(number)).splitlines()))

    def forget_before(self, number: int) -> None:
        """Once all ranks have arrived at that request."""
        for older in range(self._oldest, number) if self.is_first else ():
            self._find_store().delete_key(self._key(older))
        self._oldest = number

    def await_first(self) -> Entry | None:
        """The first rank's arrival at its next request, however long that takes. None once it has released the rest."""
        polls = _polls()
        while True:
            log = self.read(self._next) if self._find_store().check([self._key(self._next)]) else []
            first = next((entry for entry in log if entry.is_first), None)
            if first is not None and first.purpose == RELEASE and first.failure is None:
                # Nothing is read after this, since the store may end with the first rank.
                self.append(self.take_number(), Entry(self.rank, False, FOLLOW, {}, {}))
                return None
            if any(entry.failure for entry in log):
                self.take_number()
            elif first is not None:
                return first
            else:
                next(polls)

    def _key(self, number: int) -> str:
        return f"trt_collectives/requests/{self._name}/{number}"


class Request(Shield):
    """One rank's part in one request, to be used inside ``held``. Without a team the rank is alone.

    After ``open``, the ranks must tell each other by their collectives whether any ``has_failed``. If so, all stop at
    the same one, and call ``abandon``.
    """

    def __init__(self, team: Team | None, purpose: str, timeout: timedelta, *, can_follow: bool = True) -> None:
        super().__init__()
        self._team, self._timeout = team, timeout
        self._or_follow = ", or have all but the first call follow" * can_follow
        self._entry = Entry(team.rank if team else 0, team is None or team.is_first, purpose, {}, {})
        self._number, self._has_posted_failure = -1, False
        # Whether the error that this request raises has ended it on all ranks, which are thus still in step.
        self.is_abandoned = False

    def open(self, terms: Mapping[str, Any], preferences: Mapping[str, Any]) -> list[Entry]:
        """Returns the arrivals of all ranks. Raises on all if one has failed, is late, or asks for something else."""
        self._entry = dataclasses.replace(self._entry, terms=json.loads(json.dumps(terms)), preferences=preferences)
        if (team := self._team) is None:
            return [self._entry] if self.error is None else self.abandon()
        while len(arrivals := _arrivals(log := self._gather(team))) < len(team.ranks):
            if not self._was_left_out(log):
                self.abandon()
        team.forget_before(self._number)
        if difference := _difference(arrivals, self._or_follow):
            self.is_abandoned = True
            raise CollectiveError(difference)
        return arrivals

    def has_failed(self) -> bool:
        """Whether this rank has. By then its peers can read why."""
        if self.error is None:
            return False
        if self._team is not None and not self._has_posted_failure:
            self._post(self._team)
        return True

    def abandon(self) -> NoReturn:
        """Raises this rank's error, or else that of the first peer to fail."""
        self.is_abandoned = True
        if self.error is not None:
            raise self.error
        assert self._team is not None
        failure = next(entry.failure for entry in self._team.read(self._number) if entry.failure)
        raise failure.as_error(self._team.ranks)

    def _gather(self, team: Team) -> list[Entry]:
        """Arrives at the next request, and returns its log once that decides it."""
        self._number, seconds = team.take_number(), self._timeout.total_seconds()
        deadline, log, polls = time.monotonic() + seconds, self._post(team), _polls()
        while len(log) < len(team.ranks) and not any(entry.failure for entry in log):
            if time.monotonic() > deadline and self.error is None:
                absent = sorted(set(team.ranks) - {entry.rank for entry in log})
                self.error = TimeoutError(
                    f"rank {', '.join(map(str, absent))} of group {list(team.ranks)} did not arrive at "
                    f"{self._entry.purpose} within {seconds:g} s; every rank must make that call{self._or_follow}"
                )
            next(polls)
            log = team.read(self._number) if self.error is None else self._post(team)
        return log

    def _post(self, team: Team) -> list[Entry]:
        entry = self._entry
        if self.error is not None:
            entry = dataclasses.replace(entry, failure=Failure.of(entry.rank, entry.purpose, self.error))
            self._has_posted_failure = True
        team.append(self._number, entry)
        return team.read(self._number)

    def _was_left_out(self, log: list[Entry]) -> bool:
        """Whether the peers gave up waiting for another request than this one, so that this one is their next."""
        arrived, failed = {entry.rank for entry in _arrivals(log)}, next(entry for entry in log if entry.failure)
        came_after = self.error is None and failed.rank in arrived and self._entry.rank not in arrived
        return came_after and _difference([failed, self._entry]) is not None


@functools.cache
def _served_on_loopback() -> TCPStore:
    """It outlives each model and connection, since a peer may have yet to read why their last request failed."""
    # Given only an address, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _arrivals(log: list[Entry]) -> list[Entry]:
    return list(itertools.takewhile(lambda entry: entry.failure is None, log))


def _difference(arrivals: list[Entry], or_follow: str = "") -> str | None:
    callers = sorted((entry for entry in arrivals if entry.purpose != FOLLOW), key=lambda entry: entry.rank)
    for one, other in itertools.pairwise(callers):
        if one.purpose != other.purpose:
            return f"rank {one.rank} is in {one.purpose}, but rank {other.rank} is in {other.purpose}"
        if name := next((name for name in one.terms if one.terms[name] != other.terms[name]), None):
            return (
                f"ranks {one.rank} and {other.rank} called {one.purpose} with different {name}; give every rank the "
                f"same request{or_follow}. If one has skipped a request, disconnect and connect on all"
            )
    return None


def _polls() -> Iterator[None]:
    began = time.monotonic()
    while True:
        yield
        time.sleep(min((time.monotonic() - began) / 4, _LONGEST_POLL_SECONDS))
