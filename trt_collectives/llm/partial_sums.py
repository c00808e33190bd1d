"""Moves a layer's all-reduces below the linear steps that follow them, so that one remains, next to the residual.

===================================================  ===============================  ====================
Before                                               After                            As in
===================================================  ===============================  ====================
``all_reduce(a) + all_reduce(b)``                    ``all_reduce(a + b)``            shared experts
``all_reduce(a) * 0.22``                             ``all_reduce(a * 0.22)``         Granite
``all_reduce(a) + bias + linear(all_reduce(b), B)``  ``all_reduce(a + ...) + bias``   LoRA
===================================================  ===============================  ====================

The pass ``merge_reductions`` leaves half precision alone, since it knows nothing of the terms. Here they are a layer's
partial sums, whose order any sharding changes. Factors and matrices must be the same on all ranks, which compare them.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import editor, pointwise, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import dtype_of, same_type
from trt_collectives.graph.sites import Site, issued, turns
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.ops.kinds import ALL_REDUCE

aten = torch.ops.aten
_MATMULS = (aten.linear.default, aten.mm.default)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A value that is a linear function of all-reduces of one group, plus some other terms."""

    sites: tuple[Site, ...]
    # The nodes between the sites and the value, each of which has no other reader.
    steps: tuple[fx.Node, ...]
    # The steps that add another term.
    terms: tuple[fx.Node, ...] = ()
    # Whether the last step, casts aside, joins two all-reduces or would keep one from its epilogue.
    gains: bool = False
    # After a matmul, only joining another all-reduce is a gain: the result may be wider.
    is_widened: bool = False

    def then(self, node: fx.Node, *, gains: bool = False, **changes: Any) -> "_Sum":
        return dataclasses.replace(self, steps=(*self.steps, node), gains=gains, **changes)


def merge_partial_sums(graph: fx.Graph, is_agreed: Callable[[Any], bool]) -> None:
    """``is_agreed`` gets this rank's proposal as plain data, and is called in any case."""
    chosen, turn = _candidates(graph), turns(graph)
    proposal = [[[turn[site.node] for site in each.sites], _constants_of(each)] for each in chosen]
    if is_agreed(proposal):
        for each in chosen:
            _move(each)


def _candidates(graph: fx.Graph) -> list[_Sum]:
    sums: dict[fx.Node, _Sum] = {}
    for site in issued(graph):
        is_plain = site.call.kind is ALL_REDUCE and site.call.reduction == "sum" and not site.call.epilogue
        if is_plain and len(site.inputs) == 1 and dtype_of(site.inputs[0]) in FLOATS:
            result = editor.output(site.node, 0)
            sums[result] = _Sum((site,), (result,))
    best: dict[fx.Node, _Sum] = {}
    for node in graph.nodes:
        own = {x: sums[x] for x in node.all_input_nodes if x in sums and _readers(x) == [node]}
        if own and (extended := _extended(node, own)) is not None:
            sums[node] = extended
            if extended.gains and any(dtype_of(node) == dtype_of(site.inputs[0]) for site in extended.sites):
                best |= {site.node: extended for site in extended.sites}
    return list({each.steps[-1]: each for each in best.values()}.values())


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is not aten.sym_size.int]


def _extended(node: fx.Node, own: dict[fx.Node, _Sum]) -> _Sum | None:
    (source, first), *others = own.items()
    if dtype_of(node) not in FLOATS:
        return None
    if pointwise.other_operand(node, "add", source) is not None:
        if others and others[0][1].sites[0].call.group == first.sites[0].call.group:
            second = others[0][1]
            steps = (*first.steps, *second.steps, node)
            return _Sum(first.sites + second.sites, steps, first.terms + second.terms, gains=True)
        is_alike = not others and same_type(source, node)
        return first.then(node, terms=(*first.terms, node)) if is_alike else None
    # An all-reduce in place is traced as a copy of its result into its input.
    if node.target is aten.copy.default and node.args[1] is source and not others and same_type(source, node):
        return first.then(node)
    if others or (node.args[0] is not source and pointwise.short_name(node) != "mul"):
        return None
    if pointwise.is_cast_or_copy(node):
        return first.then(node, gains=first.gains and dtype_of(node) != dtype_of(source))
    if first.terms:
        return None
    if node.target in queries.RESHAPES:
        return first.then(node)
    factors = pointwise.operands(node, "mul") or pointwise.operands(node, "div") or ()
    if any(map(pointwise.is_number, factors)) or node.target is aten.sum.dim_IntList:
        return first.then(node, gains=not first.is_widened)
    is_matmul = node.target in _MATMULS and len(node.all_input_nodes) == 2 and _matrix_of(node) is not None
    return first.then(node, is_widened=True) if is_matmul else None


def _matrix_of(matmul: fx.Node) -> torch.Tensor | None:
    node = matmul.all_input_nodes[1]
    node = queries.operand(node) if node.target is aten.t.default else node
    return queries.attribute(node) if node.op == "get_attr" else None


def _constants_of(candidate: _Sum) -> list[Any]:
    constants: list[Any] = []
    for node in candidate.steps:
        if node.target in _MATMULS and (matrix := _matrix_of(node)) is not None:
            constants.append(
                hashlib.sha256(matrix.detach().cpu().contiguous().view(torch.uint8).numpy().data).hexdigest()
            )
        elif node.target not in queries.RESHAPES:
            constants.append(
                f"{pointwise.short_name(node)} {[x for x in node.args if isinstance(x, int | float | list)]}"
            )
    return constants


def _move(candidate: _Sum) -> None:
    root, sites = candidate.steps[-1], [Site.of(site.node) for site in candidate.sites]
    terms = []
    for addition in candidate.terms:
        # Read anew, since an earlier move may have replaced the term.
        [kept] = [x for x in addition.all_input_nodes if x in candidate.steps]
        terms += [x for x in addition.all_input_nodes if x is not kept]
        addition.replace_all_uses_with(kept)
        addition.graph.erase_node(addition)
    for site in sites:
        editor.output(site.node, 0).replace_all_uses_with(site.inputs[0])
        editor.erase(site.node)
    readers, edit = list(root.users), Editor(root.next, sites[-1].node)
    [total] = edit.collective(sites[-1].call, [root])
    for term in terms:
        if dtype_of(term) != dtype_of(root):
            term = edit.call(aten._to_copy.default, term, dtype=dtype_of(root))
        total = edit.call(aten.add.Tensor, total, term)
    for reader in readers:
        reader.replace_input_with(root, total)
