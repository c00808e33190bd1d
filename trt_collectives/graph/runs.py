"""Recognizes a write to consecutive positions of a KV cache, in the forms that functionalization leaves.

Matching leaves the graph as it is. Only a run's ``update`` and ``starts`` add nodes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import same_shape, same_size, value_of
from trt_collectives.integrations.torch.sizes import ITEM
from trt_collectives.ops.cache import BATCH, POSITIONS, WRITE_CACHE

aten = torch.ops.aten
_Make = Callable[[Editor], fx.Node]


class NotARun(Exception):
    """The write is not to consecutive positions. The message is the reason that a report gives."""


@dataclass(frozen=True)
class Run:
    # What is written to.
    base: fx.Node
    # [batch, heads, tokens, head_dim], of the cache's dtype.
    update: _Make
    # One position for all sequences, or one for each.
    starts: _Make
    # Equal for runs that start at the same positions.
    origin: object


def run_written_by(node: fx.Node) -> Run:
    """``node`` is a cache's new value. Raises ``NotARun``."""
    if node.target not in _READERS:
        raise NotARun("it is not written by position")
    return _READERS[node.target](node, *queries.named_arguments(node).values())


def _of_write_cache(node: fx.Node, cache: fx.Node, update: fx.Node, at: fx.Node, in_place: bool) -> Run:
    return Run(cache, lambda _: update, lambda _: at, at)


def _of_copy(node: fx.Node, target: fx.Node, source: Any, non_blocking: bool) -> Run:
    if not isinstance(source, fx.Node) or not _is_same_part((run := run_written_by(source)).base, target):
        raise NotARun("it is not written by position")
    return run


def _of_index_copy(node: fx.Node, cache: fx.Node, dim: int, index: fx.Node, source: fx.Node) -> Run:
    if dim % 4 != POSITIONS:
        raise NotARun("it is not written along its third dimension alone")
    return Run(cache, lambda _: source, _first_of(index), index)


def _of_index_put(node: fx.Node, cache: fx.Node, indices: list[Any], values: fx.Node, accumulate: bool) -> Run:
    sequences, heads, index, columns = [*indices, None, None, None][:4]
    if accumulate or heads is not None or index is None or columns is not None:
        raise NotARun("it is not written along its third dimension alone")
    if value_of(index).dim() != 1 or value_of(index).dtype not in (torch.int32, torch.int64):
        raise NotARun("its positions are not provably consecutive")
    batch, head_count, length, head_dim = value_of(cache).shape
    [count] = value_of(index).shape
    wrapped = functools.partial(wrap_negative, index=index, length=length)

    if sequences is not None:
        if not same_size(_start_of_range(sequences), 0) or not same_shape(value_of(sequences).shape, [count]):
            raise NotARun("its sequences are not provably the first ones")
        rows = _fitted(values, cache, [count, head_count, head_dim])
        return Run(
            cache, lambda edit: edit.call(aten.unsqueeze.default, rows(edit), POSITIONS), wrapped, (index, length)
        )
    update = _fitted(values, cache, [batch, head_count, count, head_dim])
    if same_size(count, 1):
        return Run(cache, update, wrapped, (index, length))
    first = _first_of(index)
    if not _is_never_negative(index):
        raise NotARun("an index may be negative and wrap around; use index_copy_ or write_cache")
    return Run(cache, update, first, index)


def _of_slice_scatter(node: fx.Node, cache: fx.Node, source: fx.Node, dim: int, start: Any, end: Any, step: Any) -> Run:
    whole, part, dim = value_of(cache).shape, value_of(source).shape, dim % 4
    if not same_size(step, 1):
        raise NotARun("its slice has a step")
    if dim != POSITIONS or same_shape(whole, part):
        if not same_shape(whole, part) and (dim != BATCH or not same_size(start or 0, 0)):
            raise NotARun("it is not written along its third dimension alone")
        # As in cache[:batch, :, start:end] = ..., the run is in a view of the first sequences.
        run = run_written_by(source)
        if not _is_leading_part(run.base, cache, part):
            raise NotARun("it is not written by position")
        return Run(cache, run.update, run.starts, run.origin)

    update, start, length = _assigned(source, cache), start or 0, whole[POSITIONS]
    if isinstance(start, int):
        start = slice(start, None).indices(length)[0]
    starts = functools.partial(_as_tensor, start, value_of(cache).device)
    if _is_never_negative(start):
        return Run(cache, update, starts, start)
    if same_size(part[POSITIONS], 1):
        return Run(cache, update, lambda edit: wrap_negative(edit, starts(edit), length), (start, length))
    raise NotARun("its slice may start at a negative position")


_READERS: dict[Any, Callable[..., Run]] = {
    WRITE_CACHE: _of_write_cache,
    aten.copy.default: _of_copy,
    aten.index_copy.default: _of_index_copy,
    aten.index_put.default: _of_index_put,
    aten.slice_scatter.default: _of_slice_scatter,
}
WRITES = frozenset(_READERS)


def _is_same_part(first: fx.Node, second: fx.Node) -> bool:
    """Functionalization takes a view anew for each use."""
    if first is second or not (queries.is_view(first) and first.target is second.target):
        return first is second
    return first.args[1:] == second.args[1:] and _is_same_part(queries.operand(first), queries.operand(second))


def _is_leading_part(view: fx.Node, cache: fx.Node, shape: Any) -> bool:
    """Whether the view has this shape, and is a slice of the cache from its first element on."""
    if view.target is not aten.slice.Tensor or not same_shape(value_of(view).shape, shape):
        return False
    source, _, start, _, step = queries.named_arguments(view).values()
    return _is_same_part(source, cache) and same_size(start or 0, 0) and same_size(step, 1)


def _assigned(source: fx.Node, cache: fx.Node) -> _Make:
    """The source without its copy into the slice's old value, which would count as a read of the cache."""
    if source.target is aten.unsqueeze.default:
        row = _assigned(queries.operand(source), cache)
        return lambda edit: edit.repeat(source, row(edit))
    return _fitted(source.args[1] if source.target is aten.copy.default else source, cache, value_of(source).shape)


def _fitted(values: Any, cache: fx.Node, shape: Any) -> _Make:
    """The values, cast and broadcast as an assignment would."""
    tensor, target = value_of(values), value_of(cache)
    if not isinstance(tensor, torch.Tensor) or tensor.dim() > len(shape) or tensor.device != target.device:
        raise NotARun("what is written to it is not a tensor of its kind")
    own = [None] * (len(shape) - tensor.dim()) + list(tensor.shape)
    sizes = [-1 if mine is not None and same_size(mine, size) else size for mine, size in zip(own, shape, strict=True)]
    if not all(isinstance(size, int) for size in sizes):
        raise NotARun("what is written to it is broadcast to a dynamic size")

    def make(edit: Editor) -> Any:
        cast = values if tensor.dtype == target.dtype else edit.call(aten._to_copy.default, values, dtype=target.dtype)
        return cast if set(sizes) == {-1} else edit.call(aten.expand.default, cast, sizes)

    return make


def _first_of(index: fx.Node) -> _Make:
    """The first element of a range to which single numbers have been added, or the only one of any tensor."""
    if _is_single(index):
        return lambda edit: edit.reshape(index, [1])
    if (start := _start_of_range(index)) is not None:
        return functools.partial(_as_tensor, start, value_of(index).device)
    if index.target in (aten.add.Tensor, aten.sub.Tensor) and index.kwargs.get("alpha", 1) == 1:
        run, offset = index.args[::-1] if index.target is aten.add.Tensor and _is_single(index.args[0]) else index.args
        if isinstance(run, fx.Node) and _is_single(offset):
            first, shift = _first_of(run), index.target
            return lambda edit: edit.call(shift, first(edit), offset)
    raise NotARun("its positions are not provably consecutive")


def _start_of_range(node: fx.Node) -> Any:
    if node.target not in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        return None
    arguments = queries.named_arguments(node)
    return arguments.get("start", 0) if same_size(arguments.get("step", 1), 1) else None


def _is_single(argument: Any) -> bool:
    return not isinstance(value := value_of(argument), torch.Tensor) or same_size(value.numel(), 1)


def _is_never_negative(argument: Any) -> bool:
    if not isinstance(value := value_of(argument), torch.Tensor):
        return statically_known_true(value >= 0)
    if (start := _start_of_range(argument)) is not None:
        return _is_never_negative(start)
    return argument.target is aten.add.Tensor and not argument.kwargs and all(map(_is_never_negative, argument.args))


def _as_tensor(number: Any, device: torch.device, edit: Editor) -> Any:
    if isinstance(number, fx.Node) and number.target is ITEM:
        # The tensor stays on the device, whereas the number would end the engine.
        return edit.reshape(queries.operand(number), [1])
    return edit.call(aten.add.Tensor, edit.call(aten.arange.start_step, 0, 1, 1, device=device), number)


def wrap_negative(edit: Editor, index: fx.Node, length: Any) -> Any:
    """Counts a negative position from the end, as indexing does."""
    is_negative = edit.call(aten.lt.Scalar, index, 0)
    return edit.call(aten.where.self, is_negative, edit.call(aten.add.Tensor, index, length), index)
