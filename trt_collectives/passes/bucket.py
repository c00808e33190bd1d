"""Sends small independent collectives that follow each other as one call.

Before::

    [a] = trt_collectives.all_reduce([x], ...)
    c = relu(a)
    [b] = trt_collectives.all_reduce([y], ...)

After::

    [a, b] = trt_collectives.all_reduce([x, y], ...)
    c = relu(a)
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import fx

from trt_collectives.passes import editor, graphs
from trt_collectives.passes.context import Context
from trt_collectives.passes.editor import Editor
from trt_collectives.passes.sites import Site, holds_collectives, is_site


@dataclass
class _Bucket:
    members: list[Site] = field(default_factory=list)
    size: int = 0
    # The members, and the nodes so far that need their results.
    dependents: set[fx.Node] = field(default_factory=set)

    def needs(self, node: fx.Node) -> bool:
        return any(source in self.dependents for source in node.all_input_nodes)


def bucket(module: fx.GraphModule, context: Context) -> None:
    graph = module.graph
    is_functional = graphs.is_functional(graph)
    if not is_functional:
        context.skip(graph.output_node(), "the graph writes in place")
    buckets = [found.members for found in _plan(graph, context) if len(found.members) > 1] if is_functional else []
    for members in context.agreed(graph, buckets, list):
        _coalesce([Site.of(site.node) for site in members])
        context.changed("buckets formed")


def _signature(site: Site) -> object:
    return site.call, {(tensor.dtype, tensor.device) for tensor in site.tensors() or ()}


def _plan(graph: fx.Graph, context: Context) -> list[_Bucket]:
    limit = context.options.bucket_bytes
    buckets = [_Bucket()]
    for node in graph.nodes:
        current = buckets[-1]
        if not is_site(node):
            # What needs a result moves down with it, which an op with effects must not.
            if holds_collectives(node) or (node.is_impure() and not _is_check(node) and current.dependents):
                buckets.append(_Bucket())
            elif current.needs(node):
                current.dependents.add(node)
            continue

        site = Site.of(node)
        _, size = site.byte_bounds()
        if not site.call.kind.uniform or site.call.phase != "whole" or size is None or size > limit:
            buckets.append(_Bucket())
            continue
        if current.members and _signature(site) == _signature(current.members[0]):
            if current.needs(node):
                context.skip(node, "it needs the result of the collective before it")
            elif current.size + size > limit:
                context.skip(node, "the bucket is full")
            else:
                current.members.append(site)
                current.dependents.add(node)
                current.size += size
                continue
        buckets.append(_Bucket([site], size, {node}))
    return buckets


def _is_check(node: fx.Node) -> bool:
    return graphs.name_of(node).startswith(("aten::_assert", "aten::sym_constrain"))


def _coalesce(members: list[Site]) -> None:
    first, last = members[0].node, members[-1].node
    old_results = [result for site in members for result in editor.results(site)]
    following = last.next
    new_results = Editor(following, first).collective(members[0].call, [x for site in members for x in site.inputs])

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
    graphs.erase_if_unused(new_results)
