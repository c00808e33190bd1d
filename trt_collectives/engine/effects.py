"""Everything that a call does besides returning values, carried through Torch-TensorRT.

Its lowering deletes whatever no output needs. So the value behind each effect becomes an extra output of the engines,
after the model's own. Once they are built, the outer graph carries out the effects and returns only the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from trt_collectives import torch_internals
from trt_collectives.errors import CaptureError
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.sites import holds_collectives, is_site
from trt_collectives.ops.ordering import FINISH
from trt_collectives.schedule import Schedule


class Effect(Protocol):
    def carry_out(self, value: fx.Node, graph: fx.Graph, outputs: list[Any]) -> None:
        """Adds nodes at the end of the outer graph, and may replace some of the model's outputs."""


@dataclass(frozen=True)
class CopyIntoInput:
    """The model writes to one of the caller's tensors."""

    input_index: int
    # The model's outputs that are that very tensor.
    returned_at: Sequence[int]

    def carry_out(self, value: fx.Node, graph: fx.Graph, outputs: list[Any]) -> None:
        target = list(graph.find_nodes(op="placeholder"))[self.input_index]
        written = Editor(graph.output_node()).add(
            torch.ops.aten.copy_.default, (target, value), {}, target.meta.get("val")
        )
        for position in self.returned_at:
            outputs[position] = written


@dataclass(frozen=True)
class FinishCollectives:
    """The collectives run, whether or not their results are used. The value is the last token."""

    manifest: str

    def carry_out(self, value: fx.Node, graph: fx.Graph, outputs: list[Any]) -> None:
        Editor(graph.output_node()).add(FINISH, (value, self.manifest), {}, None)


class Effects:
    """The effects of one graph, in the order of their extra outputs."""

    def __init__(self) -> None:
        self._effects: list[Effect] = []
        self._convention = fx.graph.CodeGen()

    def take_writes(self, graph: fx.Graph) -> None:
        # Whatever interprets the graph meanwhile would try to pack its outputs into the model's return type.
        self._convention = torch_internals.calling_convention(graph)
        graph.set_codegen(fx.graph.CodeGen())
        inputs, returned = list(graph.find_nodes(op="placeholder")), queries.outputs(graph)
        for copy in queries.write_backs(graph):
            target, value = copy.args[:2]
            if target in inputs:
                assert isinstance(value, fx.Node)
                positions = [position for position, output in enumerate(returned) if output is copy]
                self._add(graph, CopyIntoInput(inputs.index(target), positions), value)
                editor.replace(copy, value)
            elif isinstance(queries.attribute(queries.operand(copy)), torch.nn.Parameter):
                raise CaptureError(
                    f"the model writes to its parameter {queries.operand(copy).target}, which is a constant in an "
                    "engine; do that once, before compiling"
                )

    def written_inputs(self) -> list[int]:
        return [effect.input_index for effect in self._effects if isinstance(effect, CopyIntoInput)]

    def describe(self, input_names: Sequence[str]) -> list[str]:
        """What each extra output holds."""
        writes = [f"the new value of the input {input_names[index]}" for index in self.written_inputs()]
        return writes + ["one float that orders the collectives"] * (len(self._effects) - len(writes))

    def take_last_token(self, graph: fx.Graph, schedule: Schedule) -> None:
        """There is none if every collective was on a single rank."""
        for finish in graph.find_nodes(op="call_function", target=FINISH):
            self._add(graph, FinishCollectives(schedule.to_manifest()), queries.operand(finish))
            editor.erase(finish)

    def carry_out_in(self, outer: fx.Graph) -> None:
        everything = queries.outputs(outer)
        count = len(everything) - len(self._effects)
        outputs = everything[:count]
        pending = zip(self._effects, everything[count:], strict=True)
        # A functional graph ends with its writes.
        for effect, value in sorted(pending, key=lambda pair: isinstance(pair[0], CopyIntoInput)):
            effect.carry_out(value, outer, outputs)
        queries.set_outputs(outer, outputs)
        outer.set_codegen(self._convention)

    def _add(self, graph: fx.Graph, effect: Effect, value: fx.Node) -> None:
        self._effects.append(effect)
        queries.set_outputs(graph, [*queries.outputs(graph), value])


def keeping_collectives(module: fx.GraphModule, rewrite: Callable[[fx.GraphModule], fx.GraphModule]) -> fx.GraphModule:
    """Applies a rewrite while a result of each collective is an output."""
    graph = module.graph
    holders = [node for node in graph.nodes if is_site(node) or holds_collectives(node)]
    count = len(queries.outputs(graph))
    queries.set_outputs(graph, [*queries.outputs(graph), *(editor.output(node, 0) for node in holders)])
    module = rewrite(module)
    outputs = queries.outputs(module.graph)
    queries.set_outputs(module.graph, outputs[:count])
    queries.erase_if_unused(outputs[count:])
    return module
