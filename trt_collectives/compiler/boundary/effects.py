"""Everything that a call does besides returning values, carried through Torch-TensorRT.

Its lowering deletes whatever no output needs. So the value behind each effect becomes an extra output of the engines,
after the model's own. Once they are built, the outer graph carries out the effects and returns only the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trt_collectives.compiler.boundary.positions import PositionCheck
from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import holds_collectives, is_site
from trt_collectives.graph.state import State, describe, is_in_place, new_value, state_written_by
from trt_collectives.integrations.torch.graphs import calling_convention
from trt_collectives.ops.cache import KEEP_STATE, REQUIRE
from trt_collectives.ops.ordering import FINISH
from trt_collectives.schedule import Schedule


class Effects:
    """The effects of one graph, in the order of their extra outputs: writes, the check of positions, the last token."""

    def __init__(self, *, has_outer_graph: bool) -> None:
        self._has_outer_graph = has_outer_graph
        self._writes: list[_Write] = []
        # The message for a position that is out of bounds.
        self._refusal: str | None = None
        self._manifest: str | None = None
        self._convention = fx.graph.CodeGen()

    def take_writes(self, graph: fx.Graph, check: PositionCheck | None) -> None:
        # Whatever interprets the graph meanwhile would try to pack its outputs into the model's return type.
        self._convention = calling_convention(graph)
        graph.set_codegen(fx.graph.CodeGen())
        inputs, returned = list(graph.find_nodes(op="placeholder")), queries.outputs(graph)
        for copy in queries.write_backs(graph):
            state = state_written_by(copy)
            # After ``self.h = h; return h``, export says that the buffer is returned, which the next call overwrites.
            places = [place for place, output in enumerate(returned) if output is copy and state.kind == "input"]
            self._writes.append(_Write(state, inputs.index(queries.operand(copy)), places))
            _add_output(graph, new_value(copy))
            editor.replace(copy, new_value(copy))
        taken = self._left_out()
        queries.set_outputs(graph, [each for place, each in enumerate(queries.outputs(graph)) if place not in taken])
        if check is not None:
            self._refusal = check.message
            _add_output(graph, check.holds)

    def keep_outputs_apart(self, graph: fx.Graph) -> None:
        """Lowering drops copies, and so may leave an output in memory that this call or the next one overwrites."""
        inputs, outputs = list(graph.find_nodes(op="placeholder")), queries.outputs(graph)
        written = {inputs[write.input_index] for write in self._writes}
        first = len(outputs) - len(self._writes) - bool(self._refusal)
        aliased = {place for place, write in enumerate(self._writes, first) if write.state.is_aliased}
        for place, output in enumerate(outputs):
            root = queries.view_root(output)
            if (root in written or is_in_place(root)) and place not in aliased:
                edit = Editor(graph.output_node(), output)
                outputs[place] = edit.call(torch.ops.aten._to_copy.default, output, dtype=value_of(output).dtype)
        queries.set_outputs(graph, outputs)

    def take_last_token(self, graph: fx.Graph, schedule: Schedule) -> None:
        """So that the collectives run, whether or not their results are used. Those on a single rank leave none."""
        for finish in graph.find_nodes(op="call_function", target=FINISH):
            self._manifest = schedule.to_manifest()
            _add_output(graph, queries.operand(finish))
            editor.erase(finish)

    def written_inputs(self) -> list[int]:
        return [write.input_index for write in self._writes]

    def describe(self, input_names: Sequence[str]) -> list[str]:
        """What each extra output holds."""
        meanings = [
            f"the new value of the input {input_names[write.input_index]}"
            + (", at that input's address" if write.state.is_aliased else "")
            for write in self._writes
        ]
        meanings += ["one bool that is false after a write out of bounds"] if self._refusal else []
        return meanings + (["one float that orders the collectives"] if self._manifest else [])

    def carry_out_in(self, outer: fx.Graph) -> None:
        outputs, end = queries.outputs(outer), Editor(outer.output_node())
        if self._manifest:
            end.add(FINISH, (outputs.pop(), self._manifest), {}, None)
        if self._refusal:
            end.add(REQUIRE, (outputs.pop(), self._refusal), {}, None)
        if self._writes:
            count = len(outputs) - len(self._writes)
            outputs = self._write(outer, outputs[:count], outputs[count:])
        queries.set_outputs(outer, outputs)
        outer.set_codegen(self._convention)

    def _left_out(self) -> dict[int, _Write]:
        """The model's outputs that are a cache itself, for which an engine would have to copy it."""
        aliased = [write for write in self._writes if write.state.is_aliased and self._has_outer_graph]
        return {place: write for write in aliased for place in write.returned_at}

    def _write(self, outer: fx.Graph, outputs: list[Any], values: Sequence[fx.Node]) -> list[Any]:
        """Returns the model's outputs, with each tensor that it both writes and returns in its place."""
        inputs, end = list(outer.find_nodes(op="placeholder")), Editor(outer.output_node())
        pairs = list(zip(self._writes, values, strict=True))
        aliased = {inputs[write.input_index]: value for write, value in pairs if write.state.is_aliased}
        description = describe(write.state for write in self._writes)
        end.add(KEEP_STATE, (list(aliased), list(aliased.values()), description), {}, None)
        for place, write in sorted(self._left_out().items()):
            outputs.insert(place, inputs[write.input_index])
        for write, value in pairs:
            if not write.state.is_aliased:
                target = inputs[write.input_index]
                copy = end.add(torch.ops.aten.copy_.default, (target, value), {}, target.meta.get("val"))
                for place in write.returned_at:
                    outputs[place] = copy
        return outputs


@dataclass(frozen=True)
class _Write:
    state: State
    # While engines are built, a buffer that is written is an input too.
    input_index: int
    # The model's outputs that are that very tensor.
    returned_at: Sequence[int]


def _add_output(graph: fx.Graph, value: fx.Node) -> None:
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
