"""Finds the copies of a trace that eager PyTorch leaves out at some sizes, as ``x.t().contiguous()`` at one row.

That matters once one of the two tensors is written and the other then read. Such sizes become a condition. So does
the layout of an input that is written, if that decides whether some op copies it.
"""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch

from trt_collectives.capture import accesses, branches, interception
from trt_collectives.capture.contents import contents, tensors_in
from trt_collectives.graph.assumptions import expression_of
from trt_collectives.integrations.torch.tensors import is_contiguous_as_traced, storage_of, tree_leaves

_RESHAPES = ("reshape", "reshape_as", "flatten")
_LAYOUT_CHANGES = ("contiguous", "ravel", "to")
_ORDERS = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}


class _Copy(NamedTuple):
    # The sizes at which eager copies too.
    condition: Any
    description: str


@dataclass(eq=False)
class _Memory:
    # Keeps the storage's address taken.
    tensor: torch.Tensor
    # All that are copied from one tensor, and the copies that lead from it to this one.
    family: list["_Memory"]
    copies: frozenset[_Copy] = frozenset()
    # For each write to a relative, the copies between the two.
    missed: set[frozenset[_Copy]] = field(default_factory=set)


class _InputLayouts:
    def __init__(self, inputs: list[Any]) -> None:
        self._inputs = {storage_of(x): (index, x) for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        # By storage, of an input and of its possible copies: that input's, the op, and its result.
        self._ops: dict[int, tuple[int, str, torch.Tensor]] = {}

    @property
    def are_watched(self) -> bool:
        return bool(self._ops)

    def note_op(self, name: str, source: torch.Tensor, result: torch.Tensor) -> None:
        if (own := storage_of(source)) in self._inputs:
            for storage in (own, storage_of(result)):
                self._ops.setdefault(storage, (own, f"the {name} at {interception.users_line()}", result))

    def note_writes(self, written: list[torch.Tensor]) -> None:
        for own, op, _ in (self._ops[storage] for storage in map(storage_of, written) if storage in self._ops):
            index, tensor = self._inputs[own]
            branches.assume_of_input(
                index,
                "{}.is_contiguous" if is_contiguous_as_traced(tensor) else "not {}.is_contiguous",
                f"whether {op} copies it depends on its strides, and one of the two is then written; add .clone() "
                "there, or lay it out like the example",
            )


def watched(model: torch.nn.Module, call: functools.partial[Any]) -> Any:
    """Makes a traced call of the model."""
    inputs = tree_leaves((call.args, call.keywords))
    sizes = [size for x in inputs for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    shape_env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    memories: dict[int, _Memory] = {}
    layouts = _InputLayouts(inputs)

    def among(tensors: list[torch.Tensor]) -> list[_Memory]:
        return [memories[key] for key in map(storage_of, tensors) if key in memories]

    def read(tensors: list[torch.Tensor]) -> None:
        for memory in among(tensors):
            while memory.missed:
                copies = sorted(memory.missed.pop(), key=str)
                reason = (
                    f"{copies[0].description} was traced as a copy, but at such sizes it shares memory with its "
                    "source, and one of the two is then written; add .clone(), or write in place to the source"
                )
                branches.assume(shape_env, (sympy.Or(*(each.condition for each in copies)), reason))

    def note_copy(name: str, source: torch.Tensor, result: torch.Tensor, kwargs: dict[str, Any]) -> None:
        parent = memories.get(storage_of(source)) or _Memory(source, [])
        # Where an earlier copy is left out, the source has other strides than in the trace.
        earlier = (each.condition for each in parent.copies)
        if (condition := sympy.And(_when_copied(name, source, result, kwargs), *earlier)) is not sympy.true:
            copies = parent.copies | {_Copy(condition, f"the {name} at {interception.users_line()}")}
            for memory in (parent, _Memory(result, parent.family, copies)):
                if storage_of(memory.tensor) not in memories:
                    parent.family.append(memories.setdefault(storage_of(memory.tensor), memory))

    def on_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if memories or layouts.are_watched:
            read(accesses.read_by(func, args, kwargs, result))
            layouts.note_writes(written := accesses.written_by(func, args, kwargs))
            for memory in among(written):
                for relative in (each for each in memory.family if each is not memory):
                    relative.missed.add(memory.copies ^ relative.copies)
        if (name := accesses.name_of(func)) in (*_RESHAPES, *_LAYOUT_CHANGES):
            source = accesses.tensors_among(args, kwargs)[0]
            if _depends_on_strides(name, source, result, kwargs):
                layouts.note_op(name, source, result)
                if shape_env is not None and storage_of(source) != storage_of(result):
                    note_copy(name, source, result, kwargs)
        return result

    with interception.Mode(on_call):
        result = call()
    if memories:
        read([*accesses.tensors_among(result, inputs), *tensors_in(contents(model)).values()])
    return result


def _depends_on_strides(name: str, source: torch.Tensor, result: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    is_always = name == "to" and (kwargs.get("copy") or "memory_format" not in kwargs)
    is_alike = (source.dtype, source.device, source.layout) == (result.dtype, result.device, torch.strided)
    return is_alike and not is_always


def _when_copied(name: str, source: torch.Tensor, result: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    """The condition for a copy, after ATen's ``computeStride``."""
    order = _ORDERS.get(kwargs.get("memory_format", torch.contiguous_format), range(source.dim()))
    sizes, strides = ([expression_of(each[dim]) for dim in order] for each in (source.shape, source.stride()))
    # The numbers of elements after which the result begins a new dimension, and so may have a gap.
    ends = []
    if name in _RESHAPES:
        ends = [math.prod(map(expression_of, result.shape[dim:])) for dim in range(1, result.dim())]
    else:
        # Not even single elements may lie apart.
        sizes, strides = [*sizes, sympy.Integer(2)], [*strides, sympy.Rational(1, 2)]
    gaps = []
    for outer, inner in itertools.combinations(range(len(sizes)), 2):
        are_neighbours = [sympy.Ne(sizes[outer], 1), *(sympy.Eq(x, 1) for x in sizes[outer + 1 : inner])]
        are_joined = [sympy.Ne(sizes[inner], 1), *(sympy.Ne(math.prod(sizes[inner:]), end) for end in ends)]
        gaps.append(sympy.And(*are_neighbours, *are_joined, sympy.Ne(strides[outer], sizes[inner] * strides[inner])))
    return sympy.Or(*gaps)
