"""Turns a write to every n-th element, as in interleaved RoPE, into a select, which the builder fuses.

As a scatter it takes kernels of its own, and an index for each element.

Before::

    y = aten.slice_scatter(x, odd, -1, 1, None, 2)

After::

    y = reshape(aten.where([False, True], unsqueeze(odd, -1), reshape(x, [..., n // 2, 2])), [..., n])
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import MAX_DIMENSIONS, dtype_of, tensor_of
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def strided_writes(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in module.graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        base, new, dim, start, end, step = queries.named_arguments(node).values()
        tensor = tensor_of(node)
        if tensor is None or tensor.dtype not in FLOATS or tensor.dim() >= MAX_DIMENSIONS:
            continue
        dim, size = dim % tensor.dim(), tensor.shape[dim]
        if not all(isinstance(x, int | None) for x in (size, start, end, step)) or step == 1 or size % step:
            continue
        written = range(size)[start:end:step]
        if len(written) * step != size or not size or symbols_from_data(node, *node.all_input_nodes):
            continue
        edit = Editor(node)
        if dtype_of(new) != tensor.dtype:
            new = edit.call(aten._to_copy.default, new, dtype=tensor.dtype)
        sizes = edit.shape(base)
        places = edit.call(aten.arange.start_step, 0, step, 1, device=tensor.device)
        is_written = edit.reshape(
            edit.call(aten.eq.Scalar, places, written.start), [step, *[1] * len(sizes[dim + 1 :])]
        )
        groups = edit.reshape(base, [*sizes[:dim], size // step, step, *sizes[dim + 1 :]])
        chosen = edit.call(aten.where.self, is_written, edit.call(aten.unsqueeze.default, new, dim + 1), groups)
        editor.replace(node, edit.reshape(chosen, sizes))
        context.changed("strided writes turned into selects")
