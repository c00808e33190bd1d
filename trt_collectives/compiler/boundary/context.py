"""What the passes at an engine's boundary share.

Torch-TensorRT deletes whatever no output needs. So the value behind each *effect*, such as a write to a buffer, becomes
a further output with a name. Once the engines are built, the outer graph carries out the effects and returns the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.state import State
from trt_collectives.passes.context import Context
from trt_collectives.schedule import Schedule

if TYPE_CHECKING:
    from trt_collectives.compiler.boundary.check_inputs import InputRequirements
    from trt_collectives.compiler.modes import Mode


class Outputs:
    """The names of a graph's outputs, which hold through Torch-TensorRT's lowering and partitioning."""

    def __init__(self, graph: fx.Graph) -> None:
        self.of_model = [f"output {index}" for index in range(len(queries.outputs(graph)))]
        self.names = list(self.of_model)

    def get(self, graph: fx.Graph) -> dict[str, Any]:
        return dict(zip(self.names, queries.outputs(graph), strict=True))

    def set(self, graph: fx.Graph, values: Mapping[str, Any]) -> None:
        self.names = list(values)
        queries.set_outputs(graph, values.values())

    def add(self, graph: fx.Graph, name: str, value: fx.Node) -> None:
        """The name says what it holds, to whoever runs a bare engine. ``{0}`` stands for the first input's name."""
        self.set(graph, self.get(graph) | {name: value})


@dataclass(frozen=True)
class Write:
    state: State
    # While engines are built, a buffer that is written is an input too.
    input_index: int
    # The output with its new value, and those of the model that are that very tensor.
    output: str
    returned_as: list[str]


@dataclass
class OuterGraph:
    """The compiled module while it is finished. In the end it returns only the model's outputs."""

    module: fx.GraphModule
    outputs: Outputs

    def output(self, name: str) -> Any:
        return queries.outputs(self.module.graph)[self.outputs.names.index(name)]

    def set_outputs(self, values: Mapping[str, Any]) -> None:
        """Replaces or adds some."""
        self.outputs.set(self.module.graph, self.outputs.get(self.module.graph) | dict(values))

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def end(self) -> Editor:
        """Inserts behind all but the writes to state, with which a graph must end."""
        graph = self.module.graph
        return Editor(next(iter(queries.write_backs(graph)), graph.output_node()))


@dataclass(kw_only=True)
class EngineContext(Context):
    mode: Mode
    settings: Any
    stock_lowering: Callable[[fx.GraphModule], fx.GraphModule]
    outputs: Outputs
    # What is left for the outer graph. They run in reverse order.
    finishers: list[Callable[[OuterGraph], None]] = field(default_factory=list)
    # Set by the passes, and the schedule by the driver once it is final.
    buffers: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    requirements: InputRequirements = field(init=False)
    schedule: Schedule = field(init=False)
