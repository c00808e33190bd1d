"""Makes each buffer that a model writes to an input while its engines are built, as it would otherwise be a constant.

Its write is then an effect like that on any other input.
"""

import functools
from typing import Any

import torch
from torch import fx

from trt_collectives.capture import shared_state
from trt_collectives.capture.model_state import refusal_of_shared_memory
from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.meta import BUFFER
from trt_collectives.ops.input_checks import overlapping


def lift_buffers(module: fx.GraphModule, context: EngineContext) -> None:
    graph = module.graph
    targets = [node for node in map(queries.operand, queries.write_backs(graph)) if node.op == "get_attr"]
    tensors = {str(node.target): queries.attribute(node) for node in targets}
    context.buffers = list(tensors)
    _refuse_what_engines_cannot_write(graph, tensors)
    for name in context.buffers:
        reads = graph.find_nodes(op="get_attr", target=name)
        # The reads of buffers may come before the inputs.
        inputs = graph.find_nodes(op="placeholder")
        with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
            placeholder = graph.placeholder(f"buffer_{name.replace('.', '_')}")
        placeholder.target = placeholder.name
        placeholder.meta = reads[0].meta | {BUFFER: name}
        for read in reads:
            read.replace_all_uses_with(placeholder)
            graph.erase_node(read)
    context.finishers.append(functools.partial(_put_back, tensors, shared_state.homes_of(module)))


def _put_back(tensors: dict[str, torch.Tensor], homes: dict[str, Any], outer: OuterGraph) -> None:
    """They are the model's own tensors, which so receive the writes as they do in eager."""
    compiled, inputs, names = outer.module, outer.inputs, {}
    lifted = inputs[len(inputs) - len(tensors) :]
    for placeholder, (name, tensor) in zip(lifted, tensors.items(), strict=True):
        # Torch-TensorRT's exporter and refit take any child module for a part of the graph.
        attribute = name.replace(".", "_")
        while getattr(compiled, attribute, tensor) is not tensor:
            attribute += "_"
        compiled.register_buffer(attribute, tensor)
        names[name] = attribute
        with compiled.graph.inserting_after(inputs[-1]):
            read = compiled.graph.get_attr(attribute)
        read.meta["val"] = placeholder.meta["val"]
        placeholder.replace_all_uses_with(read)
    for placeholder in lifted:
        compiled.graph.erase_node(placeholder)
    shared_state.follow_model(compiled, homes, names)


def _refuse_what_engines_cannot_write(graph: fx.Graph, written: dict[str, torch.Tensor]) -> None:
    for name, tensor in written.items():
        if isinstance(tensor, torch.nn.Parameter):
            raise CaptureError(
                f"the model writes to its parameter {name}, which is a constant in an engine; do that once, "
                "before compiling"
            )
    used = {str(node.target): queries.attribute(node) for node in graph.nodes if node.op == "get_attr" and node.users}
    tensors = written | {name: value for name, value in used.items() if isinstance(value, torch.Tensor)}
    if pair := overlapping(list(tensors.values()), range(len(written))):
        raise refusal_of_shared_memory(*(list(tensors)[index] for index in pair))
