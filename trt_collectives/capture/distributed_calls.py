"""Traces ``torch.distributed`` calls as opaque ops."""

from __future__ import annotations

import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from trt_collectives.errors import CaptureError
from trt_collectives.graph.queries import is_users_file
from trt_collectives.graph.shapes import is_contiguous, same_shape
from trt_collectives.ops import functional, library
from trt_collectives.ops.groups import Group
from trt_collectives.ops.in_place import InPlace, reduction_name
from trt_collectives.ops.kinds import Collective
from trt_collectives.ops.raw_c10d import POINT_TO_POINT_ADVICE
from trt_collectives.torch_internals import OpOverload, around_calls, qualified_name, schema_of

# Each takes the call's arguments in order, less the group and async_op, and with the reduce op as a name.
_RECIPES: dict[Any, Callable[..., None]] = {
    dist.all_reduce: lambda ops, tensor, op: ops.all_reduce([tensor], op),
    dist.all_reduce_coalesced: lambda ops, tensors, op: ops.all_reduce(_listed(tensors), op),
    dist.broadcast: lambda ops, tensor, root: ops.broadcast([tensor], root),
    dist.all_gather: InPlace.all_gather_list,
    dist.all_gather_coalesced: InPlace.all_gather_coalesced,
    dist.all_gather_single: lambda ops, output, tensor: ops.all_gather([output], [tensor]),
    dist.reduce_scatter: InPlace.reduce_scatter_list,
    dist.reduce_scatter_single: lambda ops, output, tensor, op: ops.reduce_scatter([output], [tensor], op),
    dist.all_to_all: InPlace.all_to_all_list,
    dist.all_to_all_single: lambda ops, output, tensor, recv, send: ops.all_to_all(
        output, tensor, _splits(send), _splits(recv)
    ),
}
_ADVICE = {
    **dict.fromkeys(("send", "recv", "isend", "irecv"), POINT_TO_POINT_ADVICE),
    "reduce": "use all_reduce instead",
    "gather": "use all_gather instead",
    "gather_single": "use all_gather_single instead",
    "scatter": "use broadcast and a slice, or all_to_all, instead",
}
_C10D = dist.distributed_c10d.__name__


class _FinishedWork:
    """What an asynchronous call returns while tracing. The graph has the collective where it was issued."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CaptureError(f"Work.{name} at {_users_line()}: a graph can only wait() for a collective")


class _Tracing:
    """The Builder of ops.in_place, for the tensors of a running trace."""

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def collective(self, call: Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        op, args = library.pack(call, inputs)
        return list(op(*args))

    def shape(self, tensor: torch.Tensor) -> list[Any]:
        return list(tensor.shape)

    def same_shape(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return same_shape(first.shape, second.shape)


class _Intercept(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo traces the bodies of control flow, through this mode, and has its own rules for collectives.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._handle(func, args, kwargs or {})


def intercepting(
    model: torch.nn.Module, handle: Callable[..., Any], barrier: Callable[[dist.ProcessGroup], Any]
) -> contextlib.AbstractContextManager[None]:
    """Passes each torch function that the model calls on this thread to ``handle(func, args, kwargs)``."""
    thread, stock_barrier = threading.get_ident(), dist.ProcessGroup.barrier

    def on_barrier(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return barrier(group) if threading.get_ident() == thread else stock_barrier(group, *args, **kwargs)

    @contextlib.contextmanager
    def during_call() -> Iterator[None]:
        with _Intercept(handle), mock.patch.object(dist.ProcessGroup, "barrier", on_barrier):
            yield

    # Entered around export, the mode would come after export's own, which refuses asynchronous calls.
    return around_calls(model, during_call)


def communicates(func: Any) -> bool:
    namespace = getattr(func, "namespace", None) or getattr(func, "__module__", None) or ""
    return namespace == _C10D or "c10d" in namespace or namespace.endswith(("trt_collectives", "_dtensor"))


def trace_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if getattr(func, "__module__", None) != _C10D:
        return _trace_other_call(func, args, kwargs)
    name = func.__name__
    recipe = _RECIPES.get(getattr(dist, name, None))
    if recipe is None:
        raise CaptureError(f"torch.distributed.{name} at {_users_line()}: {_ADVICE.get(name, 'it cannot be captured')}")

    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    process_group, is_async = arguments.pop("group"), arguments.pop("async_op")
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    try:
        group = Group.of(process_group)
        if "op" in arguments:
            arguments["op"] = _reduction(arguments["op"])
        if "src" in arguments:
            arguments["src"] = _root(group, arguments["src"], arguments.pop("group_src"))
        recipe(InPlace(_Tracing(), group), *arguments.values())
    except ValueError as error:
        raise CaptureError(f"torch.distributed.{name} at {_users_line()}: {error}") from error
    return _FinishedWork() if is_async else None


def _trace_other_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The fuse pass would get functional collectives too, but by then the trace has run those on constants."""
    op = getattr(func, "default", func) if communicates(func) else None
    if isinstance(op, OpOverload) and op.namespace in functional.NAMESPACES and not schema_of(op).is_mutable:
        kind = functional.kind_of(qualified_name(op).partition("::")[2])
        arguments = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
        inputs = arguments.get("inputs") or [arguments.get("input")]
        if kind is not None and all(map(is_contiguous, inputs)):
            reduction = _reduction(getattr(dist.ReduceOp, arguments["reduce_op"].upper())) if kind.reduces else "none"
            call = functional.describe(kind, arguments, Group.of(arguments["group_name"]), reduction)
            results = _Tracing().collective(call, inputs)
            return results if "inputs" in arguments else results[0]
    return func(*args, **kwargs)


def trace_barrier(process_group: dist.ProcessGroup, device: torch.device) -> _FinishedWork:
    InPlace(_Tracing(), Group.of(process_group)).barrier(device)
    return _FinishedWork()


def _listed(tensors: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _splits(sizes: Iterable[Any] | None) -> list[Any]:
    return [] if sizes is None else [size if isinstance(size, torch.SymInt) else int(size) for size in sizes]


def _reduction(op: Any) -> str:
    name = reduction_name(op)
    if name is None:
        raise ValueError("its reduce op is not supported; for a pre-multiplied sum, scale the tensor and use SUM")
    return name


def _root(group: Group, global_rank: int | None, position: int | None) -> int:
    if position is None and global_rank in group.ranks:
        return group.ranks.index(global_rank)
    if global_rank is None and position in range(group.size):
        assert position is not None
        return position
    raise ValueError(f"give either src or group_src, of a member of group {list(group.ranks)}")


def _users_line() -> str:
    frames = [frame for frame in traceback.extract_stack() if is_users_file(frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line"
