"""TensorRT's own collective layers use torch's NCCL communicator of the world, and not ours.

Left to itself, Torch-TensorRT guesses the group, runs an engine that it could not bind, and lets the communicator die
before the contexts that use it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from trt_collectives import options
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.distributed import default_group, nccl_communicator_of_world
from trt_collectives.ops.groups import require_process_group
from trt_collectives.runtime import connection, device
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.schedule import Schedule

# The attributes of a module, and the name of one that holds an engine. Refit puts a new engine there.
Place = tuple[dict[str, Any], str]

_modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_patches: contextlib.ExitStack | None = None


def is_needed_by(schedule: Schedule) -> bool:
    return any(collective.placement == "native" for collective in schedule.collectives)


def prepare(schedule: Schedule) -> None:
    """Creates that communicator, if the schedule has such a layer."""
    if device.is_available() and is_needed_by(schedule):
        if options.enabled() is None:
            raise CollectiveError("call trt_collectives.enable() before connecting an engine of the native emitter")
        _address_of_communicator()


def watch(module: torch.nn.Module) -> None:
    """From now on its engines are released in time, also those that were bound as they were made and never ran."""
    global _patches
    _modules.add(module)
    if _patches is None:
        _patches = contextlib.ExitStack()
        _patches.enter_context(_releasing_before_shutdown())
        _patches.enter_context(upstream.unbinding_with_contexts())


def places_in(module: torch.nn.Module) -> list[Place]:
    """Of engines with collective layers. A compiled module holds them in its children, and a loaded one itself."""
    return [
        (vars(each), name)
        for each in module.modules()
        for name, value in vars(each).items()
        if not isinstance(value, CallGuard) and getattr(value, "requires_native_multidevice", False)
    ]


def bind(module: torch.nn.Module, places: Iterable[Place]) -> None:
    """Gives the communicator to the engines that lack it. A context takes one only once."""
    for attributes, name in places:
        if not upstream.has_communicator(engine := attributes[name]):
            watch(module)
            address = _address_of_communicator()
            upstream.give_communicator(engine, default_group().group_name, address)


def give_to(context: Any, module: torch.nn.Module) -> bool:
    """For an execution context of our own, whose owner is among ``connection.graph_holders``."""
    watch(module)
    return bool(context.set_communicator(upstream.capsule_of(_address_of_communicator())))


def release() -> None:
    """The next call of each engine binds it again."""
    global _patches
    if _patches is None:
        return
    connection.release_graphs()
    engines = [attributes[name] for module in list(_modules) for attributes, name in places_in(module)]
    for engine in filter(upstream.has_communicator, [*engines, *upstream.registered_native_engines()]):
        upstream.take_communicator(engine)
    _modules.clear()
    _patches.close()
    _patches = None


def _address_of_communicator() -> int:
    require_process_group()
    address = nccl_communicator_of_world()
    if address is None:
        raise CollectiveError(
            f"the native emitter needs NCCL for CUDA tensors, but the default process group has {dist.get_backend()}; "
            "start it with backend='nccl'"
        )
    if not address:
        # Collective, and it makes a new one each time, which a rank that recompiles alone would wait in for ever.
        upstream.create_torchs_communicator()
    return nccl_communicator_of_world() or 0


def _releasing_before_shutdown() -> contextlib.AbstractContextManager[object]:
    stock = dist.ProcessGroup.shutdown

    def shutdown(group: dist.ProcessGroup) -> None:
        if group is dist.group.WORLD:
            release()
        stock(group)

    return mock.patch.object(dist.ProcessGroup, "shutdown", shutdown)


connection.on_disconnect.append(release)
