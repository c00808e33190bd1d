"""Reads the process groups and reduce ops that graphs hold in several forms."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives.capture.in_place import reduction_name, unboxed_reduce_op
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import value_of
from trt_collectives.integrations.torch.graphs import unwrap_script_object
from trt_collectives.ops.groups import Group, process_group_of

NO_SHAPES = "the graph does not record its shapes; trace it with make_fx or torch.export"


def refusal(node: fx.Node, problem: str) -> CaptureError:
    return CaptureError(f"{queries.name_of(node)} at {queries.source_line(node)}: {problem}")


def group_of(node: fx.Node, argument: Any) -> Group:
    return Group.of(process_group_in(node, argument))


def process_group_in(node: fx.Node, argument: Any) -> dist.ProcessGroup:
    """The process group, given as a name, an attribute, or a look-up in a device mesh."""
    if isinstance(argument, fx.Node) and queries.name_of(argument) == "_dtensor::mesh_get_process_group":
        mesh, dim = queries.named_arguments(argument).values()
        group = _constant(mesh).get_group(dim)
    else:
        group = _constant(argument)
    if isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    if not isinstance(group, str | dist.ProcessGroup):
        raise refusal(node, "its process group is not a constant of the graph")
    try:
        Group.of(group)
    except (RuntimeError, ValueError, KeyError) as error:
        raise refusal(
            node,
            f"its process group {group!r} does not exist in this process. A group's name means nothing in another "
            "job; capture with trt_collectives.export, which stores the ranks",
        ) from error
    return process_group_of(group)


def reduction_of(node: fx.Node, argument: Any) -> str:
    """Our name for a reduce op that is given as a string or a boxed ``ReduceOp``."""
    if isinstance(argument, fx.Node):
        if argument.op != "get_attr":
            raise refusal(node, "its reduce op is not a constant of the graph")
        op: Any = unboxed_reduce_op(_constant(argument))
    else:
        op = getattr(dist.ReduceOp, str(argument).upper(), None)
    name = reduction_name(op)
    if name is None:
        raise refusal(node, "its reduce op is not supported; for a pre-multiplied sum, scale the tensor and use SUM")
    return name


def remove_orphaned_attributes(module: fx.GraphModule, names: set[str]) -> None:
    """Deletes the named attributes if no node reads them. Boxed objects cannot be copied or saved."""
    for name in names - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        *path, leaf = name.split(".")
        delattr(functools.reduce(getattr, path, module), leaf)


def attributes_read_by(node: fx.Node) -> set[str]:
    """The names of the attributes, other than tensors, that the node's arguments come from."""
    sources = [source for argument in node.all_input_nodes for source in (argument, *argument.all_input_nodes)]
    return {
        str(source.target)
        for source in sources
        if source.op == "get_attr" and not isinstance(queries.attribute(source), torch.Tensor | torch.nn.Module)
    }


def _constant(argument: Any) -> Any:
    is_attribute = isinstance(argument, fx.Node) and argument.op == "get_attr"
    return unwrap_script_object(queries.attribute(argument) if is_attribute else value_of(argument))
