"""What a traced graph takes for granted about its inputs, as conditions that can be checked on each call."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import tensor_of, value_of
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.integrations.torch.sizes import as_python, guards_of, saved_guards, size_hint
from trt_collectives.ops.input_checks import COMPILE_ANOTHER, Assumption

aten = torch.ops.aten
_TRACED = f"that held while the model was traced; {COMPILE_ANOTHER}"
_ABOVE_ONE = (
    "torch.export.export takes that for granted, and hides any branch on it; export with trt_collectives.export"
)
# A key in a module's ``meta["custom"]``, which torch keeps through decompositions and in saved programs.
# A note names an input by its position, as in ``{0}.shape[1] > 2``, since a copy of the graph may rename it.
_NOTES = "trt_collectives.assumptions"
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)

# A condition on the symbols of a trace, and its reason.
Fact = tuple[Any, str]


class Inputs:
    """A graph's inputs by name, and what the symbols in their sizes stand for."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._sizes: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                self._sizes |= {f"{name}.shape[{dim}]": size for dim, size in enumerate(value.shape)}
            elif isinstance(value, torch.SymInt):
                self._sizes[name] = value
        symbolic = {text: size.node for text, size in self._sizes.items() if isinstance(size, torch.SymInt)}
        self.shape_env: Any = next((node.shape_env for node in symbolic.values()), None)
        self._texts: dict[sympy.Symbol, str] = {}
        # Prefer a size that is the bare symbol.
        for text, node in sorted(symbolic.items(), key=lambda item: not item[1].expr.is_Symbol):
            offset, rest = node.expr.as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol:
                shifted = f"({text} - {offset})" if offset else text
                self._texts.setdefault(symbol, shifted if factor == 1 else f"({shifted} // {factor})")

    @staticmethod
    def of(graph: fx.Graph) -> Inputs:
        return Inputs({node.name: value_of(node) for node in graph.find_nodes(op="placeholder")})

    @staticmethod
    def of_program(program: ExportedProgram) -> Inputs:
        """The user's inputs, named by position as in a note."""
        return Inputs({_position(index): value_of(node) for index, node in enumerate(_user_inputs(program))})

    def shapes(self) -> Iterator[Assumption]:
        """Ranks, static sizes and equal sizes."""
        for name, value in self.values.items():
            if isinstance(value, torch.Tensor):
                yield Assumption(f"{name}.ndim == {value.dim()}", _TRACED)
        for text, size in self._sizes.items():
            if (expected := self._text_of(expression_of(size))) not in (None, text):
                yield Assumption(f"{text} == {expected}", _TRACED)

    def above_one(self) -> Iterator[Assumption]:
        for symbol, text in self._texts.items():
            if self.shape_env.bound_sympy(symbol).lower == 2:
                yield Assumption(f"{text} >= 2", _ABOVE_ONE)

    def stated(self, facts: Iterable[Fact]) -> list[Assumption]:
        """Leaves out what always holds, and what depends on data and not on the inputs' sizes."""
        known = [(self.shape_env.replace(fact) if self.shape_env else fact, reason) for fact, reason in facts]
        texts = [(self._text_of(fact), reason) for fact, reason in known if fact.free_symbols]
        return [Assumption(text, reason) for text, reason in texts if text is not None]

    def _text_of(self, expression: Any) -> str | None:
        is_known = expression.free_symbols <= self._texts.keys()
        return as_python(expression, self._texts) if is_known else None


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymBool) else sympy.sympify(size)


def facts_of(module: fx.GraphModule, inputs: Inputs, *, in_engine: bool) -> list[Fact]:
    """What the module's ops need of their sizes."""
    nodes = [node for node in module.graph.nodes if in_engine or node.target is not aten.slice.Tensor]
    return [*(fact for node in nodes for fact in _needs_of(node)), *_guards(module, inputs)]


def noted(module: fx.GraphModule, inputs: Inputs) -> list[Assumption]:
    notes = module.meta.get("custom", {}).get(_NOTES, ())
    return [Assumption(condition.format(*inputs.values), reason) for condition, reason in notes]


def is_noted(module: fx.GraphModule) -> bool:
    return _NOTES in module.meta.get("custom", {})


def note(program: ExportedProgram, branches: Iterable[Fact] = (), others: Iterable[Assumption] = ()) -> None:
    """Writes into the program what decompositions, or saving it, would lose."""
    module, inputs = program.graph_module, Inputs.of_program(program)
    notes = [*noted(module, inputs), *inputs.stated([*branches, *_guards(module, inputs)]), *others]
    module.meta["custom"] = module.meta.get("custom", {}) | {_NOTES: [list(each) for each in distinct(notes)]}


def note_after_export(program: ExportedProgram) -> None:
    """Where torch alone has traced, any of its guards may be a branch of the model, and a size of 1 leaves none."""
    inputs, others = Inputs.of_program(program), list[Assumption]()
    if not is_noted(program.graph_module) and inputs.shape_env is not None:
        if not any(map(is_site, queries.all_nodes(program.graph_module))):
            others += inputs.above_one()
        positions = {node.name: _position(index) for index, node in enumerate(_user_inputs(program))}
        others += [Assumption(condition, _TRACED) for condition in saved_guards(program, positions)]
    note(program, others=others)


def note_in_module(module: fx.GraphModule) -> None:
    """The same for such a program's module, which has its guards in its own code."""
    values = map(value_of, module.graph.find_nodes(op="placeholder"))
    inputs = Inputs({_position(index): value for index, value in enumerate(values)})
    if not is_noted(module) and inputs.shape_env is not None and not any(map(is_site, queries.all_nodes(module))):
        module.meta["custom"] = module.meta.get("custom", {}) | {_NOTES: list(map(list, inputs.above_one()))}


def distinct(assumptions: Iterable[Assumption]) -> list[Assumption]:
    """The first reason for each condition."""
    first: dict[str, Assumption] = {}
    for each in assumptions:
        first.setdefault(each.condition, each)
    return list(first.values())


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    weights = {spec.arg.name for spec in program.graph_signature.input_specs if spec.target is not None}
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name not in weights]


def _position(index: int) -> str:
    return f"{{{index}}}"


def _needs_of(node: fx.Node) -> Iterator[Fact]:
    if is_site(node) and (call := Site.of(node).call).kind.splits_input:
        where = f"{call.kind} at {queries.source_line(node)}"
        for tensor in Site.of(node).tensors() or ():
            rows = tensor.shape[0] if tensor.dim() else 1
            if call.send_splits:
                total = sum(expression_of(value_of(split)) for split in call.send_splits)
                yield sympy.Eq(expression_of(rows), total), f"{where} sends as many rows as its splits add up to"
            else:
                reason = f"{where} needs rows that {call.group.size} ranks divide; pad the input"
                yield sympy.Eq(expression_of(rows % call.group.size), 0), reason
    elif node.target in _SQUEEZES and (source := tensor_of(node.args[0])) is not None and source.dim():
        dims: Any = node.args[1] if len(node.args) > 1 else range(source.dim())
        for dim in [dims] if isinstance(dims, int) else dims:
            reason = f"the squeeze at {queries.source_line(node)} was traced as keeping it; name the dimensions to drop"
            yield sympy.Ne(expression_of(source.shape[dim]), 1), reason
    elif node.target is aten.slice.Tensor:
        yield from _needs_of_slice(node)


def _needs_of_slice(node: fx.Node) -> Iterator[Fact]:
    """PyTorch clips the bounds of a slice to a dynamic size, and Torch-TensorRT does not."""
    arguments, source, result = queries.named_arguments(node), tensor_of(node.args[0]), tensor_of(node)
    if source is None or result is None:
        return
    size, length = (expression_of(each.shape[arguments["dim"]]) for each in (source, result))
    if not any(each.func.__name__ in ("Min", "Max") for each in sympy.preorder_traversal(length)):
        return
    start, end = (value_of(arguments[name]) for name in ("start", "end"))
    start = _counted_from_the_front(0 if start is None else start, size)
    end = size if end is None or expression_of(end) == sys.maxsize else _counted_from_the_front(end, size)
    reason = f"an engine cannot clip the slice at {queries.source_line(node)}; pad the input, or {COMPILE_ANOTHER}"
    for lesser, greater in ((0, start), (start, end), (end, size)):
        yield sympy.Le(lesser, greater), reason


def _counted_from_the_front(bound: int | torch.SymInt, size: Any) -> Any:
    hint = size_hint(bound)
    return expression_of(bound) + (size if hint is not None and hint < 0 else 0)


def _guards(module: fx.GraphModule, inputs: Inputs) -> list[Fact]:
    if inputs.shape_env is None:
        return []
    checks = module.graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    asserted = [value.node.expr for node in checks if isinstance(value := value_of(node.args[0]), torch.SymBool)]
    guards = [*guards_of(inputs.shape_env), *asserted]
    return [(guard, _TRACED) for guard in guards if is_about_values(guard)]


def is_about_values(guard: Any) -> bool:
    """Whether a guard of torch's says that sizes are equal, divisible, or in some order.

    Other guards settle strides: that a size is not 1, or that a tensor has two elements. The graph is right where those
    fail, as for a batch of one. The model's own branches are recorded apart, and the bounds of a size are its range.
    """
    if not guard.is_Relational or isinstance(guard, sympy.Ne):
        return False
    if isinstance(guard, sympy.Eq):
        # Strides hold max(1, size).
        return not any(each.func.__name__ == "Max" and 1 in each.args for each in sympy.preorder_traversal(guard))
    left, right = guard.lhs.free_symbols, guard.rhs.free_symbols
    return bool(left and right and not left & right)
