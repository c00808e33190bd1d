"""The attention masks of a traced step, through transformers' ``AttentionMaskInterface``."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from trt_collectives.ops.attention import CAUSAL_MASK

Rule = Callable[..., torch.Tensor]


def mask(*, q_length: int, q_offset: Any, mask_function: Rule, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
    """``mask_function`` is the model's rule for a type of layer, such as a causal window."""
    batch, kv_len = attention_mask.shape

    def along(dim: int, size: int) -> torch.Tensor:
        return torch.arange(size, device=attention_mask.device).view([-1 if d == dim else 1 for d in range(4)])

    queries, keys = along(2, q_length) + q_offset, along(3, kv_len)
    # Padding attends to itself. With nothing at all it would become NaN, which no later mask could hide.
    is_visible: torch.Tensor = attention_mask.unsqueeze(1).unsqueeze(1) | (queries == keys)
    result = mask_function(along(0, batch), along(1, 1), queries, keys) & is_visible
    if (known := _window_and_chunk(mask_function)) is not None and isinstance(q_offset, torch.Tensor):
        result = CAUSAL_MASK(result, attention_mask, q_offset, *known)
    return result


def _window_and_chunk(rule: Rule) -> tuple[int, int] | None:
    """None unless the rule is transformers' own causal one, or that within its sliding window or its chunks."""
    if rule is masking_utils.causal_mask_function:
        return 0, 0
    parts = _arguments_of(rule, masking_utils.and_masks()).get("mask_functions", ())
    if len(parts) != 2 or parts[1] is not masking_utils.causal_mask_function:
        return None
    window = _arguments_of(parts[0], masking_utils.sliding_window_overlay(1)).get("sliding_window", 0)
    chunk = _arguments_of(parts[0], masking_utils.chunked_overlay(1, None)).get("chunk_size", 0)
    return (window, chunk) if type(window) is type(chunk) is int and max(window, chunk) > 0 else None


def _arguments_of(rule: Rule, example: Rule) -> dict[str, Any]:
    """What the rule was made from, if the same function made it and the example."""
    is_alike = getattr(rule, "__code__", None) is example.__code__
    return dict(inspect.getclosurevars(rule).nonlocals) if is_alike else {}
