"""Brackets each call of a module, so that a failure inside an engine becomes an exception."""

from __future__ import annotations

import threading

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.runtime.buffers import NO_RESERVATION
from trt_collectives.runtime.core import native

_ATTRIBUTE = "_trt_collectives_check"


class ErrorCheck:
    """Also tells the core whose staging buffers to use during the call."""

    def __init__(self) -> None:
        self.reservation = NO_RESERVATION
        # Says whether the reservation is from the current connection.
        self.generation = -1
        self._callers: set[int] = set()

    def __reduce__(self) -> tuple[type[ErrorCheck], tuple[()]]:
        # A copy of a module must not share its buffers.
        return ErrorCheck, ()

    def begin(self, *_: object) -> None:
        # KeyboardInterrupt skips even the hooks that are always called.
        self._leave()
        native.begin_call(self.reservation)
        self._callers.add(threading.get_ident())

    def end(self, *_: object) -> None:
        if (failure := self._leave()) is not None:
            raise CollectiveError(failure)

    def _leave(self) -> str | None:
        if threading.get_ident() not in self._callers:
            return None
        self._callers.remove(threading.get_ident())
        return native.end_call()


def check_of(module: torch.nn.Module) -> ErrorCheck:
    """The module's check, installed on first use."""
    check: ErrorCheck | None = getattr(module, _ATTRIBUTE, None)
    # An unpickled module has its check, but not the hooks.
    if check is None or check.end not in module._forward_hooks.values():
        check = ErrorCheck()
        setattr(module, _ATTRIBUTE, check)
        module.register_forward_pre_hook(check.begin, prepend=True)
        module.register_forward_hook(check.end, always_call=True)
    return check
