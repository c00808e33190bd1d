"""``explain``: each collective, where it will run, with which strategy, and why; and how state is written."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.compiler import availability
from trt_collectives.compiler.lowering import lower_in
from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.state import State, state_of
from trt_collectives.ops.emitters import EMITTERS
from trt_collectives.ops.kinds import KINDS
from trt_collectives.options import Options, with_defaults
from trt_collectives.passes.context import Context, Outcome, Target
from trt_collectives.report import self_check
from trt_collectives.report.partition import Partition, partition_of
from trt_collectives.report.picture import draw
from trt_collectives.runtime.self_check import SelfTest
from trt_collectives.schedule import (
    NO_EPILOGUE_PASS,
    Schedule,
    ScheduledCollective,
    compiled_schedule,
    format_shape,
    graphs_in,
    named_graphs_in,
    read_schedule,
    schedule_of,
)

_PLACES = {**{name: each.layer for name, each in EMITTERS.items()}, IN_PYTORCH: "PyTorch"}


@dataclass(frozen=True)
class _Graph:
    """One of the graphs that a report covers."""

    # Its path in the module that holds it; empty if it is the whole program.
    name: str
    schedule: Schedule
    outcomes: Sequence[Outcome] = ()
    # None if the graph is not compiled.
    partition: Partition | None = None
    state: Sequence[State] = ()


@dataclass(frozen=True)
class Report:
    """``str`` gives a table for each graph."""

    _schedule: Schedule
    _outcomes: Sequence[Outcome] = ()
    # A pickle of format 1 has only the two above, which are for all graphs together.
    _graphs: Sequence[_Graph] = ()
    # One for each connected group with a fast path. Graphs with equal results share an entry.
    self_tests: Sequence[SelfTest] = ()
    # For a compiled causal LM: how its layers attend in decode, and what the kernel's self-test found.
    attention: Sequence[str] = ()
    # And how each kind of its quantized matmuls runs.
    matmuls: Sequence[str] = ()

    @property
    def collectives(self) -> Sequence[ScheduledCollective]:
        """Graph by graph, and within each in the order of issue, which is how messages number them."""
        return self._schedule.collectives

    @property
    def state(self) -> Sequence[State]:
        """The inputs and buffers that the program writes to, each either aliased by an engine or copied."""
        return [state for graph in self._graphs for state in graph.state]

    @property
    def engines(self) -> int | None:
        """How many TensorRT engines the module has; None if nothing in it is compiled."""
        partitions = self._partitions()
        return sum(partition.engines for partition in partitions) if partitions else None

    @property
    def in_pytorch(self) -> dict[str, int]:
        """How often each op, other than a collective, stayed outside the engines of what is compiled."""
        return dict(sum((Counter(partition.in_pytorch) for partition in self._partitions()), Counter()))

    def to_json(self) -> str:
        passes = [{"name": o.name, "changed": o.changed, "skipped": o.skipped} for o in self._outcomes]
        graphs = [{"name": graph.name, "collectives": len(graph.schedule.collectives)} for graph in self._graphs]
        more = {"passes": passes, "graphs": graphs, "engines": self.engines, "in_pytorch": self.in_pytorch}
        more |= {"self_tests": list(map(asdict, self.self_tests)), "attention": list(self.attention)}
        more |= {"matmuls": list(self.matmuls)}
        return json.dumps(self._schedule.to_plain() | more | {"state": list(map(vars, self.state))}, indent=2)

    def to_svg(self) -> str:
        """A picture of compute against communication. Its times are estimates."""
        return draw(self._schedule)

    def __str__(self) -> str:
        graphs = map(_describe, self._graphs or [_Graph("", self._schedule, self._outcomes)])
        sections = [*map(self_check.describe, self.self_tests), self.attention, self.matmuls]
        return "\n\n\n".join([*graphs, *filter(None, map("\n".join, sections))])

    def __repr__(self) -> str:
        return f"<Report: {self._schedule.summary()}>"

    def _partitions(self) -> list[Partition]:
        return [graph.partition for graph in self._graphs if graph.partition is not None]


def explain(program: ExportedProgram | torch.nn.Module, **options: Any) -> Report:
    """Says what ``compile`` would do with these options, or what it did, for each graph that the program holds.

    Nothing is communicated, so peers are taken to propose the same rewrites.

    Args:
        program: An exported, lowered or compiled program, or a module that holds some.
        options: Fields of ``Options``, on top of those of ``enable``. A ``backend`` need not be installed.
    """
    chosen = with_defaults(options)
    graphs = [
        _as_compiled(name, module) or _as_predicted(name, module if name else program, chosen)
        for name, module in named_graphs_in(program).items()
    ]
    outcomes = [outcome for graph in graphs for outcome in graph.outcomes]
    tests = dict.fromkeys(test for module in graphs_in(program) for test in self_check.self_tests_of(module))
    modules = list(program.modules()) if isinstance(program, torch.nn.Module) else []
    attention, matmuls = (
        [line for module in modules for line in getattr(module, method, list)()]
        for method in ("describe_attention", "describe_matmuls")
    )
    schedule = Schedule.in_sequence([graph.schedule for graph in graphs])
    return Report(schedule, outcomes, graphs, list(tests), attention, matmuls)


def _as_compiled(name: str, module: fx.GraphModule) -> _Graph | None:
    schedule, partition = compiled_schedule(module), partition_of(module)
    if schedule is None and partition.engines == 0:
        return None
    return _Graph(name, schedule or Schedule([]), partition=partition, state=state_of(module.graph))


def _as_predicted(name: str, program: Any, options: Options) -> _Graph:
    emitter = EMITTERS.get(options.backend) or availability.best_emitter()
    highest_rank = max((max(group.ranks) for group in schedule_of(graphs_in(program)[0]).groups()), default=0)
    target = Target(
        emitter=emitter,
        world_size=dist.get_world_size() if dist.is_initialized() else highest_rank + 1,
        agree=(lambda _, proposals: proposals) if options.verify else None,
    )
    context = Context(options, target)
    lowered = lower_in(context, program)
    return _Graph(name, read_schedule(lowered, emitter), context.outcomes, state=state_of(lowered.graph))


def _describe(graph: _Graph) -> str:
    collectives, reasons = graph.schedule.collectives, dict[str, int]()

    def noted(text: str, reason: str) -> str:
        return f"{text} ({reasons.setdefault(reason, len(reasons) + 1)})"

    shows_epilogues = any(c.epilogue_reason != NO_EPILOGUE_PASS for c in collectives)
    rows = [["#", "source", "kind", "group", "dtype", "shape", "bytes", "runs in", "strategy"]]
    rows[0] += ["epilogue"] if shows_epilogues else []
    for serial, c in enumerate(collectives):
        details = [c.reduction] if c.reduction != "none" else []
        if "root" in KINDS[c.kind].attributes:
            details.append(f"{'to' if KINDS[c.kind].reduces else 'from'} {c.ranks[c.root]}")
        for direction, peers in (("to", c.sends_to), ("from", c.receives_from)):
            if peers:
                details.append(f"{direction} {', '.join(str(c.ranks[peer]) for peer in dict.fromkeys(peers))}")
        rows.append(
            [
                str(serial),
                _printable(Path(c.source).name),
                " ".join([c.kind, *details]),
                format_shape(c.ranks),
                ", ".join(dict.fromkeys(c.dtypes)),
                _shapes(c),
                _bytes(c.bytes),
                noted(_PLACES[c.placement], c.placement_reason),
                noted(c.strategy + (", overlapped" if c.overlapped else ""), c.strategy_reason),
                *([noted(c.epilogue or "none", c.epilogue_reason)] if shows_epilogues else []),
            ]
        )
    written = [["writes to", "kind", "bytes", "how"]]
    for state in graph.state:
        how = noted("aliased" if state.is_aliased else "copied", state.reason)
        written.append([_printable(state.name), state.kind, _bytes(state.bytes), how])
    sections = [
        [(f"{_printable(graph.name)}: " if graph.name else "") + graph.schedule.summary()],
        _aligned(rows) if collectives else [],
        _aligned(written) if graph.state else [],
        [f"({number}) {reason}" for reason, number in reasons.items()],
        [str(outcome) for outcome in graph.outcomes if outcome.changed or outcome.skipped],
        [str(graph.partition or "The engines, and what else stays in PyTorch, are known once it is compiled.")],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _bytes(count: int | None) -> str:
    return "unbounded" if count is None else f"{count:,}"


def _shapes(collective: ScheduledCollective) -> str:
    shapes = [format_shape(shape) for shape in collective.shapes]
    return " ".join(shapes) if len(shapes) <= 2 else f"{shapes[0]} and {len(shapes) - 1} more"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
