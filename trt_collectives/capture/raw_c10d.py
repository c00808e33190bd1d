"""The in-place ``c10d`` ops that ``make_fx`` records, in our terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.capture.in_place import InPlace
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.groups import Group, process_group_for

ANY_SOURCE_ADVICE = "NCCL cannot receive from any source; name the sender"


def _gather_lists(ops: InPlace, outputs: list[list[fx.Node]], inputs: list[fx.Node]) -> None:
    for pieces, tensor in zip(outputs, inputs, strict=True):
        ops.all_gather_list(pieces, tensor)


def _scatter_lists(ops: InPlace, outputs: list[fx.Node], inputs: list[list[fx.Node]], reduction: str) -> None:
    for tensor, pieces in zip(outputs, inputs, strict=True):
        ops.reduce_scatter_list(tensor, pieces, reduction)


# Each takes the op's arguments in order, less the group and with the reduce op as a name.
RECIPES: dict[str, Callable[..., None]] = {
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
    "reduce_": lambda ops, tensors, op, root, *_: ops.reduce(tensors, op, root),
    "gather_": lambda ops, outputs, inputs, root, *_: ops.gather(outputs[0] if outputs else [], inputs[0], root),
    "gather_into_tensor_": lambda ops, output, tensor, root, *_: ops.gather_into(output, tensor, root),
    "scatter_": lambda ops, outputs, inputs, root, *_: ops.scatter(outputs[0], inputs[0] if inputs else [], root),
    "barrier": lambda ops, tensor, *_: ops.barrier(tensor.meta["val"].device),
}
# Whether each sends. Its arguments are the tensors, the other end's position, and the tag.
POINT_TO_POINT = {"send": True, "recv_": False}

# Each takes the group, and then arguments as in RECIPES.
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


@fx.node.has_side_effect
def run_in_c10d(name: str, ranks: tuple[int, ...], position: int, arguments: list[Any]) -> None:
    """Lowered modules of format 1 call this for a reduce, a gather or a scatter."""
    first = tree_leaves(arguments)[0]
    if isinstance(first, fx.Proxy):
        # Unpickling a module traces its code.
        first.tracer.create_proxy("call_function", run_in_c10d, (name, ranks, position, arguments), {})
    else:
        _ROOTED[name](process_group_for(Group(tuple(ranks), position), first.device.type), *arguments)
