"""Attention over the filled part of a key-value cache, with grouped heads left as they are.

It is one op so that tracing never compares the filled length with the cache's, which would fix one or the other.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from trt_collectives.ops.library import define


def _attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float, softcap: float
) -> torch.Tensor:
    """``query`` is [batch, heads, tokens, width], and the caches are [rows, fewer heads, length, width].

    The boolean ``mask`` is [batch, 1, tokens, span], and only that span of the first rows is read. Each token must be
    allowed some position. A ``softcap`` other than 0 bounds the scores with a tanh.
    """
    batch, heads, tokens, width = query.shape
    keys, values = (cache[:batch, :, : mask.shape[-1]] for cache in (keys, values))
    if not softcap:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True).contiguous()
    scores = query.reshape(batch, keys.shape[1], -1, tokens, width) @ keys[:, :, None].mT
    scores = (torch.tanh(scores * (scale / softcap)) * softcap).masked_fill(~mask[:, :, None], -torch.inf)
    weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
    return (weights @ values[:, :, None]).reshape(batch, heads, tokens, -1)


def _result(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], values.shape[3])


ATTEND = define(
    "attend(Tensor query, Tensor keys, Tensor values, Tensor mask, float scale, float softcap) -> Tensor",
    _attend,
    _result,
    foldable=True,
)
