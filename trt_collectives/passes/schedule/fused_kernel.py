"""Runs sums in our own kernel over peer memory, which also applies their epilogues.

The core applies the size rule on each call: one-shot, two-shot, or NCCL above ``fused_all_reduce_max_bytes``. So with
dynamic shapes one engine uses the kernel while decoding, and NCCL for a long prompt.
"""

from __future__ import annotations

from torch import fx

from trt_collectives.graph.meta import STRATEGY_REASON
from trt_collectives.graph.sites import Site, issued
from trt_collectives.ops.kinds import ALL_REDUCE
from trt_collectives.passes.context import Context
from trt_collectives.passes.schedule.staging import SUMMABLE_DTYPES, obstacle_to_staging
from trt_collectives.passes.schedule.strategies import switch_strategy

# As kMaxFusedRanks in csrc/kernels/all_reduce.h.
_MAX_RANKS = 8


def fused_kernel(module: fx.GraphModule, context: Context) -> None:
    obstacles = {site: _obstacle(site, context) for site in issued(module.graph) if site.call.kind is ALL_REDUCE}
    for site, obstacle in obstacles.items():
        site.node.meta[STRATEGY_REASON] = f"no fused kernel: {obstacle or 'another rank does not propose it'}"
    because = "one launch sums it over peer memory, up to fused_all_reduce_max_bytes"
    switch_strategy(module.graph, context, "fused", obstacles, to="the fused kernel", because=because)


def obstacle_to_fusing(site: Site) -> str | None:
    """Why a collective can have neither the kernel nor an epilogue, if so."""
    call, tensors = site.call, site.tensors()
    if call.kind is not ALL_REDUCE or call.reduction != "sum":
        return "it is not an all-reduce that sums"
    if call.phase != "whole":
        return "compute already hides it"
    if tensors is None:
        return "its shapes are not recorded"
    if len(tensors) > 1:
        return "it has several tensors; bucket_bytes=0 keeps independent sums apart"
    return None if tensors[0].dtype in SUMMABLE_DTYPES else "it is not float32, float16 or bfloat16"


def is_too_large(site: Site, context: Context) -> bool:
    """For the kernel, on every call."""
    return site.byte_bounds()[0] > context.options.fused_all_reduce_max_bytes


def _obstacle(site: Site, context: Context) -> str | None:
    if reason := obstacle_to_fusing(site) or obstacle_to_staging(site, context):
        return reason
    if site.call.group.size > _MAX_RANKS:
        return f"its group has more than {_MAX_RANKS} ranks"
    if is_too_large(site, context):
        return "it exceeds fused_all_reduce_max_bytes"
    return None if context.target.has_windows(site.call.group.ranks) else "the group has no symmetric memory"
