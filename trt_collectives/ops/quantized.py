"""Matmuls with quantized weights, which stay quantized in memory.

``values`` is [..., out_features, in_features] of FP8, or has half as many columns of int8 for INT4. ``scale`` is a
factor for all of it, or has its rank and a factor for each of its equal blocks. Saved models hold these ops' schemas:
only append to them, with defaults.
"""

import enum
from typing import Any

import torch
import torch.nn.functional as F

from trt_collectives.ops.dtypes import FLOATS, FP8
from trt_collectives.ops.library import define

FP8_MAX = torch.finfo(FP8).max
# Keeps a token of zeros from being divided by zero.
LEAST_TOKEN_SCALE = 2.0**-40
# A byte of INT4 is 16 * second + (first + 8), for two neighbours in a row that are each from -8 to 7.
PACKED_INT4 = torch.int8


class Method(enum.Enum):
    """How an engine multiplies. The values are for ``explain``."""

    FP8 = "an FP8 matmul"
    MATVEC = "one kernel that dequantizes as it multiplies"
    EXPANDED = "expanded to a whole matrix on each call"

    @classmethod
    def of(cls, *, has_fp8_inputs: bool, has_few_rows: bool, is_gathered: bool) -> "Method":
        """TensorRT's matmul reads quantized weights that are inputs only if its other operand is FP8 too.

        Any other it first writes out, and so it does gathered experts. But the builder fuses all of that into a sum of
        products, which has no tensor cores, and so suits only a few rows.
        """
        if has_few_rows and (is_gathered or not has_fp8_inputs):
            return cls.MATVEC
        return cls.FP8 if has_fp8_inputs else cls.EXPANDED


def columns_of(values: torch.Tensor) -> int:
    return values.shape[-1] * (2 if values.dtype == PACKED_INT4 else 1)


def describe(values: torch.Tensor, scale: torch.Tensor) -> str:
    kind, groups = "INT4" if values.dtype == PACKED_INT4 else "FP8", scale.shape[-1] if scale.dim() else 1
    if groups > 1:
        return f"{kind} in blocks of {values.shape[-2] // scale.shape[-2]} x {columns_of(values) // groups}"
    return f"{kind} by {'channel' if scale.dim() and scale.shape[-2] > 1 else 'tensor'}"


def dequantized(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """One matrix, in float32."""
    if values.dtype == PACKED_INT4:
        values = torch.stack([(values & 15) - 8, values >> 4], -1).flatten(-2)
    down, across = scale.shape or (1, 1)
    blocks = values.float().view(down, len(values) // down, across, -1)
    return (blocks * scale.float().view(down, 1, across, 1)).view(values.shape)


def linear(
    x: torch.Tensor,
    values: torch.Tensor,
    scale: torch.Tensor,
    input_scale: torch.Tensor | None,
    by_token: bool,
    has_few_rows: bool = False,
) -> torch.Tensor:
    """``x`` is first rounded to FP8 if it has an ``input_scale``, or ``by_token`` with a scale from each row."""
    rows = x.float()
    if by_token:
        input_scale = (rows.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=LEAST_TOKEN_SCALE)
    if input_scale is not None:
        rows = (rows / input_scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * input_scale
    return F.linear(rows, dequantized(values, scale)).to(x.dtype).contiguous()


def _results(x: torch.Tensor, values: torch.Tensor, *_: Any) -> torch.Tensor:
    if x.dtype not in FLOATS or x.shape[-1] != columns_of(values):
        raise ValueError(f"a quantized matrix of {columns_of(values)} columns got {x.dtype} of shape {list(x.shape)}")
    return x.new_empty(*x.shape[:-1], values.shape[-2])


def _expert_results(x: torch.Tensor, values: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(*rest[3].shape, values.shape[1])


def _expert_linear(
    x: torch.Tensor,
    values: torch.Tensor,
    scale: torch.Tensor,
    input_scale: torch.Tensor | None,
    by_token: bool,
    topk_ids: torch.Tensor,
    has_few_rows: bool = False,
) -> torch.Tensor:
    """As ``expert_linear``. Both scales have the experts first."""
    results, rows = x.new_zeros(*topk_ids.shape, values.shape[1]), x.expand(*topk_ids.shape, -1)
    for expert in topk_ids[(topk_ids >= 0) & (topk_ids < len(values))].unique().tolist():
        is_routed, of_input = topk_ids == expert, None if input_scale is None else input_scale[expert]
        results[is_routed] = linear(rows[is_routed], values[expert], scale[expert], of_input, by_token)
    return results


_OPERANDS = "Tensor x, Tensor values, Tensor scale, Tensor? input_scale, bool by_token"
QUANTIZED_LINEAR = define(
    f"quantized_linear({_OPERANDS}, bool has_few_rows=False) -> Tensor", linear, _results, foldable=True
)
QUANTIZED_EXPERT_LINEAR = define(
    f"quantized_expert_linear({_OPERANDS}, Tensor topk_ids, bool has_few_rows=False) -> Tensor",
    _expert_linear,
    _expert_results,
    foldable=True,
)
CAST_FLOAT8 = define(
    "cast_float8(Tensor x, ScalarType dtype) -> Tensor",
    lambda x, dtype: x.to(dtype),
    lambda x, dtype: torch.empty_like(x, dtype=dtype),
    foldable=True,
)
