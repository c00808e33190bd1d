"""Lets a DTensor model be exported with its local shards as ordinary parameters."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from trt_collectives.errors import CaptureError
from trt_collectives.integrations.torch.tensors import (
    around_calls,
    local_tensor,
    set_local_tensor,
    shares_storage,
    tensor_tables,
    tree_leaves,
    with_local_tensor,
)

# A DTensor attribute: the module's table that holds it, its name there, and its value.
_Attribute = tuple[dict[str, Any], str, DTensor]
# For each parameter of a program that is a shard, the DTensor whose memory it shares.
_wholes = WeakTensorKeyDictionary()


def holds_dtensor(*values: Any) -> bool:
    return any(isinstance(leaf, DTensor) for leaf in tree_leaves(values))


def was_raised_in_dtensor(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith("torch.distributed.tensor") for name in modules)


def dtensor_attributes(model: torch.nn.Module) -> list[_Attribute]:
    return [
        (table, name, value)
        for module in model.modules()
        for table in tensor_tables(module)
        for name, value in table.items()
        if isinstance(value, DTensor)
    ]


def refuse_fully_sharded(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule | FullyShardedDataParallel):
            raise CaptureError(
                f"{name or 'the model'} uses fully_shard, whose hooks gather weights outside any graph. Keep each "
                "weight as a sharded DTensor and call weight.full_tensor() in forward; overlap=True prefetches it"
            )


def refuse_at_boundary(what: str, values: Any) -> None:
    if holds_dtensor(values):
        raise CaptureError(
            f"the model's {what} include a DTensor, but an engine takes and returns plain tensors. "
            "Call DTensor.from_local, to_local or full_tensor inside forward"
        )


@contextlib.contextmanager
def with_local_shards(model: torch.nn.Module) -> Iterator[None]:
    """Export sees plain tensors under the usual names, and forward sees DTensors around them."""
    attributes = dtensor_attributes(model)
    # Keyed by identity, so that tied weights stay tied.
    shards = {id(value): _shard(value) for _, _, value in attributes}

    with (
        _replaced(attributes, lambda value, _: shards[id(value)]),
        around_calls(model, lambda: _replaced(attributes, with_local_tensor)),
        model.register_forward_hook(lambda _model, _args, outputs: refuse_at_boundary("outputs", outputs)),
    ):
        yield


@contextlib.contextmanager
def following_shards(module: torch.nn.Module) -> Iterator[None]:
    """If a program's module moves to another device inside, the model's DTensors go along, as its parameters do."""
    pairs = [(shard, _wholes[shard]) for shard in module.parameters() if shard in _wholes]
    # The model may have been given other weights since its export.
    pairs = [pair for pair in pairs if shares_storage(pair[0], local_tensor(pair[1]))]
    yield
    for shard, whole in pairs:
        set_local_tensor(whole, shard.detach())


@contextlib.contextmanager
def _replaced(attributes: list[_Attribute], replacement: Callable[[DTensor, Any], torch.Tensor]) -> Iterator[None]:
    """``replacement`` gets the attribute's DTensor and its present value."""
    with contextlib.ExitStack() as stack:
        for table, name, value in attributes:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = replacement(value, table[name])
        yield


def _shard(value: DTensor) -> torch.Tensor:
    local = local_tensor(value).detach()
    if not isinstance(value, torch.nn.Parameter):
        return local
    _wholes[shard := torch.nn.Parameter(local, requires_grad=False)] = value
    return shard
