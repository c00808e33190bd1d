"""Attention, also over a KV cache, without repeating the KV heads for GQA.

Saved programs hold the schema of ``attend``: only append to it, with defaults.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.library import define


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """``query`` is [batch, heads, tokens, head_dim], and the caches are [rows, kv_heads, max_length, head_dim].

    The boolean ``mask`` is [batch, 1, tokens, kv_len], and only that much of the first rows is read. Each token must be
    allowed some position. A ``softcap`` other than 0 bounds the scores with a tanh. ``sinks`` gives each head a further
    score that has no value. Without those two, the mask may also be one to add, one that broadcasts, or None.
    """
    batch, heads, tokens, head_dim = query.shape
    kv_heads, kv_len = keys.shape[1], keys.shape[2] if mask is None else mask.shape[-1]
    keys, values = (cache[:batch, :, :kv_len] for cache in (keys, values))
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True).contiguous()
    assert mask is not None
    scores = (query.reshape(batch, kv_heads, -1, tokens, head_dim) @ keys[:, :, None].mT).float() * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~mask[:, :, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(kv_heads, -1, 1, 1).expand(batch, -1, -1, tokens, 1)], -1)
    weights = scores.softmax(-1)[..., :kv_len].to(query.dtype)
    return (weights @ values[:, :, None]).reshape(batch, heads, tokens, -1)


def _attended(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], values.shape[3])


@dataclasses.dataclass(frozen=True)
class DecodeAttention:
    """One layer's call of the decode kernel. These are the fields of its plugin."""

    # Which pair of caches, in the table of addresses.
    cache: int
    slots: int
    max_length: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    softcap: float = 0.0
    window: int = 0
    chunk: int = 0
    has_sinks: bool = False
    # The QK norm and RoPE that the kernel first applies to the queries and the new keys.
    norm: str = "none"
    rotary_dim: int = 0

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    def from_json(text: str) -> DecodeAttention:
        return DecodeAttention(**json.loads(text))


def _only_in_an_engine(*_: Any) -> NoReturn:
    raise CollectiveError("decode_attention runs only in an engine; compile with enable(attention_kernel=False)")


def _decoded(inputs: list[torch.Tensor], fields: str) -> torch.Tensor:
    call = DecodeAttention.from_json(fields)
    return inputs[0].new_empty(*inputs[0].shape[:-1], call.heads * call.v_head_dim)


# Attention is one op so that tracing never compares kv_len with the cache's length, which would fix one or the other.
ATTEND = define(
    "attend(Tensor query, Tensor keys, Tensor values, Tensor? mask, float scale, float softcap, Tensor? sinks=None) "
    "-> Tensor",
    _attend,
    _attended,
    foldable=True,
)
# Returns ``mask``, marking it as causal attention after ``past_len`` positions, less what ``attention_mask``
# hides, and within a sliding window or a chunk where those are not 0.
CAUSAL_MASK = define(
    "causal_mask(Tensor mask, Tensor attention_mask, Tensor past_len, int window, int chunk) -> Tensor",
    lambda mask, *_: mask.clone(),
    lambda mask, *_: torch.empty_like(mask),
    foldable=True,
)
# The decode plugin, which finds the KV caches by their addresses, and writes the new keys and values to them.
DECODE_ATTENTION = define("decode_attention(Tensor[] inputs, str fields) -> Tensor", _only_in_an_engine, _decoded)
