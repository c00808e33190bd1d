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

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, erase
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import result_index
from trt_collectives.ops.groups import Group, process_group_for
from trt_collectives.ops.in_place import InPlace
from trt_collectives.passes.canonical import group_arguments
from trt_collectives.passes.canonical.group_arguments import refusal
from trt_collectives.passes.context import Context
from trt_collectives.torch_internals import OpOverload, schema_of, tree_leaves

POINT_TO_POINT_ADVICE = (
    "send and receive cannot be part of an engine. Compile each pipeline stage alone and send between them in "
    "Python, or exchange the tensors with all_to_all_single"
)


def _gather_lists(ops: InPlace, outputs: list[list[fx.Node]], inputs: list[fx.Node]) -> None:
    for pieces, tensor in zip(outputs, inputs, strict=True):
        ops.all_gather_list(pieces, tensor)


def _scatter_lists(ops: InPlace, outputs: list[fx.Node], inputs: list[list[fx.Node]], reduction: str) -> None:
    for tensor, pieces in zip(outputs, inputs, strict=True):
        ops.reduce_scatter_list(tensor, pieces, reduction)


# Each takes the op's arguments in order, less the group and with the reduce op as a name.
_RECIPES: dict[str, Callable[..., None]] = {
    "allreduce_": lambda ops, tensors, op, *_: ops.all_reduce(tensors, op),
    "allreduce_coalesced_": lambda ops, tensors, op, *_: ops.all_reduce(tensors, op),
    "broadcast_": lambda ops, tensors, root, *_: ops.broadcast(tensors, root),
    "allgather_": lambda ops, outputs, inputs, *_: _gather_lists(ops, outputs, inputs),
    "allgather_coalesced_": lambda ops, outputs, inputs, *_: ops.all_gather_coalesced(outputs, inputs),
    "_allgather_base_": lambda ops, output, tensor, *_: ops.all_gather([output], [tensor]),
    "allgather_into_tensor_coalesced_": lambda ops, outputs, inputs, *_: ops.all_gather(outputs, inputs),
    "reduce_scatter_": lambda ops, outputs, inputs, op, *_: _scatter_lists(ops, outputs, inputs, op),
    "_reduce_scatter_base_": lambda ops, output, tensor, op, *_: ops.reduce_scatter([output], [tensor], op),
    "reduce_scatter_tensor_coalesced_": lambda ops, outputs, inputs, op, *_: ops.reduce_scatter(outputs, inputs, op),
    "alltoall_": lambda ops, outputs, inputs, *_: ops.all_to_all_list(outputs, inputs),
    "alltoall_base_": lambda ops, output, tensor, recv, send, *_: ops.all_to_all(output, tensor, send, recv),
    "barrier": lambda ops, tensor, *_: ops.barrier(tensor.meta["val"].device),
}
# These have no functional form. Each takes the group, and then arguments as above.
_ROOTED: dict[str, Callable[..., object]] = {
    "reduce_": lambda group, tensors, op, root, *_: dist.reduce(
        tensors[0], op=getattr(dist.ReduceOp, op.upper()), group=group, group_dst=root
    ),
    "gather_": lambda group, outputs, inputs, root, *_: dist.gather(
        inputs[0], list(outputs[0]) if outputs else None, group=group, group_dst=root
    ),
    "scatter_": lambda group, outputs, inputs, root, *_: dist.scatter(
        outputs[0], list(inputs[0]) if inputs else None, group=group, group_src=root
    ),
}
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


def is_in_place_collective(node: fx.Node) -> bool:
    return queries.name_of(node).startswith("c10d::") and "process_group" in queries.named_arguments(node)


def functionalize(module: fx.GraphModule, context: Context) -> None:
    for owner in queries.graph_modules(module):
        boxed: set[str] = set()
        for node in [node for node in owner.graph.nodes if is_in_place_collective(node)]:
            boxed |= group_arguments.attributes_read_by(node)
            _rewrite(node, context)
        group_arguments.remove_orphaned_attributes(owner, boxed)


def _rewrite(node: fx.Node, context: Context) -> None:
    name = queries.name_of(node).removeprefix("c10d::")
    if name in _POINT_TO_POINT:
        raise refusal(node, POINT_TO_POINT_ADVICE)
    if name not in _RECIPES and name not in _ROOTED:
        raise refusal(node, "this collective is not supported")
    arguments = queries.named_arguments(node)
    group = group_arguments.group_of(node, arguments.pop("process_group"))
    if "reduce_op" in arguments:
        arguments["reduce_op"] = group_arguments.reduction_of(node, arguments["reduce_op"])
    if any(isinstance(leaf, fx.Node) and tensor_of(leaf) is None for leaf in tree_leaves(list(arguments.values())[:1])):
        raise refusal(node, "the graph does not record its shapes; trace it with make_fx or torch.export")

    _bypass_outputs(node)
    if name in _RECIPES:
        _RECIPES[name](InPlace(Editor(node), group), *arguments.values())
        context.changed("in-place collectives rewritten")
    else:
        Editor(node).add(run_in_c10d, (name, group.ranks, group.position, list(arguments.values())), {}, None)
        context.skip(node, "it has no functional form, so it stays in torch.distributed")
    erase(node)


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


@fx.node.has_side_effect
def run_in_c10d(name: str, ranks: tuple[int, ...], position: int, arguments: list[Any]) -> None:
    """Stands in a graph for an op that was not rewritten. Unlike the op, it waits and holds no boxed object."""
    first = tree_leaves(arguments)[0]
    if isinstance(first, fx.Proxy):
        # Unpickling a module traces its code.
        first.tracer.create_proxy("call_function", run_in_c10d, (name, ranks, position, arguments), {})
    else:
        _ROOTED[name](process_group_for(Group(tuple(ranks), position), first.device.type), *arguments)
