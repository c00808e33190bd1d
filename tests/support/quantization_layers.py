"""What TensorRT's quantize and dequantize layers compute. An int4 tensor is held as int8, one value in each byte."""

import torch

from tests.support.layers import FLOATS

RANGES = {"INT8": (-128, 127), "INT4": (-8, 7), "FP8": (-448, 448)}


def _scale_of_each(layer, x, scale):
    """In float32, and in a shape that broadcasts to that of ``x``."""
    assert x.dim() > 0, f"the input of {layer.name} is a scalar"
    assert scale.dtype in FLOATS and scale.dim() <= 2, f"the scale of {layer.name} has another dtype or rank"
    assert (scale > 0).all(), f"a scale of {layer.name} is not positive"
    scale = scale.float()
    if scale.numel() == 1 and layer.block_shape is None:
        return scale.reshape(())
    if scale.dim() == 1 and layer.block_shape is None:
        assert 0 <= layer.axis < x.dim() and len(scale) == x.shape[layer.axis], f"the axis of {layer.name} is wrong"
        assert layer.has_constant_input, f"{layer.name} has a scale for each channel of an activation"
        return scale.reshape(-1, *[1] * (x.dim() - 1 - layer.axis))

    assert layer.quantized_type != "INT8", f"{layer.name} has blocks of int8"
    assert scale.dim() == x.dim() == 2, f"the blocks of {layer.name} are not those of a matrix"
    block, rests = zip(*map(divmod, x.shape, scale.shape), strict=True)
    assert not any(rests) and 1 in block, f"the blocks of {layer.name} do not tile one dimension"
    if layer.block_shape is not None:
        stated = [whole if size == -1 else size for size, whole in zip(layer.block_shape, x.shape, strict=True)]
        assert stated == list(block), f"the block shape of {layer.name} is not that of its scale"
    return scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)


def _require_symmetry(layer, scale, zero_point):
    if zero_point is not None:
        assert zero_point.shape == scale.shape, f"the zero point of {layer.name} differs in shape from its scale"
        assert not zero_point.float().any(), f"the zero point of {layer.name} is not zero"


def quantize(layer, x, scale, zero_point=None):
    assert x.dtype in FLOATS and scale.dtype in (torch.float32, x.dtype), f"dtypes of {layer.name}"
    _require_symmetry(layer, scale, zero_point)
    scaled = (x.float() / _scale_of_each(layer, x, scale)).clamp(*RANGES[layer.quantized_type])
    # Both the cast to fp8 and torch's round send ties to even.
    if layer.quantized_type == "FP8":
        return scaled.to(layer.dtype)
    assert not scaled.isnan().any(), f"TensorRT does not say which integer {layer.name} makes of a NaN"
    return scaled.round().to(layer.dtype)


def dequantize(layer, x, scale, zero_point=None):
    assert layer.dtype in FLOATS, f"dtypes of {layer.name}"
    _require_symmetry(layer, scale, zero_point)
    return (x.float() * _scale_of_each(layer, x, scale)).to(layer.dtype)


QUANTIZATIONS = {"QUANTIZE": ("IQuantizeLayer", quantize), "DEQUANTIZE": ("IDequantizeLayer", dequantize)}
