"""Keeps a rank that recompiles under ``torch.compile`` in step with peers that do not."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import fx

from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import set_to
from trt_collectives.runtime.call_guard import CallGuard

logger = logging.getLogger("trt_collectives")


@dataclasses.dataclass
class _Region:
    """What one ``torch.compile(f)`` has compiled: ``f``, and the functions that graph breaks split off."""

    codes: weakref.WeakSet[CodeType] = dataclasses.field(default_factory=weakref.WeakSet)
    communicates: bool = False


# By Dynamo's callback.
_regions: weakref.WeakKeyDictionary[object, _Region] = weakref.WeakKeyDictionary()
# The functions of those that communicate. Their compiled graphs outlive the region, and serve another one.
_communicating: weakref.WeakSet[CodeType] = weakref.WeakSet()
_guards: weakref.WeakValueDictionary[CodeType, CallGuard] = weakref.WeakValueDictionary()
_built = contextvars.ContextVar[list[CallGuard]]("built")


def note_compiled(module: fx.GraphModule) -> None:
    if isinstance(guard := vars(module).get("forward"), CallGuard) and guard.schedule.collectives:
        _built.get([]).append(guard)


def compile_frame(stock: Callable[..., Any], callback: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo calls this when no graph fits a call."""
    code, region, built = frame.f_code, _regions.setdefault(callback, _Region()), list[CallGuard]()
    # At its limit Dynamo runs a function and all that it calls eagerly, where collectives never meet a peer's engine.
    has_no_limit = region.communicates or code in _communicating
    lifted = patches.RECOMPILE.entered() if has_no_limit else contextlib.nullcontext()
    try:
        with lifted, patches.GRAPH_EDIT.entered(), set_to(_built, built):
            result = stock(callback, frame, *args, **kwargs)
    except BaseException:
        # This call never reaches a guard, but is a refused call too.
        if (earlier := _guards.get(code)) is not None:
            earlier.note_refusal()
        raise
    if built:
        _guards[code], region.communicates = built[-1], True
    if result.guarded_code is not None:
        region.codes.add(code)
    if region.communicates:
        _communicating.update(region.codes)
    return result


def never_exceeded(stock: Callable[..., tuple[bool, str]], *args: Any) -> tuple[bool, str]:
    is_exceeded, limit = stock(*args)
    if is_exceeded:
        _warn_of(limit)
    return False, limit


@functools.cache
def _warn_of(limit: str) -> None:
    logger.warning(
        "torch.compile has reached its %s. It goes on compiling, because a rank that fell back to eager would "
        "deadlock with its peers' engines; mark the sizes that vary with torch._dynamo.mark_dynamic",
        limit,
    )
