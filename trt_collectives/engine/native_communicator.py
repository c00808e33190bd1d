"""TensorRT's own collective layers use torch's NCCL communicator of the world, and not ours.

Left to itself, Torch-TensorRT guesses the group, runs an engine that it could not bind, and lets the communicator die
before the contexts that use it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from trt_collectives import options, torch_internals
from trt_collectives.engine import upstream
from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import require_process_group
from trt_collectives.runtime import connection, device
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.schedule import Schedule

_bound: weakref.WeakKeyDictionary[torch.nn.Module, Sequence[Any]] = weakref.WeakKeyDictionary()
_watching_shutdown = contextlib.ExitStack()


def is_needed_by(schedule: Schedule) -> bool:
    return any(collective.placement == "native" for collective in schedule.collectives)


def prepare(schedule: Schedule) -> None:
    """Creates that communicator, if the schedule has such a layer."""
    if device.is_available() and is_needed_by(schedule):
        if options.enabled() is None:
            raise CollectiveError("call trt_collectives.enable() before connecting an engine of the native emitter")
        _address_of_communicator()


def engines_in(module: torch.nn.Module) -> list[Any]:
    """Those with collective layers. A compiled module holds them in its children, and a loaded one itself."""
    values = [value for each in module.modules() for value in vars(each).values() if not isinstance(value, CallGuard)]
    return [value for value in values if getattr(value, "requires_native_multidevice", False)]


def bind(module: torch.nn.Module, engines: Sequence[Any]) -> None:
    """Gives the communicator to the engines that lack it. A context takes one only once."""
    for engine in engines:
        if not upstream.has_communicator(engine):
            address = _address_of_communicator()
            upstream.give_communicator(engine, torch_internals.default_group().group_name, address)
    if module not in _bound:
        if not _bound:
            _watch_shutdown()
        _bound[module] = engines


def release() -> None:
    """The next call of each engine binds it again."""
    for engines in list(_bound.values()):
        for engine in filter(upstream.has_communicator, engines):
            upstream.take_communicator(engine)
    _bound.clear()
    _watching_shutdown.close()


def _address_of_communicator() -> int:
    require_process_group()
    address = torch_internals.nccl_communicator_of_world()
    if address is None:
        raise CollectiveError(
            f"the native emitter needs NCCL for CUDA tensors, but the default process group has {dist.get_backend()}; "
            "start it with backend='nccl'"
        )
    if not address:
        # Collective, and it makes a new one each time, which a rank that recompiles alone would wait in for ever.
        upstream.create_torchs_communicator()
    return torch_internals.nccl_communicator_of_world() or 0


def _watch_shutdown() -> None:
    _watching_shutdown.close()
    stock = dist.ProcessGroup.shutdown

    def shutdown(group: dist.ProcessGroup) -> None:
        if group is dist.group.WORLD:
            release()
        stock(group)

    _watching_shutdown.enter_context(mock.patch.object(dist.ProcessGroup, "shutdown", shutdown))


connection.on_disconnect.append(release)
