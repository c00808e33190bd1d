"""The converter of ``attend``.

The filled length is a size, that of the mask. ``IAttention`` could take it as data, in ``key_value_lengths``, but
TensorRT 11.1 and 11.2 are reported to refuse that in fp16, and to read past it in bf16 on some GPUs
(NVIDIA/TensorRT-Model-Connect#1035).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from trt_collectives.engine.layers import Layers, Tensor, trt
from trt_collectives.graph.shapes import value_of

aten = torch.ops.aten


def emit(
    layers: Layers, node: fx.Node, query: Any, keys: Any, values: Any, mask: Any, scale: float, softcap: float
) -> Tensor:
    query, keys, values, mask = map(layers.tensor, (query, keys, values, mask))
    _, heads, _, width = value_of(node.args[0]).shape
    # The builder needs these two sizes as numbers, which a reshape with -1 has hidden from it.
    query = layers.reshape(layers.cast(query, keys.dtype), (0, int(heads), 0, int(width)))
    batch, span = layers.shape(query)[0], layers.shape(mask)[3]
    keys, values = (_corner(layers, cache, batch, span) for cache in (keys, values))
    if softcap:
        return _with_capped_scores(layers, query, keys, values, mask, scale, softcap)
    attention = layers.network.add_attention_v2(
        _times(layers, query, scale), keys, values, trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.NONE
    )
    if attention is None:
        raise RuntimeError(f"TensorRT refused the attention {node.name}; its log has the reason")
    attention.mask = mask
    # Not every dtype and width has a fused kernel.
    attention.decomposable = True
    return attention.get_output(0)


def _corner(layers: Layers, cache: Tensor, batch: Any, span: Any) -> Tensor:
    """``cache[:batch, :, :span]``."""
    _, heads, _, width = cache.shape
    sizes = [_as_tensor(layers, size) for size in (batch, heads, span, width)]
    corner = layers.named(layers.network.add_slice(cache, (0,) * 4, (1,) * 4, (1,) * 4))
    corner.set_input(2, layers.named(layers.network.add_concatenation(sizes)).get_output(0))
    return corner.get_output(0)


def _as_tensor(layers: Layers, size: Any) -> Tensor:
    return layers.constant(size, torch.int64, 1) if isinstance(size, int) else layers.cast(size, trt.int64)


def _times(layers: Layers, tensor: Tensor, factor: float) -> Tensor:
    return layers.elementwise("PROD", tensor, _number_like(layers, tensor, factor))


def _number_like(layers: Layers, tensor: Tensor, value: float) -> Tensor:
    return layers.cast(layers.constant(value, torch.float32, len(tensor.shape)), tensor.dtype)


def _with_capped_scores(
    layers: Layers, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float
) -> Tensor:
    """``IAttention`` has no cap. The heads of a group become further rows of one product with their keys."""
    heads, shared = query.shape[1], keys.shape[1]

    def product(first: Tensor, second: Tensor, operation: Any) -> Tensor:
        rows = _regrouped(layers, first, shared)
        layer = layers.network.add_matrix_multiply(rows, trt.MatrixOperation.NONE, second, operation)
        return _regrouped(layers, layers.named(layer).get_output(0), heads)

    scores = product(_times(layers, query, scale), keys, trt.MatrixOperation.TRANSPOSE)
    scores = layers.cast(scores, trt.float32)
    scores = _times(layers, layers.call(aten.tanh.default, _times(layers, scores, 1 / softcap)), softcap)
    allowed = layers.named(layers.network.add_select(mask, scores, _number_like(layers, scores, -torch.inf)))
    softmax = layers.named(layers.network.add_softmax(allowed.get_output(0)))
    softmax.axes = 1 << 3
    return product(layers.cast(softmax.get_output(0), values.dtype), values, trt.MatrixOperation.NONE)


def _regrouped(layers: Layers, tensor: Tensor, heads: int) -> Tensor:
    return layers.reshape(tensor, (0, heads, -1, 0))
