"""A parameter in its files, together with its scales if it is quantized.

The scales are spread to the parameter's own shape. So whatever joins, splits or slices the one does the same to the
others, and a shard need not end where a block does.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from trt_collectives.llm.checkpoint import schemes
from trt_collectives.llm.checkpoint.lazy import Indices, Lazy, cat
from trt_collectives.llm.checkpoint.schemes import Scheme
from trt_collectives.llm.quantized import QuantizedMatrix, compact
from trt_collectives.ops.dtypes import FP8
from trt_collectives.ops.quantized import PACKED_INT4

# What follows a matrix's name. The "inverse" is a factor too.
_SCALES, _INPUT_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv"), ("input_scale", "activation_scale")
# The zero points of a symmetric scheme are zeros, and the other scales are those of a KV cache.
UNUSED = ("weight_zero_point", "input_zero_point", "k_scale", "v_scale", "k_bias", "v_bias", "output_scale")
_INT4_IN_A_WORD = 8


@dataclasses.dataclass(frozen=True)
class Weight:
    # For INT4, each element stands for the int32 that holds it.
    values: Lazy
    scale: Lazy | None = None
    input_scale: Lazy | None = None
    # The size of a scale's blocks in each dimension; 0 for all of it.
    block: tuple[int, ...] = ()
    by_token: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def map(self, view: Callable[[Lazy], Lazy], block: tuple[int, ...] | None = None) -> Weight:
        parts = (None if each is None else view(each) for each in (self.scale, self.input_scale))
        return Weight(view(self.values), *parts, self.block if block is None else block, self.by_token)  # type: ignore[call-arg, arg-type]

    def transpose(self, first: int, second: int) -> Weight:
        block = list(self.block)
        if block:
            block[first], block[second] = block[second], block[first]
        return self.map(lambda each: each.transpose(first, second), tuple(block))

    def with_leading_dimension(self) -> Weight:
        return self.map(Lazy.with_leading_dimension, self.block and (1, *self.block))

    def alignment(self, dim: int) -> int:
        """A shard that begins at a multiple of this has no more scales than its share."""
        is_packed = self.scale is not None and self.values.dtype == torch.int32 and dim in (-1, len(self.shape) - 1)
        return math.lcm(self.block[dim] or 1, _INT4_IN_A_WORD if is_packed else 1) if self.block else 1

    def read_quantized(self, indices: Indices, device: torch.device) -> QuantizedMatrix:
        """The columns must be one range."""
        assert self.scale is not None
        *others, columns = indices
        start, count, step = int(columns[0]), len(columns), self.block[-1]
        if self.values.dtype == FP8:
            values = self.values.read(indices, FP8, device)
        elif start % _INT4_IN_A_WORD or count % _INT4_IN_A_WORD:
            raise ValueError(f"a shard of INT4 needs a multiple of {_INT4_IN_A_WORD} columns, not {count}")
        else:
            words = self.values.read([*others, columns[::_INT4_IN_A_WORD]], torch.int32, device)
            # Both halves of a byte are stored plus 8. This takes that from the upper one.
            values = words.view(PACKED_INT4).bitwise_xor_(-128)
        is_in_one_block = not step or start // step == (start + count - 1) // step
        group = count if is_in_one_block else math.gcd(step, start, count)
        dtype = self.scale.dtype if self.scale.dtype.itemsize == 2 else torch.float32
        scale = compact(self.scale.read([*others, columns[::group]], dtype, device))
        # TensorRT multiplies in FP8 only with a scale for each row or for all. Otherwise the inputs are not rounded.
        if step or self.values.dtype != FP8:
            return QuantizedMatrix(values, scale, None, by_token=False)
        if self.input_scale is None:
            return QuantizedMatrix(values, scale, None, by_token=self.by_token)
        # Matrices that were joined have the same input, and so the same scale for it.
        input_scale = self.input_scale.read([*others, columns[:1]], torch.float32, device).amax((-2, -1))
        return QuantizedMatrix(values, scale, input_scale, by_token=False)


def joined(parts: Sequence[Weight], dim: int) -> Weight:
    kinds = {(part.values.dtype if part.scale else None, part.block, part.input_scale is None) for part in parts}
    if len(kinds) > 1:
        raise ValueError("its parts are not quantized alike")
    columns = zip(*((part.values, part.scale, part.input_scale) for part in parts), strict=True)
    values, scale, input_scale = (each[0] and cat(each, dim) for each in columns)
    return Weight(values, scale, input_scale, parts[0].block, parts[0].by_token)


def weights_in(tensors: Mapping[str, Lazy], known: Mapping[str, Scheme]) -> dict[str, Weight]:
    """By the names that they would have unquantized."""
    weights, rest = {}, dict(tensors)
    for name, tensor in tensors.items():
        is_packed = name.endswith("weight_packed")
        is_fp8 = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 and "scale" not in name
        if (is_packed or is_fp8) and not name.endswith(UNUSED):
            weights[name.removesuffix("_packed")] = _quantized(name, rest, known, is_packed=is_packed)
    return weights | {name: Weight(tensor) for name, tensor in rest.items()}


def _quantized(name: str, rest: dict[str, Lazy], known: Mapping[str, Scheme], *, is_packed: bool) -> Weight:
    """Takes the matrix and its scales out of ``rest``."""
    values, plain = rest.pop(name), name.removesuffix("_packed")
    # A linear layer has "weight" and "weight_scale". Experts in one tensor have "up_proj" and "up_proj_weight_scale".
    prefix = plain.removesuffix("weight") if plain.endswith(".weight") else f"{plain}_"

    def take(suffixes: Sequence[str]) -> Lazy | None:
        return next((rest.pop(prefix + suffix) for suffix in suffixes if prefix + suffix in rest), None)

    kind, scale, input_scale = schemes.INT4 if is_packed else schemes.FP8, take(_SCALES), take(_INPUT_SCALES)
    if values.dtype != (torch.int32 if is_packed else FP8) or kind not in known:
        schemes.refuse(f"{values.dtype} in {name}" + ("" if known else ", but has no quantization_config"))
    if scale is None or not scale.dtype.is_floating_point:
        raise ValueError(f"the checkpoint's {name} is in {kind}, but has no {prefix}{_SCALES[0]} of floats")
    shape = values.shape
    if is_packed:
        take(["weight_shape"])
        shape = (*shape[:-1], shape[-1] * _INT4_IN_A_WORD)
        values = values.spread(shape, (*[1] * (len(shape) - 1), _INT4_IN_A_WORD))
    block = _block_of(name, shape, scale.shape, known[kind].block)
    if input_scale is not None:
        input_scale = input_scale.spread(shape, _sizes(shape, _block_of(name, shape, input_scale.shape, None)))
    return Weight(values, scale.spread(shape, _sizes(shape, block)), input_scale, block, known[kind].by_token)


def _block_of(name: str, shape: Sequence[int], stored: Sequence[int], block: Sequence[int] | None) -> tuple[int, ...]:
    """Tools give a scale's grid further dimensions of 1, or none, so it is known by the others."""
    experts = (1,) * (len(shape) - 2)
    blocks = [(*experts, *block)] if block else []
    blocks += [(0,) * len(shape), (*experts, 0, 0), (*experts, 1, 0), *([(*experts, 0, 1)] if experts else [])]
    grids = {each: [-(-x // step) for x, step in zip(shape, _sizes(shape, each), strict=True)] for each in blocks}
    exact = [each for each, grid in grids.items() if grid == list(stored)]
    fitting = exact or [each for each, grid in grids.items() if _without_ones(grid) == _without_ones(stored)]
    # Square experts with a scale for each channel must tell which dimension that is.
    if len({tuple(grids[each]) for each in fitting if 0 in each}) > 1 or not fitting:
        raise ValueError(f"cannot tell how a scale of shape {list(stored)} covers {name}, of shape {list(shape)}")
    return fitting[0]


def _without_ones(sizes: Sequence[int]) -> list[int]:
    return [size for size in sizes if size > 1]


def _sizes(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [step or size for size, step in zip(shape, block, strict=False)]
