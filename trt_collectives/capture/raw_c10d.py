"""The in-place ``c10d`` ops that ``make_fx`` records, in our terms."""

from collections.abc import Callable

from torch import fx

from trt_collectives.capture.in_place import InPlace

ANY_SOURCE_ADVICE = "NCCL cannot receive from any source; name the sender"


def _gather_lists(ops: InPlace, outputs: list[list[fx.Node]], inputs: list[fx.Node]) -> None:
    for pieces, tensor in zip(outputs, inputs, strict=True):
        ops.all_gather_list(pieces, tensor)


def _scatter_lists(ops: InPlace, outputs: list[fx.Node], inputs: list[list[fx.Node]], reduction: str) -> None:
    for tensor, pieces in zip(outputs, inputs, strict=True):
        ops.reduce_scatter_list(tensor, pieces, reduction)


# A recipe takes the op's arguments in order, less the group and with the reduce op as a name.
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
# Whether each P2P op sends. Its arguments are the tensors, the peer's position, and the tag.
POINT_TO_POINT = {"send": True, "recv_": False}
