"""Does with one collective what the model does with two.

=================================================  ==============================
Before                                             After
=================================================  ==============================
``x + all_reduce(a) + y + all_reduce(b)``          ``all_reduce(a + b) + (x + y)``
``all_gather(reduce_scatter(a))``                  ``all_reduce(a)``
=================================================  ==============================

Both depend on how this rank uses the results, so the group has to agree on each.

The other terms of a sum keep their order and grouping. Sums in half precision are left alone: ``a + b`` can overflow or
swallow ``b`` where the ranks' values of ``a`` would have cancelled first. Adding in float32 would send as many bytes as
the two all-reduces do, and ``bucket`` already gives those one call.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.queries import reshapes_above
from trt_collectives.graph.shapes import dtype_of, is_contiguous, same_shape, same_type, shape_of
from trt_collectives.graph.sites import Site, is_result, issued
from trt_collectives.ops.kinds import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from trt_collectives.passes.context import Context

aten = torch.ops.aten


@dataclass
class Sum:
    """A tree of additions, and those of its terms that come from all-reduces on one group."""

    root: fx.Node
    terms: list[fx.Node]
    reduced: list[tuple[fx.Node, Site]]

    def sites(self) -> list[Site]:
        return [site for _, site in self.reduced]


def merge_reductions(module: fx.GraphModule, context: Context) -> None:
    if not queries.is_functional(module.graph):
        context.skip(module.graph.output_node(), "the graph writes in place")
    merge_round_trips(module.graph, context)
    merge_sums(module.graph, context, least_bits=32, rebuild=_without_earlier_terms)


def merge_round_trips(graph: fx.Graph, context: Context) -> None:
    pairs = _round_trips(graph, context) if queries.is_functional(graph) else []
    for scatter, gather in context.agreed("round trips", graph, pairs, list):
        [gathered] = editor.results(gather)
        editor.replace(gathered, editor.output(scatter.node, 0))
        editor.erase(gather.node)
        scatter.update(kind=ALL_REDUCE)
        editor.refresh(scatter.node)
        context.changed("scatter and gather pairs merged")


def merge_sums(graph: fx.Graph, context: Context, *, least_bits: int, rebuild: Callable[[Sum], fx.Node]) -> None:
    """Merges on integers, and floats of ``least_bits`` or more. ``rebuild`` adds the other terms to the result."""
    sums = _sums(graph, context, least_bits) if queries.is_functional(graph) else []
    # A later rewrite may replace a term of an earlier one, but never the other way round.
    for candidate in context.agreed("sums", graph, sums, Sum.sites):
        _sum_inputs(candidate)
        editor.replace(candidate.root, rebuild(candidate))
        for site in candidate.sites()[:-1]:
            editor.erase(site.node)
        context.changed("sums of all-reduces merged")


def _round_trips(graph: fx.Graph, context: Context) -> list[list[Site]]:
    pairs = []
    for gather in issued(graph):
        if gather.call.kind is not ALL_GATHER or len(gather.inputs) > 1 or not is_result(shard := gather.inputs[0]):
            continue
        scatter = Site.of(queries.operand(shard))
        if scatter.call.kind is not REDUCE_SCATTER or scatter.call.group != gather.call.group:
            continue
        if len(scatter.inputs) > 1 or len(shard.users) > 1 or len(scatter.node.users) > 1:
            context.skip(gather.node, "the shard has another use")
        else:
            pairs.append([scatter, gather])
    return pairs


def _is_addition(node: object) -> bool:
    if not isinstance(node, fx.Node) or node.target is not aten.add.Tensor:
        return False
    first, second, alpha = queries.named_arguments(node).values()
    dtypes = set(map(dtype_of, (node, first, second)))
    return alpha == 1 and first is not second and len(dtypes) == 1 and not dtypes & {None, torch.bool}


def _is_inner_addition(node: fx.Node) -> bool:
    return _is_addition(node) and len(node.users) == 1 and _is_addition(next(iter(node.users)))


def _terms(root: fx.Node) -> list[fx.Node]:
    terms, pending = [], root.all_input_nodes[::-1]
    while pending:
        node = pending.pop()
        if _is_inner_addition(node):
            pending += node.all_input_nodes[::-1]
        else:
            terms.append(node)
    return terms


def _sums(graph: fx.Graph, context: Context, least_bits: int) -> list[Sum]:
    sums = []
    for root in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if not _is_addition(root) or _is_inner_addition(root):
            continue
        terms = _terms(root)
        by_group: dict[object, list[tuple[fx.Node, Site]]] = {}
        for term in terms:
            if (site := _all_reduce_of(term, root, context)) is not None:
                by_group.setdefault(site.call.group, []).append((term, site))
        reduced = max(by_group.values(), key=len, default=[])
        if len(reduced) < 2:
            continue
        dtype = root.meta["val"].dtype
        if (dtype.is_floating_point or dtype.is_complex) and torch.finfo(dtype).bits < least_bits:
            context.skip(root, "in half precision, another order of summing could overflow or cancel")
        else:
            sums.append(Sum(root, terms, sorted(reduced, key=lambda pair: pair[1].node)))
    return sums


def _all_reduce_of(term: fx.Node, root: fx.Node, context: Context) -> Site | None:
    """The all-reduce that a term is the sole use of."""
    chain = reshapes_above(term)
    result = queries.operand(chain[0]) if chain else term
    if not is_result(result):
        return None
    site = Site.of(queries.operand(result))
    if site.call.kind is not ALL_REDUCE or site.call.reduction != "sum" or len(site.inputs) > 1:
        return None
    if any(len(node.users) > 1 for node in (site.node, result, *chain)):
        context.skip(site.node, "its result has another use")
    elif not same_type(term, root) or not is_contiguous(root):
        context.skip(site.node, "the sum has another shape or layout")
    else:
        return site
    return None


def _sum_inputs(candidate: Sum) -> None:
    """Gives the last all-reduce, by which time every input exists, the sum of them all."""
    kept = candidate.sites()[-1]
    edit = Editor(kept.node)
    *others, own = [Site.of(site.node).inputs[0] for site in candidate.sites()]
    addends = [x if same_shape(shape_of(x), shape_of(own)) else edit.reshape(x, edit.shape(own)) for x in others]
    kept.update(inputs=[functools.reduce(functools.partial(edit.call, aten.add.Tensor), [*addends, own])])


def _without_earlier_terms(candidate: Sum) -> fx.Node:
    """The same tree of additions, less the terms that the last all-reduce now includes."""
    *earlier, kept = (term for term, _ in candidate.reduced)
    # What is left of each addition that loses a term or has the kept one; None for nothing.
    left: dict[fx.Node, fx.Node | None] = dict.fromkeys(earlier)
    has_kept, above = {kept}, set()
    for node in (*earlier, kept):
        while node is not candidate.root and (node := next(iter(node.users))) not in above:
            above.add(node)
    for addition in sorted(above):
        # The kept term comes first, because a sum takes the layout of its first operand.
        operands = sorted(addition.all_input_nodes, key=lambda x: x not in has_kept)
        if operands[0] in has_kept:
            has_kept.add(addition)
        remaining = [new for old in operands if (new := left.get(old, old)) is not None]
        is_sum = len(remaining) == 2
        left[addition] = Editor(addition).call(aten.add.Tensor, *remaining) if is_sum else next(iter(remaining), None)
    total = left[candidate.root]
    assert total is not None
    return total
