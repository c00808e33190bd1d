"""Puts our steps around Torch-TensorRT's.

They wrap its lowering instead of joining its list of passes, because a pass cannot tell ``compile``,
where ranks may wait for each other, from ``torch.compile`` and refit, where one rank may be alone.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture import model_state
from trt_collectives.compiler import accuracy, bare_engine
from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary import outputs
from trt_collectives.compiler.driver import Compilation
from trt_collectives.compiler.exporting import export_with, with_log_sum_exp, without_dtensors
from trt_collectives.compiler.recompiles import FailedRecompiles, RecompileLimit
from trt_collectives.converters import kv_cache, registry
from trt_collectives.distributed import compile_call
from trt_collectives.formats.refit_record import Record
from trt_collectives.graph import assumptions
from trt_collectives.graph.state import has_cache_writes, writes_state
from trt_collectives.graph.stock import has_collectives
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.options import Options, in_force
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context
from trt_collectives.passes.table import PASSES
from trt_collectives.runtime.engine_guard import guarding_new_modules

# In a lowered module's meta, on its way from lowering to the build.
_COMPILATION = "trt_collectives.compilation"


def install(stack: contextlib.ExitStack, options: Options, emitter: str) -> None:
    """Closing the stack restores stock behaviour."""
    lowering, limit = functools.partial(_lower, options), RecompileLimit()

    def begin_for_torch_compile(module: fx.GraphModule, settings: Any) -> Compilation:
        limit.has_met_collectives |= has_collectives(module)
        return Compilation(options, emitter, settings, may_be_alone=True)

    wrappers: dict[upstream.Name, Callable[..., Any]] = {
        upstream.EXPORT: export_with,
        upstream.PRE_LOWERING: _pre_lower,
        upstream.REFIT_PRE_LOWERING: _pre_lower,
        upstream.POST_LOWERING: functools.partial(
            lowering, _is_ours, lambda _, each: Compilation(in_force(options), emitter, each)
        ),
        upstream.BACKEND_POST_LOWERING: functools.partial(lowering, _is_ours, begin_for_torch_compile),
        upstream.REFIT_POST_LOWERING: functools.partial(
            lowering, _was_ours, lambda _, each: Compilation.replaying(each)
        ),
        upstream.LIFT_BUFFERS: _lift_buffers,
        upstream.COMPILE_MODULE: _build,
        upstream.BACKEND_COMPILE_MODULE: _build,
        upstream.BUILD_BARE_ENGINE: _build_bare,
    }
    for way_in in (
        upstream.COMPILE,
        upstream.TRACE_IN_COMPILE,
        upstream.DYNAMO_COMPILE_IN_COMPILE,
        upstream.DYNAMO_COMPILE,
    ):
        wrappers[way_in] = functools.partial(_compile, options)
    for name in upstream.NAMES:
        name.get()
    for name, wrapper in wrappers.items():
        stack.enter_context(name.wrapped(wrapper))
    stack.enter_context(registry.registered())
    stack.enter_context(kv_cache.without_copies_in_the_runtime())
    stack.enter_context(guarding_new_modules())
    stack.enter_context(limit.lifted_for_collectives())
    stack.enter_context(FailedRecompiles().counted_as_refusals())
    stack.enter_context(upstream.without_barrier_in_engines())


def _compile(options: Options, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with compile_call.compiling(options), accuracy.noting_choices(kwargs):
        return stock(*args, **kwargs)


def _needs_our_ops(module: fx.GraphModule) -> bool:
    return has_collectives(module) or has_cache_writes(module)


def _is_ours(module: fx.GraphModule, settings: Any) -> bool:
    """Torch-TensorRT drops most writes to state."""
    return _needs_our_ops(module) or writes_state(module)


def _was_ours(module: fx.GraphModule, settings: Any) -> bool:
    return _needs_our_ops(module) or Record.is_stored_in(settings)


def _lift_buffers(stock: Callable[..., Any], module: fx.GraphModule, settings: Any) -> Any:
    """Torch-TensorRT's own step drops the writes, and the structure of the arguments and outputs."""
    # For a bare engine the caller has asked for it, and it refuses what it cannot alias.
    is_ours = _needs_our_ops(module) if bare_engine.is_being_built.get() else _is_ours(module, settings)
    return (module, []) if is_ours else stock(module, settings)


def _pre_lower(stock: Callable[..., ExportedProgram], program: ExportedProgram, settings: Any) -> ExportedProgram:
    program = with_log_sum_exp(without_dtensors(program))
    if has_collectives(program.graph_module):
        # Autocast calibrates in this step.
        trt_settings.refuse_unsafe(settings)
    elif (call := compile_call.current()) is not None:
        call.knows_its_groups = True
    # And assertions are dropped.
    if _needs_our_ops(program.graph_module) or model_state.may_be_written_by(program):
        assumptions.note(program)
    return stock(program, settings)


def _lower(
    options: Options,
    is_ours: Callable[[fx.GraphModule, Any], bool],
    begin: Callable[[fx.GraphModule, Any], Compilation],
    stock: Callable[..., fx.GraphModule],
    module: fx.GraphModule,
    settings: Any,
) -> fx.GraphModule:
    if not is_ours(module, settings):
        pipeline.run([each for each in PASSES if each.is_for_any_model], module, Context(options))
        return stock(module, settings)
    compilation = begin(module, settings)
    lowered = compilation.lower(module, lambda module: stock(module, settings))
    lowered.meta[_COMPILATION] = compilation
    return lowered


def _build(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, *args: Any, **kwargs: Any) -> fx.GraphModule:
    build = functools.partial(stock, module, *args, **kwargs)
    compilation: Compilation | None = module.meta.pop(_COMPILATION, None)
    if compilation is None:
        with upstream.MARK_OUTPUTS.wrapped(outputs.mark_scalars):
            return build()
    # Only now, since Torch-TensorRT takes a mark that its lowering has gained for a fault.
    kv_cache.forbid_stock_aliasing(module.graph)
    return compilation.build(build)


def _build_bare(stock: Callable[..., Any], module: fx.GraphModule, **arguments: Any) -> Any:
    compilation: Compilation | None = module.meta.pop(_COMPILATION, None)
    if compilation is None:
        return stock(module, **arguments)
    kv_cache.forbid_stock_aliasing(module.graph)
    return compilation.build_bare(stock, module, **arguments)
