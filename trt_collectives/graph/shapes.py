"""Questions about the shapes in a graph. None adds a guard: what cannot be proved is false."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_collectives.integrations.torch.sizes import size_bounds, size_hint
from trt_collectives.ops.kinds import Size

# TensorRT's limit on the rank of a tensor.
MAX_DIMENSIONS = 8


def value_of(argument: Any) -> Any:
    """What an argument held when the graph was traced; None if that was not recorded."""
    return argument.meta.get("val") if isinstance(argument, fx.Node) else argument


def tensor_of(argument: Any) -> torch.Tensor | None:
    value = value_of(argument)
    return value if isinstance(value, torch.Tensor) else None


def dtype_of(argument: Any) -> torch.dtype | None:
    tensor = tensor_of(argument)
    return None if tensor is None else tensor.dtype


def shape_of(node: fx.Node) -> torch.Size:
    return cast(torch.Size, node.meta["val"].shape)


def same_size(first: Size, second: Size) -> bool:
    if first is second:
        return True
    first, second = value_of(first), value_of(second)
    return first is not None and second is not None and statically_known_true(first == second)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same_size, first, second))


def same_type(first: Any, second: Any) -> bool:
    """Whether two nodes are tensors of one shape, dtype and device."""
    a, b = tensor_of(first), tensor_of(second)
    return (
        a is not None and b is not None and (a.dtype, a.device) == (b.dtype, b.device) and same_shape(a.shape, b.shape)
    )


def is_contiguous(node: Any) -> bool:
    tensor = tensor_of(node)
    if tensor is None:
        return False
    if any(same_size(size, 0) for size in tensor.shape):
        return True
    expected: Size = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not same_size(size, 1) and not same_size(stride, expected):
            return False
        expected = expected * size
    return True


def element_bounds(shape: Sequence[Size]) -> tuple[int, int | None]:
    """The least and greatest number of elements. None means unbounded."""
    bounds = [size_bounds(size) for size in shape]
    uppers = [upper for _, upper in bounds if upper is not None]
    return math.prod(lower for lower, _ in bounds), math.prod(uppers) if len(uppers) == len(bounds) else None


def typical_elements(shape: Sequence[Size]) -> int:
    """For estimates: the number of elements with the example inputs."""
    hints = [size_hint(size) for size in shape]
    return math.prod(size_bounds(size)[0] if hint is None else hint for size, hint in zip(shape, hints, strict=True))
