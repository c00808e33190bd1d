"""The converters of ``attend`` and ``decode_attention``.

For ``attend`` kv_len is a size, that of the mask. ``IAttention`` could take it as data, in ``key_value_lengths``, but
TensorRT 11.1 and 11.2 are reported to refuse that in fp16, and to read past it in bf16 on some GPUs
(NVIDIA/TensorRT-Model-Connect#1035).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.converters import plugin_emitter
from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.formats.versions import ATTENTION_FIELD_FORMAT
from trt_collectives.graph.shapes import same_size, value_of
from trt_collectives.ops.attention import DecodeAttention

aten = torch.ops.aten


def emit_kernel(layers: Layers, node: fx.Node, inputs: Sequence[Any], fields: str) -> Tensor:
    call = DecodeAttention.from_json(fields)
    plugin = plugin_emitter.create_plugin({"format": ATTENTION_FIELD_FORMAT, **vars(call)}, "DecodeAttention")
    return layers.output(layers.network.add_plugin_v3(list(map(layers.tensor, inputs)), [], plugin))


def emit(
    layers: Layers,
    node: fx.Node,
    query: Any,
    keys: Any,
    values: Any,
    mask: Any,
    scale: float,
    softcap: float,
    sinks: Any = None,
) -> Tensor:
    query, keys, values = map(layers.tensor, (query, keys, values))
    mask = None if mask is None else layers.tensor(mask)
    traced_query, traced_keys, traced_values = (value_of(each).shape for each in node.args[:3])
    heads, head_dim, v_head_dim = map(int, (traced_query[1], traced_query[3], traced_values[3]))
    # The builder needs these two sizes as numbers, which a reshape with -1 has hidden from it.
    query = layers.reshape(layers.cast(query, keys.dtype), (0, heads, 0, head_dim))
    keys, values = (
        layers.reshape(x, (0, int(traced[1]), 0, int(traced[3]))) if -1 in tuple(x.shape)[1::2] else x
        for x, traced in ((keys, traced_keys), (values, traced_values))
    )
    if mask is not None and not (
        same_size(traced_keys[0], traced_query[0]) and same_size(traced_keys[2], value_of(node.args[3]).shape[3])
    ):
        # Slice the KV cache only where needed, since the builder copies a slice.
        batch, kv_len = layers.shape(query)[0], layers.shape(mask)[3]
        keys, values = (_corner(layers, x, [batch, x.shape[1], kv_len, x.shape[3]]) for x in (keys, values))
    if softcap or sinks is not None or v_head_dim != head_dim:
        return _decomposed(layers, query, keys, values, mask, scale, softcap, sinks)
    attention = layers.network.add_attention_v2(
        _times(layers, query, scale), keys, values, trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.NONE
    )
    if attention is None:
        raise RuntimeError(f"TensorRT refused the attention {node.name}; its log has the reason")
    if mask is not None:
        attention.mask = mask
    # Not every dtype and head_dim has a fused kernel.
    attention.decomposable = True
    return attention.get_output(0)


def _corner(layers: Layers, cache: Tensor, sizes: Sequence[Any]) -> Tensor:
    parts = [layers.constant(x, torch.int64, 1) if isinstance(x, int) else layers.cast(x, trt.int64) for x in sizes]
    corner = layers.named(layers.network.add_slice(cache, (0,) * 4, (1,) * 4, (1,) * 4))
    corner.set_input(2, layers.output(layers.network.add_concatenation(parts)))
    return corner.get_output(0)


def _times(layers: Layers, tensor: Tensor, factor: float) -> Tensor:
    return layers.elementwise("PROD", tensor, layers.scalar_like(tensor, factor))


def _decomposed(
    layers: Layers, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float, sinks: Any
) -> Tensor:
    """``IAttention`` has no soft cap, no sinks and one head_dim. A GQA group's heads become rows of one matmul."""
    heads, kv_heads = query.shape[1], keys.shape[1]

    def grouped_matmul(first: Tensor, second: Tensor, *, transpose_second: bool = False) -> Tensor:
        rows = layers.reshape(first, (0, kv_heads, -1, 0))
        return layers.reshape(layers.matmul(rows, second, transpose_second=transpose_second), (0, heads, -1, 0))

    # Scaled first, since the bare product may overflow float16.
    scores = layers.cast(grouped_matmul(_times(layers, query, scale), keys, transpose_second=True), trt.float32)
    if softcap:
        scores = _times(layers, layers.call(aten.tanh.default, _times(layers, scores, 1 / softcap)), softcap)
    if mask is not None and mask.dtype == trt.bool:
        scores = layers.select(mask, scores, layers.scalar_like(scores, -torch.inf))
    elif mask is not None:
        scores = layers.elementwise("SUM", scores, layers.cast(mask, trt.float32))
    weights = _softmax(layers, scores, sinks)
    return grouped_matmul(layers.cast(weights, values.dtype), values)


def _softmax(layers: Layers, scores: Tensor, sinks: Any) -> Tensor:
    if sinks is None:
        softmax = layers.named(layers.network.add_softmax(scores))
        softmax.axes = 1 << 3
        return softmax.get_output(0)
    sinks = layers.reshape(layers.cast(layers.tensor(sinks), trt.float32), (1, -1, 1, 1))
    greatest = layers.elementwise("MAX", layers.reduce("MAX", scores, axis=3), sinks)
    terms, of_sinks = (layers.call(aten.exp.default, layers.elementwise("SUB", x, greatest)) for x in (scores, sinks))
    total = layers.elementwise("SUM", layers.reduce("SUM", terms, axis=3), of_sinks)
    return layers.elementwise("DIV", terms, total)
