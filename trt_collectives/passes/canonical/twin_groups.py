"""Refuses collectives that are in flight together on two process groups of the same ranks.

A program knows a group only by its ranks, so such twins become one. That is right while each collective ends before
one on the other twin starts, because all ranks must then issue them in one order. Otherwise eager PyTorch allows::

    rank 0: all_reduce(a, g, async_op=True);  all_reduce(b, h, async_op=True)
    rank 1: all_reduce(b, h, async_op=True);  all_reduce(a, g, async_op=True)

which on one group adds ``a`` to ``b``. Some rank then has both in flight, so no peer need be asked.
"""

import operator
from dataclasses import dataclass

from torch import fx

from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.meta import AWAITS, STARTED
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.stock import (
    WAITS,
    functional_name,
    is_in_place_collective,
    is_stock_collective,
    torch_tensorrt_name,
)
from trt_collectives.ops.groups import Group, Ranks
from trt_collectives.passes.canonical.group_arguments import process_group_in
from trt_collectives.passes.context import Context


@dataclass(frozen=True)
class _Flight:
    node: fx.Node
    ranks: Ranks
    name: str
    # As in STARTED, or "end" if the graph does not show the wait.
    until: str | int


def twin_groups(module: fx.GraphModule, context: Context) -> None:
    _check(module, {})
    for node in list(queries.all_nodes(module)):
        notes = node.meta.get("custom", {})
        if AWAITS in notes:
            node.graph.erase_node(node)
        elif STARTED in notes:
            # A program never holds a group's name.
            node.meta["custom"] = {key: note for key, note in notes.items() if key != STARTED}


def _check(module: fx.GraphModule, in_flight: dict[Ranks, dict[fx.Node, _Flight]]) -> None:
    """Invariant: the collectives in flight on one set of ranks all have the same process group."""
    # The nodes whose first use ends a flight, and the flights that each Work ends.
    ended_by: dict[fx.Node | int, list[_Flight]] = {}
    for node in module.graph.nodes:
        reached = [flight for source in node.all_input_nodes for flight in ended_by.get(source, ())]
        if reached and _needs_no_values(node):
            ended_by[node] = reached
            continue
        for flight in [*reached, *ended_by.get(node.meta.get("custom", {}).get(AWAITS), ())]:
            in_flight[flight.ranks].pop(flight.node, None)
        for body in queries.called_graphs(node):
            _check(body, in_flight)
        if (started := _started_by(node)) is None or len(started.ranks) == 1:
            continue
        others = in_flight.setdefault(started.ranks, {})
        if (other := next(iter(others.values()), started)).name != started.name:
            raise CaptureError(
                f"the collective at {queries.source_line(node)} starts while the one at "
                f"{queries.source_line(other.node)} may be in flight on another process group of the same ranks "
                f"{list(started.ranks)}. A compiled program has one order for them; use one process group for both"
            )
        if started.until != "return":
            others[node] = started
        if started.until == "use":
            ended_by[node] = [started]
        elif isinstance(started.until, int):
            ended_by.setdefault(started.until, []).append(started)


def _needs_no_values(node: fx.Node) -> bool:
    """A trace puts a wait right after each functional collective, though eager PyTorch waits at the first use."""
    is_size = queries.name_of(node).startswith(("aten::sym_", "aten::_assert_tensor_metadata"))
    return is_size or node.target is operator.getitem or queries.is_view(node) or functional_name(node) in WAITS


def _started_by(node: fx.Node) -> _Flight | None:
    if is_site(node) and (note := node.meta.get("custom", {}).get(STARTED)):
        return _Flight(node, Site.of(node).call.group.ranks, *note)
    if not is_stock_collective(node):
        return None
    arguments = queries.named_arguments(node)
    if is_in_place_collective(node):
        argument, until = arguments["process_group"], "end" if arguments.get("async_op", True) else "return"
    elif (argument := arguments.get("group_name")) is None:
        return None
    else:
        until = "return" if torch_tensorrt_name(node) else "use"
    group = process_group_in(node, argument)
    return _Flight(node, Group.of(group).ranks, group.group_name, until)
