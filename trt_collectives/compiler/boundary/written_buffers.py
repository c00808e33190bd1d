"""Makes each buffer that a model writes to an input while its engines are built, as it would otherwise be a constant.

Its write is then an effect like that on any other input.
"""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.capture.model_state import refusal_of_shared_memory
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.meta import BUFFER
from trt_collectives.ops.input_checks import overlapping


class WrittenBuffers:
    def __init__(self, module: fx.GraphModule) -> None:
        graph = module.graph
        targets = [node for node in map(queries.operand, queries.write_backs(graph)) if node.op == "get_attr"]
        self._tensors = {str(node.target): queries.attribute(node) for node in targets}
        self.names = list(self._tensors)
        self._refuse_what_engines_cannot_write(graph)
        for name in self.names:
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

    def put_back_in(self, compiled: fx.GraphModule) -> None:
        """They are the model's own tensors, which so receive the writes as they do in eager."""
        graph = compiled.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        for placeholder, name in zip(inputs[len(inputs) - len(self.names) :], self.names, strict=True):
            # Torch-TensorRT's exporter and refit take any child module for a part of the graph.
            attribute = name.replace(".", "_")
            while getattr(compiled, attribute, self._tensors[name]) is not self._tensors[name]:
                attribute += "_"
            compiled.register_buffer(attribute, self._tensors[name])
            with graph.inserting_after(inputs[-1]):
                read = graph.get_attr(attribute)
            read.meta["val"] = placeholder.meta["val"]
            placeholder.replace_all_uses_with(read)
        for placeholder in inputs[len(inputs) - len(self.names) :]:
            graph.erase_node(placeholder)

    def _refuse_what_engines_cannot_write(self, graph: fx.Graph) -> None:
        for name, tensor in self._tensors.items():
            if isinstance(tensor, torch.nn.Parameter):
                raise CaptureError(
                    f"the model writes to its parameter {name}, which is a constant in an engine; do that once, "
                    "before compiling"
                )
        used = {
            str(node.target): queries.attribute(node) for node in graph.nodes if node.op == "get_attr" and node.users
        }
        tensors = self._tensors | {name: value for name, value in used.items() if isinstance(value, torch.Tensor)}
        if pair := overlapping(list(tensors.values()), range(len(self.names))):
            raise refusal_of_shared_memory(*(list(tensors)[index] for index in pair))
