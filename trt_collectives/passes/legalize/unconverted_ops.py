"""Respells ops of MoE routers and the like that Torch-TensorRT would leave to PyTorch, fail on, or get wrong.

==================================================  ===========================================
Before                                              After
==================================================  ===========================================
``aten.gather(x, 1, ids)``, with a dynamic shape    ``trt_collectives.gather(x, 1, ids)``
``aten.squeeze(x)``                                 ``aten.squeeze(x, [0])``
``aten.repeat(x, [4, 1, 1])`` of a dynamic matrix   ``aten.repeat(unsqueeze(x, 0), [4, 1, 1])``
``aten.div(positions, 8192)`` of integers           ``aten.div(positions.float(), 8192)``
==================================================  ===========================================
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import dtype_of, tensor_of, value_of
from trt_collectives.ops.dtypes import Trait, dtypes_with
from trt_collectives.ops.routing import GATHER
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def unconverted_ops(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in [node for node in module.graph.nodes if node.target in _FORMS]:
        if tensor_of(node) is None or symbols_from_data(node, *node.all_input_nodes):
            continue
        if (form := _FORMS[node.target](node, *queries.named_arguments(node).values())) is not None:
            editor.replace(node, form)
            context.changed("ops put into a form that converts")


def _is_dynamic(*nodes: fx.Node) -> bool:
    return any(isinstance(size, torch.SymInt) for node in nodes for size in value_of(node).shape)


def _gather(node: fx.Node, x: fx.Node, dim: int, index: fx.Node, _sparse_grad: bool) -> fx.Node | None:
    rank = value_of(x).dim()
    if not _is_dynamic(x, index) or not 0 < rank == value_of(index).dim():
        return None
    is_taken = dtype_of(node) in dtypes_with(Trait.CONSTANT)
    return Editor(node).add(GATHER, (x, dim % rank, index), {}, value_of(node)) if is_taken else None


def _squeeze(node: fx.Node, x: fx.Node) -> fx.Node | None:
    if _is_dynamic(x):
        return None
    dims = [dim for dim, size in enumerate(value_of(x).shape) if size == 1]
    return Editor(node).call(aten.squeeze.dims, x, dims) if dims else None


def _repeat(node: fx.Node, x: fx.Node, repeats: list[Any]) -> fx.Node | None:
    if not _is_dynamic(x) or len(repeats) == value_of(x).dim():
        return None
    edit = Editor(node)
    while value_of(x).dim() < len(repeats):
        x = edit.call(aten.unsqueeze.default, x, 0)
    return edit.call(aten.repeat.default, x, repeats)


def _true_division(node: fx.Node, *operands: Any) -> fx.Node | None:
    """TensorRT would round the quotient to an integer."""
    tensors = [x for x in map(tensor_of, operands) if x is not None]
    if any(x.is_floating_point() or x.is_complex() for x in tensors):
        return None
    edit = Editor(node)
    cast = functools.partial(edit.call, aten._to_copy.default, dtype=dtype_of(node))
    return edit.call(aten.div.Tensor, *(x if tensor_of(x) is None else cast(x) for x in operands))


_FORMS: dict[Any, Callable[..., fx.Node | None]] = {
    aten.gather.default: _gather,
    aten.squeeze.default: _squeeze,
    aten.repeat.default: _repeat,
    aten.div.Tensor: _true_division,
    aten.div.Scalar: _true_division,
}
