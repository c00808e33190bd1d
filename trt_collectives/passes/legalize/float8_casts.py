"""Keeps casts to and from float8 in the engine. TensorRT has none, but quantizing with a scale of 1 rounds alike.

Before::

    y = aten._to_copy(x, dtype=float8_e4m3fn)

After::

    y = trt_collectives.cast_float8(x, float8_e4m3fn)
"""

import torch
from torch import fx

from trt_collectives.graph import editor, pointwise, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import dtype_of, value_of
from trt_collectives.ops.dtypes import FLOATS, FP8
from trt_collectives.ops.quantized import CAST_FLOAT8
from trt_collectives.passes.context import Context

_CASTS = [pair for dtype in FLOATS for pair in ((dtype, FP8), (FP8, dtype))]


def float8_casts(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default):
        x = queries.operand(node)
        if (dtype_of(x), dtype_of(node)) not in _CASTS or not pointwise.is_cast_or_copy(node):
            continue
        if value_of(node).dim() == 0 or symbols_from_data(node):
            context.skip(node, "TensorRT quantizes no scalar, and no tensor whose size comes from data")
        else:
            editor.replace(node, Editor(node).add(CAST_FLOAT8, (x, dtype_of(node)), {}, value_of(node)))
            context.changed("casts of float8 kept in the engine")
