"""Fuses each functional collective with its waits into one opaque op.

Before::

    pending = _c10d_functional.all_reduce(x, "sum", "3")
    y = _c10d_functional.wait_tensor(pending)

After::

    [y] = trt_collectives.all_reduce([x], ranks, position, "sum", ...)

The op stands where the collective was issued: ranks issue in one order, but may wait in any.
"""

import operator
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.regroup import regroup
from trt_collectives.graph.shapes import is_contiguous, same_type, tensor_of
from trt_collectives.graph.sites import Site, is_result, issued, result_index
from trt_collectives.graph.stock import SHARD_DIM_ALL_TO_ALL, WAITS, functional_name, is_functional_collective
from trt_collectives.ops import functional
from trt_collectives.ops.kinds import ALL_TO_ALL, Collective
from trt_collectives.passes.canonical import group_arguments
from trt_collectives.passes.canonical.group_arguments import NO_SHAPES, refusal
from trt_collectives.passes.context import Context

aten = torch.ops.aten

_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")


def fuse(module: fx.GraphModule, context: Context) -> None:
    for owner in queries.graph_modules(module):
        boxed: set[str] = set()
        for node in [node for node in owner.graph.nodes if is_functional_collective(node)]:
            boxed |= group_arguments.attributes_read_by(node)
            _fuse(node)
            context.changed("collectives fused")
        for wait in [node for node in owner.graph.nodes if functional_name(node) in WAITS]:
            _remove_wait(wait, context)
        for site in issued(owner.graph):
            if site.call.group.size == 1:
                _replace_with_identity(Site.of(site.node))
                context.changed("collectives on a single rank removed")
        group_arguments.remove_orphaned_attributes(owner, boxed)


def _fuse(node: fx.Node) -> None:
    name, arguments, edit = functional_name(node), queries.named_arguments(node), Editor(node)
    if name in _POINT_TO_POINT:
        raise refusal(node, "this op hides its write from the graph; use torch.distributed's own send and recv")
    if queries.name_of(node) == SHARD_DIM_ALL_TO_ALL:
        editor.replace(node, _reshard(node, edit, arguments))
        return

    inputs = arguments.get("inputs") or [arguments["input"]]
    results = edit.collective(_describe(node, name, arguments), inputs)
    targets = inputs if name.endswith("_") else [arguments["out"]] if "out" in arguments else None
    if targets is not None:
        results = [_write(edit, target, result) for target, result in zip(targets, results, strict=True)]
    elif (traced := node.meta.get("val")) is not None:
        values = traced if "inputs" in arguments else [traced]
        results = [with_traced_strides(edit, *each) for each in zip(inputs, results, values, strict=True)]
    _replace_outputs(node, results if "inputs" in arguments else results[0])


def _describe(node: fx.Node, name: str, arguments: dict[str, Any]) -> Collective:
    kind = functional.kind_of(name)
    if kind is None:
        raise refusal(node, "this collective is not supported")
    group = group_arguments.group_of(node, arguments["group_name"])
    if arguments.get("group_size", group.size) != group.size:
        raise refusal(node, f"it was traced for {arguments['group_size']} ranks, but its group has {group.size}")
    reduction = group_arguments.reduction_of(node, arguments["reduce_op"]) if kind.reduces else "none"
    return functional.describe(kind, arguments, group, reduction)


def _reshard(node: fx.Node, edit: Editor, arguments: dict[str, Any]) -> fx.Node:
    """DTensor's move from one sharded dimension to another: an even all-to-all between two regroupings."""
    source = arguments["input"]
    tensor = tensor_of(source)
    if tensor is None:
        raise refusal(node, NO_SHAPES)
    group = group_arguments.group_of(node, arguments["group_name"])
    pieces = regroup(edit, source, group.size, arguments["shard_dim"] % tensor.dim(), 0)
    [received] = edit.collective(Collective(ALL_TO_ALL, group), [pieces])
    return regroup(edit, received, group.size, 0, arguments["gather_dim"] % tensor.dim())


def with_traced_strides(edit: Editor, source: fx.Node, result: fx.Node, traced: torch.Tensor) -> fx.Node:
    """Some ops are traced with the strides of their inputs, and later views may count on them."""
    if is_contiguous(traced) or not same_type(source, result):
        return result
    return edit.call(aten.copy.default, source, result)


def _write(edit: Editor, target: fx.Node, result: fx.Node) -> fx.Node:
    if tensor_of(target) is not None and tensor_of(result) is not None:
        result = edit.reshape(result, edit.shape(target))
    return edit.call(aten.copy_.default, target, result)


def _replace_outputs(node: fx.Node, new: fx.Node | list[fx.Node]) -> None:
    if isinstance(new, fx.Node):
        editor.replace(node, new)
        return
    for user in list(node.users):
        if user.target is operator.getitem:
            user.replace_all_uses_with(new[result_index(user)])
        else:
            user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda x: new if x is node else x)
    editor.erase(node)


def _remove_wait(wait: fx.Node, context: Context) -> None:
    [awaited] = queries.named_arguments(wait).values()
    roots = [queries.view_root(tensor) for tensor in wait.all_input_nodes]
    if any(root.op == "placeholder" for root in roots) and not any(map(is_result, roots)):
        context.skip(wait, "it may wait for a collective that the caller started")
    else:
        _replace_outputs(wait, awaited if isinstance(awaited, fx.Node) else list(awaited))


def _replace_with_identity(site: Site) -> None:
    edit = Editor(site.node)
    copies = [edit.call(aten.clone.default, x, memory_format=torch.contiguous_format) for x in site.inputs]
    if site.call.kind.result_rows is not None:
        copies = [edit.reshape(x, [1]) if getattr(tensor_of(x), "ndim", None) == 0 else x for x in copies]
    _replace_outputs(site.node, copies)
