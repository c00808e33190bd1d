"""Checks the positions that a graph writes to. Eager PyTorch raises for one out of bounds, and an engine cannot.

So the engine gives such a write a harmless position, and returns one bool on which the outer graph raises.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.state import is_in_place
from trt_collectives.ops.cache import POSITIONS, WRITE_CACHE, outside

aten = torch.ops.aten


class PositionCheck(NamedTuple):
    holds: fx.Node
    message: str


def check_positions(graph: fx.Graph) -> PositionCheck | None:
    """Also turns each write that is not in place into a scatter."""
    bounds = _Bounds()
    for write in graph.find_nodes(op="call_function", target=WRITE_CACHE):
        _check_run(write, bounds)
    return bounds.check(Editor(next(iter(queries.write_backs(graph)), graph.output_node())))


class _Bounds:
    def __init__(self) -> None:
        # Layers that write to the same positions share the nodes.
        self._checked: dict[Any, tuple[fx.Node, fx.Node]] = {}
        self._problems: dict[str, None] = {}

    def confine(self, write: fx.Node, index: fx.Node, least: Any, greatest: Any, otherwise: Any, size: Any) -> fx.Node:
        """The index, with ``otherwise`` for each element that is not between the bounds."""
        self._problems[f"the model at {queries.source_line(write)} {outside(value_of(size))}"] = None
        key = (index, *(str(value_of(each)) for each in (least, greatest, otherwise)))
        if key not in self._checked:
            edit = Editor(write)
            below, above = edit.call(aten.lt.Scalar, index, least), edit.call(aten.gt.Scalar, index, greatest)
            is_outside = edit.call(aten.logical_or.default, below, above)
            spare = edit.call(aten.add.Tensor, edit.call(aten.mul.Tensor, index, 0), otherwise)
            self._checked[key] = edit.call(aten.where.self, is_outside, spare, index), is_outside
        return self._checked[key][0]

    def check(self, edit: Editor) -> PositionCheck | None:
        if not self._checked:
            return None
        failures = [edit.call(aten.any.default, is_outside) for _, is_outside in self._checked.values()]
        has_failed = functools.reduce(functools.partial(edit.call, aten.logical_or.default), failures)
        return PositionCheck(edit.call(aten.logical_not.default, has_failed), "; or ".join(self._problems))


def _check_run(write: fx.Node, bounds: _Bounds) -> None:
    cache, update, at, _ = queries.named_arguments(write).values()
    edit = Editor(write)
    sizes, length = edit.shape(update), edit.shape(cache)[POSITIONS]
    last_start = edit.call(operator.sub, length, sizes[POSITIONS])
    if is_in_place(write):
        # The layer ignores a write past the end.
        write.update_arg(2, bounds.confine(write, at, 0, last_start, length, length))
    else:
        starts = edit.reshape(bounds.confine(write, at, 0, last_start, 0, length), [sizes[0], 1, 1, 1])
        steps = edit.call(aten.arange.start_step, 0, sizes[POSITIONS], 1, device=value_of(at).device)
        index = edit.call(aten.add.Tensor, starts, edit.call(aten.unsqueeze.default, steps, 1))
        replace(
            write, edit.call(aten.scatter.src, cache, POSITIONS, edit.call(aten.expand.default, index, sizes), update)
        )
    queries.erase_if_unused(size for size in (*sizes, last_start) if isinstance(size, fx.Node))
