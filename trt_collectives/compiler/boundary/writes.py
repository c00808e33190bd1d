"""Carries the model's writes to its inputs and buffers through Torch-TensorRT, which would drop them."""

import functools

import torch
from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph, Write
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.state import describe, is_in_place, new_value, state_written_by
from trt_collectives.ops.cache import KEEP_STATE


def return_writes(module: fx.GraphModule, context: EngineContext) -> None:
    """Each new value becomes an output, right after the model's own."""
    graph, outputs = module.graph, context.outputs
    inputs, returned = list(graph.find_nodes(op="placeholder")), outputs.get(graph)
    for copy in queries.write_backs(graph):
        state, index = state_written_by(copy), inputs.index(queries.operand(copy))
        name = f"the new value of the input {{{index}}}" + ", at that input's address" * state.is_aliased
        # After ``self.h = h; return h``, export says that the buffer is returned, which the next call overwrites.
        returned_as = [each for each, output in returned.items() if output is copy and state.kind == "input"]
        context.writes.append(Write(state, index, name, returned_as))
        outputs.add(graph, name, new_value(copy))
        editor.replace(copy, new_value(copy))
    values = outputs.get(graph)
    # To return a cache itself, an engine would have to copy it.
    aliased = [write for write in context.writes if write.state.is_aliased and context.mode.has_outer_graph]
    own = [name for name in outputs.of_model if not any(name in write.returned_as for write in aliased)]
    further = [name for name in values if name not in outputs.of_model]
    order = [*own, *(write.output for write in context.writes), *further]
    outputs.set(graph, {name: values[name] for name in order})
    if context.writes:
        context.finishers.append(functools.partial(_write, context.writes))


def keep_outputs_apart(module: fx.GraphModule, context: EngineContext) -> None:
    """Lowering drops copies, and so may leave an output in memory that this call or the next one overwrites."""
    graph = module.graph
    inputs, outputs = list(graph.find_nodes(op="placeholder")), context.outputs.get(graph)
    written = {inputs[write.input_index] for write in context.writes}
    aliased = {write.output for write in context.writes if write.state.is_aliased}
    for name, output in outputs.items():
        root = queries.view_root(output)
        if (root in written or is_in_place(root)) and name not in aliased:
            edit = Editor(graph.output_node(), output)
            outputs[name] = edit.call(torch.ops.aten._to_copy.default, output, dtype=value_of(output).dtype)
    context.outputs.set(graph, outputs)


def _write(writes: list[Write], outer: OuterGraph) -> None:
    inputs, end = outer.inputs, outer.end
    aliased = {inputs[write.input_index]: outer.output(write.output) for write in writes if write.state.is_aliased}
    end.add(KEEP_STATE, (list(aliased), list(aliased.values()), describe(write.state for write in writes)), {}, None)
    for write in writes:
        written = inputs[write.input_index]
        if not write.state.is_aliased:
            arguments = (written, outer.output(write.output))
            written = end.add(torch.ops.aten.copy_.default, arguments, {}, written.meta.get("val"))
        outer.set_outputs(dict.fromkeys(write.returned_as, written))
