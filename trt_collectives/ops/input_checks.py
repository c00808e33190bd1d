"""The ops with which a compiled module refuses a call, before any of its collectives has started."""

from __future__ import annotations

import ast
import dataclasses
import functools
import json
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations.torch.dynamo import hidden_from_dynamo
from trt_collectives.ops.library import define

COMPILE_ANOTHER = "compile another module for such inputs"
# What a condition may name besides the inputs.
FUNCTIONS = {"math": math, "torch": torch, **{each.__name__: each for each in (abs, max, min, round)}}
# A condition may come from a file. With no other attributes and syntax than these, it can only do arithmetic.
_ATTRIBUTES = {"shape", "ndim", "is_contiguous", "_sym_sqrt", *(name for name in dir(math) if name[0] != "_")}
_ATTRIBUTES |= {name for name in dir(torch) if name.startswith("sym_")}
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript, ast.Tuple),
    *(ast.Name, ast.Constant, ast.Load, ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)


class Assumption(NamedTuple):
    # Python, in the names of the inputs: ``x.shape[1] % 3 != 0``.
    condition: str
    # Who assumes it, and what the caller can do.
    reason: str


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What a module needs of its inputs. Saved programs hold it as JSON: only add fields, with defaults."""

    # The names of the op's arguments.
    tensors: Sequence[str]
    numbers: Sequence[str]
    assumptions: Sequence[Assumption]
    # Positions among the tensors.
    written: Sequence[int] = ()

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> Requirements:
        plain = json.loads(text)
        return Requirements(**plain | {"assumptions": list(map(Assumption._make, plain["assumptions"]))})


@hidden_from_dynamo
def _check_inputs(tensors: Sequence[torch.Tensor], numbers: Sequence[int], requirements: str) -> None:
    layouts = tuple((tensor.shape, tensor.is_contiguous()) for tensor in tensors)
    needs = _require_assumptions(requirements, layouts, tuple(numbers))
    if pair := overlapping(tensors, needs.written):
        written, other = (needs.tensors[position] for position in pair)
        raise CollectiveError(
            f"the model writes to its input {written}, which shares memory with {other}; an engine would not see the "
            "write through both, so pass a clone"
        )


# A refusal is not cached, so a server's usual shapes cost one look-up.
@functools.lru_cache(maxsize=4096)
def _require_assumptions(text: str, layouts: Sequence[tuple[torch.Size, bool]], numbers: Sequence[int]) -> Requirements:
    needs = Requirements.from_json(text)
    inputs: dict[str, Any] = dict(zip(needs.numbers, numbers, strict=True))
    for name, (shape, is_contiguous) in zip(needs.tensors, layouts, strict=True):
        inputs[name] = types.SimpleNamespace(shape=shape, ndim=len(shape), is_contiguous=is_contiguous)
    for condition, reason in needs.assumptions:
        code = _compiled(condition)
        if not eval(code, {"__builtins__": {}, **FUNCTIONS}, inputs):
            given = ", ".join(_describe(name, inputs[name]) for name in code.co_names if name in inputs)
            raise CollectiveError(f"the module needs {condition}, but {given}: {reason}")
    return needs


@functools.lru_cache(maxsize=4096)
def _compiled(condition: str) -> types.CodeType:
    tree = ast.parse(condition, mode="eval")
    nodes = ast.walk(tree)
    if not all(x.attr in _ATTRIBUTES if isinstance(x, ast.Attribute) else isinstance(x, _SYNTAX) for x in nodes):
        raise CollectiveError(f"the module's condition {condition!r} is not arithmetic on sizes; compile it again")
    return compile(tree, "<assumption>", "eval")


def _describe(name: str, value: Any) -> str:
    return f"{name} has shape {list(value.shape)}" if hasattr(value, "shape") else f"{name} is {value}"


def overlapping(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> tuple[int, int] | None:
    """The positions of a written tensor and of another that shares an element with it, if there are any."""
    if not written:
        return None
    # A model has two KV cache tensors for each layer, too many to compare each pair at each call.
    ranges = sorted((*_address_range(tensor), position) for position, tensor in enumerate(tensors) if tensor.numel())
    for index, (_, end, first) in enumerate(ranges, 1):
        while index < len(ranges) and ranges[index][0] < end:
            pair = (first, ranges[index][2]) if first in written else (ranges[index][2], first)
            a, b = (tensors[position] for position in pair)
            # Views of one tensor, such as the two halves of a cache, may interleave and still share no element.
            if pair[0] in written and a.device == b.device and np.shares_memory(_layout(a), _layout(b)):
                return pair
            index += 1
    return None


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first element, and that after the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _layout(tensor: torch.Tensor) -> Any:
    """An array at the tensor's address, for arithmetic only. The memory may be a GPU's."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _check_constant(value: object, traced: object, name: str) -> None:
    # A NaN differs from itself.
    if isinstance(value, torch.Tensor) or (value != traced and repr(value) != repr(traced)):
        refuse_constant(value, traced, name)


def refuse_constant(value: object, traced: object, name: str) -> NoReturn:
    given = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
    raise CollectiveError(
        f"the module needs {name} == {traced!r}, but it is {given}: tracing made a constant of it; {COMPILE_ANOTHER}"
    )


def _check_sizes(inputs: Sequence[torch.Tensor], largest: Sequence[int]) -> None:
    limits = iter(largest)
    for tensor in inputs:
        for dim, (size, limit) in enumerate(zip(tensor.shape, limits, strict=False)):
            if 0 <= limit < size:
                raise CollectiveError(
                    f"an input of shape {list(tensor.shape)} is beyond the shapes that were compiled for: "
                    f"dimension {dim} can be at most {limit}"
                )


CHECK_INPUTS = define(
    "check_inputs(Tensor[] tensors, SymInt[] numbers, str requirements) -> ()", _check_inputs, lambda *_: None
)
CHECK_CONSTANT = define("check_constant(Any value, Any traced, str name) -> ()", _check_constant, lambda *_: None)
# ``largest`` bounds each dimension of each input, or is -1. The op checks routed rows, and inputs in format 1.
CHECK_SIZES = define("check_sizes(Tensor[] inputs, int[] largest) -> ()", _check_sizes, lambda *_: None)
