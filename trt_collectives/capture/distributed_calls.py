"""Traces ``torch.distributed`` calls as opaque ops."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx.traceback import annotate, preserve_node_meta

from trt_collectives import torch_internals
from trt_collectives.capture.interception import C10D, GroupMethod, communicates, users_line
from trt_collectives.errors import CaptureError
from trt_collectives.graph.meta import AWAITS, STARTED
from trt_collectives.graph.shapes import is_contiguous, same_shape
from trt_collectives.ops import functional, library, raw_c10d
from trt_collectives.ops.groups import Group, process_group_of
from trt_collectives.ops.in_place import InPlace, reduction_name, unboxed_reduce_op
from trt_collectives.ops.kinds import Collective
from trt_collectives.ops.ordering import PROGRAM_FORMAT, TOKEN
from trt_collectives.torch_internals import OpOverload, qualified_name, schema_of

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
    **dict.fromkeys(("send", "recv", "isend", "irecv", "recv_anysource"), raw_c10d.POINT_TO_POINT_ADVICE),
    "reduce": "use all_reduce instead",
    "gather": "use all_gather instead",
    **dict.fromkeys(("gather_single", "gather_into_tensor"), "use all_gather_single instead"),
    "scatter": "use broadcast and a slice, or all_to_all, instead",
}
_work_numbers = itertools.count()


@contextlib.contextmanager
def _noting(key: str, note: object) -> Iterator[None]:
    """On the nodes that are traced meanwhile. Entered in the other order, these two leave it on later nodes too."""
    with annotate({key: note}), preserve_node_meta():
        yield


class _Work:
    """What an asynchronous call returns while tracing. The graph has the collective where it was issued."""

    def __init__(self) -> None:
        self.number = next(_work_numbers)

    def wait(self, timeout: object = None) -> bool:
        with _noting(AWAITS, self.number):
            TOKEN([], PROGRAM_FORMAT)
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CaptureError(f"Work.{name} at {users_line()}: a graph can only wait() for a collective")


class _Tracing:
    """The Builder of ops.in_place, for the tensors of a running trace. ``until`` is as in ``graph.meta.STARTED``."""

    def __init__(self, process_group: dist.ProcessGroup, until: str | int) -> None:
        self._started = process_group.group_name, until

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def collective(self, call: Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        op, args = library.pack(call, inputs)
        with _noting(STARTED, self._started):
            return list(op(*args))

    def shape(self, tensor: torch.Tensor) -> list[Any]:
        return list(tensor.shape)

    def same_shape(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return same_shape(first.shape, second.shape)


def trace_call(device: torch.device, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``device`` is where a barrier runs."""
    is_method = isinstance(func, GroupMethod)
    if not is_method and getattr(func, "__module__", None) != C10D:
        return _trace_other_call(func, args, kwargs)
    try:
        if func.__name__ in _ADVICE:
            raise ValueError(_ADVICE[func.__name__])
        return _trace_method(device, func, args, kwargs) if is_method else _trace_function(func, args, kwargs)
    except ValueError as error:
        owner = "ProcessGroup" if is_method else "torch.distributed"
        raise CaptureError(f"{owner}.{func.__name__} at {users_line()}: {error}") from error


def _trace_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Work | None:
    recipe = _RECIPES.get(getattr(dist, func.__name__, None))
    if recipe is None:
        raise ValueError("it cannot be captured")
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    process_group, work = arguments.pop("group"), _Work() if arguments.pop("async_op") else None
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if "op" in arguments:
        arguments["op"] = _reduction(arguments["op"])
    if "src" in arguments:
        arguments["src"] = _root(Group.of(process_group), arguments["src"], arguments.pop("group_src"))
    recipe(_collectives_of(process_group, work), *arguments.values())
    return work


def _trace_method(device: torch.device, method: GroupMethod, args: Sequence[Any], kwargs: dict[str, Any]) -> _Work:
    """Whichever of a method's overloads is called, torch turns it into one raw op."""
    work = _Work()
    if method.__name__ == "barrier":
        _collectives_of(args[0], work).barrier(device)
        return work
    op, arguments = torch_internals.first_op_of(lambda: method.stock(*args, **kwargs))
    del arguments["process_group"]
    if "reduce_op" in arguments:
        arguments["reduce_op"] = _reduction(unboxed_reduce_op(arguments["reduce_op"]))
    raw_c10d.RECIPES[qualified_name(op).removeprefix("c10d::")](_collectives_of(args[0], work), *arguments.values())
    return work


def _trace_other_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The fuse pass would get functional collectives too, but by then the trace has run those on constants."""
    op = getattr(func, "default", func) if communicates(func) else None
    if isinstance(op, OpOverload) and op.namespace in functional.NAMESPACES and not schema_of(op).is_mutable:
        name = qualified_name(op).partition("::")[2]
        if name == "wait_tensor" and not torch_internals.is_in_wait_for_tracing():
            with _noting(AWAITS, None):
                TOKEN(list(args), PROGRAM_FORMAT)
        kind = functional.kind_of(name)
        arguments = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
        inputs = arguments.get("inputs") or [arguments.get("input")]
        if kind is not None and all(map(is_contiguous, inputs)):
            reduction = _reduction(getattr(dist.ReduceOp, arguments["reduce_op"].upper())) if kind.reduces else "none"
            process_group = process_group_of(arguments["group_name"])
            call = functional.describe(kind, arguments, Group.of(process_group), reduction)
            results = _Tracing(process_group, "use").collective(call, inputs)
            return results if "inputs" in arguments else results[0]
    return func(*args, **kwargs)


def _collectives_of(process_group: dist.ProcessGroup | None, work: _Work | None) -> InPlace:
    until = "return" if work is None else work.number
    return InPlace(_Tracing(process_group_of(process_group), until), Group.of(process_group))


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
