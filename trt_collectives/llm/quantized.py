"""Quantized matrices in a model, and what the traced graph needs to know of them."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import value_of
from trt_collectives.ops import quantized
from trt_collectives.ops.quantized import QUANTIZED_EXPERT_LINEAR, QUANTIZED_LINEAR, Method

# By a count of instructions, a sum of products costs as much as an expansion at some 4 to 8 rows. An engine serves
# every batch up to its greatest, so the limit is above that.
MOST_ROWS_OF_A_MATVEC = 16


class QuantizedMatrix(torch.nn.Module):
    """Takes the place of a linear layer, or of a parameter that holds a matrix for each expert.

    It has no ``weight``, so that a model which reads one fails instead of using it unscaled.
    """

    def __init__(
        self, values: torch.Tensor, scale: torch.Tensor, input_scale: torch.Tensor | None, *, by_token: bool
    ) -> None:
        super().__init__()
        is_scalar = values.dim() == 2 and scale.numel() == 1
        self.values = torch.nn.Buffer(values)
        self.scale = torch.nn.Buffer(scale.reshape(()).float() if is_scalar else scale)
        self.register_buffer("input_scale", input_scale)
        self.by_token = by_token
        self.bias: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor | None = None) -> torch.Tensor:
        operands = x, self.values, self.scale, self.input_scale, self.by_token
        y: torch.Tensor = (
            QUANTIZED_LINEAR(*operands) if topk_ids is None else QUANTIZED_EXPERT_LINEAR(*operands, topk_ids)
        )
        return y if self.bias is None else y + self.bias


def compact(scale: torch.Tensor) -> torch.Tensor:
    """From a scale for each row, to one for each of the largest equal blocks of rows that have the same."""
    differs = (scale[..., 1:, :] != scale[..., :-1, :]).movedim(-2, 0).flatten(1).any(1)
    rows = math.gcd(scale.shape[-2], *(differs.nonzero().flatten() + 1).tolist())
    return scale[..., ::rows, :].clone(memory_format=torch.contiguous_format)


def joined_scale(scales: Sequence[torch.Tensor], rows: Sequence[int]) -> torch.Tensor:
    """That of matrices with these numbers of rows, one below the other."""
    grids = [scale if scale.dim() else scale.view(1, 1) for scale in scales]
    return compact(torch.cat([x.repeat_interleave(n // len(x), 0) for x, n in zip(grids, rows, strict=True)]))


def choose_methods(graph: fx.Graph, tokens: int) -> Counter[tuple[str, str]]:
    """For a graph that gets at most so many tokens. Counts the matmuls by their format and their method."""
    counts = Counter[tuple[str, str]]()
    for node in graph.nodes:
        if node.target not in (QUANTIZED_LINEAR, QUANTIZED_EXPERT_LINEAR):
            continue
        named = queries.named_arguments(node)
        values, is_gathered, rows = value_of(named["values"]), "topk_ids" in named, tokens
        if is_gathered:
            # The height of a block in converters/experts.py.
            rows = min(tokens, tokens * value_of(named["topk_ids"]).shape[1] // len(values))
        named["has_few_rows"] = rows <= MOST_ROWS_OF_A_MATVEC
        node.args, node.kwargs = tuple(named.values()), {}
        inputs = "by token" if named["by_token"] else "" if named["input_scale"] is None else "by tensor"
        method = Method.of(has_fp8_inputs=bool(inputs), has_few_rows=named["has_few_rows"], is_gathered=is_gathered)
        form = quantized.describe(values, value_of(named["scale"])) + f", with inputs in FP8 {inputs}" * bool(inputs)
        counts[("experts in " if is_gathered else "") + form, method.value] += 1
    return counts
