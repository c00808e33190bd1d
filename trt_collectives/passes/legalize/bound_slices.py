"""Gives a write to an open-ended slice, such as a collective on ``x[1:]``, its real end.

Torch-TensorRT's converter takes the end literally, and fails on ``slice_scatter(x, y, 0, 1, 2**63 - 1)``. Its own
decomposition of a write to ``x[-1]`` gives the slice from -1 to 0, which is empty.
"""

from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import same_size, tensor_of
from trt_collectives.passes.context import Context


def bound_slices(module: fx.GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.slice_scatter.default):
        arguments, tensor = queries.named_arguments(node), tensor_of(node)
        size = None if tensor is None else tensor.shape[arguments["dim"]]
        if not isinstance(size, int) or not isinstance(arguments["end"], int):
            continue
        if arguments["end"] > size or _is_to_the_last_row(arguments):
            node.args, node.kwargs = tuple((arguments | {"end": size}).values()), {}
            context.changed("open slices bounded")


def _is_to_the_last_row(arguments: dict[str, Any]) -> bool:
    rows = tensor_of(arguments["src"])
    is_one_row = rows is not None and same_size(rows.shape[arguments["dim"]], 1)
    return is_one_row and (arguments["start"], arguments["end"]) == (-1, 0)
