"""Rewrites the in-place ``c10d`` ops that ``make_fx`` records.

Before::

    tensors, work = c10d.allreduce_([x], group, op, ...)
    use(tensors[0])

After::

    [reduced] = trt_collectives.all_reduce([x], ranks, ...)
    x.copy_(reduced)
    use(x)

Users keep reading ``x`` itself, so aliases, strides and the caller's tensors behave as in eager.
"""

import operator
from typing import Any

from torch import fx

from trt_collectives.capture.in_place import InPlace
from trt_collectives.capture.messages import Message, Postponed
from trt_collectives.capture.raw_c10d import ANY_SOURCE_ADVICE, POINT_TO_POINT, RECIPES
from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, erase
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import is_site, result_index
from trt_collectives.graph.stock import is_in_place_collective, is_stock_collective
from trt_collectives.integrations.torch.graphs import OpOverload, is_erased, schema_of
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.passes.canonical import group_arguments
from trt_collectives.passes.canonical.group_arguments import NO_SHAPES, refusal
from trt_collectives.passes.context import Context


def functionalize(module: fx.GraphModule, context: Context) -> None:
    for owner in queries.graph_modules(module):
        boxed: set[str] = set()
        postponed = Postponed()
        for node in list(owner.graph.nodes):
            if postponed.messages() and not is_erased(node):
                _issue_messages_before(node, postponed)
            if is_in_place_collective(node):
                boxed |= group_arguments.attributes_read_by(node)
                _rewrite(node, postponed)
                context.changed("in-place collectives rewritten")
        group_arguments.remove_orphaned_attributes(owner, boxed)


def _name_of(node: fx.Node) -> str:
    return queries.name_of(node).removeprefix("c10d::")


def _issue_messages_before(node: fx.Node, postponed: Postponed) -> None:
    """The graph does not show where a send or a receive is waited for, so each is postponed until a node needs it."""
    edit, name = Editor(node), _name_of(node)
    if node.op == "output":
        postponed.finish(edit)
    if name == "recv_" or queries.is_view(node):
        return
    is_message = name in POINT_TO_POINT
    if not is_message and (is_site(node) or is_stock_collective(node)):
        postponed.finish(edit)
    touched = set(map(_owner_of, node.all_input_nodes))
    for message in postponed.messages():
        conflicts = not message.is_sent or (not is_message and queries.may_write(node))
        if conflicts and _owner_of(message.tensor) in touched:
            postponed.wait(edit, message)


def _owner_of(node: fx.Node) -> fx.Node:
    """A write returns its operand, so that is one more name for the same memory."""
    root = queries.view_root(node)
    return _owner_of(queries.operand(root)) if queries.may_write(root) and root.all_input_nodes else root


def _rewrite(node: fx.Node, postponed: Postponed) -> None:
    name = _name_of(node)
    if name == "recv_any_source_":
        raise refusal(node, ANY_SOURCE_ADVICE)
    if name not in RECIPES and name not in POINT_TO_POINT:
        raise refusal(node, "this collective is not supported")
    arguments = queries.named_arguments(node)
    group = group_arguments.group_of(node, arguments.pop("process_group"))
    if "reduce_op" in arguments:
        arguments["reduce_op"] = group_arguments.reduction_of(node, arguments["reduce_op"])
    if any(isinstance(leaf, fx.Node) and tensor_of(leaf) is None for leaf in tree_leaves(list(arguments.values())[:1])):
        raise refusal(node, NO_SHAPES)

    _bypass_outputs(node)
    if name in RECIPES:
        RECIPES[name](InPlace(Editor(node), group), *arguments.values())
        erase(node)
    else:
        [tensor], peer, tag = arguments.values()
        line = queries.source_line(node)
        message = Message.on(group, peer, tensor, is_sent=POINT_TO_POINT[name], tag=tag, source=line)
        postponed.add(message, ticket=message)
        erase(node, keep=tensor)


def _bypass_outputs(node: fx.Node) -> None:
    """The op returns its first argument and a Work handle, or only the handle."""
    assert isinstance(node.target, OpOverload)
    returns_tensors = len(schema_of(node.target).returns) == 2
    for user in list(node.users):
        is_item = returns_tensors and user.target is operator.getitem
        if is_item and result_index(user) == 0:
            _forward(user, next(iter(queries.named_arguments(node).values())))
        elif not is_item or user.users:
            raise refusal(node, "its Work handle is used; wait for it inside the model and do not return it")


def _forward(item: fx.Node, argument: Any) -> None:
    """Sends the users of a getitem, or of the getitems under it, to the argument that it stands for."""
    for user in list(item.users):
        if not isinstance(argument, fx.Node) and user.target is operator.getitem:
            _forward(user, argument[result_index(user)])
        else:
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: argument if x is item else x)
    item.graph.erase_node(item)
