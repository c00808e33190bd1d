"""Keeps out of the engines whatever uses a size that the host reads from the data, as ``counts.tolist()`` does.

Torch-TensorRT would build for a range that it makes up, from 1 to 4096. Only row-wise compute on what ``routed_rows``
has bounded may go in. The size of a boolean selection is bounded by its mask, and is left to Torch-TensorRT.

The same goes for a float or a bool that PyTorch computes, as with ``x.sum().item()``. Torch-TensorRT would build for a
vector of one float32, whatever it is combined with, and then pass a scalar.
"""

import operator
from typing import Any

import torch
from torch import fx

from trt_collectives.graph.data_sizes import is_routed, symbols_from_data
from trt_collectives.graph.meta import IN_PYTORCH, MOST_ROWS, PLACEMENT, PLACEMENT_REASON, UNSUPPORTED_REASON
from trt_collectives.graph.shapes import same_size, value_of
from trt_collectives.graph.sites import Site, is_result, is_site, issued
from trt_collectives.integrations.torch.sizes import ITEM, size_bounds
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.passes.context import Context

aten = torch.ops.aten

_ROUTED = "its splits come from the data, so it runs between engines; a fixed capacity for each rank avoids that"
_SIZED = "it uses a size that comes from the data"
_NUMBER = "it uses a Python number that changes between calls; a tensor in its place avoids that"
# With the pointwise ops, what an expert is made of.
_ROW_WISE = (
    *(aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default, aten._to_copy.default),
    *(aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem),
)


def data_sizes(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    all_to_alls = list(filter(is_routed, issued(module.graph)))
    routed = symbols_from_data(*(site.node.args for site in all_to_alls))
    unknown = routed.union(*map(_unbounded_symbols_of, module.graph.nodes))
    bounded = [value_of(site.node)[0].shape[0] for site in all_to_alls if MOST_ROWS in site.node.meta]
    for node in module.graph.nodes if unknown else ():
        used = unknown & symbols_from_data(node, *node.all_input_nodes)
        if node.op != "call_function" or not used or is_result(node):
            continue
        if is_site(node):
            node.meta[UNSUPPORTED_REASON] = (
                _ROUTED if is_routed(Site.of(node)) else f"{_SIZED}; pad to a fixed size to avoid that"
            )
        elif not any(_is_row_wise(node, rows) for rows in bounded) and PLACEMENT not in node.meta:
            node.meta.update({PLACEMENT: IN_PYTORCH, PLACEMENT_REASON: _SIZED})
            context.changed("nodes with sizes from the data kept in PyTorch")
    for node in module.graph.nodes:
        if _is_number_on_host(node, context):
            for user in (user for user in node.users if user.op == "call_function" and PLACEMENT not in user.meta):
                user.meta.update({PLACEMENT: IN_PYTORCH, PLACEMENT_REASON: _NUMBER})
                context.changed("nodes with numbers from the host kept in PyTorch")


def _is_number_on_host(node: fx.Node, context: Context) -> bool:
    if not isinstance(value_of(node), torch.SymFloat | torch.SymBool):
        return False
    return node.op != "call_function" or node.meta.get(PLACEMENT) == IN_PYTORCH or not context.target.converts(node)


def _unbounded_symbols_of(node: fx.Node) -> set[Any]:
    """A bound on what ``item`` returns is only the model's claim, and Torch-TensorRT drops the check of it."""
    if node.target is ITEM:
        return symbols_from_data(node)
    tensors = [x for x in tree_leaves(value_of(node)) if isinstance(x, torch.Tensor)]
    sizes = [size for x in tensors for size in x.shape if symbols_from_data(size)]
    return symbols_from_data(*(size for size in sizes if size_bounds(size)[1] is None))


def _is_row_wise(node: fx.Node, rows: torch.SymInt) -> bool:
    """Whether the node maps these rows to as many, and has no other size from the data."""
    if node.target not in _ROW_WISE and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    sized = [node, *filter(symbols_from_data, node.all_input_nodes)]
    values = tree_leaves(list(map(value_of, sized)))
    return all(
        isinstance(x, torch.Tensor) and x.dim() and same_size(x.shape[0], rows) and not symbols_from_data(*x.shape[1:])
        for x in values
    )
