"""The guard around each call of a module."""

from __future__ import annotations

import threading

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.runtime.buffers import NO_RESERVATION
from trt_collectives.runtime.core import cpp

_ATTRIBUTE = "_trt_collectives_guard"


class CallGuard:
    """Tells the core whose reservation the call uses, and turns a failure inside an engine into an exception."""

    def __init__(self) -> None:
        self.reservation = NO_RESERVATION
        # Says whether the reservation is from the current connection.
        self.generation = -1
        self._callers: set[int] = set()

    def __reduce__(self) -> tuple[type[CallGuard], tuple[()]]:
        # A copy of a module must not share its buffers.
        return CallGuard, ()

    def begin(self, *_: object) -> None:
        # KeyboardInterrupt skips even the hooks that are always called.
        self._leave()
        cpp.begin_call(self.reservation)
        self._callers.add(threading.get_ident())

    def end(self, *_: object) -> None:
        if (failure := self._leave()) is not None:
            raise CollectiveError(failure)

    def _leave(self) -> str | None:
        if threading.get_ident() not in self._callers:
            return None
        self._callers.remove(threading.get_ident())
        return cpp.end_call()


# The name under which pickles of format 1 hold it.
ErrorCheck = CallGuard


def guard_of(module: torch.nn.Module) -> CallGuard:
    """The module's guard, installed on first use."""
    guard: CallGuard | None = getattr(module, _ATTRIBUTE, None)
    # An unpickled module has its guard, but not the hooks.
    if guard is None or guard.end not in module._forward_hooks.values():
        guard = CallGuard()
        setattr(module, _ATTRIBUTE, guard)
        module.register_forward_pre_hook(guard.begin, prepend=True)
        module.register_forward_hook(guard.end, always_call=True)
    return guard
