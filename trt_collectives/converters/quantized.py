"""The converters of the quantized matmuls. Each spelling here was chosen by the launches that the builder plans for it.

FP8 may feed only a dequantize layer, and no int4 input takes a scale for each group of a row. So every matrix is first
dequantized with a scale of 1. The builder fuses that, and moves a gather of experts above it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.converters import experts
from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.ops.dtypes import FP8
from trt_collectives.ops.quantized import FP8_MAX, LEAST_TOKEN_SCALE, Method

aten = torch.ops.aten


class _Weights(NamedTuple):
    values: Tensor
    scale: Tensor
    input_scale: Tensor | None
    by_token: bool

    def method(self, *, has_few_rows: bool, is_gathered: bool) -> Method:
        has_fp8_inputs = self.by_token or self.input_scale is not None
        return Method.of(has_fp8_inputs=has_fp8_inputs, has_few_rows=has_few_rows, is_gathered=is_gathered)


def emit(
    layers: Layers,
    node: fx.Node,
    x: Any,
    values: Any,
    scale: Any,
    input_scale: Any,
    by_token: bool,
    has_few_rows: bool = False,
) -> Tensor:
    x, weights = layers.tensor(x), _weights(layers, values, scale, input_scale, by_token)
    rows = layers.reshape(x, (-1, int(value_of(node.args[0]).shape[-1])))
    method = weights.method(has_few_rows=has_few_rows, is_gathered=False)
    if weights.input_scale is not None and len(weights.scale.shape) == 0:
        # With two scalars the matmul applies the scales itself, and no kernel follows it.
        rounded = _dequantize(layers, _quantize(layers, rows, weights.input_scale), weights.input_scale, x.dtype)
        results = _matmul(layers, rounded, _dequantize(layers, weights.values, weights.scale, x.dtype))
    else:
        results = _product(layers, rows, weights, method, lambda tensor: tensor)
    return layers.call(aten.reshape.default, results, [*layers.shape(x)[:-1], weights.values.shape[0]])


def emit_experts(
    layers: Layers,
    node: fx.Node,
    x: Any,
    values: Any,
    scale: Any,
    input_scale: Any,
    by_token: bool,
    topk_ids: Any,
    has_few_rows: bool = False,
) -> Tensor:
    weights = _weights(layers, values, scale, input_scale, by_token)
    if weights.input_scale is not None:
        weights = weights._replace(input_scale=layers.reshape(weights.input_scale, (-1, 1, 1)))
    method = weights.method(has_few_rows=has_few_rows, is_gathered=True)

    def multiply(blocks: Tensor, of_owners: Callable[[Tensor], Tensor]) -> Tensor:
        return _product(layers, blocks, weights, method, of_owners)

    traced = value_of(node.args[0]), value_of(node.args[5])
    return experts.routed(layers, layers.tensor(x), topk_ids, traced, tuple(weights.values.shape)[:2], multiply)


def emit_cast(layers: Layers, node: fx.Node, x: Any, dtype: torch.dtype) -> Tensor:
    x, one = layers.tensor(x), _scalar(layers, 1.0)
    if dtype == FP8:
        return _quantize(layers, x, one)
    return _dequantize(layers, x, one, upstream.DTYPE.get().try_from(dtype).to(trt.DataType))


def _weights(layers: Layers, values: Any, scale: Any, input_scale: Any, by_token: bool) -> _Weights:
    def as_scale(value: Any) -> Tensor:
        is_scalar = not isinstance(value, trt.ITensor) and value.ndim == 0
        return _scalar(layers, float(value)) if is_scalar else layers.tensor(value)

    return _Weights(
        layers.tensor(values), as_scale(scale), None if input_scale is None else as_scale(input_scale), by_token
    )


def _product(
    layers: Layers, rows: Tensor, weights: _Weights, method: Method, of_owners: Callable[[Tensor], Tensor]
) -> Tensor:
    """``rows`` is [rows, in_features], or has blocks before that, whose experts ``of_owners`` picks from a tensor."""
    dtype, one, rank = rows.dtype, _scalar(layers, 1.0), len(rows.shape)
    times = functools.partial(layers.elementwise, "PROD")
    matrix = of_owners(_dequantize(layers, weights.values, one, trt.float32))
    scale = layers.cast(weights.scale, trt.float32)
    scale = of_owners(scale) if len(scale.shape) else layers.reshape(scale, (1,) * rank)
    if weights.values.dtype == trt.int8:
        matrix = _unpacked(layers, matrix)

    row_scale = _row_scale(layers, rows, weights, of_owners)
    if row_scale is not None:
        scaled = layers.elementwise("DIV", layers.cast(rows, trt.float32), row_scale)
        rows = _dequantize(layers, _quantize(layers, scaled, one), one, trt.float32)
    if method is Method.EXPANDED:
        return layers.matmul(rows, layers.cast(_scaled(layers, matrix, scale), dtype), transpose_second=True)
    if method is Method.FP8:
        results = _scaled(layers, _matmul(layers, rows, matrix), _transposed(layers, scale))
    else:
        results = _matvec(layers, layers.cast(rows, trt.float32), _scaled(layers, matrix, scale))
    return layers.cast(results if row_scale is None else times(results, row_scale), dtype)


def _row_scale(layers: Layers, rows: Tensor, weights: _Weights, of_owners: Callable[[Tensor], Tensor]) -> Tensor | None:
    rank = len(rows.shape)
    if weights.by_token:
        greatest = layers.reduce("MAX", layers.call(aten.abs.default, layers.cast(rows, trt.float32)), axis=rank - 1)
        scale = layers.elementwise("DIV", greatest, layers.scalar_like(greatest, FP8_MAX))
        return layers.elementwise("MAX", scale, layers.scalar_like(scale, LEAST_TOKEN_SCALE))
    if weights.input_scale is None:
        return None
    is_scalar = len(weights.input_scale.shape) == 0
    return layers.reshape(weights.input_scale, (1,) * rank) if is_scalar else of_owners(weights.input_scale)


def _unpacked(layers: Layers, packed: Tensor) -> Tensor:
    """By broadcasting, since the builder would not fuse a concatenation into the sum that follows."""
    *leading, columns = packed.shape
    kept = (0,) * len(leading)

    def pair(first: float, second: float) -> Tensor:
        with unset_fake_temporarily():
            return layers.tensor(torch.tensor([first, second], device="cpu").view(*[1] * len(packed.shape), 2))

    whole = layers.reshape(packed, (*kept, columns, 1))
    second = layers.call(aten.floor.default, layers.elementwise("PROD", whole, layers.scalar_like(whole, 1 / 16)))
    first = layers.elementwise("SUB", whole, layers.scalar_like(whole, 8))
    terms = layers.elementwise("PROD", first, pair(1.0, 0.0)), layers.elementwise("PROD", second, pair(-16.0, 1.0))
    return layers.reshape(layers.elementwise("SUM", *terms), (*kept, 2 * columns))


def _scaled(layers: Layers, tensor: Tensor, scale: Tensor) -> Tensor:
    """Each block of the last two dimensions times its factor."""
    (*leading, rows, columns), (*_, down, across) = tuple(tensor.shape), tuple(scale.shape)
    if down in (1, rows) and across in (1, columns):
        return layers.elementwise("PROD", tensor, scale)
    kept = (0,) * len(leading)
    blocks = layers.reshape(tensor, (*kept, down, -1 if rows < 0 else rows // down, across, columns // across))
    blocks = layers.elementwise("PROD", blocks, layers.reshape(scale, (*kept, down, 1, across, 1)))
    return layers.reshape(blocks, (*kept, rows, columns))


def _matvec(layers: Layers, rows: Tensor, matrix: Tensor) -> Tensor:
    """The rows are the inner dimension, so that neighbouring thread blocks find their weights in the L2 cache."""
    *leading, outputs, columns = matrix.shape
    kept = (0,) * len(leading)
    products = layers.elementwise(
        "PROD", layers.reshape(rows, (*kept, 1, -1, columns)), layers.reshape(matrix, (*kept, outputs, 1, columns))
    )
    return _transposed(layers, layers.reduce("SUM", products, axis=len(kept) + 2, keep=False))


def _matmul(layers: Layers, rows: Tensor, matrix: Tensor) -> Tensor:
    """With no cast between it and its dequantize layers, which would keep it from running in FP8."""
    operations = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
    return layers.output(layers.network.add_matrix_multiply(rows, operations[0], matrix, operations[1]))


def _transposed(layers: Layers, tensor: Tensor) -> Tensor:
    layer, rank = layers.named(layers.network.add_shuffle(tensor)), len(tensor.shape)
    layer.first_transpose = (*range(rank - 2), rank - 1, rank - 2)
    return layer.get_output(0)


def _scalar(layers: Layers, value: float) -> Tensor:
    return layers.reshape(layers.constant(value, torch.float32, 1), ())


def _quantize(layers: Layers, tensor: Tensor, scale: Tensor) -> Tensor:
    return layers.output(layers.network.add_quantize(tensor, scale, trt.fp8))


def _dequantize(layers: Layers, tensor: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    return layers.output(layers.network.add_dequantize(tensor, scale, dtype))
