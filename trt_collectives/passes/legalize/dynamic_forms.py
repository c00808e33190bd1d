"""Replaces ops that Torch-TensorRT converts only for static shapes.

It leaves ``empty`` and ``log1p`` to PyTorch, which splits a ring's engine at its buffers and where it joins two blocks.
In a write to a slice it takes a dynamic size for -1, and so writes ``x[-2]`` to another row. Its ``copy`` does
not broadcast, whatever the shapes, as ``x[1:] = 0`` needs.

Before::

    buffer = aten.empty([rows, 3])
    y = aten.log1p(x)
    z = aten.slice_scatter(x, row, 0, -2, -1)

After::

    buffer = trt_collectives.unwritten([rows, 3], ...)
    y = aten.log(1 + x) * x / ((1 + x) - 1)
    z = aten.scatter(x, 0, expand(arange(1) + rows - 2), row)
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import PLACEMENT
from trt_collectives.graph.shapes import is_contiguous, same_shape, same_size, tensor_of, value_of
from trt_collectives.integrations.torch.sizes import size_hint
from trt_collectives.ops.dtypes import Trait, dtypes_with
from trt_collectives.ops.ordering import UNWRITTEN
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def dynamic_forms(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in module.graph.nodes:
        # sym_max and sym_min give a clipped slice's length. Between engines they would get a tensor for a size.
        is_extreme = node.target in (torch.sym_max, torch.sym_min) and isinstance(value_of(node), torch.SymInt)
        if is_extreme and not symbols_from_data(node, *node.all_input_nodes):
            node.meta[PLACEMENT] = str(context.target.emitter)
    for node in [node for node in module.graph.nodes if node.target in _FORMS]:
        tensor = tensor_of(node)
        if tensor is None or symbols_from_data(node, *node.all_input_nodes):
            continue
        if (form := _FORMS[node.target](node, tensor, context)) is not None:
            editor.replace(node, form)
            context.changed("ops put into a form for dynamic shapes")


def _is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _buffer(node: fx.Node, tensor: torch.Tensor, context: Context) -> fx.Node | None:
    if _is_static(*tensor.shape) or tensor.dtype not in dtypes_with(Trait.CONSTANT) or not is_contiguous(node):
        return None
    # Without an index, the device is the current one of whichever rank runs the program.
    arguments = (queries.named_arguments(node)["size"], tensor.dtype, torch.device(tensor.device.type))
    buffer = Editor(node).add(UNWRITTEN, arguments, {}, tensor)
    buffer.meta[PLACEMENT] = str(context.target.emitter)
    return buffer


def _logarithm(node: fx.Node, tensor: torch.Tensor, _: Context) -> fx.Node | None:
    """The quotient makes up for the digits of a small x that the sum loses."""
    if _is_static(*tensor.shape):
        return None
    edit = Editor(node)
    x = edit.call(aten._to_copy.default, queries.operand(node), dtype=torch.promote_types(tensor.dtype, torch.float32))
    total = edit.call(aten.add.Tensor, x, 1)
    correction = edit.call(aten.div.Tensor, x, edit.call(aten.sub.Tensor, total, 1))
    logarithm = edit.call(aten.mul.Tensor, edit.call(aten.log.default, total), correction)
    is_x = edit.call(aten.logical_or.default, *(edit.call(aten.eq.Scalar, total, each) for each in (1.0, math.inf)))
    return edit.call(aten._to_copy.default, edit.call(aten.where.self, is_x, x, logarithm), dtype=tensor.dtype)


def _copy(node: fx.Node, tensor: torch.Tensor, _: Context) -> fx.Node | None:
    target, source = node.args[:2]
    if (given := tensor_of(source)) is None or same_shape(given.shape, tensor.shape):
        return None
    edit = Editor(node)
    return _expanded(edit, edit.call(aten._to_copy.default, source, dtype=tensor.dtype), like=target)


def _expanded(edit: Editor, tensor: fx.Node, *, like: Any) -> fx.Node:
    """A size that stays is given as -1. Torch-TensorRT repeats the first element for one that only it knows."""
    own = [1] * (value_of(like).dim() - value_of(tensor).dim()) + list(value_of(tensor).shape)
    sizes = [edit.size(like, dim) if same_size(size, 1) else -1 for dim, size in enumerate(own)]
    return edit.call(aten.expand.default, tensor, sizes)


def _write(node: fx.Node, tensor: torch.Tensor, _: Context) -> fx.Node | None:
    base, new, dim, start, end, step = queries.named_arguments(node).values()
    dim, start, edit = dim % tensor.dim(), start or 0, Editor(node)
    if _is_static(start, step) and (end is None or _is_static(end)):
        counts_from_the_front = start >= 0 and end is not None and 0 <= end < torch.iinfo(torch.int64).max
        if counts_from_the_front or _is_static(tensor.shape[dim]):
            return None
    if (size_hint(value_of(start)) or 0) < 0:
        start = edit.call(operator.add, edit.size(base, dim), start)
    steps = edit.call(aten.arange.start_step, 0, edit.size(new, dim), 1, device=tensor.device)
    rows = edit.call(aten.add.Tensor, edit.call(aten.mul.Tensor, steps, step), start)
    index = edit.call(aten.reshape.default, rows, [-1 if each == dim else 1 for each in range(tensor.dim())])
    return edit.call(aten.scatter.src, base, dim, _expanded(edit, index, like=new), new)


_FORMS: dict[Any, Callable[[fx.Node, torch.Tensor, Context], fx.Node | None]] = {
    aten.empty.memory_format: _buffer,
    aten.log1p.default: _logarithm,
    aten.copy.default: _copy,
    aten.slice_scatter.default: _write,
}
