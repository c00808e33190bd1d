"""Runs a collective through torch.distributed, with one call for each dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trt_collectives.ops.groups import link_between
from trt_collectives.ops.kinds import ALL_GATHER, EXCHANGE, Collective, reduction_for
from trt_collectives.runtime import connection

Finish = Callable[[], list[torch.Tensor]]


def start(call: Collective, inputs: Sequence[torch.Tensor]) -> Finish:
    """Returns a function that waits and gives the results."""
    if call.kind is EXCHANGE:
        return _start_exchange(call, inputs)
    batches: dict[object, list[int]] = {}
    for index, tensor in enumerate(inputs):
        batches.setdefault(tensor.dtype if call.kind.uniform else index, []).append(index)
    started = [(batch, _start_batch(call, [inputs[index] for index in batch])) for batch in batches.values()]

    def finish() -> list[torch.Tensor]:
        results = {index: result for batch, wait in started for index, result in zip(batch, wait(), strict=True)}
        return [results[index] for index in call.answered(len(inputs))]

    return finish


def _start_batch(call: Collective, inputs: Sequence[torch.Tensor]) -> Finish:
    kind, size, dtype = call.kind, call.group.size, inputs[0].dtype
    shapes = [call.result_shape(tensor.shape) for tensor in inputs]
    counts = [math.prod(shape) for shape in shapes]
    sent = _interleave(inputs, size if kind.splits_input and kind.uniform else 1)
    received = sent if kind.result_rows is None else sent.new_empty(sum(counts))

    group = connection.current().ranks.process_group(call.group, sent.device.type)
    how: dict[str, Any] = {"group": group, "async_op": True}
    # gloo has no average of integers. NCCL's is this same sum, divided toward zero.
    divides = call.reduction == "avg" and not (dtype.is_floating_point or dtype.is_complex)
    if kind.reduces:
        reduction = reduction_for(dtype, call.reduction)
        how["op"] = getattr(dist.ReduceOp, "SUM" if divides else reduction.upper())
    if "root" in kind.attributes:
        how["group_src"] = call.root
    if call.send_splits:
        row_bytes = math.prod(inputs[0].shape[1:]) * dtype.itemsize
        how["input_split_sizes"] = [rows * row_bytes for rows in call.send_splits]
        how["output_split_sizes"] = [rows * row_bytes for rows in call.recv_splits]

    # What is only moved goes as bytes, which every backend takes.
    wire = dtype if kind.reduces and dtype != torch.bool else torch.uint8
    is_needed = sent.numel() > 0 or not kind.uniform
    assert kind.start_in_c10d is not None
    work = kind.start_in_c10d(received.view(wire), sent.view(wire), **how) if is_needed else None

    def finish() -> list[torch.Tensor]:
        if work is not None:
            work.wait()
        if divides:
            received.div_(size, rounding_mode="trunc")
        if len(inputs) == 1:
            return [received.view(shapes[0])]
        pieces = size if kind is ALL_GATHER else 1
        table = received.view(pieces, len(received) // pieces)
        columns = torch.ops.aten.split_with_sizes_copy.default(table, [count // pieces for count in counts], 1)
        return [column.view(shape) for column, shape in zip(columns, shapes, strict=True)]

    return finish


def _start_exchange(call: Collective, inputs: Sequence[torch.Tensor]) -> Finish:
    """On the default group, which both ends of any message have."""
    sent, group, ranks = len(call.sends_to), call.group, connection.current().ranks
    results = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs[sent:]]
    # Copies, since a start's inputs may be overwritten before its wait.
    tensors = [*(_interleave([x], 1) for x in inputs[:sent]), *results]
    ops = []
    for index, (tensor, peer) in enumerate(zip(tensors, [*call.sends_to, *call.receives_from], strict=True)):
        link = link_between(group.ranks, group.position, peer)
        ranks.require_position(link)
        if tensor.numel():
            op = dist.isend if index < sent else dist.irecv
            ops.append(dist.P2POp(op, tensor.view(-1).view(torch.uint8), ranks[link.ranks][1 - link.position]))
    works = dist.batch_isend_irecv(ops) if ops else []

    def finish() -> list[torch.Tensor]:
        for work in works:
            work.wait()
        return results

    return finish


def _interleave(inputs: Sequence[torch.Tensor], pieces: int) -> torch.Tensor:
    """A flat copy that holds every input's first piece, then every input's second, and so on."""
    return torch.cat([tensor.reshape(pieces, tensor.numel() // pieces) for tensor in inputs], dim=1).view(-1)
