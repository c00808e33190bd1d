"""``explain``: each collective, where it will run, with which strategy, and why."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.engine import availability
from trt_collectives.lowering import lower_in
from trt_collectives.options import with_defaults
from trt_collectives.passes.context import Context, Outcome, Target
from trt_collectives.report.picture import draw
from trt_collectives.schedule import (
    NO_EPILOGUE_PASS,
    Schedule,
    ScheduledCollective,
    compiled_schedule,
    format_shape,
    graphs_in,
    read_schedule,
    schedule_of,
)

_PLACES = {"plugin": "plugin", "native": "native layer", "pytorch": "PyTorch"}


@dataclass(frozen=True)
class Report:
    """``str`` gives a table."""

    _schedule: Schedule
    _outcomes: Sequence[Outcome] = ()

    @property
    def collectives(self) -> Sequence[ScheduledCollective]:
        """In the order of issue, which is how messages number them."""
        return self._schedule.collectives

    def to_json(self) -> str:
        passes = [{"name": o.name, "changed": o.changed, "skipped": o.skipped} for o in self._outcomes]
        return json.dumps(self._schedule.to_plain() | {"passes": passes}, indent=2)

    def to_svg(self) -> str:
        """A picture of compute against communication. Its times are estimates."""
        return draw(self._schedule)

    def __str__(self) -> str:
        reasons: dict[str, int] = {}

        def noted(text: str, reason: str) -> str:
            return f"{text} ({reasons.setdefault(reason, len(reasons) + 1)})"

        rows = [["#", "source", "kind", "group", "dtype", "shape", "bytes", "runs in", "strategy"]]
        shows_epilogues = any(c.epilogue_reason != NO_EPILOGUE_PASS for c in self.collectives)
        rows[0] += ["epilogue"] if shows_epilogues else []
        for serial, c in enumerate(self.collectives):
            detail = (
                c.reduction if c.reduction != "none" else f"from {c.ranks[c.root]}" if c.kind == "broadcast" else ""
            )
            rows.append(
                [
                    str(serial),
                    _printable(Path(c.source).name),
                    f"{c.kind} {detail}".strip(),
                    format_shape(c.ranks),
                    ", ".join(dict.fromkeys(c.dtypes)),
                    _shapes(c),
                    "unbounded" if c.bytes is None else f"{c.bytes:,}",
                    noted(_PLACES[c.placement], c.placement_reason),
                    noted(c.strategy + (", overlapped" if c.overlapped else ""), c.strategy_reason),
                    *([noted(c.epilogue or "none", c.epilogue_reason)] if shows_epilogues else []),
                ]
            )
        sections = [
            [self._schedule.summary()],
            _aligned(rows) if self.collectives else [],
            [f"({number}) {reason}" for reason, number in reasons.items()],
            [str(outcome) for outcome in self._outcomes if outcome.changed or outcome.skipped],
        ]
        return "\n\n".join("\n".join(section) for section in sections if section)

    def __repr__(self) -> str:
        return f"<Report: {self._schedule.summary()}>"


def explain(program: ExportedProgram | fx.GraphModule, **options: Any) -> Report:
    """Says what ``compile`` would do with these options, or what it did for a compiled module.

    Nothing is communicated, so peers are taken to propose the same rewrites. A ``backend`` need not be installed.
    """
    chosen = with_defaults(options)
    module = graphs_in(program)[0]
    if (compiled := compiled_schedule(module)) is not None:
        return Report(compiled)

    emitter: str | None = chosen.backend
    if emitter == "auto":
        emitter = next((name for name in ("plugin", "native") if availability.obstacle_to(name) is None), None)
    highest_rank = max((max(group.ranks) for group in schedule_of(module).groups()), default=0)
    target = Target(
        emitter=emitter,
        world_size=dist.get_world_size() if dist.is_initialized() else highest_rank + 1,
        agree=(lambda _, proposals: proposals) if chosen.verify else None,
    )
    context = Context(chosen, target)
    return Report(read_schedule(lower_in(context, program), emitter), context.outcomes)


def _shapes(collective: ScheduledCollective) -> str:
    shapes = [format_shape(shape) for shape in collective.shapes]
    return " ".join(shapes) if len(shapes) <= 2 else f"{shapes[0]} and {len(shapes) - 1} more"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
