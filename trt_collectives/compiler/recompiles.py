"""Keeps a rank that recompiles under ``torch.compile`` in step with peers that do not."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import fx

from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dynamo import around_compiling_a_frame, overruling_recompile_limit
from trt_collectives.runtime.call_guard import CallGuard

logger = logging.getLogger("trt_collectives")


class RecompileLimit:
    """At its limit ``torch.compile`` runs the model eagerly, where collectives never meet those in a peer's engine."""

    def __init__(self) -> None:
        self.has_met_collectives = False

    def lifted_for_collectives(self) -> contextlib.AbstractContextManager[object]:
        return overruling_recompile_limit(self._goes_on)

    def _goes_on(self, limit: str) -> bool:
        if self.has_met_collectives:
            _warn_of(limit)
        return self.has_met_collectives


class FailedRecompiles:
    """A call whose input fits no graph and fails to compile never reaches a guard, but is a refused call too."""

    def __init__(self) -> None:
        self._guards: weakref.WeakValueDictionary[CodeType, CallGuard] = weakref.WeakValueDictionary()
        self._latest = threading.local()

    @contextlib.contextmanager
    def counted_as_refusals(self) -> Iterator[None]:
        with (
            upstream.BACKEND_COMPILE_MODULE.wrapped(self._build),
            around_compiling_a_frame(self._compiling),
        ):
            yield

    def _build(self, stock: Callable[..., fx.GraphModule], *args: Any, **kwargs: Any) -> fx.GraphModule:
        module = stock(*args, **kwargs)
        if isinstance(guard := vars(module).get("forward"), CallGuard):
            self._latest.guard = guard
        return module

    @contextlib.contextmanager
    def _compiling(self, code: CodeType) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if (earlier := self._guards.get(code)) is not None:
                earlier.note_refusal()
            raise
        finally:
            built = vars(self._latest).pop("guard", None)
        if built is not None:
            self._guards[code] = built


@functools.cache
def _warn_of(limit: str) -> None:
    logger.warning(
        "torch.compile has reached its %s. It goes on compiling, because a rank that fell back to eager would "
        "deadlock with its peers' engines; mark the sizes that vary with torch._dynamo.mark_dynamic",
        limit,
    )
