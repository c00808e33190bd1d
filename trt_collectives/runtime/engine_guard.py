"""The guard of a module that Torch-TensorRT compiled, however it came to be: by ``compile``, a load or a copy."""

from __future__ import annotations

import contextlib
import functools
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives import options
from trt_collectives.distributed.attendance import has_peers
from trt_collectives.errors import CollectiveError
from trt_collectives.graph import queries
from trt_collectives.graph.sites import is_site
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.groups import Group, Ranks, actual_ranks
from trt_collectives.ops.ordering import FINISH
from trt_collectives.runtime import connection, device, joining, native_communicator
from trt_collectives.runtime.call_guard import CallGuard
from trt_collectives.schedule import Schedule, compiled_schedule


class EngineGuard(CallGuard):
    """Also connects a loaded module at its first call, and checks what Torch-TensorRT's runtime does not."""

    # With this and ``set_group_name``, ``set_distributed_mode`` takes the guard for an engine and tells it the group.
    requires_native_multidevice = True

    def _take_over(self, module: torch.nn.Module, schedule: Schedule) -> None:
        assert isinstance(module, fx.GraphModule)
        super()._take_over(module, schedule)
        self.connects_itself = True
        self._schedule = schedule
        self._is_native = native_communicator.is_needed_by(schedule)
        self._native_engines: list[native_communicator.Place] | None = None
        if self._is_native and device.is_available():
            native_communicator.watch(module)
        self._pinned_group: Ranks | None = None
        launches = sum(2 if collective.overlapped else 1 for collective in schedule.collectives)
        self._plugins = launches - sum(map(is_site, queries.all_nodes(module)))

    def set_group_name(self, name: str) -> None:
        self._pinned_group = Group.of(name).ranks

    def _prepare(self) -> None:
        if self._pinned_group is not None:
            self._require_own_group(self._pinned_group, "set_distributed_mode")
        if (chosen := upstream.group_of_distributed_context()) is not None:
            self._require_own_group(Group.of(chosen).ranks, "distributed_context")
        if self.generation < 0 and self.connects_itself:
            self._connect()
        if self._is_native and device.is_available():
            if self._native_engines is None:
                self._native_engines = native_communicator.places_in(self._module)
            native_communicator.bind(self._module, self._native_engines)

    def _connect(self) -> None:
        enabled = options.enabled()
        if (enabled is not None and not enabled.connect) or not (device.is_available() and has_peers()):
            return
        connection.forget_destroyed_world()
        timeout = options.timeout_or_default(None)
        if connection.can_join_alone(self._schedule):
            connection.give_buffers(self, self._schedule, None, timeout)
            return
        with joining.verified_and_connected(self._schedule, timeout) as meeting:
            connection.give_buffers(self, self._schedule, meeting, timeout)

    def _require_own_group(self, chosen: Ranks, how: str) -> None:
        """Stock engines run on whatever group is chosen. Ours run on those that the model named."""
        own = {ranks: actual_ranks(ranks) for ranks in self._collectives}
        if chosen == tuple(range(dist.get_world_size())):
            return
        if not self._is_native and (chosen in own.values() or all(set(each) < set(chosen) for each in own.values())):
            return
        alike = [ranks for ranks in own if len(ranks) == len(chosen)]
        cure = "leave that out"
        if alike and not self._is_native:
            cure += f", or move the module there with trt_collectives.connect(module, groups={{{alike[0]}: group}})"
        raise CollectiveError(
            f"{how} chose the group {list(chosen)}, but the module's collectives, such as "
            f"{self._schedule.collectives[0]}, run on {', '.join(str(list(each)) for each in own.values())}; {cure}"
        )

    def _check_plugins(self, count: int) -> None:
        # A replay does not call the plugins.
        if count < self._plugins and not upstream.ENGINES_REPLAY_GRAPHS.get()():
            raise CollectiveError(
                f"TensorRT ran {count} of the module's {self._plugins} plugins, so the outputs are unwritten. Its log "
                "has the reason, such as a shape outside the active profile"
            )


def guard_of(module: fx.GraphModule, schedule: Schedule) -> CallGuard:
    """For a module at any stage."""
    return (EngineGuard if _is_compiled(module.graph) else CallGuard).of(module, schedule)


def guarding_new_modules() -> contextlib.AbstractContextManager[object]:
    """Loading, unpickling and copying each make a new graph module from a graph, and keep none of its hooks."""
    stock = fx.GraphModule.__init__

    @functools.wraps(stock)
    def initialize(module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        stock(module, *args, **kwargs)
        if _is_compiled(module.graph) and (schedule := compiled_schedule(module)) is not None:
            EngineGuard.of(module, schedule)

    return mock.patch.object(fx.GraphModule, "__init__", initialize)


def _is_compiled(graph: fx.Graph) -> bool:
    finishes = graph.find_nodes(op="call_function", target=FINISH)
    return any(queries.named_arguments(node)["manifest"] for node in finishes)
