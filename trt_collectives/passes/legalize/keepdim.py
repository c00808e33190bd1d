"""Folds the prims that ``var``, ``std`` and ``var_mean`` decompose into, which would split an engine.

Before::

    s = prims.sum(x, [1])
    y = prims.broadcast_in_dim(s, [n, 1, m], [0, 2])

After::

    y = aten.sum(x, [1], keepdim=True)

Any other broadcast that only inserts axes of size 1 becomes a reshape.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.shapes import dtype_of, same_shape, same_size, tensor_of
from trt_collectives.passes.context import Context

aten, prims = torch.ops.aten, torch.ops.prims
_KEEPDIM_FORMS: dict[Any, Any] = {
    prims.sum.default: aten.sum.dim_IntList,
    prims.amax.default: aten.amax.default,
    prims.amin.default: aten.amin.default,
}


def keepdim(module: fx.GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=prims.sum.default):
        source, dims, dtype = queries.named_arguments(node).values()
        # For prims no dimensions means none; for aten, and for Torch-TensorRT's converter, it means all.
        if dims is not None and not dims:
            replace(node, Editor(node).call(aten._to_copy.default, source, dtype=dtype))
            context.changed("empty sums removed")

    for node in module.graph.find_nodes(op="call_function", target=prims.broadcast_in_dim.default):
        source, shape, kept = queries.named_arguments(node).values()
        inserted = [dim for dim in range(len(shape)) if dim not in kept]
        if not all(same_size(shape[dim], 1) for dim in inserted) or _may_stretch(source, [shape[dim] for dim in kept]):
            context.skip(node, "it may repeat elements")
        elif _reduces_exactly(source, inserted, len(shape)):
            replace(node, _reduce_with_keepdim(source, inserted))
            context.changed("reductions folded")
        else:
            replace(node, Editor(node).call(aten.reshape.default, source, shape))
            context.changed("broadcasts made reshapes")


def _may_stretch(source: fx.Node, sizes: Sequence[Any]) -> bool:
    traced = tensor_of(source) if "val" in source.meta else source.meta.get("tensor_meta")
    return traced is None or not same_shape(traced.shape, sizes)


def _reduces_exactly(node: fx.Node, dims: list[int], rank: int) -> bool:
    if node.target not in _KEEPDIM_FORMS or len(node.users) > 1 or not dims:
        return False
    reduced = queries.named_arguments(node)["dims"]
    if reduced is None:
        return len(dims) == rank
    # With as many axes put back as were taken out, the input has the broadcast's rank.
    return sorted(dim % rank for dim in reduced) == dims


def _reduce_with_keepdim(node: fx.Node, dims: list[int]) -> fx.Node:
    # Insert at the reduction, not at the broadcast: the input may be overwritten in between.
    edit = Editor(node)
    source, _, dtype = queries.named_arguments(node).values()
    if dtype is not None:
        # A cast of its own, because Torch-TensorRT's converter ignores the dtype of a sum.
        source = edit.call(aten._to_copy.default, source, dtype=dtype)
    traced = tensor_of(node)
    promotes = node.target is prims.sum.default and traced is not None and not traced.is_floating_point()
    options = {"dtype": dtype_of(node)} if promotes else {}
    return edit.call(_KEEPDIM_FORMS[node.target], source, dims, True, **options)
