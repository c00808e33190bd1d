"""Ops for mixture-of-experts (MoE) routing, where torch's own cannot run in an engine."""

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.library import define


def _count(values: torch.Tensor, length: int, source: str) -> torch.Tensor:
    counts = torch.bincount(values, minlength=length)
    if len(counts) > length:
        raise CollectiveError(
            f"bincount at {source} was traced for values below its minlength, {length}, but got {len(counts) - 1}"
        )
    return counts


def _expert_linear(x: torch.Tensor, weights: torch.Tensor, topk_ids: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """``x[t, j] @ weights[topk_ids[t, j]].T``, or zeros where that expert is not among the weights.

    ``x`` is [tokens, top_k or 1, in_features]. If a token selects an expert twice, those rows must be equal.
    ``weights`` is [experts, out_features, in_features], unless it ``is_transposed``.
    """
    results, rows = _expert_results(x, weights, topk_ids, is_transposed).zero_(), x.expand(*topk_ids.shape, -1)
    for expert in topk_ids[(topk_ids >= 0) & (topk_ids < len(weights))].unique().tolist():
        is_routed = topk_ids == expert
        results[is_routed] = rows[is_routed] @ (weights[expert] if is_transposed else weights[expert].T)
    return results


def _expert_results(
    x: torch.Tensor, weights: torch.Tensor, topk_ids: torch.Tensor, is_transposed: bool
) -> torch.Tensor:
    return x.new_empty(*topk_ids.shape, weights.shape[2 if is_transposed else 1])


# ``bincount`` with one count for each destination, so that the result's size is known.
COUNT = define(
    "count(Tensor values, int length, str source) -> Tensor",
    _count,
    lambda values, length, _: values.new_empty(length, dtype=torch.int64),
    foldable=True,
)
# ``cumsum`` of integers.
RUNNING_SUM = define(
    "running_sum(Tensor x, int dim) -> Tensor",
    lambda x, dim: x.cumsum(dim, dtype=x.dtype).contiguous(),
    lambda x, _: x.new_empty(x.shape),
    foldable=True,
)
# torch's ``gather``, for dynamic shapes.
GATHER = define(
    "gather(Tensor x, int dim, Tensor index) -> Tensor",
    lambda x, dim, index: x.gather(dim, index.long()).contiguous(),
    lambda x, _, index: x.new_empty(index.shape),
    foldable=True,
)
# One op, so that tracing never sees the blocks into which an engine sorts the tokens. ``chosen`` is topk_ids.
EXPERT_LINEAR = define(
    "expert_linear(Tensor x, Tensor weights, Tensor chosen, bool is_transposed) -> Tensor",
    _expert_linear,
    _expert_results,
    foldable=True,
)
