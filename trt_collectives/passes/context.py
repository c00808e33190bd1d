"""What a pass may know besides its graph, and where it says what it did."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives.graph.sites import Site, turns
from trt_collectives.ops.emitters import Emitter
from trt_collectives.ops.groups import Ranks
from trt_collectives.options import Options

logger = logging.getLogger("trt_collectives.passes")

# A proposal names the collectives that it changes by their turns in their group.
Proposals = Mapping[Ranks, set[tuple[int, ...]]]
# Given the subject of an agreement and this rank's proposals, returns those that all members made.
Agree = Callable[[str, Proposals], Proposals]
Candidate = TypeVar("Candidate")


@dataclass(frozen=True)
class Target:
    """Where the graph will run. The defaults describe plain PyTorch, with no peer to ask."""

    # None for PyTorch.
    emitter: Emitter | None = None
    world_size: int | None = None
    # Whether Torch-TensorRT will put a node into an engine.
    converts: Callable[[fx.Node], bool] = lambda _: True
    # None for torch's own NCCL.
    nccl_version: tuple[int, ...] | None = None
    has_windows: Callable[[Ranks], bool] = lambda _: True
    # What the runtime cannot take or give as an engine's input or output.
    unbindable_dtypes: tuple[torch.dtype, ...] = ()
    agree: Agree | None = None
    # Whether the program will run without its placements ever being compared with its peers'.
    is_never_verified: bool = False


@dataclass
class Outcome:
    """How often one pass did each thing, and how often it declined for each reason."""

    name: str
    changed: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        parts = [f"{count} {what}" for what, count in self.changed.items()]
        parts += [f"{count} skipped ({reason})" for reason, count in self.skipped.items()]
        return f"{self.name}: {'; '.join(parts) or 'nothing to do'}"


@dataclass
class Context:
    options: Options = field(default_factory=Options)
    target: Target = field(default_factory=Target)
    outcomes: list[Outcome] = field(default_factory=list)
    _dump_folder: Path | None = field(default=None, init=False)

    def begin(self, name: str) -> None:
        self.outcomes.append(Outcome(name))

    def dump(self, module: fx.GraphModule, moment: str) -> None:
        """Writes the graph as it is before or after the current pass, if the options ask for that."""
        if self.options.dump_dir is not None:
            self._dump_folder = self._dump_folder or _new_dump_folder(Path(self.options.dump_dir).expanduser())
            file = self._dump_folder / f"{len(self.outcomes):02}-{self.outcomes[-1].name}-{moment}.txt"
            file.write_text(module.print_readable(print_output=False, include_stride=True), encoding="utf-8")

    def changed(self, what: str) -> None:
        self.outcomes[-1].changed[what] += 1

    def skip(self, node: fx.Node, reason: str) -> None:
        self.outcomes[-1].skipped[reason] += 1
        logger.debug("%s skips %s: %s", self.outcomes[-1].name, node.name, reason)

    def agreed(
        self,
        subject: str,
        graph: fx.Graph,
        candidates: Sequence[Candidate],
        members: Callable[[Candidate], Sequence[Site]],
    ) -> list[Candidate]:
        """The candidates that every rank of their group proposes.

        Peers wait for each call, so a pass must make it whatever its own graph looks like. ``subject`` names what is
        proposed. Refit records store it, so it is unique and never changes.
        """
        if self.target.agree is None:
            return list(candidates)
        turn = turns(graph)
        keys = [
            (members(candidate)[0].call.group.ranks, tuple(turn[site.node] for site in members(candidate)))
            for candidate in candidates
        ]
        proposals: dict[Ranks, set[tuple[int, ...]]] = {}
        for ranks, key in keys:
            proposals.setdefault(ranks, set()).add(key)
        accepted = self.target.agree(subject, proposals)
        kept = []
        for candidate, (ranks, key) in zip(candidates, keys, strict=True):
            if key in accepted.get(ranks, ()):
                kept.append(candidate)
            else:
                self.skip(members(candidate)[0].node, "another rank does not propose it")
        return kept


def _new_dump_folder(root: Path) -> Path:
    """A folder for each rank and each lowering, so that no dump replaces another."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    folder = next(path for number in itertools.count() if not (path := root / f"rank{rank}-{number}").exists())
    folder.mkdir(parents=True)
    return folder
