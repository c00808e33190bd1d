"""The guard around each call of a module."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections import Counter
from typing import Any, ClassVar, Self

import torch

from trt_collectives.distributed.origins import Origin
from trt_collectives.distributed.refusals import Refusals
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device
from trt_collectives.integrations.torch.dispatch import is_tracing
from trt_collectives.integrations.torch.dynamo import hidden_from_dynamo
from trt_collectives.ops.groups import Ranks
from trt_collectives.runtime import connection
from trt_collectives.runtime.buffers import NO_RESERVATION
from trt_collectives.runtime.connection import Attachment
from trt_collectives.runtime.core import cpp
from trt_collectives.schedule import Schedule


class CallGuard:
    """Stands in for a module's ``forward``, so that no way of calling the module goes around it.

    It tells the core whose reservation the call uses, turns a failure inside an engine into an exception, and keeps
    the ranks in step after a refused call.
    """

    # Set on a thread from a module's first hook until its ``forward`` begins.
    _before_forward: ClassVar[threading.local] = threading.local()

    # None until the module is connected.
    attachment: Attachment | None = None
    _has_checked_devices = False

    def __reduce__(self) -> tuple[type[CallGuard], tuple[()]]:
        # A copy of a module must not share its buffers, and gets a guard of its own.
        return CallGuard, ()

    @classmethod
    def of(cls, module: torch.nn.Module, schedule: Schedule) -> Self:
        """The module's guard, installed on first use."""
        guard = vars(module).get("forward")
        if not isinstance(guard, cls) or getattr(guard, "_module", None) is not module:
            guard = cls()
            guard._take_over(module, schedule)
        return guard

    def _take_over(self, module: torch.nn.Module, schedule: Schedule) -> None:
        self._module, self.schedule, self.origin = module, schedule, Origin.of(module)
        self._uses_core = schedule.uses_core and bool(schedule.collectives)
        # Whether the core hears of each call, if only to time it.
        self._calls_core = self._uses_core
        self._collectives = Counter(group.ranks for each in schedule.collectives for group in each.counterparts())
        self._peers = {link.ranks: link.ranks[1 - link.position] for link in schedule.links()}
        vars(module)["forward"] = self
        module.register_forward_pre_hook(self.begin, prepend=True)
        module.register_forward_hook(self.end, always_call=True)

    @property
    def reservation(self) -> int:
        return NO_RESERVATION if self.attachment is None else self.attachment.lease.reservation

    @property
    def __wrapped__(self) -> Any:
        # Looked up each time, since a graph module's class gets a new ``forward`` whenever it is recompiled.
        return type(self._module).forward.__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return self._call(args, kwargs)

    def begin(self, *_: object) -> None:
        """Hooks that come before ``forward``, such as an exported module's, may refuse a call too."""
        if not torch.compiler.is_dynamo_compiling():
            self._before_forward.guard = self

    def end(self, *_: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and vars(self._before_forward).pop("guard", None) is self:
            self.note_refusal()

    @hidden_from_dynamo
    def _call(self, args: Any, kwargs: Any) -> Any:
        vars(self._before_forward).pop("guard", None)
        if is_tracing():
            return self.__wrapped__(*args, **kwargs)
        try:
            if not self._has_checked_devices:
                self._require_own_gpu()
            self._prepare()
            result = self._run_in_core(args, kwargs) if self._calls_core else self._run_in_step(args, kwargs)
        except BaseException:
            self.note_refusal()
            raise
        for group, count in self._connected_groups():
            group.completed += count
        return result

    def _require_own_gpu(self) -> None:
        """torch loads a file to the GPU that saved it, and an engine would take that memory by its address."""
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            if device.is_on_another_gpu(tensor):
                raise CollectiveError(
                    f"the module's {name} is on {tensor.device}, which is not this rank's GPU; pass a loaded program "
                    "through torch.export.passes.move_to_device_pass, or give torch.load a map_location"
                )
        self._has_checked_devices = True

    def _prepare(self) -> None:
        """Comes first in each call, and may refuse it."""

    def _run(self, args: Any, kwargs: Any) -> Any:
        if self._calls_core and self.attachment is not None:
            cpp.watch_call(device.current_stream(), has_unseen_collectives=False)
        return self.__wrapped__(*args, **kwargs)

    def _run_in_core(self, args: Any, kwargs: Any) -> Any:
        cpp.begin_call(self.reservation)
        try:
            return self._run_in_step(args, kwargs)
        finally:
            if (failure := cpp.end_call()) is not None:
                raise CollectiveError(failure) from sys.exception()

    def _run_in_step(self, args: Any, kwargs: Any) -> Any:
        for group, _ in self._connected_groups():
            if group.settled != group.posted:
                group.settle(connection.current().timeout)
        return self._run(args, kwargs)

    def _launches_in(self, ranks: Ranks) -> int:
        messages = cpp.messages_with(self.reservation, self._peers[ranks]) if ranks in self._peers else 0
        return cpp.launches_in(connection.current().ranks[ranks]) + messages

    def _connected_groups(self) -> list[tuple[Refusals, int]]:
        current = connection.current()
        groups = ((current.refusals.get(current.ranks[ranks]), count) for ranks, count in self._collectives.items())
        return [(group, count) for group, count in groups if group is not None]

    def note_refusal(self) -> None:
        """Tells the peers that a call of the module did not run to its end."""
        if is_tracing():
            return
        current = connection.current()
        for ranks, count in self._collectives.items():
            if (group := current.refusals.get(current.ranks[ranks])) is not None:
                launches = None
                # A call that was refused because another thread has the core launched nothing.
                with contextlib.suppress(CollectiveError):
                    launches = self._launches_in(ranks) if self._uses_core else None
                group.post(count, launches)
            else:
                current.refused_before[current.ranks[ranks]] += 1
