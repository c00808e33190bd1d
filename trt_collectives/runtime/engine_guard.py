"""The guard of a module that Torch-TensorRT compiled, however it came to be: by ``compile``, a load or a copy."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives import options
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.errors import CollectiveError
from trt_collectives.graph import queries
from trt_collectives.integrations import device
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.cache import KEEP_STATE
from trt_collectives.ops.groups import Group, Ranks
from trt_collectives.ops.ordering import FINISH
from trt_collectives.runtime import connection, native_communicator
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.runtime.constant_arguments import ConstantArguments
from trt_collectives.runtime.core import cpp
from trt_collectives.runtime.engine_calls import EngineCalls
from trt_collectives.schedule import Schedule, compiled_schedule


class EngineGuard(CallGuard):
    """Also connects a loaded module at its first call, and checks what Torch-TensorRT's runtime does not."""

    # With this and ``set_group_name``, ``set_distributed_mode`` takes the guard for an engine and tells it the group.
    requires_native_multidevice = True

    def _take_over(self, module: torch.nn.Module, schedule: Schedule) -> None:
        assert isinstance(module, fx.GraphModule)
        super()._take_over(module, schedule)
        self.connects_itself = bool(schedule.collectives)
        self._is_native = schedule.has_native_layers
        self._native_engines: list[upstream.Place] | None = None
        self._engines: EngineCalls | None = None
        if self._is_native and device.is_available():
            connection.current().native.watch(module)
            self._calls_core = True
        self._pinned_group: Ranks | None = None
        self._constants = ConstantArguments(module.graph)

    def set_group_name(self, name: str) -> None:
        self._pinned_group = Group.of(name).ranks

    def _prepare(self) -> None:
        if self._pinned_group is not None:
            self._require_own_group(self._pinned_group, "set_distributed_mode")
        if (chosen := upstream.group_of_distributed_context()) is not None:
            self._require_own_group(Group.of(chosen).ranks, "distributed_context")
        if self.attachment is None and self.connects_itself:
            self._connect()
        if self._is_native and device.is_available():
            if self._native_engines is None:
                self._native_engines = native_communicator.places_in(self._module)
            current = connection.current()
            current.native.bind(self._module, self._native_engines)
            current.native.limit_calls_to(current.timeout)

    def _connect(self) -> None:
        chosen = options.with_defaults({})
        if not (chosen.connect and device.is_available() and has_peers()):
            return
        current = connection.in_this_world()
        if current.can_attach_alone(self):
            self.attachment = current.attach(Rendezvous([], chosen.timeout, "connect"), self.schedule)
        else:
            current.connect([self], chosen.timeout)

    def _require_own_group(self, chosen: Ranks, how: str) -> None:
        """Stock engines run on whatever group is chosen. Ours run on those that the model named."""
        own = {ranks: connection.current().ranks[ranks] for ranks in self._collectives}
        if chosen == tuple(range(dist.get_world_size())):
            return
        if not self._is_native and (chosen in own.values() or all(set(each) < set(chosen) for each in own.values())):
            return
        alike = [ranks for ranks in own if len(ranks) == len(chosen)]
        hint = "leave that out"
        if alike and not self._is_native:
            hint += f", or move the module there with trt_collectives.connect(module, groups={{{alike[0]}: group}})"
        raise CollectiveError(
            f"{how} chose the group {list(chosen)}, but the module's collectives, such as "
            f"{self.schedule.collectives[0]}, run on {', '.join(str(list(each)) for each in own.values())}; {hint}"
        )

    def _run(self, args: Any, kwargs: Any) -> Any:
        kwargs = self._constants.checked(args, kwargs)
        if self._engines is None:
            self._engines = EngineCalls(cast(fx.GraphModule, self._module))
        if self._calls_core and (self._is_native or self.attachment is not None):
            cpp.watch_call(device.current_stream(), self._is_native or self._engines.replay_graphs())
        with self._engines.call((args, kwargs)):
            return self.__wrapped__(*args, **kwargs)


def guard_of(module: fx.GraphModule, schedule: Schedule) -> CallGuard:
    """For a module at any stage."""
    return (EngineGuard if _is_compiled(module.graph) else CallGuard).of(module, schedule)


def guarded(module: fx.GraphModule) -> fx.GraphModule:
    """Gives a compiled module its guard back. Loading and copying make a new one from its graph, with no hooks."""
    if _is_compiled(module.graph) and (schedule := compiled_schedule(module)) is not None:
        EngineGuard.of(module, schedule)
    elif module.graph.find_nodes(op="call_function", target=KEEP_STATE):
        EngineGuard.of(module, Schedule([]))
    return module


def _is_compiled(graph: fx.Graph) -> bool:
    finishes = graph.find_nodes(op="call_function", target=FINISH)
    return any(queries.named_arguments(node)["manifest"] for node in finishes)
