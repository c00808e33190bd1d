"""Fuses each layer's QK norm, RoPE, KV cache write and attention into one call of our decode kernel.

Before::

    q = rope(norm(qkv[..., :a]));  k = rope(norm(qkv[..., a:b]));  v = qkv[..., b:]
    y = attend(q, write_cache(keys, k), write_cache(values, v), causal_mask(...))

After::

    y = decode_attention([qkv, the rows' state, cos, sin, the norms' weights])

What the kernel cannot take in stays in the graph, and a ``cat`` then joins q, k and v.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import value_of
from trt_collectives.llm import prologue
from trt_collectives.llm.layout import Layout
from trt_collectives.ops.attention import ATTEND, CAUSAL_MASK, DECODE_ATTENTION, DecodeAttention
from trt_collectives.ops.cache import WRITE_CACHE
from trt_collectives.runtime.attention import MAX_HEAD_DIM

aten = torch.ops.aten


def fuse_attention(graph: fx.Graph, layout: Layout) -> tuple[list[DecodeAttention], str]:
    """Returns the kernel's calls, and why any other attention is not among them.

    The graph is right only for one token afterwards, and must be traced again: its new nodes have no shapes.
    """
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    reasons = {node: _unsupported_reason(node, inputs) for node in graph.find_nodes(op="call_function", target=ATTEND)}
    # The kernel writes the KV cache by address, so TensorRT could not order its own reads after that write.
    fused = [node for node, reason in reasons.items() if reason is None and _all_readers_fuse(node, reasons)]
    unfused = [reasons[node] or "other layers read its caches" for node in reasons if node not in fused]
    with graph.inserting_after(inputs["past_len"]):
        shared = [graph.placeholder(name) for name in layout.kernel_inputs()]
    calls = [_fuse(node, shared, layout, value_of(inputs["input_ids"]).shape[1]) for node in fused]
    for write_back in queries.write_backs(graph):
        if any(write_back.args[1] in node.args for node in fused):
            graph.erase_node(write_back)
    return calls, next(iter(unfused), "")


def _cache_index(write: fx.Node) -> int:
    return int(queries.operand(write).name.removeprefix("caches_"))


def _unsupported_reason(node: fx.Node, inputs: Mapping[str, fx.Node]) -> str | None:
    query, keys, values, mask, *_ = queries.named_arguments(node).values()
    if keys.target is not WRITE_CACHE or values.target is not WRITE_CACHE:
        return "the model changes its keys or values between the cache and attention"
    if _cache_index(keys) % 2 or _cache_index(values) != _cache_index(keys) + 1:
        return "its keys and values are not one layer's"
    request = [inputs["attention_mask"], inputs["past_len"]]
    if mask.target is not CAUSAL_MASK or [prologue.origin_of(each, 1) for each in mask.args[1:3]] != request:
        return "its mask is not a causal one, with or without a sliding window or chunks"
    q, k, v = map(value_of, (query, keys, values))
    if len({q.dtype, k.dtype, v.dtype}) > 1 or k.shape[1] != v.shape[1]:
        return "its queries, keys and values differ in dtype or in heads"
    if max(k.shape[3], v.shape[3]) > MAX_HEAD_DIM:
        return f"its heads are wider than {MAX_HEAD_DIM}"
    return None


def _all_readers_fuse(node: fx.Node, reasons: Mapping[fx.Node, str | None]) -> bool:
    """Layers that share a cache each write the same token to it, which does no harm."""
    readers = [user for write in node.all_input_nodes if write.target is WRITE_CACHE for user in write.users]
    return all(user.target is aten.copy_.default or reasons.get(user, "") is None for user in readers)


def _fuse(node: fx.Node, shared: Sequence[fx.Node], layout: Layout, tokens: Any) -> DecodeAttention:
    query, keys, values, mask, scale, softcap, sinks = queries.named_arguments(node).values()
    (_, heads, _, head_dim), (_, kv_heads, _, v_head_dim) = value_of(query).shape, value_of(values).shape
    call = DecodeAttention(
        cache=_cache_index(keys) // 2,
        slots=layout.max_batch,
        max_length=layout.max_length,
        heads=int(heads),
        kv_heads=int(kv_heads),
        head_dim=int(head_dim),
        v_head_dim=int(v_head_dim),
        scale=float(scale),
        softcap=float(softcap),
        window=mask.args[3],
        chunk=mask.args[4],
        has_sinks=sinks is not None,
    )

    def add(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return Editor(node).add(op, args, kwargs, value=None)

    def as_rows(tensor: fx.Node, size: int) -> fx.Node:
        """To reshape other strides, torch would assume that the batch is not 1."""
        contiguous = add(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        return add(aten.view.default, contiguous, [-1, size])

    call, (q, k), extras = _take_prologue(call, query, keys.args[1], tokens)
    parts = [q, k, prologue.origin_of(values.args[1], tokens)]
    sizes = [call.heads * call.head_dim, call.kv_heads * call.head_dim, call.kv_heads * call.v_head_dim]
    if (qkv := _joined_already(parts, sizes)) is None:
        qkv = add(aten.cat.default, list(map(as_rows, parts, sizes)), -1)
    qkv = as_rows(qkv, sum(sizes))
    extras += [] if sinks is None else [add(aten.to.dtype, sinks, torch.float32)]
    result = add(DECODE_ATTENTION, [qkv, *shared, *extras], call.to_json())
    node.replace_all_uses_with(add(aten.reshape.default, result, [-1, call.heads, 1, call.v_head_dim]))
    return call


def _take_prologue(
    call: DecodeAttention, q: fx.Node, k: fx.Node, tokens: Any
) -> tuple[DecodeAttention, list[fx.Node], list[fx.Node]]:
    """Folds in the RoPE and norm that q and k share. Returns the call, q and k before them, and extra inputs."""
    extras: list[fx.Node] = []
    q_rotated, k_rotated = (prologue.rotation_of(each, tokens) for each in (q, k))
    if q_rotated and k_rotated and q_rotated[1:] == k_rotated[1:]:
        call, q, k = dataclasses.replace(call, rotary_dim=q_rotated.dim), q_rotated.source, k_rotated.source
        extras += [q_rotated.cos, q_rotated.sin]
    q, k = (prologue.origin_of(each, tokens) for each in (q, k))
    q_normalized, k_normalized = (prologue.normalization_of(each, call.head_dim) for each in (q, k))
    if q_normalized and k_normalized and q_normalized.step == k_normalized.step:
        call, q, k = dataclasses.replace(call, norm=q_normalized.step), q_normalized.source, k_normalized.source
        extras += [q_normalized.weight, k_normalized.weight]
    return call, [prologue.origin_of(each, tokens) for each in (q, k)], extras


def _joined_already(parts: Sequence[fx.Node], sizes: Sequence[int]) -> fx.Node | None:
    """The tensor whose rows are the parts, one after the other."""
    pieces = list(map(prologue.piece_of, parts))
    if pieces[0] is None:
        return None
    whole, ends = pieces[0].whole, [0, *itertools.accumulate(sizes)]
    is_exact = pieces == [(whole, start, end) for start, end in itertools.pairwise(ends)]
    return whole if is_exact and value_of(whole).shape[-1] == ends[-1] else None
