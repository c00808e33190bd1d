"""``export``: a distributed model as an ``ExportedProgram`` that names no process group."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture import (
    data_parallel,
    distributed_calls,
    dtensor,
    interception,
    log_sum_exp,
    model_state,
    point_to_point,
    shared_state,
    subclasses,
)
from trt_collectives.capture.assignments import Assignments
from trt_collectives.capture.branches import noting_branches
from trt_collectives.capture.contents import restored_afterwards, snapshot, text_of
from trt_collectives.capture.data_dependence import export_or_explain
from trt_collectives.errors import CaptureError
from trt_collectives.formats.lowered_v1 import run_in_c10d
from trt_collectives.formats.versions import PROGRAM_FORMAT
from trt_collectives.graph import editor, queries
from trt_collectives.graph.sites import holds_collectives
from trt_collectives.graph.state import has_cache_writes
from trt_collectives.graph.stock import has_collectives, is_in_place_collective
from trt_collectives.integrations import hugging_face, patches
from trt_collectives.integrations.patching import set_to
from trt_collectives.integrations.torch.export import (
    composite_decompositions,
    export_below_subclasses,
    remembering_placements,
    renaming_outputs_of,
)
from trt_collectives.integrations.torch.graphs import decompose_in_cpp
from trt_collectives.integrations.torch.sizes import is_known_multiple, size_oblivious
from trt_collectives.integrations.torch.tensors import around_calls, tree_leaves
from trt_collectives.ops.ordering import TOKEN
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context, logger
from trt_collectives.passes.table import CANONICAL

_is_exporting = contextvars.ContextVar("is_exporting", default=False)


def export(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Like ``torch.export.export``, but it takes DTensor models and in-place or asynchronous collectives.

    It also keeps every write to the model's state, and the branches that it took on sizes. Nothing is communicated.

    Args:
        model: This rank's model. It is left as it is.
        args: Example inputs, by position.
        kwargs: Example inputs, by name.
        dynamic_shapes: As for ``torch.export.export``.
    """
    return export_with(torch.export.export, model, args, kwargs, dynamic_shapes=dynamic_shapes)


def _strict_as_a_last_resort(export: Callable[..., ExportedProgram]) -> Callable[..., ExportedProgram]:
    """Dynamo drops what forward assigns, and hides its branches on sizes."""

    @functools.wraps(export)
    def export_in_python_first(*args: Any, **options: Any) -> ExportedProgram:
        if options.get("strict"):
            try:
                return export(*args, **options | {"strict": False})
            except CaptureError:
                raise
            except Exception:
                logger.debug("only a strict export is left", exc_info=True)
        return export(*args, **options)

    return export_in_python_first


@hugging_face.explaining_returned_caches()
@_strict_as_a_last_resort
@noting_branches
def export_with(
    stock_export: Callable[..., ExportedProgram],
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **stock_options: Any,
) -> ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    stock = functools.partial(stock_export, model, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, **stock_options)
    if not stock_options.get("strict"):
        stock = functools.partial(_with_every_write, model, stock)
    if not dist.is_initialized():
        with set_to(_is_exporting, True), restored_afterwards(model):
            return stock()

    dtensor.refuse_fully_sharded(model)
    dtensor.refuse_at_boundary("inputs", (args, kwargs))

    def either_way(model: torch.nn.Module = model) -> ExportedProgram:
        program = None
        if isinstance(model, fx.GraphModule) and any(map(is_in_place_collective, queries.all_nodes(model))):
            model = _without_raw_ops(model)
        elif not dtensor.dtensor_attributes(model):
            with restored_afterwards(model):
                program = _export_unless_distributed(model, stock, is_strict=bool(stock_options.get("strict")))
        if program is None or _has_dtensors(program):
            trace = functools.partial(_trace_distributed, model, tuple(args), kwargs, dynamic_shapes)
            program = _with_every_write(model, trace)
        return program

    with set_to(_is_exporting, True), patches.GRAPH_EDIT.entered(), data_parallel.unwrapped(model):
        return _fused(export_or_explain(model, either_way))


def around_torch_export(stock: Callable[..., ExportedProgram], model: Any, *args: Any, **how: Any) -> ExportedProgram:
    """Leaves a model to torch, unless it communicates, uses our ops, or is on its way to an engine."""
    export = functools.partial(stock, model, *args, **how)
    if not how.get("pre_dispatch") or _is_exporting.get():
        return export()
    is_sharded = dtensor.dtensor_attributes(model) or any(map(data_parallel.is_wrapper, model.modules()))
    with patches.GRAPH_EDIT.entered():
        if not is_sharded and not patches.COMPILE.is_entered_here():
            with contextlib.ExitStack() as unless_torchs:
                unless_torchs.callback(model_state.snapshot_of_values(model))
                unless_torchs.callback(snapshot(model))
                program = _export_unless_distributed(model, export, is_strict=bool(how.get("strict")))
                if program is not None and not has_our_ops(program.graph_module):
                    unless_torchs.pop_all()
                    return program
        return _export_as_torch_would(stock, model, *args, **how)


def has_our_ops(module: fx.GraphModule) -> bool:
    return has_collectives(module) or has_cache_writes(module)


@_strict_as_a_last_resort
@noting_branches
def _export_as_torch_would(
    stock_export: Callable[..., ExportedProgram], model: torch.nn.Module, *args: Any, **options: Any
) -> ExportedProgram:
    """torch's own program with every write to state, or ours where torch fails on a distributed model."""
    stock = functools.partial(stock_export, model, *args, **options)
    if not options.get("strict"):
        stock = functools.partial(_with_every_write, model, stock)
    if not dist.is_initialized():
        with restored_afterwards(model):
            return stock()
    communicated = False

    def watch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal communicated
        communicated |= interception.communicates(func)
        if isinstance(func, interception.GroupMethod):
            raise _Distributed
        return func(*args, **kwargs)

    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(restored_afterwards(model))
            stack.enter_context(data_parallel.unwrapped(model))
            if not options.get("strict"):
                stack.enter_context(interception.intercepting(model, watch, interception.communicates))
            program = stock()
        if not communicated or not model_state.writes_to_a_constant(program):
            return program
    except CaptureError:
        raise
    except Exception as error:
        if not communicated and not dtensor.dtensor_attributes(model) and not dtensor.was_raised_in_dtensor(error):
            raise
    return export_with(stock_export, model, *args, **options)


def decompose(stock: Callable[..., ExportedProgram], program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
    """``run_decompositions`` traces again, and must neither drop a collective nor rule out one row for each rank."""
    is_ours = has_our_ops(program.graph_module) or _has_dtensors(program)
    with contextlib.ExitStack() as stack:
        if is_ours or patches.COMPILE.is_entered_here():
            stack.enter_context(model_state.naming_shared_memory(lambda: program.state_dict | program.constants))
        if is_ours:
            stack.enter_context(patches.GRAPH_EDIT.entered())
            stack.enter_context(size_oblivious())
        return stock(program, *args, **kwargs)


def functional(program: ExportedProgram) -> ExportedProgram:
    """The program with neither DTensors nor in-place ops; itself if it has none."""
    if not _has_dtensors(program) and not any(map(queries.may_write, queries.all_nodes(program.graph_module))):
        has_grad_regions = any("set_grad_enabled" in str(node.target) for node in program.graph.nodes)
        if not has_grad_regions:
            return program
    composites = composite_decompositions(dtensor.holds_dtensor)
    with model_state.naming_shared_memory(lambda: program.state_dict | program.constants):
        decomposed: ExportedProgram = decompose(ExportedProgram.run_decompositions, program, composites)
    return decomposed


def with_log_sum_exp(program: ExportedProgram, *, is_tiled: bool = True) -> ExportedProgram:
    """The program with plain ops for attention whose log-sum-exp it reads; itself if it reads none."""
    if not log_sum_exp.readers_in(program.graph_module):
        return program
    with log_sum_exp.spelled_out(program.graph_module, is_tiled=is_tiled):
        decomposed: ExportedProgram = decompose(ExportedProgram.run_decompositions, program, {})
    return decomposed


def without_dtensors(program: ExportedProgram) -> ExportedProgram:
    return functional(program) if _has_dtensors(program) else program


class _Distributed(Exception):
    """Stops an ordinary export at the first collective."""


def _export_unless_distributed(
    model: torch.nn.Module, stock: Callable[[], ExportedProgram], *, is_strict: bool
) -> ExportedProgram | None:
    communicated = escaped_the_trace = False

    def watch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal communicated, escaped_the_trace
        if interception.communicates(func) or dtensor.holds_dtensor(args):
            communicated = True
            raise _Distributed
        escaped_the_trace |= func == model_state.SET_DATA
        return func(*args, **kwargs)

    try:
        # In a strict export, Dynamo would trace the hooks that watch.
        watching = interception.intercepting(model, watch, interception.communicates)
        with contextlib.nullcontext() if is_strict else watching:
            program = stock()
    except Exception as error:
        if communicated or dtensor.was_raised_in_dtensor(error):
            return None
        raise
    # The watch does not see the collectives in the bodies of control flow.
    return None if communicated or (escaped_the_trace and has_collectives(program.graph_module)) else program


def _with_every_write(model: torch.nn.Module, trace: Callable[[], ExportedProgram]) -> ExportedProgram:
    def leaving_the_model() -> ExportedProgram:
        with restored_afterwards(model), contextlib.ExitStack() as stack:
            stack.callback(model_state.snapshot_of_values(model))
            return trace()

    def with_buffers() -> ExportedProgram:
        with model_state.attributes_as_buffers(model):
            return trace()

    assignments = Assignments(model)
    try:
        program = assignments.traced(leaving_the_model)
        if not model_state.writes_to_a_constant(program) and not assignments.need_buffers:
            return shared_state.with_homes(program, model, assignments.assigned)
    except (RuntimeError, AssertionError) as error:
        if not model_state.is_write_to_a_constant(error) and not assignments.need_buffers:
            raise
    # Not from the start, because forward may read a constant's values, and cannot read a buffer's.
    try:
        assignments = Assignments(model)
        program = assignments.traced(with_buffers)
    except (RuntimeError, AssertionError) as error:
        if not model_state.is_write_to_a_constant(error):
            raise
        raise CaptureError(
            f"the write at {interception.users_line(error)} goes to a tensor that no module keeps; "
            "make it in forward, pass it as an input, or register it as a buffer"
        ) from error
    if assignments.need_buffers:
        names = ", ".join(sorted(map(text_of, assignments.assigned)))
        raise CaptureError(
            f"the model assigns to {names}, but an attribute keeps only a plain tensor; register a buffer"
        )
    return shared_state.with_homes(program, model, assignments.assigned)


def _trace_distributed(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = next((tensor.device for tensor in (*tensors, *model.parameters())), torch.get_default_device())

    def trace(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func == model_state.SET_DATA:
            return model_state.trace_assignment_to_data(*args)
        return distributed_calls.trace_call(device, func, args, kwargs)

    # DTensor has no rule for linear or attention, but Torch-TensorRT converts them best whole.
    composites = composite_decompositions(dtensor.holds_dtensor)
    composites[torch.ops.aten.chunk.default] = _chunk
    with (
        restored_afterwards(model),
        dtensor.with_local_shards(model),
        subclasses.with_inner_tensors(model),
        hugging_face.without_hub_kernels(model),
        remembering_placements(),
        model_state.naming_shared_memory(lambda: dict(model.named_buffers())),
        interception.intercepting(model, trace, lambda _: True, point_to_point.MessageWork),
        around_calls(model, point_to_point.following_messages),
    ):
        program = export_below_subclasses(model, args, kwargs, dynamic_shapes, composites)
    model_state.refuse_fake_constants(program)
    return program


def _chunk(tensor: torch.Tensor, count: int, dim: int = 0) -> Any:
    """torch's own rule guards on the number of chunks, in a form that export takes for a fixed size."""
    size: Any = tensor.shape[dim] if tensor.dim() else 1
    if isinstance(size, torch.SymInt) and is_known_multiple(size, count):
        return list(torch.split_with_sizes(tensor, [size // count] * count, dim))
    return decompose_in_cpp(torch.ops.aten.chunk.default, tensor, count, dim)


def _has_dtensors(program: ExportedProgram) -> bool:
    return dtensor.holds_dtensor([node.meta.get("val") for node in queries.all_nodes(program.graph_module)])


def _without_raw_ops(module: fx.GraphModule) -> fx.GraphModule:
    module = queries.copy_module(module)
    pipeline.run(CANONICAL, module, Context())
    for node in queries.all_nodes(module):
        if node.target is run_in_c10d:
            raise CaptureError(
                f"c10d::{node.args[0]} at {queries.source_line(node)} cannot be exported from a module "
                "that an earlier release has lowered; export the model itself"
            )
    pipeline.recompile(module)
    return module


def _fused(program: ExportedProgram) -> ExportedProgram:
    module = program.graph_module
    if has_collectives(module):
        with renaming_outputs_of(program):
            pipeline.run([each for each in CANONICAL if each.name != "unorder"], module, Context())
        for node in [node for node in module.graph.nodes if holds_collectives(node) and not node.users]:
            # Otherwise the next decomposition would drop it, collectives and all.
            result = editor.output(node, 0)
            editor.Editor(result.next, node).call(TOKEN, [result], PROGRAM_FORMAT)
        pipeline.recompile(module)
        program.validate()
    return program
