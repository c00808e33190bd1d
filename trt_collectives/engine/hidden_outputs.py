"""Carries effects through Torch-TensorRT, whose lowering deletes whatever no output needs.

Writes to the caller's tensors and the last token become extra outputs of the engines. Afterwards
the outer graph performs the writes, and returns only what the model returns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from trt_collectives import torch_internals
from trt_collectives.errors import CaptureError
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import holds_collectives, is_site
from trt_collectives.ops.ordering import CHECK_SIZES, FINISH


@dataclass
class HiddenOutputs:
    """The extra outputs are a new value for each written input, and then the token."""

    written_inputs: list[int] = field(default_factory=list)
    # Outputs that are a written input itself, and which one.
    returned_inputs: dict[int, int] = field(default_factory=dict)
    convention: fx.graph.CodeGen = field(default_factory=fx.graph.CodeGen)

    def hide_writes(self, graph: fx.Graph) -> None:
        # Whatever interprets the graph meanwhile would try to pack its outputs into the model's return type.
        self.convention = torch_internals.calling_convention(graph)
        graph.set_codegen(fx.graph.CodeGen())
        inputs = list(graph.find_nodes(op="placeholder"))
        for copy in queries.write_backs(graph):
            target, value = copy.args[:2]
            if target in inputs:
                assert isinstance(value, fx.Node)
                self.written_inputs.append(inputs.index(target))
                outputs = _outputs(graph)
                self.returned_inputs |= {i: self.written_inputs[-1] for i, x in enumerate(outputs) if x is copy}
                _set_outputs(graph, [*outputs, value])
                editor.replace(copy, value)
            elif isinstance(queries.attribute(queries.operand(copy)), torch.nn.Parameter):
                raise CaptureError(
                    f"the model writes to its parameter {queries.operand(copy).target}, which is a constant in an "
                    "engine; do that once, before compiling"
                )

    def hide_token(self, graph: fx.Graph) -> None:
        [finish] = graph.find_nodes(op="call_function", target=FINISH)
        _set_outputs(graph, [*_outputs(graph), finish.args[0]])
        editor.erase(finish)

    def restore(self, compiled: fx.GraphModule, manifest: str | None) -> None:
        """Without a manifest there is no token: every collective was on a single rank."""
        graph = compiled.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        outputs, edit = _outputs(graph), Editor(graph.output_node())
        if manifest is not None:
            edit.add(FINISH, (outputs.pop(), manifest), {}, None)
        visible = len(outputs) - len(self.written_inputs)
        written = {
            index: edit.add(torch.ops.aten.copy_.default, (inputs[index], value), {}, inputs[index].meta.get("val"))
            for index, value in zip(self.written_inputs, outputs[visible:], strict=True)
        }
        aliases = {position: written[index] for position, index in self.returned_inputs.items()}
        _set_outputs(graph, [aliases.get(position, x) for position, x in enumerate(outputs[:visible])])
        _check_sizes(inputs)
        graph.set_codegen(self.convention)
        compiled.recompile()


def keeping_collectives(module: fx.GraphModule, rewrite: Callable[[fx.GraphModule], fx.GraphModule]) -> fx.GraphModule:
    """Applies a rewrite while a result of each collective is an output."""
    graph = module.graph
    holders = [node for node in graph.nodes if is_site(node) or holds_collectives(node)]
    count = len(_outputs(graph))
    _set_outputs(graph, [*_outputs(graph), *(editor.output(node, 0) for node in holders)])
    module = rewrite(module)
    outputs = _outputs(module.graph)
    _set_outputs(module.graph, outputs[:count])
    queries.erase_if_unused(outputs[count:])
    return module


def _outputs(graph: fx.Graph) -> list[Any]:
    [returned] = graph.output_node().args
    return list(returned) if isinstance(returned, Sequence) else [returned]


def _set_outputs(graph: fx.Graph, outputs: Sequence[Any]) -> None:
    graph.output_node().args = (tuple(outputs),)


def _check_sizes(inputs: list[fx.Node]) -> None:
    """Torch-TensorRT's Python runtime ignores TensorRT's refusal of a shape, and returns unwritten outputs."""
    shapes = {node: tensor.shape for node in inputs if (tensor := tensor_of(node)) is not None}
    dynamic = {node: shape for node, shape in shapes.items() if not all(isinstance(size, int) for size in shape)}
    uppers = [torch_internals.size_bounds(size)[1] for shape in dynamic.values() for size in shape]
    if dynamic:
        largest = [-1 if upper is None else upper for upper in uppers]
        Editor(inputs[-1].next, inputs[-1]).add(CHECK_SIZES, (list(dynamic), largest), {}, None)
