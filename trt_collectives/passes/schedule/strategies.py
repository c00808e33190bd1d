"""Switches collectives to a strategy, where their whole group proposes it."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from trt_collectives.graph.meta import STRATEGY_REASON
from trt_collectives.graph.sites import Site
from trt_collectives.passes.context import Context


def switch_strategy(
    graph: fx.Graph, context: Context, strategy: str, obstacles: Mapping[Site, str | None], *, to: str, because: str
) -> None:
    """Proposes the sites that have no obstacle. ``to`` names the strategy in the log, ``because`` is for the report."""
    for site, obstacle in obstacles.items():
        if obstacle is not None:
            context.skip(site.node, obstacle)
    candidates = [site for site, obstacle in obstacles.items() if obstacle is None]
    for site in context.agreed(strategy, graph, candidates, lambda site: [site]):
        site.node.meta[STRATEGY_REASON] = because
        if site.call.strategy == "direct":
            site.update(strategy=strategy)
            context.changed(f"switched to {to}")
