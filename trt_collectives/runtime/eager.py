"""What an op does when PyTorch runs it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.kinds import BITWISE_REDUCTIONS, EXCHANGE, REDUCTIONS, Collective
from trt_collectives.runtime import c10d


class Core(Protocol):
    """The C++ core of a connected group."""

    def takes(self, call: Collective, inputs: Sequence[torch.Tensor]) -> bool: ...

    def run(
        self, call: Collective, inputs: Sequence[torch.Tensor], extras: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]: ...


# By compiled ranks, or under ANY_PEERS for all exchanges. Filled by connect().
ANY_PEERS: Ranks = ()
cores: dict[Ranks, Core] = {}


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
    core = cores.get(ANY_PEERS if call.kind is EXCHANGE else call.group.ranks)
    if core is not None and core.takes(call, inputs):
        return core.run(call, inputs, extras)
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
