"""What a module's groups found out when it connected. csrc/core/self_test.cpp runs the tests."""

import dataclasses
import math
from collections.abc import Mapping

import torch.distributed as dist

from trt_collectives import options
from trt_collectives.distributed.launch import ranks_on_this_gpu
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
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


def open_mailboxes(
    rendezvous: Rendezvous, reservation: int, windows: Mapping[Ranks, tuple[int, int]]
) -> dict[Ranks, SelfTest]:
    """``windows`` has each group's slot and its size."""
    opened = {ranks: _why_not_opened(reservation, slot) for ranks, (slot, _) in windows.items()}
    # After this step every member is here, so that no self-test waits for a rank that has raised.
    replies = rendezvous.all_gather("mailboxes", opened)
    tests: dict[Ranks, SelfTest] = {}
    errors = []
    # In one order on all ranks, and to the end even after an error, since each test waits for its group.
    for ranks, (slot, size) in sorted(windows.items()):
        tests[ranks] = SelfTest(ranks, next(filter(None, replies[ranks].values()), ""))
        try:
            if not tests[ranks].fallback:
                tests[ranks] = _test(reservation, slot, size, ranks)
        except CollectiveError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return tests


def _why_not_opened(reservation: int, slot: int) -> str:
    try:
        return "" if cpp.open_mailboxes(reservation, slot) else "it has too many ranks for the fused kernel"
    except CollectiveError as error:
        return f"rank {dist.get_rank()} could not prepare the fused kernel: {error}"


def _test(reservation: int, slot: int, size: int, ranks: Ranks) -> SelfTest:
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
