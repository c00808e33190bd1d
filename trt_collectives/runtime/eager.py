"""What an op does when PyTorch runs it."""

import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device
from trt_collectives.ops.dtypes import Trait, dtype_name, dtypes_with
from trt_collectives.ops.kinds import BITWISE_REDUCTIONS, EXCHANGE, REDUCTIONS, Collective
from trt_collectives.runtime import c10d, connection
from trt_collectives.runtime.core import cpp

_IN_NCCL = dtypes_with(Trait.NCCL)


class _Started(threading.local):
    def __init__(self) -> None:
        self.by_slot: dict[int, c10d.Finish] = {}


_started = _Started()


class _InPyTorch:
    """The arithmetic of an epilogue, on tensors."""

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def shape(self, tensor: torch.Tensor) -> Sequence[int]:
        return tensor.shape


def run(call: Collective, inputs: Sequence[torch.Tensor], extras: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    _check(call, inputs)
    if _is_for_core(call, inputs):
        return _run_in_core(call, inputs, extras)
    if call.phase == "wait":
        if call.slot not in _started.by_slot:
            raise CollectiveError(f"{call.kind} waits on slot {call.slot}, where nothing was started")
        return _started.by_slot.pop(call.slot)()
    with torch.cuda.nvtx.range("{} at {}", call.kind, call.source) if inputs[0].is_cuda else contextlib.nullcontext():
        finish = c10d.start(call, inputs)
    if call.epilogue:
        [total] = finish()
        # An op's results are contiguous, whatever the strides of a residual.
        return [x.contiguous() for x in call.epilogue.apply(_InPyTorch(), total, total.dtype, extras)]
    if call.phase == "whole":
        return finish()
    if inputs[0].is_cpu:
        _started.by_slot[call.slot] = finish
    else:
        # Each of torch's NCCL groups has its own stream, and two of them in flight can deadlock. So on a GPU this does
        # not overlap: the start finishes the collective, and the wait only hands out its results.
        results = finish()
        _started.by_slot[call.slot] = lambda: results
    return []


def _is_for_core(call: Collective, inputs: Sequence[torch.Tensor]) -> bool:
    """From the arguments alone, so that all ranks choose alike."""
    current = connection.current()
    if call.kind is EXCHANGE:
        is_connected = current.has_p2p and cpp.has_p2p_communicator()
    else:
        is_connected = call.group.ranks in current.in_core
    is_known = not call.kind.reduces or (call.reduction in REDUCTIONS and all(x.dtype in _IN_NCCL for x in inputs))
    return is_connected and is_known and all(map(device.holds, inputs))


def _run_in_core(
    call: Collective, inputs: Sequence[torch.Tensor], extras: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    if any(extra.device != inputs[0].device for extra in extras):
        raise CollectiveError(f"the tensors of an epilogue must be on the sum's device, {inputs[0].device}")
    # A wait needs only the shapes of its inputs, and a start has no results.
    sources = inputs if call.phase == "wait" else list(map(_in_plain_memory, inputs))
    extras = list(map(_in_plain_memory, extras))
    results = [inputs[i].new_empty(call.result_shape(inputs[i].shape)) for i in call.result_sources(len(inputs))]
    addresses = [result.data_ptr() for result in results]
    # Those without a result come first.
    addresses = [0] * (len(inputs) - len(addresses)) + addresses
    operands = []
    for source, address in zip(sources, addresses[: len(inputs)], strict=True):
        rows, *row_shape = source.shape or (1,)
        dtype, width = (dtype_name(source.dtype), 1) if call.kind.reduces else ("uint8", source.dtype.itemsize)
        operands.append((source.data_ptr(), address, dtype, rows, math.prod(row_shape) * width))
    cpp.launch(
        operands,
        device.stream_for(inputs[0]),
        width=inputs[0].shape[-1] if inputs[0].dim() else 1,
        extras=[(x.data_ptr(), dtype_name(x.dtype), x.numel()) for x in extras],
        kept=addresses[len(inputs) :],
        **call.fields(),
    )
    return results


def _in_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _check(call: Collective, inputs: Sequence[torch.Tensor]) -> None:
    size = call.group.size
    if call.kind.reduces and call.reduction not in REDUCTIONS + BITWISE_REDUCTIONS:
        raise ValueError(f"{call.reduction!r} is not one of {', '.join(REDUCTIONS + BITWISE_REDUCTIONS)}")
    if not call.kind.splits_input:
        return
    if (call.send_splits or call.recv_splits) and not len(call.send_splits) == len(call.recv_splits) == size:
        raise CollectiveError(f"{call.kind} needs one split to send and one to receive for each of {size} ranks")
    for tensor in inputs:
        rows = tensor.shape[0] if tensor.dim() else 1
        if call.send_splits and rows != sum(call.send_splits):
            problem = f"but the splits add up to {sum(call.send_splits)}"
        elif not call.send_splits and rows % size:
            problem = f"which {size} ranks do not divide"
        else:
            continue
        raise CollectiveError(f"{call.kind} on group {list(call.group.ranks)}: dimension 0 has size {rows}, {problem}")
