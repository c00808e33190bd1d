"""Gathers what a module needs of its inputs, and makes it begin by checking that.

Torch-TensorRT drops a program's assertions, and its Python runtime ignores TensorRT's refusal of a shape.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext
from trt_collectives.graph import assumptions
from trt_collectives.graph.assumptions import Fact, Inputs, expression_of
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations.torch.sizes import exclude_zero, least_value, size_bounds
from trt_collectives.ops.input_checks import CHECK_CONSTANT, CHECK_INPUTS, Assumption, Requirements

_BEYOND = "the input is beyond the shapes that were compiled for; compile with a wider range"
# How far above its lower bound to look for the least size that a call may have.
_SEARCHED_SIZES = 1024


def check_inputs(module: fx.GraphModule, context: EngineContext) -> None:
    requirements = context.requirements = InputRequirements(module, is_guarded=context.mode.is_guarded)
    context.finishers.append(
        lambda outer: requirements.check_in(outer.module.graph, [write.input_index for write in context.writes])
    )


class InputRequirements:
    """``is_guarded`` says that the caller, ``torch.compile``, already checks all that the trace assumed."""

    def __init__(self, module: fx.GraphModule, *, is_guarded: bool = False, in_engine: bool = True) -> None:
        self._inputs = Inputs.of(module.graph)
        self._constants = {} if is_guarded else _put_constants_in_place(module.graph)
        self._facts = assumptions.facts_of(module, self._inputs, in_engine=in_engine)
        self._traced = _take_earlier_checks(module.graph)
        if not is_guarded:
            self._traced += [*self._inputs.shapes(), *assumptions.noted(module, self._inputs)]
            self._traced += self._inputs.stated(self._facts)
        self._bounds: dict[Any, tuple[int, int | None]] = {}
        for size in _dynamic_sizes(self._inputs.values.values()):
            least, greatest = size_bounds(size)
            # torch traces as if no size were below 2, and its graphs hold for 1 too. PyTorch also runs them on 0.
            self._narrow(size, int(in_engine) if least == 2 else least, greatest)

    def exclude_empty_inputs(self, stock: Callable[..., Mapping[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        """Goes around the step that reads the ranges of the user's ``Input``s.

        A ``Dim`` with no ``min`` begins at 0, which costs an output allocator. Only an ``Input`` can ask for that.
        """
        asked = stock(*args, **kwargs)
        for size in _dynamic_sizes(self._inputs.values.values()):
            if size.node.expr.is_Symbol and size.node.expr not in asked:
                exclude_zero(size)
                self._narrow(size, 1, None)
        return asked

    def add_profile(self, engine: fx.GraphModule, specs: Sequence[Any]) -> None:
        """``specs`` are Torch-TensorRT's ``Input``s for the engine's inputs."""
        for node, spec in zip(engine.graph.find_nodes(op="placeholder"), specs, strict=False):
            if isinstance(spec.shape, dict):
                value = value_of(node)
                sizes = value.shape if isinstance(value, torch.Tensor) else [value]
                for size, least, greatest in zip(sizes, spec.shape["min_shape"], spec.shape["max_shape"], strict=True):
                    if isinstance(size, torch.SymInt):
                        self._narrow(size, int(least), int(greatest))

    def may_be_empty(self, tensor: torch.Tensor) -> bool:
        """With inputs that pass the check."""
        sizes = list(map(expression_of, tensor.shape))
        ranges = {symbol: self._range_of(symbol) for size in sizes for symbol in size.free_symbols}
        return any(least_value(size, ranges) <= 0 for size in sizes)

    def check_in(self, outer: fx.Graph, written: Iterable[int]) -> None:
        """``written`` are the positions of the inputs that the model writes to."""
        conditions = assumptions.distinct([*self._traced, *self._inputs.stated(self._bounds_as_facts())])
        nodes = dict(zip(self._inputs.values, outer.find_nodes(op="placeholder"), strict=True))
        values = self._inputs.values
        tensors = [name for name, value in values.items() if isinstance(value, torch.Tensor)]
        numbers = [name for name, value in values.items() if isinstance(value, torch.SymInt)]
        last = list(nodes.values())[-1] if nodes else None
        editor = Editor(next(iter(outer.nodes)) if last is None else last.next, last)
        for name, traced in self._constants.items():
            editor.add(CHECK_CONSTANT, (nodes[name], traced, name), {}, None)
        if conditions:
            positions = [tensors.index(list(values)[index]) for index in written]
            requirements = Requirements(tensors, numbers, conditions, positions).to_json()
            arguments = ([nodes[name] for name in tensors], [nodes[name] for name in numbers], requirements)
            editor.add(CHECK_INPUTS, arguments, {}, None)

    def _narrow(self, size: torch.SymInt, least: int, greatest: int | None) -> None:
        lower, upper = self._bounds.get(size.node.expr, (least, greatest))
        uppers = [each for each in (upper, greatest) if each is not None]
        self._bounds[size.node.expr] = max(lower, least), min(uppers, default=None)

    def _bounds_as_facts(self) -> Iterable[Fact]:
        for size, (least, greatest) in self._bounds.items():
            # Unevaluated, since the symbols themselves claim to be positive.
            yield sympy.Ge(size, least, evaluate=False), _BEYOND
            if greatest is not None:
                yield sympy.Le(size, greatest, evaluate=False), _BEYOND

    def _range_of(self, symbol: sympy.Symbol) -> tuple[int, int | None]:
        facts = [fact for fact, _ in (*self._facts, *self._bounds_as_facts()) if fact.free_symbols == {symbol}]
        least, greatest = self._bounds.get(symbol, (0, None))
        candidates = itertools.islice(itertools.count(least), _SEARCHED_SIZES)
        return next((n for n in candidates if all(_holds(fact, symbol, n) for fact in facts)), least), greatest


def _take_earlier_checks(graph: fx.Graph) -> list[Assumption]:
    """Removes those of a lowered module, and returns their conditions in the inputs' present names."""
    conditions = []
    for node in graph.find_nodes(op="call_function", target=CHECK_CONSTANT):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=CHECK_INPUTS):
        tensors, numbers, text = node.args
        needs, given = Requirements.from_json(text), [*tensors, *numbers]
        if all(each.op == "placeholder" for each in node.all_input_nodes):
            names = dict(zip((*needs.tensors, *needs.numbers), map(str, given), strict=True))
            conditions += [Assumption(_renamed(condition, names), reason) for condition, reason in needs.assumptions]
            graph.erase_node(node)
    return conditions


def _renamed(condition: str, names: Mapping[str, str]) -> str:
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), condition)


def _put_constants_in_place(graph: fx.Graph) -> dict[str, Any]:
    """Returns the arguments that tracing has fixed, by name. No engine takes one as an input."""
    constants = {
        node: node.meta["val"]
        for node in graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("val", node), int | float | str | None)
    }
    for user in {user for node in constants for user in node.users}:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda node: constants.get(node, node))
    for node in (node for node, value in constants.items() if isinstance(value, str)):
        # Torch-TensorRT's summary of the inputs fails on a string.
        node.meta["val"] = None
    return {node.name: value for node, value in constants.items()}


def _dynamic_sizes(values: Iterable[Any]) -> list[torch.SymInt]:
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _holds(fact: Any, symbol: sympy.Symbol, value: int) -> bool:
    try:
        return bool(fact.xreplace({symbol: sympy.Integer(value)}))
    except ZeroDivisionError:
        return False
