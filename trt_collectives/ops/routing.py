"""What a mixture of experts needs of a graph, and torch's own ops cannot give an engine."""

from __future__ import annotations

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


def _expert_linear(x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """``x[t, j] @ weights[chosen[t, j]].T``, or zeros where that expert is not among the weights.

    ``x`` is [tokens, choices, width], or has one row for all of a token's choices. If a token chooses an expert twice,
    those rows must be equal. ``weights`` is [experts, results, width], unless it ``is_transposed``.
    """
    results, rows = _expert_results(x, weights, chosen, is_transposed).zero_(), x.expand(*chosen.shape, -1)
    for expert in chosen[(chosen >= 0) & (chosen < len(weights))].unique().tolist():
        is_its = chosen == expert
        results[is_its] = rows[is_its] @ (weights[expert] if is_transposed else weights[expert].T)
    return results


def _expert_results(x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    return x.new_empty(*chosen.shape, weights.shape[2 if is_transposed else 1])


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
# It is one op so that tracing never sees the sizes of the blocks into which an engine sorts the tokens.
EXPERT_LINEAR = define(
    "expert_linear(Tensor x, Tensor weights, Tensor chosen, bool is_transposed) -> Tensor",
    _expert_linear,
    _expert_results,
    foldable=True,
)
