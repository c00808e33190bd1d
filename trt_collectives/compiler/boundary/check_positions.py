"""Checks the positions at which a graph writes to its state. Eager PyTorch raises for one that is out of bounds.

An engine cannot. It gives such a write a harmless position, and returns one bool on which the outer graph raises.
"""

import functools
import operator
import os
from typing import Any

import torch
from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph
from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.runs import wrap_negative
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.state import is_in_place
from trt_collectives.ops.cache import POSITIONS, REQUIRE, WRITE_CACHE, outside

aten = torch.ops.aten


_HOLDS = "one bool that is false after a write out of bounds"


def check_positions(module: fx.GraphModule, context: EngineContext) -> None:
    """Also turns the writes that are not in place into scatters, which Torch-TensorRT converts for any shape."""
    graph = module.graph
    bounds, write_backs = _Bounds(), queries.write_backs(graph)
    # The written tensors, and what is computed from one as a first operand, such as its views and later values.
    state = set(map(queries.operand, write_backs))
    for node in graph.nodes:
        if node.all_input_nodes and queries.operand(node) in state:
            state.add(node)
    # Torch-TensorRT spells scatter_add as a scatter into zeros, which it then adds.
    state |= {x for node in state if node.target is aten.add.Tensor for x in node.all_input_nodes}
    for node in list(graph.nodes):
        if node.target is WRITE_CACHE or (node in state and node.target in _CHECKS):
            _CHECKS[node.target](node, bounds, *queries.named_arguments(node).values())
    if (holds := bounds.all_hold(Editor(next(iter(write_backs), graph.output_node())))) is not None:
        context.outputs.add(graph, _HOLDS, holds)

        def require(outer: OuterGraph) -> None:
            outer.end.add(REQUIRE, (outer.output(_HOLDS), "; or ".join(bounds.problems)), {}, None)

        context.finishers.append(require)


class _Bounds:
    def __init__(self) -> None:
        # Layers that write to the same positions share the nodes: the confined index, and where it was outside.
        self._checked: dict[object, tuple[fx.Node, fx.Node]] = {}
        self.problems: dict[str, None] = {}

    def confine(self, write: fx.Node, index: fx.Node, size: Any, *, count: Any = 1, otherwise: Any = 0) -> fx.Node:
        """The index, with ``otherwise`` for each element from which ``count`` positions do not fit into ``size``."""
        self.problems[f"the model at {os.path.basename(queries.source_line(write))} {outside(value_of(size))}"] = None
        key = (index, *(str(value_of(each)) for each in (size, count, otherwise)))
        if key not in self._checked:
            edit = Editor(write)
            above = edit.call(aten.gt.Scalar, index, edit.call(operator.sub, size, count))
            is_outside = edit.call(aten.logical_or.default, edit.call(aten.lt.Scalar, index, 0), above)
            spare = edit.call(aten.add.Tensor, edit.call(aten.mul.Tensor, index, 0), otherwise)
            self._checked[key] = edit.call(aten.where.self, is_outside, spare, index), is_outside
        return self._checked[key][0]

    def all_hold(self, edit: Editor) -> fx.Node | None:
        if not self._checked:
            return None
        failures = [edit.call(aten.any.default, is_outside) for _, is_outside in self._checked.values()]
        has_failed = functools.reduce(functools.partial(edit.call, aten.logical_or.default), failures)
        holds: fx.Node = edit.call(aten.logical_not.default, has_failed)
        return holds


def _check_run(write: fx.Node, bounds: _Bounds, cache: fx.Node, update: fx.Node, at: fx.Node, _: bool) -> None:
    edit = Editor(write)
    tokens, length = edit.size(update, POSITIONS), edit.size(cache, POSITIONS)
    if is_in_place(write):
        # The layer ignores a write past the end.
        write.update_arg(2, bounds.confine(write, at, length, count=tokens, otherwise=length))
    else:
        starts = edit.call(aten.reshape.default, bounds.confine(write, at, length, count=tokens), [-1, 1, 1, 1])
        steps = edit.call(aten.arange.start_step, 0, tokens, 1, device=value_of(at).device)
        index = edit.call(aten.add.Tensor, starts, edit.call(aten.unsqueeze.default, steps, 1))
        _replace_by_scatter(write, cache, POSITIONS, index, update)


def _check_index_copy(write: fx.Node, bounds: _Bounds, tensor: fx.Node, dim: int, index: fx.Node, new: fx.Node) -> None:
    edit, rank = Editor(write), value_of(tensor).dim()
    if rank > 0 and rank == value_of(new).dim():
        index = bounds.confine(write, index, edit.size(tensor, dim % rank))
        along = [-1 if each == dim % rank else 1 for each in range(rank)]
        _replace_by_scatter(write, tensor, dim % rank, edit.call(aten.reshape.default, index, along), new)


def _check_index_put(write: fx.Node, bounds: _Bounds, tensor: fx.Node, indices: list[Any], *_: Any) -> None:
    edit, confined, dim = Editor(write), [], 0
    for index in indices:
        is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            size = edit.size(tensor, dim)
            index = bounds.confine(write, wrap_negative(edit, index, size), size)
        confined.append(index)
        dim += value_of(index).dim() if is_mask else 1
    write.update_arg(1, confined)


def _check_scatter(write: fx.Node, bounds: _Bounds, tensor: fx.Node, dim: int, index: fx.Node, *_: Any) -> None:
    if rank := value_of(tensor).dim():
        write.update_arg(2, bounds.confine(write, index, Editor(write).size(tensor, dim % rank)))


def _replace_by_scatter(write: fx.Node, tensor: fx.Node, dim: int, index: fx.Node, new: fx.Node) -> None:
    edit = Editor(write)
    replace(
        write, edit.call(aten.scatter.src, tensor, dim, edit.call(aten.expand.default, index, edit.shape(new)), new)
    )


_CHECKS: dict[Any, Any] = {
    WRITE_CACHE: _check_run,
    aten.index_copy.default: _check_index_copy,
    aten.index_put.default: _check_index_put,
    aten.scatter.src: _check_scatter,
    aten.scatter.value: _check_scatter,
}
