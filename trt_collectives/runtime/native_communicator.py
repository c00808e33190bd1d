"""TensorRT's own collective layers use torch's NCCL communicator of the world, and not ours.

Left to itself, Torch-TensorRT guesses the group, runs an engine that it could not bind, and lets the communicator die
before the contexts that use it.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trt_collectives import options
from trt_collectives.distributed.ranks import require_process_group
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device, patches
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.distributed import default_group, nccl_communicator_of_world
from trt_collectives.integrations.torch_tensorrt import Place
from trt_collectives.runtime.buffers import NO_RESERVATION
from trt_collectives.runtime.core import cpp


class NativeCommunicator:
    def __init__(self, release_graphs: Callable[[], None]) -> None:
        self._release_graphs = release_graphs
        self._modules: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._patches: contextlib.ExitStack | None = None
        self._timeout: timedelta | None = None

    def create(self) -> None:
        if options.enabled() is None:
            raise CollectiveError("call trt_collectives.enable() before connecting an engine of the native emitter")
        _address()

    def limit_calls_to(self, timeout: timedelta) -> None:
        """torch's watchdog does not see what TensorRT launches, so ours times the calls."""
        if timeout != self._timeout:
            cpp.start_watchdog(timeout)
            self._timeout = timeout

    @property
    def has_watchdog(self) -> bool:
        return self._timeout is not None

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Puts what is launched inside through torch under the same watchdog, if that runs."""
        with contextlib.ExitStack() as stack:
            if self.has_watchdog:
                cpp.begin_call(NO_RESERVATION)
                stack.callback(cpp.end_call)
                cpp.watch_call(device.current_stream(), has_unseen_collectives=True)
            yield

    def watch(self, module: torch.nn.Module) -> None:
        """From now on its engines are released in time, also those that were bound as they were made and never ran."""
        self._modules.add(module)
        if self._patches is None:
            self._patches = contextlib.ExitStack()
            self._patches.enter_context(patches.NATIVE.entered())
            self._patches.enter_context(patches.SHUT_DOWN_GROUP.wrapped(self._shut_down))

    def bind(self, module: torch.nn.Module, places: Iterable[Place]) -> None:
        """Gives the communicator to the engines that lack it. A context takes one only once."""
        for attributes, name in places:
            if not upstream.has_communicator(engine := attributes[name]):
                self.watch(module)
                address = _address()
                upstream.give_communicator(engine, default_group().group_name, address)

    def give_to(self, context: Any, module: torch.nn.Module) -> bool:
        """For an execution context of our own, whose owner is among the connection's ``graph_holders``."""
        self.watch(module)
        return bool(context.set_communicator(upstream.capsule_of(_address())))

    def release(self) -> None:
        """The next call of each engine binds it again."""
        if self._patches is None:
            return
        self._release_graphs()
        engines = [attributes[name] for module in list(self._modules) for attributes, name in places_in(module)]
        for engine in filter(upstream.has_communicator, [*engines, *upstream.registered_native_engines()]):
            upstream.take_communicator(engine)
        self._modules.clear()
        self._patches.close()
        self._patches = None

    def _shut_down(self, stock: Callable[[dist.ProcessGroup], None], group: dist.ProcessGroup) -> None:
        if group is dist.group.WORLD:
            self.release()
        stock(group)


def places_in(module: torch.nn.Module) -> list[Place]:
    """Of engines with collective layers."""
    return [(held, name) for held, name in upstream.engine_places(module) if held[name].requires_native_multidevice]


def _address() -> int:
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
