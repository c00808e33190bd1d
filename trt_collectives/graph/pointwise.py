"""Questions about the casts and the arithmetic between an all-reduce and its norm."""

import math
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import dtype_of, same_size, tensor_of

_CASTS_AND_COPIES = ("to", "_to_copy", "type_as", "convert_element_type", "clone", "contiguous", "detach", "alias")


def short_name(node: fx.Node) -> str:
    """Such as ``add``, for an op of aten or prims; empty for any other node."""
    namespace, _, name = queries.name_of(node).partition("::")
    return name if namespace in ("aten", "prims") else ""


def is_number(argument: object) -> bool:
    """A finite constant that float32 can hold."""
    return isinstance(argument, int | float) and math.fabs(argument) <= torch.finfo(torch.float32).max


def is_metadata_check(node: fx.Node) -> bool:
    """Export puts a metadata check before each cast. It reads no element."""
    return short_name(node) == "_assert_tensor_metadata"


def readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_metadata_check(user)]


def is_cast_or_copy(node: fx.Node) -> bool:
    """Whether the node gives its first argument's elements, on the same device and in whatever dtype."""
    name = short_name(node)
    if name not in _CASTS_AND_COPIES and not (name == "dropout" and not queries.named_arguments(node)["train"]):
        return False
    source, result = tensor_of(node.args[0]), tensor_of(node)
    return source is not None and result is not None and source.device == result.device


def operands(node: fx.Node, name: str) -> tuple[Any, Any] | None:
    """The operands of a plain ``add``, ``sub``, ``mul`` or ``div``: no multiplier, and no rounding mode."""
    if short_name(node) != name:
        return None
    first, second, *options = queries.named_arguments(node).values()
    return (first, second) if all(option is None or option == 1 for option in options) else None


def other_operand(node: fx.Node, name: str, known: fx.Node) -> fx.Node | None:
    """The tensor that the op combines with ``known``."""
    both = operands(node, name) or ()
    others = [x for x in both if x is not known and isinstance(x, fx.Node) and tensor_of(x) is not None]
    return others[0] if others and any(x is known for x in both) else None


def is_row_of(row: Any, value: fx.Node, *, may_be_float32: bool) -> bool:
    """Whether ``row`` has an element for each column of the value, and broadcasts to no larger shape."""
    tensor, whole = tensor_of(row), tensor_of(value)
    if tensor is None or whole is None or not 0 < tensor.dim() <= whole.dim() or tensor.device != whole.device:
        return False
    fits = same_size(tensor.shape[-1], whole.shape[-1]) and all(same_size(size, 1) for size in tensor.shape[:-1])
    return fits and (tensor.dtype == whole.dtype or (may_be_float32 and tensor.dtype == torch.float32))


def before_widening(row: fx.Node, value: fx.Node) -> fx.Node:
    """The fused kernel upcasts a row of the value's dtype by itself."""
    is_widened = is_cast_or_copy(row) and dtype_of(row) == torch.float32
    return queries.operand(row) if is_widened and dtype_of(queries.operand(row)) == dtype_of(value) else row
