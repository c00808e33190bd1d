"""torch.distributed's in-place collectives, as an opaque op and copies into the caller's tensors.

Capture runs these on tensors while tracing, and the functionalize pass on the nodes of a graph.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from trt_collectives.capture.messages import Builder, Message, Value, exchange
from trt_collectives.graph.shapes import same_shape, value_of
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BITWISE_REDUCTIONS,
    BROADCAST,
    REDUCE,
    REDUCE_SCATTER,
    REDUCTIONS,
    Collective,
    Size,
)

aten = torch.ops.aten
# The tag of the P2P messages that carry a gather or a scatter. torch's own tags are not negative.
_ROOTED_TAG = -1


def reduction_name(op: Any) -> str | None:
    """Our name for a ``ReduceOp``; None for one that has no name alone, such as a pre-multiplied sum."""
    return next((name for name in REDUCTIONS + BITWISE_REDUCTIONS if op == getattr(dist.ReduceOp, name.upper())), None)


def unboxed_reduce_op(boxed: Any) -> Any:
    """The ``ReduceOp`` in the script object that a raw ``c10d`` op takes."""
    return dist.ReduceOp.RedOpType(boxed.op())


class InPlace:
    """The collectives of one group."""

    def __init__(self, builder: Builder, group: Group) -> None:
        self._builder = builder
        self._group = group

    def all_reduce(self, tensors: Sequence[Value], reduction: str) -> None:
        self._run(Collective(ALL_REDUCE, self._group, reduction), tensors, tensors)

    def broadcast(self, tensors: Sequence[Value], root: int) -> None:
        self._run(Collective(BROADCAST, self._group, root=root), tensors, tensors)

    def reduce(self, tensors: Sequence[Value], reduction: str, root: int) -> None:
        call = Collective(REDUCE, self._group, reduction, root)
        self._run(call, [tensors[index] for index in call.answered(len(tensors))], tensors)

    def gather(self, outputs: Sequence[Value], tensor: Value, root: int) -> None:
        """As in torch, a send from each rank: NCCL's gather needs the pieces in one buffer."""
        self._through_root(outputs, tensor, root, towards_root=True)

    def gather_into(self, output: Value | None, tensor: Value, root: int) -> None:
        """The output has the pieces concatenated or stacked. Only the root's is read."""
        if self._group.position != root:
            self.gather([], tensor, root)
        elif output is None:
            raise ValueError("the root needs a tensor to gather into")
        else:
            pieces = [self._builder.call(aten.clone.default, tensor) for _ in self._group.ranks]
            self.gather(pieces, tensor, root)
            self._write(output, self._join(pieces))

    def scatter(self, output: Value, inputs: Sequence[Value], root: int) -> None:
        self._through_root(inputs, output, root, towards_root=False)

    def all_gather(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Each output has the pieces concatenated or stacked."""
        self._run(Collective(ALL_GATHER, self._group), outputs, inputs)

    def all_gather_list(self, outputs: Sequence[Value], tensor: Value) -> None:
        self._require_one_for_each_rank(outputs)
        if not self._alike(outputs):
            for root, output in enumerate(outputs):
                source = tensor if root == self._group.position else output
                self._run(Collective(BROADCAST, self._group, root=root), [output], [source])
            return
        self.all_gather_coalesced([[output] for output in outputs], [tensor])

    def all_gather_coalesced(self, outputs_by_rank: Sequence[Sequence[Value]], inputs: Sequence[Value]) -> None:
        self._require_one_for_each_rank(outputs_by_rank)
        rows = [self._stack([tensor]) for tensor in inputs]
        results = self._builder.collective(Collective(ALL_GATHER, self._group), rows)
        for outputs, stacked in zip(zip(*outputs_by_rank, strict=True), results, strict=True):
            self._write_rows(outputs, stacked)

    def reduce_scatter(self, outputs: Sequence[Value], inputs: Sequence[Value], reduction: str) -> None:
        """Each input has the pieces concatenated or stacked."""
        self._run(Collective(REDUCE_SCATTER, self._group, reduction), outputs, inputs)

    def reduce_scatter_list(self, output: Value, inputs: Sequence[Value], reduction: str) -> None:
        self._require_one_for_each_rank(inputs)
        if self._alike(inputs):
            self.reduce_scatter([output], [self._join(inputs)], reduction)
        else:
            results = self._builder.collective(Collective(ALL_REDUCE, self._group, reduction), inputs)
            self._write(output, results[self._group.position])

    def all_to_all(
        self, output: Value, tensor: Value, send_splits: Sequence[Size], recv_splits: Sequence[Size]
    ) -> None:
        """Either list of splits may be empty, for even pieces."""
        if send_splits or recv_splits:
            send_splits = send_splits or self._even_splits(tensor)
            recv_splits = recv_splits or self._even_splits(output)
        call = Collective(ALL_TO_ALL, self._group, send_splits=tuple(send_splits), recv_splits=tuple(recv_splits))
        self._run(call, [output], [tensor])

    def all_to_all_list(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        self._require_one_for_each_rank(outputs)
        self._require_one_for_each_rank(inputs)
        build = self._builder
        if self._alike([*outputs, *inputs]):
            [joined] = build.collective(Collective(ALL_TO_ALL, self._group), [self._join(inputs)])
            self._write_rows(outputs, build.call(aten.view.default, joined, [len(inputs), *build.shape(inputs[0])]))
            return
        send, recv = [tuple(map(self._element_count, tensors)) for tensors in (inputs, outputs)]
        flat = [build.call(aten.reshape.default, x, [count]) for x, count in zip(inputs, send, strict=True)]
        call = Collective(ALL_TO_ALL, self._group, send_splits=send, recv_splits=recv)
        [received] = build.collective(call, [build.call(aten.cat.default, flat)])
        pieces = build.call(aten.split_with_sizes.default, received, list(recv))
        for index, output in enumerate(outputs):
            self._write(output, build.call(operator.getitem, pieces, index))

    def barrier(self, device: torch.device) -> None:
        """No rank's stream gets past an all-reduce before every rank's has reached it."""
        zero = self._builder.call(aten.full.default, [1], 0.0, dtype=torch.float32, device=device)
        self._builder.collective(Collective(ALL_REDUCE, self._group, "sum"), [zero])

    def _run(self, call: Collective, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        for output, result in zip(outputs, self._builder.collective(call, inputs), strict=True):
            self._write(output, result)

    def _through_root(self, pieces: Sequence[Value], own: Value, root: int, *, towards_root: bool) -> None:
        message = functools.partial(Message.on, self._group, tag=_ROOTED_TAG, source=self._builder.source_line())
        messages = [message(root, own, is_sent=towards_root)]
        if self._group.position == root:
            self._require_one_for_each_rank(pieces)
            if not self._alike([own, *pieces]):
                raise ValueError("the tensors of the list must have the shape of this rank's own")
            messages += [message(position, piece, is_sent=not towards_root) for position, piece in enumerate(pieces)]
        elif pieces:
            raise ValueError("only the root passes a list")
        exchange(self._builder, messages)

    def _write(self, output: Value, result: Value) -> None:
        if not self._alike([output, result]):
            result = self._builder.call(aten.view.default, result, self._builder.shape(output))
        self._builder.call(aten.copy_.default, output, result)

    def _write_rows(self, outputs: Sequence[Value], stacked: Value) -> None:
        for index, output in enumerate(outputs):
            self._write(output, self._builder.call(aten.select.int, stacked, 0, index))

    def _stack(self, tensors: Sequence[Value]) -> Value:
        rows = [self._builder.call(aten.unsqueeze.default, tensor, 0) for tensor in tensors]
        return rows[0] if len(rows) == 1 else self._builder.call(aten.cat.default, rows)

    def _join(self, tensors: Sequence[Value]) -> Value:
        if not self._builder.shape(tensors[0]):
            return self._stack(tensors)
        return self._builder.call(aten.cat.default, list(tensors))

    def _alike(self, tensors: Sequence[Value]) -> bool:
        return all(same_shape(value_of(tensors[0]).shape, value_of(tensor).shape) for tensor in tensors[1:])

    def _element_count(self, tensor: Value) -> Size:
        return functools.reduce(functools.partial(self._builder.call, operator.mul), self._builder.shape(tensor) or [1])

    def _even_splits(self, tensor: Value) -> list[Size]:
        size = self._group.size
        return [self._builder.call(operator.floordiv, self._builder.shape(tensor)[0], size)] * size

    def _require_one_for_each_rank(self, tensors: Sequence[Value]) -> None:
        if len(tensors) != self._group.size:
            raise ValueError(f"the list has {len(tensors)} tensors, but the group has {self._group.size} ranks")
