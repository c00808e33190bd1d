"""Exchanges small messages among the members of groups, through the c10d store.

The store works on every backend, involves no rank outside a group, and can tell who is missing.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from trt_collectives import torch_internals
from trt_collectives.errors import CollectiveError, ScheduleMismatch
from trt_collectives.ops.groups import Ranks

# How long rank 0 lingers for its peers to read the last messages, since its exit takes the store with it.
_LINGER_SECONDS = 5.0


class Rendezvous:
    """One meeting of each of some groups. If a rank leaves it with an exception, its peers raise too."""

    def __init__(self, groups: Iterable[Ranks], timeout: timedelta, purpose: str) -> None:
        self.groups = sorted(set(groups))
        self._timeout, self._purpose = timeout, purpose
        self._store, self._rank = torch_internals.default_store(), dist.get_rank()
        self._steps: list[str] = []
        self._prefixes = {}
        for ranks in self.groups:
            group = f"trt_collectives/{','.join(map(str, ranks))}"
            self._prefixes[ranks] = f"{group}/{self._store.add(f'{group}/meetings/{self._rank}', 1)}"

    def exchange(self, step: str, messages: Mapping[Ranks, Any]) -> dict[Ranks, dict[int, Any]]:
        """Sends each group its message, None by default, and returns every member's by global rank."""
        return dict(self.exchange_as_completed(step, messages))

    def exchange_as_completed(self, step: str, messages: Mapping[Ranks, Any]) -> Iterator[tuple[Ranks, dict[int, Any]]]:
        step = f"{len(self._steps)}-{step}"
        self._steps.append(step)
        for ranks in self.groups:
            self._store.set(self._key(ranks, step, self._rank), json.dumps(messages.get(ranks)))

        waiting = {ranks: [self._key(ranks, step, rank) for rank in ranks] for ranks in self.groups}
        for _ in _polls(self._timeout.total_seconds()):
            for ranks, keys in list(waiting.items()):
                # In this order, a peer that sent its message and then failed does not hide that message.
                has_failed = self._store.check([self._key(ranks, "failure")])
                if self._store.check(keys):
                    del waiting[ranks]
                    yield ranks, dict(zip(ranks, map(json.loads, self._store.multi_get(keys)), strict=True))
                elif has_failed:
                    raise self._peers_failure(ranks)
            if not waiting:
                return

        ranks, keys = next(iter(waiting.items()))
        missing = [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]
        raise TimeoutError(
            f"rank {', '.join(map(str, missing))} of group {list(ranks)} did not arrive at {self._purpose} "
            f"within {self._timeout.total_seconds():g} s; every member of a group must make the same calls"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        # The store may be gone with a failed rank 0, and that is no reason to hide the first error.
        with contextlib.suppress(dist.DistError):
            for ranks in self.groups:
                if error is not None:
                    failure = json.dumps([self._rank, type(error).__name__, str(error)])
                    self._store.compare_set(self._key(ranks, "failure"), "", failure)
                if self._store.add(self._key(ranks, "left"), 1) == len(ranks):
                    self._clean_up(ranks)
            if self._rank == 0 and kind is not TimeoutError:
                for _poll in _polls(_LINGER_SECONDS):
                    if not any(self._store.check([self._key(ranks, "left")]) for ranks in self.groups):
                        break

    def _key(self, ranks: Ranks, *parts: object) -> str:
        return "/".join([self._prefixes[ranks], *map(str, parts)])

    def _peers_failure(self, ranks: Ranks) -> Exception:
        rank, kind, message = json.loads(self._store.get(self._key(ranks, "failure")))
        if kind == ScheduleMismatch.__name__:
            return ScheduleMismatch(message)
        error = TimeoutError if kind == TimeoutError.__name__ else CollectiveError
        return error(f"rank {rank} of group {list(ranks)} failed in {self._purpose}: {message}")

    def _clean_up(self, ranks: Ranks) -> None:
        for step in self._steps:
            for rank in ranks:
                self._store.delete_key(self._key(ranks, step, rank))
        self._store.delete_key(self._key(ranks, "failure"))
        self._store.delete_key(self._key(ranks, "left"))


def _polls(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 1e-4
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        yield
