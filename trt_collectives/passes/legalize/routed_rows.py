"""Bounds the rows that an all-to-all receives when its splits come from the data, so that an engine can take them.

No peer sends more rows than it has, and the ranks tell each other how many that can be.

Before::

    [received] = all_to_all([x], recv_splits=[u0, u1])    # any number of rows

After, where no rank's ``x`` has more than 16 rows::

    [received] = all_to_all([x], recv_splits=[u0, u1])    # u0 <= 16, u1 <= 16
    check_sizes([received], [32, -1])
"""

import torch
from torch import fx

from trt_collectives.graph import editor
from trt_collectives.graph.data_sizes import is_routed, symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import MOST_ROWS
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import Site, issued, turns
from trt_collectives.integrations.torch.sizes import limit_count, size_bounds
from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.input_checks import CHECK_SIZES
from trt_collectives.passes.context import Context

# Ranks agree on what all of them propose. Each proposes its own bound and these above it, so the least covers all.
_ROUND_BOUNDS = [2**power for power in range(25)]


def routed_rows(module: fx.GraphModule, context: Context) -> None:
    if context.target.agree is None:
        return
    turn, sites = turns(module.graph), list(filter(is_routed, issued(module.graph)))
    proposals: dict[Ranks, set[tuple[int, ...]]] = {}
    for site in sites:
        if (own := _most_sent(site)) is not None:
            bounds = [bound for bound in (own, *_ROUND_BOUNDS) if bound >= own]
            proposals.setdefault(site.call.group.ranks, set()).update((turn[site.node], bound) for bound in bounds)
    accepted = context.target.agree("routed rows", proposals)

    for site in sites:
        bounds = [bound for index, bound in accepted.get(site.call.group.ranks, ()) if index == turn[site.node]]
        splits = [split for split in map(value_of, site.call.recv_splits) if isinstance(split, torch.SymInt)]
        if not bounds or not all(split.node.expr.is_Symbol and symbols_from_data(split) for split in splits):
            context.skip(site.node, "the rows that it receives have no known bound")
        elif splits and MOST_ROWS not in site.node.meta:
            for split in splits:
                limit_count(split, min(bounds))
            received = editor.output(site.node, 0)
            rows, *others = value_of(received).shape
            site.node.meta[MOST_ROWS] = most = size_bounds(rows)[1]
            # Torch-TensorRT's Python runtime ignores TensorRT's refusal of a shape.
            Editor(received.next, site.node).add(CHECK_SIZES, ([received], [most, *[-1] * len(others)]), {}, None)
            context.changed("routed all-to-alls bounded")


def _most_sent(site: Site) -> int | None:
    tensors = site.tensors()
    if tensors is None or len(tensors) != 1 or symbols_from_data(tensors[0]):
        return None
    return size_bounds(tensors[0].shape[0])[1]
