"""Sends small independent collectives of one signature as one call, in the place of the last.

Before::

    [a] = trt_collectives.all_reduce([x], "sum", ...)
    c = relu(a)
    [m] = trt_collectives.all_reduce([z], "max", ...)
    [b] = trt_collectives.all_reduce([y], "sum", ...)

After::

    [m] = trt_collectives.all_reduce([z], "max", ...)
    [a, b] = trt_collectives.all_reduce([x, y], "sum", ...)
    c = relu(a)

No other collective moves, and every rank of the group drops the same earlier calls. So each rank's new order is its
old one with some calls left out, and groups that could not deadlock before cannot now.
"""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import CLOSES_BUCKET
from trt_collectives.graph.sites import Site, holds_collectives, is_site
from trt_collectives.ops.kinds import ALL_TO_ALL
from trt_collectives.options import AGREED_BUCKET_BYTES
from trt_collectives.passes.context import Context


@dataclass
class _Bucket:
    members: list[Site] = field(default_factory=list)
    size: int = 0
    # The members, and the nodes so far that need their results.
    dependents: set[fx.Node] = field(default_factory=set)

    def add(self, site: Site, size: int) -> None:
        self.members.append(site)
        self.size += size
        self.dependents.add(site.node)

    def is_needed_by(self, node: fx.Node) -> bool:
        return any(source in self.dependents for source in node.all_input_nodes)


def bucket(module: fx.GraphModule, context: Context) -> None:
    form_buckets(module.graph, context, only_in_a_row=False)


def bucket_all_to_alls(module: fx.GraphModule, context: Context) -> None:
    """Those with even splits. If all ranks find them so, all have the same sizes."""
    _form("all-to-all buckets", module.graph, context, _is_even_all_to_all, only_in_a_row=False)


def form_buckets(graph: fx.Graph, context: Context, *, only_in_a_row: bool) -> None:
    _form("buckets", graph, context, _is_uniform, only_in_a_row=only_in_a_row)


def _is_uniform(site: Site) -> bool:
    return site.call.kind.uniform and site.call.kind.answers_all


def _is_even_all_to_all(site: Site) -> bool:
    return site.call.kind is ALL_TO_ALL and site.has_even_splits()


def _form(
    subject: str, graph: fx.Graph, context: Context, takes: Callable[[Site], bool], *, only_in_a_row: bool
) -> None:
    is_functional = queries.is_functional(graph)
    if not is_functional:
        context.skip(graph.output_node(), "the graph writes in place")
    planned = _plan(graph, context, takes, only_in_a_row) if is_functional else []
    buckets = [found.members for found in planned if len(found.members) > 1]
    for members in context.agreed(subject, graph, buckets, list):
        _coalesce([Site.of(site.node) for site in members])
        context.changed("buckets formed")


def _signature(site: Site) -> Hashable:
    return site.call_in_engine(), frozenset((tensor.dtype, tensor.device) for tensor in site.tensors() or ())


def _plan(graph: fx.Graph, context: Context, takes: Callable[[Site], bool], only_in_a_row: bool) -> list[_Bucket]:
    limit = context.options.bucket_bytes or AGREED_BUCKET_BYTES
    buckets: list[_Bucket] = []
    open_buckets: dict[Hashable, _Bucket] = {}
    for node in graph.nodes:
        needed = {signature: found for signature, found in open_buckets.items() if found.is_needed_by(node)}
        if not is_site(node):
            # What needs a result moves down with it, which an op with effects must not.
            if holds_collectives(node) or (node.is_impure() and not _is_check(node)):
                open_buckets.clear()
            for found in needed.values():
                found.dependents.add(node)
            continue

        for closed in needed:
            open_buckets.pop(closed).members[-1].node.meta[CLOSES_BUCKET] = True
        site = Site.of(node)
        _, size = site.byte_bounds()
        if not takes(site) or site.call.phase != "whole" or size is None or size > limit:
            if only_in_a_row:
                open_buckets.clear()
            continue

        signature = _signature(site)
        current = open_buckets.pop(signature, None)
        if signature in needed:
            context.skip(node, "it needs the result of the collective before it")
        elif current is not None and current.size + size > limit:
            context.skip(node, "the bucket is full")
            current = None
        if current is None:
            buckets.append(current := _Bucket())
        current.add(site, size)
        if only_in_a_row:
            open_buckets.clear()
        if CLOSES_BUCKET not in node.meta:
            open_buckets[signature] = current
    return buckets


def _is_check(node: fx.Node) -> bool:
    return queries.name_of(node).startswith(("aten::_assert", "aten::sym_constrain"))


def _coalesce(members: list[Site]) -> None:
    first, last = members[0].node, members[-1].node
    old_results = [result for site in members for result in editor.results(site)]
    following = last.next
    call = dataclasses.replace(members[0].call, send_splits=(), recv_splits=())
    new_results = Editor(following, first).collective(call, [x for site in members for x in site.inputs])
    if CLOSES_BUCKET in last.meta:
        queries.operand(new_results[0]).meta[CLOSES_BUCKET] = True

    waiting, node = set(old_results), first.next
    while node is not last:
        node, current = node.next, node
        if current not in waiting and any(source in waiting for source in current.all_input_nodes):
            waiting.add(current)
            following.prepend(current)

    for old, new in zip(old_results, new_results, strict=True):
        old.replace_all_uses_with(new)
    for site in members:
        editor.erase(site.node)
    queries.erase_if_unused(new_results)
