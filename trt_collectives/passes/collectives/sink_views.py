"""Moves reshapes below an all-reduce, so that it sits directly on its matmul.

Before::

    [y] = trt_collectives.all_reduce([view(mm(a, b), shape)], ...)

After::

    [reduced] = trt_collectives.all_reduce([mm(a, b)], ...)
    y = view(reduced, shape)

The same elements go over the wire in the same order, so peers need not do likewise.
"""

from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.queries import reshapes_above
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import Site, issued
from trt_collectives.ops.kinds import ALL_REDUCE
from trt_collectives.passes.context import Context


def sink_views(module: fx.GraphModule, context: Context) -> None:
    is_functional = queries.is_functional(module.graph)
    for node in [site.node for site in issued(module.graph) if site.call.kind is ALL_REDUCE]:
        for index in range(len(Site.of(node).inputs)):
            site = Site.of(node)
            chain = reshapes_above(site.inputs[index])
            if not chain:
                continue
            if any(tensor_of(view) is None for view in (queries.operand(chain[0]), *chain)):
                context.skip(node, "its shapes are not recorded")
            elif not is_functional and _is_written_between(chain[0], node):
                context.skip(node, "a tensor is written between the view and the collective")
            else:
                _sink(site, index, chain)
                context.changed("views moved below an all-reduce")


def _is_written_between(first: fx.Node, last: fx.Node) -> bool:
    while first is not last and not queries.may_write(first):
        first = first.next
    return first is not last


def _sink(site: Site, index: int, chain: list[fx.Node]) -> None:
    result = editor.output(site.node, index)
    users = list(result.users)
    site.update(inputs=[queries.operand(chain[0]) if i == index else x for i, x in enumerate(site.inputs)])
    editor.refresh(site.node)

    following, reshaped = result.next, result
    for view in chain:
        reshaped = Editor(following, view).repeat(view, on=reshaped)
    for user in users:
        user.replace_input_with(result, reshaped)
    queries.erase_if_unused([reshaped, chain[-1]])
