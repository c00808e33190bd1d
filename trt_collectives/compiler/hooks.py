"""Puts the driver around Torch-TensorRT's lowering and build.

They wrap its lowering instead of joining its list of passes, since some of ours must run before the first of those and
some after the last, and the outer graph can be finished only after the build.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from trt_collectives import options
from trt_collectives.capture import model_state, stock_programs
from trt_collectives.compiler import autocast, marking, modes, recompiles
from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.driver import Compilation
from trt_collectives.compiler.exporting import has_our_ops, with_log_sum_exp, without_dtensors
from trt_collectives.formats.older_records import FIRST_WITH_TILED_ATTENTION
from trt_collectives.formats.refit_record import Record
from trt_collectives.graph import assumptions
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT
from trt_collectives.graph.stock import has_collectives
from trt_collectives.integrations import patches
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context
from trt_collectives.passes.table import PASSES

# In a lowered module's meta, on its way from lowering to the build.
_COMPILATION = "trt_collectives.compilation"


def pre_lower(stock: Callable[..., ExportedProgram], program: ExportedProgram, settings: Any) -> ExportedProgram:
    stock_programs.refuse_lost_assignments(program)
    is_tiled = not Record.is_stored_in(settings) or Record.stored_in(settings).format >= FIRST_WITH_TILED_ATTENTION
    program = with_log_sum_exp(without_dtensors(program), is_tiled=is_tiled)
    if has_collectives(program.graph_module):
        # Autocast calibrates in this step.
        trt_settings.refuse_unsafe(settings)
    else:
        modes.current.get().call.may_keep_anyone_waiting = False

    def noting_assertions(program: ExportedProgram, settings: Any) -> ExportedProgram:
        if has_our_ops(program.graph_module) or model_state.may_be_written_by(program):
            assumptions.note_after_export(program)
        return stock(program, settings)

    return autocast.pre_lower(noting_assertions, program, settings)


def lift_buffers(stock: Callable[..., Any], module: fx.GraphModule, settings: Any) -> Any:
    return (module, []) if modes.current.get().lifts_buffers(module, settings) else stock(module, settings)


def lower(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, settings: Any) -> fx.GraphModule:
    mode = modes.current.get()
    if not mode.claims(module, settings):
        for_any_model = [each for each in PASSES.values() if each.is_for_any_model]
        return stock(pipeline.run(for_any_model, module, Context(options.with_defaults({}))), settings)
    compilation = Compilation(mode, settings)
    lowered = compilation.lower(module, lambda module: stock(module, settings))
    if mode.builds:
        lowered.meta[_COMPILATION] = compilation
    return lowered


def build(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, *args: Any, **kwargs: Any) -> fx.GraphModule:
    stock_build = functools.partial(stock, module, *args, **kwargs)
    compilation: Compilation | None = module.meta.pop(_COMPILATION, None)
    if compilation is None:
        with patches.MARK_OUTPUTS.wrapped(marking.mark_scalars):
            return stock_build()
    compiled = compilation.build(module, stock_build)
    recompiles.note_compiled(compiled)
    return compiled


def build_bare_engine(stock: Callable[..., Any], module: fx.GraphModule, **arguments: Any) -> Any:
    compilation: Compilation | None = module.meta.pop(_COMPILATION, None)
    return stock(module, **arguments) if compilation is None else compilation.build_bare(module, stock, **arguments)


def has_converter(stock: Callable[..., bool], registry: Any, key: object) -> bool:
    is_kept_out = isinstance(key, fx.Node) and key.meta.get(PLACEMENT) == IN_PYTORCH
    return not is_kept_out and stock(registry, key)
