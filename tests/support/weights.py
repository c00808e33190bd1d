"""Reads TensorRT's ``Weights``. Its bindings show the values only of dtypes that numpy has."""

import contextlib
import ctypes
from unittest import mock

import torch

from tests.support.layers import trt

_BITS = {trt.bfloat16: 16, trt.fp8: 8, trt.int4: 4, trt.fp4: 4, trt.e8m0: 8}
# By id. Such weights can only be made from an address, so a new object replaces the entry of a dead one.
_addresses = {}


@contextlib.contextmanager
def noting_addresses():
    def initialize(weights, *args, stock=trt.Weights.__init__, **kwargs):
        stock(weights, *args, **kwargs)
        if weights.dtype in _BITS and weights.size:
            _addresses[id(weights)] = int(kwargs["ptr"] if "ptr" in kwargs else args[1])

    with mock.patch.object(trt.Weights, "__init__", initialize):
        yield


def as_weights(value):
    if value is None:
        return trt.Weights()
    return value if isinstance(value, trt.Weights) else trt.Weights(value)


def content_of(weights):
    if not weights.size:
        return b""
    if weights.dtype in _BITS:
        return ctypes.string_at(_addresses[id(weights)], -(-weights.size * _BITS[weights.dtype] // 8))
    return weights.numpy().tobytes()


def unpack_int4(packed, count):
    """As int8. The header gives no order; in ONNX, whose weights TensorRT takes as they are, the low half is first."""
    halves = torch.stack([packed & 15, packed >> 4], -1).reshape(-1)[:count].to(torch.int8)
    return torch.where(halves < 8, halves, halves - 16)
