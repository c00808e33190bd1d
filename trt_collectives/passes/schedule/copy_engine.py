"""Moves large gathers and scatters to the copy engines, which take no SMs from the compute beside them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import fx

from trt_collectives.graph import cost
from trt_collectives.graph.meta import OVERLAPS, STRATEGY_REASON
from trt_collectives.graph.sites import Site, is_site, issued, waits_by_start
from trt_collectives.ops.groups import Ranks, copy_engines_can_hang
from trt_collectives.ops.kinds import ALL_GATHER, REDUCE_SCATTER
from trt_collectives.passes.context import Context
from trt_collectives.passes.schedule.staging import SUMMABLE_DTYPES, obstacle_to_staging, staged_bytes
from trt_collectives.passes.schedule.strategies import switch_strategy

# The copy engines are slower than NCCL's kernels, which only pays if this much of the transfer is hidden.
MIN_HIDDEN_SHARE = 0.5


@dataclass
class _Surroundings:
    """What goes on while a collective is in flight."""

    compute_seconds: float = 0.0
    groups: set[Ranks] = field(default_factory=set)


def copy_engine(module: fx.GraphModule, context: Context) -> None:
    surroundings = _survey(module.graph)
    movable = [site for site in issued(module.graph) if site.call.kind in (ALL_GATHER, REDUCE_SCATTER)]
    obstacles = {site: _obstacle(site, surroundings[site.node], context) for site in movable}
    for site, obstacle in obstacles.items():
        site.node.meta[STRATEGY_REASON] = f"no copy engines: {obstacle or 'another rank does not propose them'}"
    because = "it is large, and leaves the SMs to compute"
    switch_strategy(module.graph, context, "copy_engine", obstacles, to="the copy engines", because=because)


def _survey(graph: fx.Graph) -> dict[fx.Node, _Surroundings]:
    starts = {wait.node: start for start, wait in waits_by_start(graph).items()}
    surroundings: dict[fx.Node, _Surroundings] = {}
    in_flight: dict[fx.Node, Ranks] = {}
    for node in graph.nodes:
        if node in starts:
            del in_flight[starts[node]]
        elif is_site(node):
            call = Site.of(node).call
            surroundings[node] = _Surroundings(groups=set(in_flight.values()))
            for start in in_flight:
                surroundings[start].groups.add(call.group.ranks)
            if call.phase == "start":
                in_flight[node] = call.group.ranks
        elif node.meta.get(OVERLAPS):
            for start in in_flight:
                surroundings[start].compute_seconds += cost.compute_seconds(node)
    return surroundings


def _obstacle(site: Site, surroundings: _Surroundings, context: Context) -> str | None:
    call, options = site.call, context.options
    if reason := obstacle_to_staging(site, context):
        return reason
    dtypes = {tensor.dtype for tensor in site.tensors() or ()}
    if call.kind.reduces and (call.reduction not in ("sum", "avg") or not dtypes.issubset(SUMMABLE_DTYPES)):
        return "only sums and averages of float32, float16 and bfloat16 are supported"
    if staged_bytes(site) is None:
        return "its size has no bound"
    smallest, _ = site.byte_bounds()
    if smallest // (call.group.size if call.kind.splits_input else 1) < options.copy_engine_min_bytes:
        return "it can be smaller than copy_engine_min_bytes"
    needed = max(cost.NEGLIGIBLE_SECONDS, MIN_HIDDEN_SHARE * cost.link_seconds(site))
    if options.copy_engine_needs_overlap and surroundings.compute_seconds < needed:
        return "too little compute overlaps it"
    if surroundings.groups - {call.group.ranks}:
        return "another group's collective is in flight"
    if copy_engines_can_hang(call.group.size, context.target.nccl_version or torch.cuda.nccl.version()):
        return "this NCCL can hang with two ranks"
    return None if context.target.has_windows(call.group.ranks) else "the group has no symmetric memory"
