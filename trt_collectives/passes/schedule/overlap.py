"""Starts collectives early and waits late, so that compute hides them.

Before::

    [w1] = all_gather([shard1]);  y = mm(x, w1)
    [w2] = all_gather([shard2]);  z = mm(y, w2)

After::

    [w1] = all_gather([shard1])
    all_gather.start([shard2]);   y = mm(x, w1)
    [w2] = all_gather.wait(...);  z = mm(y, w2)

Collectives are issued in the same order as before, so peers cannot tell, and need not do likewise.
"""

import dataclasses

from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import OVERLAPS, PLACEMENT, STRATEGY_REASON
from trt_collectives.graph.sites import Site, holds_collectives, issued
from trt_collectives.passes.context import Context
from trt_collectives.passes.schedule.scheduler import Flight, Scheduler
from trt_collectives.passes.slots import staged_bytes, why_not_staged
from trt_collectives.passes.strategies import Fused

# Less compute than this share of the transfer is not worth the copies of a split.
MIN_HIDDEN_SHARE = 0.1


def overlap(module: fx.GraphModule, context: Context) -> None:
    reorder(module.graph, context, Scheduler)


def reorder(graph: fx.Graph, context: Context, scheduler: type[Scheduler]) -> None:
    collectives = issued(graph)
    if not collectives or any(site.call.phase == "start" for site in collectives):
        return
    if not queries.is_functional(graph):
        context.skip(graph.output_node(), "the graph writes in place")
        return
    if any(map(holds_collectives, graph.nodes)):
        context.skip(graph.output_node(), "the graph has collectives inside control flow")
        return

    sizes = {site.node: _size_if_splittable(site, context) for site in collectives}
    end = next(iter(queries.write_backs(graph)), graph.output_node())
    steps = scheduler(graph, collectives, sizes, end, context).run()
    flights = [step for step in steps if isinstance(step, Flight)]
    worthwhile = {flight for flight in flights if _is_worthwhile(flight, context)}
    if not worthwhile:
        return

    for step in steps:
        if isinstance(step, fx.Node):
            end.prepend(step)
        elif step in worthwhile:
            _split(step, end)
            context.changed("collectives overlapped")


def _size_if_splittable(site: Site, context: Context) -> int | None:
    if site.call.strategy == Fused.name or site.call.epilogue:
        context.skip(site.node, "it is fused")
        return None
    reason = why_not_staged(site, context)
    size = None if reason else staged_bytes(site)
    if size is not None and size <= context.options.prefetch_bytes:
        return size
    _decline(site, reason or ("its size has no bound" if size is None else "it exceeds prefetch_bytes"), context)
    return None


def _is_worthwhile(flight: Flight, context: Context) -> bool:
    if flight.hides(MIN_HIDDEN_SHARE):
        return True
    _decline(flight.site, "there is no compute to hide it behind", context)
    return False


def _decline(site: Site, reason: str, context: Context) -> None:
    context.skip(site.node, reason)
    site.node.meta[STRATEGY_REASON] = f"not overlapped: {reason}"


def _split(flight: Flight, before: fx.Node) -> None:
    start = flight.site
    users = list(start.node.users)
    # Until the staging pass gives out real slots, this number pairs the two halves.
    start.update(phase="start", slot=id(flight))
    wait = Editor(before, start.node).site(dataclasses.replace(start.call, phase="wait"), start.inputs).node
    if PLACEMENT in start.node.meta:
        wait.meta[PLACEMENT] = start.node.meta[PLACEMENT]
    for user in users:
        user.replace_input_with(start.node, wait)
    editor.refresh(start.node)
    start.node.meta[STRATEGY_REASON] = "independent compute hides it"
    for node in flight.beside:
        node.meta[OVERLAPS] = True
