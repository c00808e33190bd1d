"""Stages small sums through a symmetric window, where NCCL uses its low-latency kernels.

With dynamic shapes the core applies the size rule again on each call, so one engine can use the
window while decoding and plain NCCL for a long prompt.
"""

from __future__ import annotations

from torch import fx

from trt_collectives.passes.context import Context
from trt_collectives.passes.sites import STRATEGY_REASON, Site, issued
from trt_collectives.passes.staging import SUMMABLE_DTYPES, obstacle_to_staging


def symmetric(module: fx.GraphModule, context: Context) -> None:
    candidates = []
    for site in issued(module.graph):
        if not site.call.kind.reduces or site.call.strategy == "copy_engine":
            continue
        reason = _obstacle(site, context)
        if reason is None:
            candidates.append(site)
        else:
            context.skip(site.node, reason)
        if site.call.phase == "whole":
            site.node.meta[STRATEGY_REASON] = f"no window: {reason or 'another rank does not propose one'}"
    for site in context.agreed(module.graph, candidates, lambda site: [site]):
        site.node.meta[STRATEGY_REASON] = "it is small enough to be bound by latency"
        if site.call.strategy == "direct":
            site.update(strategy="symmetric")
            context.changed("switched to a symmetric window")


def _obstacle(site: Site, context: Context) -> str | None:
    if reason := obstacle_to_staging(site, context):
        return reason
    if site.call.reduction != "sum" or any(tensor.dtype not in SUMMABLE_DTYPES for tensor in site.tensors() or ()):
        return "only sums of float32, float16 and bfloat16 have symmetric kernels"
    if site.call.phase != "whole":
        return "compute already hides it"
    if site.byte_bounds()[0] > context.options.symmetric_max_bytes:
        return "it exceeds symmetric_max_bytes"
    return None if context.target.has_windows(site.call.group.ranks) else "the group has no symmetric memory"
