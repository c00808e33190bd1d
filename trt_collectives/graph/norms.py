"""Recognises an RMSNorm or a LayerNorm of a value by its arithmetic, however the model or a decomposition spells it.

It walks forward from the value, and works out for each node what it holds in terms of that value: its squares, their
mean, a power of that mean plus epsilon, and so on, until a node holds the normalized value. All of that must be in
float32, as it is in the kernel. Then it takes in the rounding, the weight and the shift that follow.
"""

import dataclasses
import heapq
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import pointwise, queries
from trt_collectives.graph.shapes import dtype_of, same_shape, shape_of, tensor_of
from trt_collectives.ops.epilogue import Step

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_BUILT_IN = {
    "rms_norm": "rms_norm",
    "_fused_rms_norm": "rms_norm",
    "layer_norm": "layer_norm",
    "native_layer_norm": "layer_norm",
}


@dataclass
class Norm:
    step: Step
    extras: list[fx.Node]
    result: fx.Node
    # Every node that was understood on the way, the result included.
    nodes: set[fx.Node]


@dataclass(frozen=True)
class _Term:
    """What a node holds: for each element "value", "square" or "normalized"; for each row "mean" or "variance"."""

    role: str
    # Whether the row's mean was subtracted first. Without that, the variance is the mean square.
    is_centered: bool = False
    # Whether a mean or a variance is still to be divided by the hidden size.
    is_sum: bool = False
    # A variance stands for (variance + epsilon) ** power.
    epsilon: float = 0.0
    power: float = 1.0

    @property
    def is_per_row(self) -> bool:
        return self.role in ("mean", "variance")


def norm_of(value: fx.Node) -> Norm | None:
    """The first norm over the value's last dimension whose result has the value's dtype."""
    terms: dict[fx.Node, _Term] = {value: _Term("value")}
    pending, seen = sorted(value.users), set(value.users)
    while pending:
        node = heapq.heappop(pending)
        norm = _built_in(node, terms, value)
        if norm is None and (term := _term_of(node, terms, value)) is not None:
            terms[node] = term
            if term.role == "normalized":
                norm = Norm(Step("layer_norm" if term.is_centered else "rms_norm", term.epsilon), [], node, {node})
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
        if norm is not None and (norm := _with_what_follows(norm, value)) is not None:
            norm.nodes |= terms.keys() - {value}
            return norm
    return None


def _built_in(node: fx.Node, terms: Mapping[fx.Node, _Term], value: fx.Node) -> Norm | None:
    name = _BUILT_IN.get(pointwise.short_name(node))
    if name is None:
        return None
    source, over, *_ = (arguments := queries.named_arguments(node)).values()
    weight, shift = arguments["weight"], arguments.get("bias")
    extras = [extra for extra in (weight, shift) if extra is not None]
    firsts = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
    results = firsts if tensor_of(node) is None else [node]
    if terms.get(source) != _Term("value") or len(over) != 1 or len(results) != 1:
        return None
    if not all(pointwise.is_row_of(extra, value, may_be_float32=True) for extra in extras):
        return None
    epsilon = torch.finfo(torch.float32).eps if arguments["eps"] is None else arguments["eps"]
    if not pointwise.is_number(epsilon) or epsilon < 0:
        return None
    step = Step(name, abs(epsilon), weight="" if weight is None else "weight", shifts=shift is not None)
    return Norm(step, [pointwise.before_widening(extra, value) for extra in extras], results[0], {node, *results})


def _term_of(node: fx.Node, terms: Mapping[fx.Node, _Term], value: fx.Node) -> _Term | None:
    name, source = pointwise.short_name(node), node.args[0] if node.args else None
    term = terms.get(source) if isinstance(source, fx.Node) else None
    if name == "var_mean":
        return _variance(node, term, value)
    if dtype_of(node) != torch.float32:
        return None
    if name in ("add", "sub", "mul", "div"):
        return _combine(name, node, terms, value)
    if term is None or term.role == "normalized":
        return None
    if node.target is operator.getitem:
        # The source is var_mean, the only node with a term and several outputs.
        return term if node.args[1] == 0 else _Term("mean")
    if pointwise.is_cast_or_copy(node) or (node.target in queries.RESHAPES and term.is_per_row):
        return term
    if name == "var":
        return _variance(node, term, value)
    if name in ("mean", "sum") and term in (_Term("value"), _Term("square"), _Term("square", is_centered=True)):
        role = "mean" if term.role == "value" else "variance"
        return _Term(role, term.is_centered, is_sum=name == "sum") if _is_over_rows(node, value) else None
    return _raised(term, node.args[1] if name == "pow" else _POWERS.get(name))


def _is_over_rows(reduction: fx.Node, value: fx.Node) -> bool:
    arguments = queries.named_arguments(reduction)
    last = len(shape_of(value)) - 1
    return last >= 0 and arguments.get("dim", arguments.get("dims")) in ([-1], [last], (-1,), (last,))


def _variance(node: fx.Node, term: _Term | None, value: fx.Node) -> _Term | None:
    arguments = queries.named_arguments(node)
    is_biased = arguments.get("correction") == 0 or arguments.get("unbiased") is False
    is_wide = dtype_of(queries.operand(node)) == torch.float32
    if term == _Term("value") and is_biased and is_wide and _is_over_rows(node, value):
        return _Term("variance", is_centered=True)
    return None


def _raised(term: _Term, power: Any) -> _Term | None:
    if not pointwise.is_number(power):
        return None
    if term.role == "value" and power == 2:
        return _Term("square", term.is_centered)
    if term.role == "variance" and not term.is_sum and term.power * power in (0.5, -0.5, -1):
        return dataclasses.replace(term, power=term.power * power)
    return None


def _combine(name: str, node: fx.Node, terms: Mapping[fx.Node, _Term], value: fx.Node) -> _Term | None:
    operands = pointwise.operands(node, name)
    if operands is None:
        return None
    for first, second in [operands, operands[::-1]] if name in ("add", "mul") else [operands]:
        left, right = (terms.get(x) if isinstance(x, fx.Node) else None for x in (first, second))
        if left is not None and right is not None:
            # A row's statistic must be shaped so that it broadcasts along its own row.
            is_aligned = not right.is_per_row or same_shape(shape_of(second), [*shape_of(value)[:-1], 1])
            term = _of_two_terms(name, left, right) if is_aligned else None
        elif left is not None and pointwise.is_number(second):
            term = _with_number(name, left, second, shape_of(value))
        elif right is not None and name == "div" and pointwise.is_number(first) and first == 1:
            term = _raised(right, -1)
        else:
            term = None
        if term is not None:
            return term
    return None


def _of_two_terms(name: str, left: _Term, right: _Term) -> _Term | None:
    if left.role != "value":
        return None
    if name == "mul" and right == left:
        return _Term("square", left.is_centered)
    if name == "sub" and right == _Term("mean") and not left.is_centered:
        return _Term("value", is_centered=True)
    divides_by_deviation = right.role == "variance" and right.power == {"mul": -0.5, "div": 0.5}.get(name)
    if divides_by_deviation and right.is_centered == left.is_centered:
        return _Term("normalized", left.is_centered, epsilon=right.epsilon)
    return None


def _with_number(name: str, term: _Term, number: float, shape: torch.Size) -> _Term | None:
    if not term.is_per_row:
        return None
    if term.is_sum:
        hidden = shape[-1]
        is_mean = isinstance(hidden, int) and hidden > 0 and number == {"div": hidden, "mul": 1 / hidden}.get(name)
        return dataclasses.replace(term, is_sum=False) if is_mean else None
    if name == "add" and term == _Term("variance", term.is_centered) and number >= 0:
        return dataclasses.replace(term, epsilon=abs(number))
    # Python's 1 / x is traced as a reciprocal times 1.
    return term if name == "mul" and number == 1 else None


def _with_what_follows(norm: Norm, value: fx.Node) -> Norm | None:
    """The longest run of rounding, weight and shift that leaves the value's dtype; None if there is none."""
    dtype, longest = dtype_of(value), None
    while True:
        if dtype_of(norm.result) == dtype:
            longest = norm
        readers = pointwise.readers(norm.result)
        if len(readers) != 1 or (longer := _extended(norm, readers[0], value)) is None:
            return longest
        norm = longer


def _extended(norm: Norm, node: fx.Node, value: fx.Node) -> Norm | None:
    step, dtype = norm.step, dtype_of(value)
    is_wide, stays_wide = (dtype_of(x) == torch.float32 for x in (norm.result, node))

    def longer(*extras: fx.Node, **fields: Any) -> Norm:
        return Norm(dataclasses.replace(step, **fields), [*norm.extras, *extras], node, norm.nodes | {node})

    if pointwise.is_cast_or_copy(node) and node.args[0] is norm.result:
        # An upcast after the rounding would hide that rounding.
        return longer() if dtype_of(node) == dtype or (is_wide and stays_wide) else None
    name = "mul" if pointwise.short_name(node) == "mul" else "add"
    row = pointwise.other_operand(node, name, norm.result)
    if row is None or step.shifts or is_wide != stays_wide:
        return None
    if not pointwise.is_row_of(row, value, may_be_float32=is_wide):
        return None
    if name == "mul" and not step.weight:
        base = _without_one_added(row, value)
        weight = pointwise.before_widening(base or row, value)
        return longer(weight, weight="weight" if base is None else "1+weight", rounds_first=not is_wide)
    # A row that is added after the last rounding, or that could be a residual, is a step of its own.
    is_shift = name == "add" and is_wide and (dtype != torch.float32 or not same_shape(shape_of(row), shape_of(value)))
    return longer(pointwise.before_widening(row, value), shifts=True) if is_shift else None


def _without_one_added(row: fx.Node, value: fx.Node) -> fx.Node | None:
    """The weight in Gemma's ``1 + weight``, if that addition is in float32."""
    operands = pointwise.operands(row, "add") if dtype_of(row) == torch.float32 else None
    if operands is None or not pointwise.is_number(operands[1]) or operands[1] != 1:
        return None
    weight: fx.Node = operands[0]
    return weight if pointwise.is_row_of(weight, value, may_be_float32=True) else None
