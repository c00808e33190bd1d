"""``lower``: the passes on their own, with no TensorRT and no communication."""

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture import shared_state, stock_programs
from trt_collectives.compiler.boundary.check_inputs import InputRequirements
from trt_collectives.compiler.exporting import functional
from trt_collectives.graph import assumptions, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.state import new_value
from trt_collectives.integrations.patching import temporarily
from trt_collectives.options import with_defaults
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context
from trt_collectives.passes.table import WITHOUT_ENGINE


def lower(program: ExportedProgram | fx.GraphModule, **options: Any) -> fx.GraphModule:
    """Returns a module with the program's call signature that runs in plain PyTorch, on any backend.

    Args:
        program: From ``export``. It is left as it is, and shares its weights with the result.
        options: Fields of ``Options``, on top of those of ``enable``.
    """
    return lower_in(Context(with_defaults(options)), program)


def lower_in(context: Context, program: ExportedProgram | fx.GraphModule) -> fx.GraphModule:
    if not isinstance(program, ExportedProgram | fx.GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or a GraphModule, not {type(program).__name__}; "
            "capture a model with trt_collectives.export"
        )
    module = queries.copy_module(_module_of(program) if isinstance(program, ExportedProgram) else program)
    if isinstance(program, fx.GraphModule) and hasattr(program, "range_constraints"):
        assumptions.note_in_module(module)
    # Of a graph from make_fx or symbolic_trace, nothing says which inputs it is meant for.
    requirements = InputRequirements(module, in_engine=False) if assumptions.is_noted(module) else None
    pipeline.run(WITHOUT_ENGINE, module, context)
    if requirements is not None:
        inputs, written = module.graph.find_nodes(op="placeholder"), queries.write_backs(module.graph)
        requirements.check_in(module.graph, [inputs.index(x) for x in map(queries.operand, written) if x in inputs])
    if isinstance(program, ExportedProgram):
        _keep_values_apart_from_state(module.graph)
    for copy in queries.write_backs(module.graph):
        # torch.distributed writes to a parameter behind autograd's back, and copy_ may not.
        if (target := queries.operand(copy)).op == "get_attr" and queries.attribute(target).requires_grad:
            copy.update_arg(0, Editor(copy).call(torch.ops.aten.detach.default, target))
    pipeline.recompile(module)
    shared_state.follow_model(module, shared_state.homes_of(module))
    return module


def _module_of(program: ExportedProgram) -> fx.GraphModule:
    stock_programs.refuse_lost_assignments(program)
    with temporarily(program.graph_module, "meta", dict(program.graph_module.meta)):
        assumptions.note_after_export(program)
        return functional(program).module()


def _keep_values_apart_from_state(graph: fx.Graph) -> None:
    """Export means all its writes to happen at once, and takes a returned value for the buffer that receives it."""
    copies = queries.write_backs(graph)
    written = set(map(queries.operand, copies))
    for copy in copies:
        value = new_value(copy)
        if queries.view_root(value) in written:
            copy.update_arg(1, value := Editor(copies[0], copy).call(torch.ops.aten.clone.default, value))
        if queries.operand(copy).op == "get_attr":
            graph.output_node().replace_input_with(copy, value)
