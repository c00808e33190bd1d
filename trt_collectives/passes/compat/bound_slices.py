"""Gives a write to an open-ended slice, such as a collective on ``x[1:]``, its real end.

Torch-TensorRT's converter takes the end literally, and fails on ``slice_scatter(x, y, 0, 1, 2**63 - 1)``.
"""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.passes.context import Context


def bound_slices(module: fx.GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.slice_scatter.default):
        arguments, tensor = queries.named_arguments(node), tensor_of(node)
        size = None if tensor is None else tensor.shape[arguments["dim"]]
        if isinstance(size, int) and isinstance(arguments["end"], int) and arguments["end"] > size:
            node.args, node.kwargs = tuple((arguments | {"end": size}).values()), {}
            context.changed("open slices bounded")
