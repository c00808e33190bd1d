"""What a module's groups found out when it connected. csrc/core/self_test.cpp runs the tests."""

from __future__ import annotations

import dataclasses
import math

from trt_collectives import options
from trt_collectives.distributed.launch import ranks_on_this_gpu
from trt_collectives.ops.groups import Ranks
from trt_collectives.runtime.core import cpp


@dataclasses.dataclass(frozen=True)
class Timing:
    """Of one sum and its epilogue on the slowest rank, in microseconds; None where the mailboxes have no room."""

    bytes: int
    one_shot: float | None
    two_shot: float | None
    nccl: float


@dataclasses.dataclass(frozen=True)
class SelfTest:
    """The same on all ranks of the group, but for ``blocks``."""

    # In this job.
    ranks: Ranks
    # Why its collectives run as plain NCCL, whatever their strategy; empty if they do not.
    fallback: str = ""
    # The rest is of the fused kernel. The sizes up to which sums take one shot and two; None without the kernel.
    rule: tuple[int, int] | None = None
    # "measured", "fixed" or "given".
    rule_source: str | None = None
    timings: tuple[Timing, ...] = ()
    # The largest grid.
    blocks: int | None = None
    seconds: float | None = None


def of_mailboxes(reservation: int, slot: int, size: int, ranks: Ranks) -> SelfTest:
    """Collective, once all members have opened them."""
    choice = options.with_defaults({}).fused_all_reduce_rule
    cpp.choose_rule(reservation, choice if isinstance(choice, str) else ",".join(map(str, choice)))
    verdict = cpp.test_mailboxes(reservation, slot, size, ranks_on_this_gpu())
    if verdict.failure:
        return SelfTest(ranks, verdict.failure)
    timings = tuple(Timing(t.bytes, _finite(t.one_shot), _finite(t.two_shot), t.nccl) for t in verdict.timings)
    # The time may have run out before the first size.
    source = "measured" if timings else "fixed" if isinstance(choice, str) else "given"
    return SelfTest(ranks, "", verdict.rule, source, timings, verdict.blocks, verdict.seconds)


def _finite(time: float) -> float | None:
    return time if math.isfinite(time) else None
