"""Sees each way in which a model can communicate while it is traced."""

import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from trt_collectives.errors import CaptureError
from trt_collectives.graph.queries import is_users_file
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.dispatch import is_fake, seeing_untraced_ops
from trt_collectives.integrations.torch.distributed import (
    allowing_autograd_collectives,
    batches_without_coalescing,
    seeing_c10d_calls,
)
from trt_collectives.integrations.torch.tensors import around_calls, tree_leaves

# Takes a function, its arguments and its keywords.
Handler = Callable[[Any, Any, dict[str, Any]], Any]

C10D = dist.distributed_c10d.__name__
_NOT_FOR_GRAPHS = {
    **dict.fromkeys(
        ("all_gather_object", "gather_object", *(f"{x}_object_list" for x in ("broadcast", "scatter", "send", "recv"))),
        "a graph holds only tensors. Exchange Python objects outside forward, or put their values into a tensor",
    ),
    "monitored_barrier": "it waits on the host; call it outside forward, or use barrier",
}
# Frames of these modules stand between the user's call and ours.
_WRAPPING_MODULES = sys.stdlib_module_names | {"typing_extensions", "torch_tensorrt"}


class GroupMethod:
    """A method of ``ProcessGroup``, as a handler gets it. Its first argument is the group."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.__name__, self.stock = stock.__name__, stock


def communicates(func: Any) -> bool:
    if isinstance(func, GroupMethod):
        return True
    namespace = getattr(func, "namespace", None) or getattr(func, "__module__", None) or ""
    if namespace.endswith("tensorrt"):
        return bool(func.__name__.startswith("fused_nccl_"))
    return namespace == C10D or "c10d" in namespace or namespace.endswith(("trt_collectives", "_dtensor"))


def users_line(error: BaseException | None = None, frame: FrameType | None = None) -> str:
    """The innermost line of the user's code, in the error's traceback or else on this thread's stack."""
    frames = (
        reversed(list(traceback.walk_tb(error.__traceback__)))
        if error
        else traceback.walk_stack(frame or inspect.currentframe())
    )
    lines = (f"{each.f_code.co_filename}:{line}" for each, line in frames if is_users_frame(each))
    return next(lines, "an unknown line")


def is_users_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return is_users_file(frame.f_code.co_filename) and package not in _WRAPPING_MODULES


def intercepting(
    model: torch.nn.Module,
    handle: Handler,
    must_be_traced: Callable[[Any], bool],
    work_of_a_batch: Callable[[object], object] = lambda _: None,
) -> contextlib.AbstractContextManager[None]:
    """Passes to ``handle`` each torch function and each method of a process group that the model calls.

    A trace misses what other threads do, so the model is refused if one runs an op that ``must_be_traced``.
    """
    # Entered around export, the mode would come after export's own, which refuses asynchronous calls.
    return around_calls(model, lambda: _Call(handle, must_be_traced, work_of_a_batch).watched())


class Mode(TorchFunctionMode):
    """Passes each torch function to ``handle``."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo traces the bodies of control flow, through this mode, and has its own rules for collectives.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._handle(func, args, kwargs or {})


class _Call:
    """One call of the model."""

    def __init__(
        self, handle: Handler, must_be_traced: Callable[[Any], bool], work_of_a_batch: Callable[[object], object]
    ) -> None:
        self._handle, self._must_be_traced, self._work_of_a_batch = handle, must_be_traced, work_of_a_batch
        self._thread, self._older_threads = threading.current_thread(), set(threading.enumerate())
        self._refusal: CaptureError | None = None

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        try:
            with (
                Mode(self._on_call),
                patches.GROUP_METHODS.wrapped(self._on_group_method),
                seeing_c10d_calls(self._on_c10d_function),
                seeing_untraced_ops(self._on_untraced_op),
                allowing_autograd_collectives(),
                # A trace that stops inside a batch would leave the backend's group open.
                batches_without_coalescing(self._work_of_a_batch),
            ):
                yield
        finally:
            # The model or a thread may have swallowed the error, and gone on without the collective.
            if self._refusal is not None:
                raise self._refusal

    def _on_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._handle(func, args, kwargs)
        except CaptureError as refusal:
            self._refusal = self._refusal or refusal
            raise

    def _on_group_method(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is self._thread:
            return self._on_call(GroupMethod(stock), args, kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        # An older thread with no traced tensor, such as a heartbeat, is not part of the model.
        if threading.current_thread() not in self._older_threads or any(map(is_fake, tensors)):
            self._refuse_thread(stock.__name__)
        return stock(*args, **kwargs)

    def _on_c10d_function(self, name: str) -> None:
        if name in _NOT_FOR_GRAPHS and threading.current_thread() is self._thread:
            self._refuse(f"torch.distributed.{name} at {users_line()}: {_NOT_FOR_GRAPHS[name]}")

    def _on_untraced_op(self, op: Any) -> None:
        if threading.current_thread() is not self._thread and self._must_be_traced(op):
            self._refuse_thread(str(op))

    def _refuse_thread(self, what: str) -> NoReturn:
        self._refuse(
            f"{what} at {users_line()} runs on the thread {threading.current_thread().name!r}, which a trace does not "
            "follow. Call it on the thread of forward; async_op=True and overlap=True run a collective beside compute"
        )

    def _refuse(self, message: str) -> NoReturn:
        refusal = CaptureError(message)
        self._refusal = self._refusal or refusal
        raise refusal
