"""Turns a split or a chunk of a dynamic size into slices. Torch-TensorRT fails on the one, and converts the others.

Before::

    text, image = aten.split_with_sizes(x, [m, n], 1)

After::

    text = aten.slice(x, 1, 0, m);  image = aten.slice(x, 1, m, m + n)
"""

import operator
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of, value_of
from trt_collectives.graph.sites import result_index
from trt_collectives.passes.context import Context

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default)


def dynamic_splits(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in [node for node in module.graph.nodes if node.target in _SPLITS]:
        x, how, dim = queries.named_arguments(node).values()
        tensor, is_unpacked = tensor_of(x), all(user.target is operator.getitem for user in node.users)
        if tensor is None or not is_unpacked or symbols_from_data(node, *node.all_input_nodes):
            continue
        if isinstance(tensor.shape[dim], torch.SymInt):
            edit = Editor(node)
            bounds = _bounds(edit, node, how, edit.size(x, dim))
            for user in list(node.users):
                index = result_index(user) % len(value_of(node))
                editor.replace(
                    user, edit.add(aten.slice.Tensor, (x, dim, *bounds[index : index + 2]), {}, value_of(user))
                )
            context.changed("splits of a dynamic size turned into slices")


def _bounds(edit: Editor, node: fx.Node, how: Any, size: Any) -> list[Any]:
    """The trace holds only for sizes that give as many pieces."""
    if node.target is aten.chunk.default:
        how = edit.call(operator.floordiv, edit.call(operator.add, size, how - 1), how)
    lengths = how if isinstance(how, list | tuple) else [how] * len(value_of(node))
    bounds: list[Any] = [0]
    for length in lengths[:-1]:
        bounds.append(edit.call(operator.add, bounds[-1], length) if len(bounds) > 1 else length)
    return [*bounds, size]
