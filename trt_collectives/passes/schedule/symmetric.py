"""Stages small sums through a symmetric window, where NCCL uses its low-latency kernels.

With dynamic shapes the core applies the size rule again on each call, so one engine can use the
window while decoding and plain NCCL for a long prompt.
"""

from __future__ import annotations

from torch import fx

from trt_collectives.graph.meta import STRATEGY_REASON
from trt_collectives.graph.sites import Site, issued
from trt_collectives.ops.kinds import ALL_REDUCE, REDUCE_SCATTER
from trt_collectives.passes.context import Context
from trt_collectives.passes.schedule.staging import SUMMABLE_DTYPES, obstacle_to_staging
from trt_collectives.passes.schedule.strategies import switch_strategy


def symmetric(module: fx.GraphModule, context: Context) -> None:
    reductions = [
        site
        for site in issued(module.graph)
        if site.call.kind in (ALL_REDUCE, REDUCE_SCATTER) and site.call.strategy in ("direct", "symmetric")
    ]
    obstacles = {site: _obstacle(site, context) for site in reductions}
    for site, obstacle in obstacles.items():
        if site.call.phase == "whole":
            site.node.meta[STRATEGY_REASON] = f"no window: {obstacle or 'another rank does not propose one'}"
    because = "it is small enough to be bound by latency"
    switch_strategy(module.graph, context, "symmetric", obstacles, to="a symmetric window", because=because)


def _obstacle(site: Site, context: Context) -> str | None:
    if reason := obstacle_to_staging(site, context):
        return reason
    if site.call.reduction != "sum" or any(tensor.dtype not in SUMMABLE_DTYPES for tensor in site.tensors() or ()):
        return "only sums of float32, float16 and bfloat16 have symmetric kernels"
    if len(site.inputs) > 1 and not context.target.windows_for_buckets:
        return "it has several tensors, and NCCL gives no symmetric kernels to grouped calls"
    if site.call.phase != "whole":
        return "compute already hides it"
    if site.byte_bounds()[0] > context.options.symmetric_max_bytes:
        return "it exceeds symmetric_max_bytes"
    return None if context.target.has_windows(site.call.group.ranks) else "the group has no symmetric memory"
