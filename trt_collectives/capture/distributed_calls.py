"""Traces ``torch.distributed`` calls as opaque ops."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trt_collectives.capture import point_to_point, raw_c10d
from trt_collectives.capture.in_place import InPlace, reduction_name, unboxed_reduce_op
from trt_collectives.capture.interception import C10D, GroupMethod, communicates, users_line
from trt_collectives.capture.tracing import TracedWork, Tracing, noting
from trt_collectives.errors import CaptureError
from trt_collectives.formats.versions import PROGRAM_FORMAT
from trt_collectives.graph.meta import AWAITS
from trt_collectives.graph.shapes import is_contiguous
from trt_collectives.integrations.torch.dispatch import first_op_of
from trt_collectives.integrations.torch.distributed import is_in_wait_for_tracing
from trt_collectives.integrations.torch.graphs import OpOverload, qualified_name, schema_of
from trt_collectives.ops import functional
from trt_collectives.ops.groups import Group, process_group_of
from trt_collectives.ops.ordering import TOKEN

# A recipe takes the call's arguments in order, less the group and async_op, and with the reduce op as a name.
_RECIPES: dict[Any, Callable[..., None]] = {
    dist.all_reduce: lambda ops, tensor, op: ops.all_reduce([tensor], op),
    dist.all_reduce_coalesced: lambda ops, tensors, op: ops.all_reduce(_listed(tensors), op),
    dist.broadcast: lambda ops, tensor, root: ops.broadcast([tensor], root),
    dist.reduce: lambda ops, tensor, root, op: ops.reduce([tensor], op, root),
    dist.gather: lambda ops, tensor, outputs, root: ops.gather(outputs or [], tensor, root),
    dist.gather_single: lambda ops, tensor, output, root: ops.gather_into(output, tensor, root),
    dist.scatter: lambda ops, output, inputs, root: ops.scatter(output, inputs or [], root),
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
# For each P2P function: whether it sends, and whether it is asynchronous.
_POINT_TO_POINT = {"send": (True, False), "isend": (True, True), "recv": (False, False), "irecv": (False, True)}
_work_numbers = itertools.count()


class _Work(TracedWork):
    """An async collective's handle. The collective is traced where it is issued; ``wait`` leaves only a marker."""

    def __init__(self) -> None:
        self.number = next(_work_numbers)

    def wait(self, timeout: object = None) -> bool:
        with noting(AWAITS, self.number):
            TOKEN([], PROGRAM_FORMAT)
        return True


def trace_call(device: torch.device, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``device`` is where a barrier runs."""
    is_method = isinstance(func, GroupMethod)
    if not is_method and getattr(func, "__module__", None) != C10D:
        return _trace_other_call(func, args, kwargs)
    try:
        return _trace_method(device, func, args, kwargs) if is_method else _trace_function(func, args, kwargs)
    except ValueError as error:
        owner = "ProcessGroup" if is_method else "torch.distributed"
        raise CaptureError(f"{owner}.{func.__name__} at {users_line()}: {error}") from error


def _trace_function(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> TracedWork | int | None:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    if func.__name__ in _POINT_TO_POINT:
        return _trace_message(arguments, *_POINT_TO_POINT[func.__name__])
    recipe = _RECIPES.get(getattr(dist, func.__name__, None))
    if recipe is None:
        raise ValueError("it cannot be captured")
    process_group, work = arguments.pop("group"), _Work() if arguments.pop("async_op") else None
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if "op" in arguments:
        arguments["op"] = _reduction(arguments["op"])
    for role in {"src", "dst"} & arguments.keys():
        if func.__name__ in ("gather", "gather_single", "scatter") and arguments[f"group_{role}"] is None:
            arguments[role] = arguments[role] or 0
        arguments[role] = _position(Group.of(process_group), arguments, role)
        del arguments[f"group_{role}"]
    recipe(_collectives_of(process_group, work), *arguments.values())
    return work


def _trace_message(arguments: dict[str, Any], is_sent: bool, is_asynchronous: bool) -> TracedWork | int | None:
    returns_sender = not is_sent and not is_asynchronous
    if arguments["group"] == dist.GroupMember.NON_GROUP_MEMBER:
        return -1 if returns_sender else None
    if not is_sent and arguments["src"] is None and arguments["group_src"] is None:
        raise ValueError(raw_c10d.ANY_SOURCE_ADVICE)
    group = Group.of(arguments["group"])
    peer = _position(group, arguments, "dst" if is_sent else "src")
    work = point_to_point.start(group, peer, arguments["tensor"], arguments["tag"], is_sent=is_sent)
    if is_asynchronous:
        return work
    work.wait()
    return group.ranks[peer] if returns_sender else None


def _trace_method(device: torch.device, method: GroupMethod, args: Sequence[Any], kwargs: dict[str, Any]) -> TracedWork:
    """Whichever of a method's overloads is called, torch turns it into one raw op."""
    work = _Work()
    if method.__name__ == "barrier":
        _collectives_of(args[0], work).barrier(device)
        return work
    if method.__name__ == "recv_anysource":
        raise ValueError(raw_c10d.ANY_SOURCE_ADVICE)
    op, arguments = first_op_of(lambda: method.stock(*args, **kwargs))
    del arguments["process_group"]
    name = qualified_name(op).removeprefix("c10d::")
    if name in raw_c10d.POINT_TO_POINT:
        [tensor], peer, tag = arguments.values()
        return point_to_point.start(Group.of(args[0]), peer, tensor, tag, is_sent=raw_c10d.POINT_TO_POINT[name])
    if "reduce_op" in arguments:
        arguments["reduce_op"] = _reduction(unboxed_reduce_op(arguments["reduce_op"]))
    raw_c10d.RECIPES[name](_collectives_of(args[0], work), *arguments.values())
    return work


def _trace_other_call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The fuse pass would get functional collectives too, but by then the trace has run those on constants."""
    op = getattr(func, "default", func) if communicates(func) else None
    if isinstance(op, OpOverload) and op.namespace in functional.NAMESPACES and not schema_of(op).is_mutable:
        name = qualified_name(op).partition("::")[2]
        if name == "wait_tensor" and not is_in_wait_for_tracing():
            with noting(AWAITS, None):
                TOKEN(list(args), PROGRAM_FORMAT)
        kind = functional.kind_of(name)
        arguments = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
        if kind is not None:
            point_to_point.before_collective(Group.of(process_group_of(arguments["group_name"])))
        inputs = arguments.get("inputs") or [arguments.get("input")]
        if kind is not None and all(map(is_contiguous, inputs)):
            reduction = _reduction(getattr(dist.ReduceOp, arguments["reduce_op"].upper())) if kind.reduces else "none"
            process_group = process_group_of(arguments["group_name"])
            call = functional.describe(kind, arguments, Group.of(process_group), reduction)
            results = Tracing((process_group.group_name, "use")).collective(call, inputs)
            return results if "inputs" in arguments else results[0]
    return func(*args, **kwargs)


def _collectives_of(process_group: dist.ProcessGroup | None, work: _Work | None) -> InPlace:
    point_to_point.before_collective(group := Group.of(process_group))
    until = "return" if work is None else work.number
    return InPlace(Tracing((process_group_of(process_group).group_name, until)), group)


def _listed(tensors: torch.Tensor | Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _splits(sizes: Iterable[Any] | None) -> list[Any]:
    return [] if sizes is None else [size if isinstance(size, torch.SymInt) else int(size) for size in sizes]


def _reduction(op: Any) -> str:
    name = reduction_name(op)
    if name is None:
        raise ValueError("its reduce op is not supported; for a pre-multiplied sum, scale the tensor and use SUM")
    return name


def _position(group: Group, arguments: Mapping[str, Any], role: str) -> int:
    """The position in the group of the rank that the arguments name as ``src`` or ``dst``."""
    global_rank, position = arguments[role], arguments[f"group_{role}"]
    if position is None and global_rank in group.ranks:
        return group.ranks.index(global_rank)
    if global_rank is None and position in range(group.size):
        return int(position)
    raise ValueError(f"give either {role} or group_{role}, of a member of group {list(group.ranks)}")
