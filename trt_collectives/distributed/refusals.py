"""Keeps a rank that refused a call from pairing its next one with a peer's earlier one.

A rank that refuses a call leaves a record in the store. Before its next call on the group, it waits for the same record
from each peer. Calls that follow no refusal only count.
"""

import contextlib
import json
import time
from collections.abc import Mapping
from datetime import timedelta

import torch.distributed as dist

from trt_collectives.distributed.aborts import abort_log
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks

_POLL_SECONDS = 0.005
_GAVE_UP = "gave up"


class Refusals:
    """Those of one group, from its connection on. ``name`` is the same on all members, and used for nothing else."""

    def __init__(self, ranks: Ranks, name: str) -> None:
        # The group's collectives in the calls that were not refused.
        self.completed = 0
        # Counts this rank's refusals. The next call may go ahead at once if all are settled.
        self.posted = self.settled = 0
        self._ranks, self._name, self._log = ranks, name, abort_log()
        self._problem: str | None = None

    def post(self, collectives: int, launches: int | None) -> None:
        """``collectives`` is what the refused call has on the group. ``launches`` shows how far it came."""
        if self._problem is None:
            self.posted += 1
            self._write(self.posted, json.dumps([self.completed, collectives, launches]))

    def compare_earlier(self, counts: Mapping[int, int]) -> None:
        """``counts`` has the number of calls that each member refused before the group was connected."""
        if len(set(counts.values())) > 1:
            most, fewest = max(counts, key=counts.__getitem__), min(counts, key=counts.__getitem__)
            self._problem = f"before it was connected, rank {most} refused a call and rank {fewest} did not"
            self.posted += 1

    def settle(self, timeout: timedelta) -> None:
        """Raises unless all members have refused the same calls."""
        while self._problem is None and self.settled < self.posted:
            if (difference := self._compare(self.settled + 1, timeout)) is None:
                self.settled += 1
            else:
                self._problem = f"this rank refused a call, {difference}"
        if self._problem is not None:
            raise CollectiveError(
                f"the ranks of group {list(self._ranks)} are out of step: {self._problem}. "
                "Its next collective would pair with another request's; call disconnect() and connect() on every rank"
            )

    def _compare(self, number: int, timeout: timedelta) -> str | None:
        store, keys = self._log.find_store(), [self._key(number, rank) for rank in self._ranks]
        deadline = time.monotonic() + timeout.total_seconds()
        while not store.check(keys):
            if time.monotonic() > deadline:
                # So that a peer which refuses later does not go ahead alone.
                self._write(number, _GAVE_UP)
                missing = [rank for rank, key in zip(self._ranks, keys, strict=True) if not store.check([key])]
                return f"and rank {', '.join(map(str, missing))} did not within {timeout.total_seconds():g} s"
            time.sleep(_POLL_SECONDS)
        records = dict(zip(self._ranks, store.multi_get(keys), strict=True))
        if store.add(self._key(number, "read"), 1) == len(keys):
            for key in (*keys, self._key(number, "read")):
                store.delete_key(key)
        for rank, record in records.items():
            if record == _GAVE_UP.encode():
                return f"but rank {rank} had stopped waiting to hear of it"
            if record != records[self._log.rank]:
                return f"and rank {rank} refused another one, or failed at another point of it"
        return None

    def _write(self, number: int, record: str) -> None:
        # A store that is gone is no reason to hide why the call was refused. The next call will find it so.
        with contextlib.suppress(dist.DistError, CollectiveError):
            self._log.find_store().set(self._key(number, self._log.rank), record)

    def _key(self, number: int, part: object) -> str:
        return f"trt_collectives/refusals/{self._name}/{number}/{part}"
