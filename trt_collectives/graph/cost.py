"""Rough times in seconds. They steer the scheduler and draw the picture; no result depends on them."""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import tensor_of, typical_elements
from trt_collectives.graph.sites import Site
from trt_collectives.ops.kinds import ALL_GATHER, ALL_REDUCE

# Round figures for a data-centre GPU with NVLink.
FLOPS = 1e14
MEMORY_BYTES_PER_SECOND = 2e12
LINK_BYTES_PER_SECOND = 2e11
# Compute below this is not compute, however small the collective beside it.
NEGLIGIBLE_SECONDS = 1e-8

# The index of the left-hand matrix among the arguments.
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")


def compute_seconds(node: fx.Node) -> float:
    """For a matrix product, convolution or attention; 0 for anything else, which is too brief to hide behind."""
    name = queries.name_of(node).removeprefix("aten::")
    is_attention = "scaled_dot_product" in name
    if not (is_attention or name in _MATRIX_PRODUCTS or name in _CONVOLUTIONS):
        return 0.0
    tensors = [tensor for tensor in map(tensor_of, node.args) if tensor is not None]
    result = tensor_of(node.args[0] if is_attention else node)
    if result is None or len(tensors) < 2 + _MATRIX_PRODUCTS.get(name, 0):
        return 0.0

    if is_attention:
        summed_over = [2, tensors[1].shape[-2]]
    elif name in _CONVOLUTIONS:
        summed_over = list(tensors[1].shape[1:])
    else:
        summed_over = [tensors[_MATRIX_PRODUCTS[name]].shape[-1]]
    flops = 2 * typical_elements([*result.shape, *summed_over])
    return max(flops / FLOPS, sum(map(_typical_bytes, [*tensors, result])) / MEMORY_BYTES_PER_SECOND)


def link_seconds(site: Site) -> float:
    size = site.call.group.size
    passes = {ALL_GATHER: size, ALL_REDUCE: 2}.get(site.call.kind, 1)
    return sum(map(_typical_bytes, site.tensors() or ())) * passes * (size - 1) / size / LINK_BYTES_PER_SECOND


def _typical_bytes(tensor: torch.Tensor) -> int:
    return typical_elements(tensor.shape) * tensor.dtype.itemsize
