"""What TensorRT's convolution and deconvolution compute. Weights reach them as inputs, however they were given."""

import math

import torch
import torch.nn.functional as F

from tests.support.layers import FLOATS


def _operands(layer, x, kernel, bias, *, is_transposed):
    """In float32, and the kernel in its shape."""
    assert len(layer.kernel_size_nd) in (2, 3) and x.dim() == len(layer.kernel_size_nd) + 2, f"ranks of {layer.name}"
    assert kernel is not None, f"{layer.name} has no kernel"
    assert x.dtype in FLOATS and all(w is None or w.dtype == x.dtype for w in (kernel, bias)), f"dtypes of {layer.name}"
    channels, maps, groups = x.shape[1], layer.num_output_maps, layer.num_groups
    assert channels % groups == maps % groups == 0, f"the groups of {layer.name} are uneven"
    shape = (*((channels, maps // groups) if is_transposed else (maps, channels // groups)), *layer.kernel_size_nd)
    assert kernel.shape in (shape, (math.prod(shape),)), f"the kernel of {layer.name} does not fit {shape}"
    assert bias is None or bias.shape == (maps,), f"the bias of {layer.name} is not one for each map"
    bias = torch.zeros(maps) if bias is None else bias.float()
    return x.float(), kernel.float().reshape(shape), bias.reshape(maps, *[1] * (x.dim() - 2))


def _padding(layer, x, *, is_transposed):
    """The amounts before and after each dimension, the last one first, as torch pads."""
    mode, amounts = layer.padding_mode, []
    settings = layer.kernel_size_nd, layer.dilation_nd, layer.stride_nd, layer.pre_padding, layer.post_padding
    for size, taps, dilation, stride, before, after in zip(x.shape[2:], *settings, strict=True):
        reach = 1 + dilation * (taps - 1)
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            total = max(reach - stride, 0) if is_transposed else (size - 1) // stride * stride + reach - size
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        else:
            assert mode in ("EXPLICIT_ROUND_DOWN", "EXPLICIT_ROUND_UP"), mode
        # A deconvolution may have none, and the header does not say what it means in a convolution.
        assert min(before, after) >= 0, f"{layer.name} has negative padding"
        if mode == "EXPLICIT_ROUND_UP" and not is_transposed:
            after += -(size + before + after - reach) % stride
        amounts = [before, after, *amounts]
    return amounts


def convolution(layer, x, kernel=None, bias=None):
    x, kernel, bias = _operands(layer, x, kernel, bias, is_transposed=False)
    padded = F.pad(x, _padding(layer, x, is_transposed=False))
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    sums = convolve(padded, kernel, stride=layer.stride_nd, dilation=layer.dilation_nd, groups=layer.num_groups)
    return (sums + bias).to(layer.dtype)


def deconvolution(layer, x, kernel=None, bias=None):
    x, kernel, bias = _operands(layer, x, kernel, bias, is_transposed=True)
    convolve = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    sums = convolve(x, kernel, stride=layer.stride_nd, dilation=layer.dilation_nd, groups=layer.num_groups)
    trimmed = F.pad(sums, [-amount for amount in _padding(layer, x, is_transposed=True)])
    return (trimmed + bias).to(layer.dtype)


CONVOLUTIONS = {
    "CONVOLUTION": ("IConvolutionLayer", convolution),
    "DECONVOLUTION": ("IDeconvolutionLayer", deconvolution),
}
