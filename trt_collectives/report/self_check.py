"""Reports the self-tests that a connected module's fast paths ran on this machine."""

from collections.abc import Iterator, Sequence

import torch

from trt_collectives.runtime import connection
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.runtime.self_check import SelfTest


def self_tests_of(module: torch.nn.Module) -> Sequence[SelfTest]:
    """A self-test for each group with a strategy other than ``direct``; none unless the module is connected."""
    guard = vars(module).get("forward")
    attachment = guard.attachment if isinstance(guard, CallGuard) else None
    return attachment.lease.self_tests if attachment and attachment.connection is connection.current() else ()


def describe(test: SelfTest) -> Iterator[str]:
    group = f"Group {list(test.ranks)}"
    if test.fallback:
        yield f"{group} falls back to plain NCCL: {test.fallback}"
    elif test.rule is None:
        yield f"{group} has its windows."
    else:
        yield f"{group}: the fused kernel passed its self-test, with up to {test.blocks} blocks."
        yield f"The {test.rule_source} rule: {_routes(*test.rule)}."
        yield f"To pin it: fused_all_reduce_rule={test.rule}"
    if test.timings:
        yield f"{'bytes':>12}{'one-shot':>10}{'two-shot':>10}{'NCCL':>10}  (microseconds, with an epilogue)"
    for timing in test.timings:
        times = ("-" if time is None else f"{time:.1f}" for time in (timing.one_shot, timing.two_shot, timing.nccl))
        yield f"{timing.bytes:>12,}" + "".join(f"{time:>10}" for time in times)


def _routes(one_shot_bytes: int, two_shot_bytes: int) -> str:
    routes = [f"one-shot up to {one_shot_bytes:,} bytes"] if one_shot_bytes else []
    routes += [f"two-shot up to {two_shot_bytes:,} bytes"] if two_shot_bytes > one_shot_bytes else []
    return ", ".join([*routes, "then NCCL"]) if routes else "NCCL at every size"
