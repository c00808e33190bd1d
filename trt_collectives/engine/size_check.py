"""Torch-TensorRT's Python runtime ignores TensorRT's refusal of a shape, and returns unwritten outputs."""

from __future__ import annotations

from torch import fx

from trt_collectives import torch_internals
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.ops.ordering import CHECK_SIZES


def add_size_check(graph: fx.Graph) -> None:
    """Makes the graph begin by refusing inputs that are larger than it was compiled for."""
    inputs = list(graph.find_nodes(op="placeholder"))
    shapes = {node: tensor.shape for node in inputs if (tensor := tensor_of(node)) is not None}
    dynamic = {node: shape for node, shape in shapes.items() if not all(isinstance(size, int) for size in shape)}
    uppers = [torch_internals.size_bounds(size)[1] for shape in dynamic.values() for size in shape]
    if dynamic:
        largest = [-1 if upper is None else upper for upper in uppers]
        Editor(inputs[-1].next, inputs[-1]).add(CHECK_SIZES, (list(dynamic), largest), {}, None)
