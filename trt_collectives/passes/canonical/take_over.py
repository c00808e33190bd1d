"""Takes over Torch-TensorRT's own collective ops, whose converters ignore groups and splits.

A graph holds them if stock lowering has been through it, or if the model calls them, which is Torch-TensorRT's only
way to a scatter or a gather.

Before::

    y = tensorrt.fused_nccl_all_reduce(x, "sum", "3")

After::

    [y] = trt_collectives.all_reduce([x], ranks, position, "sum", ...)

Each becomes what its eager body does: a scatter is a broadcast and a slice, and a gather an all-gather, whose result
Torch-TensorRT leaves undefined on all but the root.
"""

import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import same_size, tensor_of, value_of
from trt_collectives.graph.stock import torch_tensorrt_name
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER, Collective
from trt_collectives.passes.canonical import group_arguments
from trt_collectives.passes.canonical.fuse import with_traced_strides
from trt_collectives.passes.canonical.group_arguments import NO_SHAPES, refusal
from trt_collectives.passes.context import Context

_KINDS = {
    "all_reduce": ALL_REDUCE,
    "all_gather": ALL_GATHER,
    "reduce_scatter": REDUCE_SCATTER,
    "all_to_all": ALL_TO_ALL,
    "scatter": BROADCAST,
    "gather": ALL_GATHER,
}


def take_over(module: fx.GraphModule, context: Context) -> None:
    for node in list(filter(torch_tensorrt_name, queries.all_nodes(module))):
        name, arguments, edit = torch_tensorrt_name(node), queries.named_arguments(node), Editor(node)
        source, traced = arguments["inp"], tensor_of(node)
        if traced is None:
            raise refusal(node, NO_SHAPES)
        call = _describe(node, name, arguments)
        [result] = edit.collective(call, [source])
        if name == "scatter":
            result = _own_rows(edit, result, call.group)
        if call.recv_splits and not same_size(rows := sum(map(value_of, call.recv_splits)), traced.shape[0]):
            raise refusal(
                node,
                f"it receives {rows} rows, but was traced as if it received {traced.shape[0]}; "
                "use torch.distributed.all_to_all_single",
            )
        editor.replace(node, with_traced_strides(edit, source, result, traced))
        context.changed("of Torch-TensorRT's collectives taken over")


def _describe(node: fx.Node, name: str, arguments: dict[str, Any]) -> Collective:
    if name not in _KINDS:
        raise refusal(node, "this collective is not supported")
    kind, group = _KINDS[name], group_arguments.group_of(node, arguments["group_name"])
    # A scatter and a gather take their shapes from the world, whatever their group.
    traced_for = dist.get_world_size() if "src" in arguments else arguments.get("group_size", group.size)
    if traced_for != group.size:
        raise refusal(node, f"it was traced for {traced_for} ranks, but its group has {group.size}")
    send, recv = (tuple(arguments.get(key) or ()) for key in ("input_splits", "output_splits"))
    if bool(send) != bool(recv):
        edit = Editor(node)
        even = (edit.call(operator.floordiv, edit.shape(arguments["inp"])[0], group.size),) * group.size
        send, recv = send or even, recv or even
    reduction = group_arguments.reduction_of(node, arguments["reduce_op"]) if kind.reduces else "none"
    root = arguments["src"] if kind is BROADCAST else 0
    return Collective(kind, group, reduction, root, send, recv)


def _own_rows(edit: Editor, whole: fx.Node, group: Group) -> fx.Node:
    rows, rank = edit.call(operator.floordiv, edit.shape(whole)[0], group.size), group.ranks[group.position]
    bounds = [edit.call(operator.mul, rows, index) for index in (rank, rank + 1)]
    return edit.call(torch.ops.aten.slice.Tensor, whole, 0, *bounds)
