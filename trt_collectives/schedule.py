"""A program's collectives as plain data: what ranks compare, what ``connect`` reads, and what ``explain`` shows."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.formats.versions import PROGRAM_FORMAT, require_readable
from trt_collectives.graph import cost, queries
from trt_collectives.graph.meta import EPILOGUE_REASON, IN_PYTORCH, PLACEMENT_REASON, STRATEGY_REASON
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import Site, is_site
from trt_collectives.graph.stock import is_stock_collective
from trt_collectives.ops.emitters import EMITTERS, NATIVE, Emitter
from trt_collectives.ops.groups import Group, Ranks, link_between
from trt_collectives.ops.kinds import DIRECT, EXCHANGE, Size
from trt_collectives.ops.ordering import FINISH, TOKEN
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context
from trt_collectives.passes.table import CANONICAL

PLACE_NAMES = {**{name: f"in {each.layer}s" for name, each in EMITTERS.items()}, IN_PYTORCH: "in PyTorch"}
NO_EPILOGUE_PASS = "the epilogue pass, which needs fused_all_reduce=True, did not run on it"
Stamps = tuple[tuple[Ranks, str], ...]
_TUPLES = ("ranks", "sends_to", "receives_from", "tags", "lines")


@dataclasses.dataclass(frozen=True)
class ScheduledMessage:
    """One send or receive of an exchange. Its dtype and shape are None if they were not recorded."""

    is_sent: bool
    peer: int
    link: Group
    tag: int
    dtype: str | None
    shape: Sequence[int | str] | None
    source: str

    @property
    def elements(self) -> int | None:
        return None if self.shape is None else static_product(self.shape)

    def __str__(self) -> str:
        tensor = "" if self.shape is None else f"({self.dtype}{format_shape(self.shape)})"
        return f"{f'send{tensor} to' if self.is_sent else f'recv{tensor} from'} rank {self.peer} at {self.source}"


@dataclasses.dataclass(frozen=True)
class ScheduledCollective:
    """One collective on one rank. A size that is not static is the text of its expression."""

    kind: str
    ranks: Ranks
    position: int
    reduction: str
    root: int
    # Of each input.
    dtypes: list[str]
    shapes: list[list[int | str]]
    send_splits: list[int | str]
    recv_splits: list[int | str]
    # The most that the inputs hold; None if that has no bound.
    bytes: int | None
    source: str
    # An emitter's name, or "pytorch".
    placement: str
    placement_reason: str
    strategy: str
    overlapped: bool
    strategy_reason: str
    slot: int
    staging_bytes: int
    # Estimates in seconds: its transfer, and the compute done by the time that it is issued and awaited.
    link_seconds: float
    issued_after: float
    awaited_after: float
    # What is fused behind the sum, such as "residual+rms_norm", or empty; and why that, or why nothing.
    # Manifests of format 1 lack these.
    epilogue: str = ""
    epilogue_reason: str = NO_EPILOGUE_PASS
    # As in ``Collective``, for an exchange.
    sends_to: Sequence[int] = ()
    receives_from: Sequence[int] = ()
    tags: Sequence[int] = ()
    lines: Sequence[str] = ()

    @property
    def is_exchange(self) -> bool:
        return self.kind == EXCHANGE.name

    @property
    def needs_window(self) -> bool:
        return self.strategy != DIRECT

    def messages(self) -> list[ScheduledMessage]:
        return [
            ScheduledMessage(
                index < len(self.sends_to),
                self.ranks[peer],
                link_between(self.ranks, self.position, peer),
                self.tags[index],
                self.dtypes[index] if self.dtypes else None,
                self.shapes[index] if self.shapes else None,
                self.lines[index],
            )
            for index, peer in enumerate([*self.sends_to, *self.receives_from])
        ]

    def counterparts(self) -> list[Group]:
        """With whom it must agree: its group, or for an exchange the link of each message."""
        return [message.link for message in self.messages()] if self.is_exchange else [self.group]

    @property
    def group(self) -> Group:
        return Group(self.ranks, self.position)

    def __str__(self) -> str:
        if self.is_exchange:
            return ", ".join(map(str, self.messages()))
        tensors = ", ".join(
            f"{dtype}{format_shape(shape)}" for dtype, shape in zip(self.dtypes, self.shapes, strict=True)
        )
        return f"{self.kind}({tensors}) at {self.source}"


@dataclasses.dataclass(frozen=True)
class Schedule:
    collectives: Sequence[ScheduledCollective]
    # An emitter's name; None for a program that PyTorch runs.
    emitter: str | None = None
    compute_seconds: float = 0.0
    # For each group, a name that its members agreed on while they compiled together, if they did. Format 1 has none.
    # After a refit, a plus sign and the name of that refit follow.
    stamps: Stamps = ()

    @staticmethod
    def in_sequence(parts: Sequence[Schedule]) -> Schedule:
        collectives: list[ScheduledCollective] = []
        computed = 0.0
        for part in parts:
            for c in part.collectives:
                issued, awaited = computed + c.issued_after, computed + c.awaited_after
                collectives.append(dataclasses.replace(c, issued_after=issued, awaited_after=awaited))
            computed += part.compute_seconds
        emitter = next((part.emitter for part in parts if part.collectives), parts[0].emitter)
        return Schedule(collectives, emitter, computed, tuple(stamp for part in parts for stamp in part.stamps))

    def as_compiled(self) -> Schedule:
        """Without the names of refits."""
        stamps = ((ranks, stamp.partition("+")[0]) for ranks, stamp in self.stamps)
        return dataclasses.replace(self, stamps=tuple((ranks, stamp) for ranks, stamp in stamps if stamp))

    def after_refit(self, name: str) -> Schedule:
        compiled = dict(self.as_compiled().stamps)
        stamps = tuple((group.ranks, f"{compiled.get(group.ranks, '')}+{name}") for group in self.groups())
        return dataclasses.replace(self, stamps=stamps)

    @property
    def refit(self) -> str:
        """The name of the latest one, or nothing."""
        return self.stamps[0][1].partition("+")[2] if self.stamps else ""

    @property
    def uses_core(self) -> bool:
        """Whether our communicator runs it, as it does for the eager ops."""
        return self.emitter is None or EMITTERS[self.emitter].uses_core

    @property
    def has_native_layers(self) -> bool:
        return any(collective.placement == NATIVE.name for collective in self.collectives)

    @property
    def needs_windows(self) -> bool:
        return any(collective.needs_window for collective in self.collectives)

    @property
    def needs_buffers(self) -> bool:
        return any(collective.slot >= 0 for collective in self.collectives)

    def groups(self) -> list[Group]:
        """Links included."""
        return list(dict.fromkeys(group for collective in self.collectives for group in collective.counterparts()))

    def whole_groups(self) -> set[Ranks]:
        """Those with a call that all members make."""
        return {collective.ranks for collective in self.collectives if not collective.is_exchange}

    def links(self) -> list[Group]:
        return list(dict.fromkeys(message.link for c in self.collectives for message in c.messages()))

    def summary(self) -> str:
        places = Counter(PLACE_NAMES[collective.placement] for collective in self.collectives)
        fast = Counter(collective.strategy for collective in self.collectives if collective.needs_window)
        fast.update("overlapped" for collective in self.collectives if collective.overlapped)
        fast.update("with an epilogue" for collective in self.collectives if collective.epilogue)
        counts = [f"{count} {what}" for what, count in (*places.items(), *fast.items())]
        return f"{len(self.collectives)} collective(s) on {len(self.groups())} group(s): {', '.join(counts) or 'none'}"

    def to_plain(self) -> dict[str, Any]:
        # Not vars(), which in an older pickle lacks the fields that were added since.
        names = [field.name for field in dataclasses.fields(ScheduledCollective)]
        collectives = [{name: getattr(collective, name) for name in names} for collective in self.collectives]
        return vars(self) | {"format": PROGRAM_FORMAT, "collectives": collectives}

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Schedule:
        require_readable("the program", plain["format"], PROGRAM_FORMAT)
        collectives = [
            ScheduledCollective(**(entry | {name: tuple(entry.get(name, ())) for name in _TUPLES}))
            for entry in plain["collectives"]
        ]
        stamps = tuple((tuple(ranks), stamp) for ranks, stamp in plain.get("stamps", ()))
        return Schedule(collectives, plain["emitter"], plain["compute_seconds"], stamps)

    def to_manifest(self) -> str:
        """Compressed, because it is an argument of an op that runs on every call."""
        return base64.b64encode(zlib.compress(json.dumps(self.to_plain()).encode())).decode()

    @staticmethod
    def from_manifest(manifest: str) -> Schedule:
        return Schedule.from_plain(json.loads(zlib.decompress(base64.b64decode(manifest))))


def static_product(sizes: Sequence[int | str]) -> int | None:
    static = [size for size in sizes if isinstance(size, int)]
    return math.prod(static) if len(static) == len(sizes) else None


def format_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def graphs_in(program: object) -> list[fx.GraphModule]:
    return list(named_graphs_in(program).values())


def named_graphs_in(program: object) -> dict[str, fx.GraphModule]:
    """The outermost graph modules of an exported, lowered or compiled program, or of a module that holds some."""
    if isinstance(program, ExportedProgram):
        return {"": program.graph_module}
    if isinstance(program, fx.GraphModule):
        return {"": program}
    found = dict(_outermost_graphs(program)) if isinstance(program, torch.nn.Module) else {}
    if not found:
        raise TypeError(
            f"expected the result of export, lower, torch_tensorrt.compile or load, not {type(program).__name__}"
        )
    return found


def compiled_schedule(module: fx.GraphModule) -> Schedule | None:
    """What the engines of a compiled module hold; None for any other module."""
    manifests = [queries.named_arguments(n)["manifest"] for n in queries.all_nodes(module) if n.target is FINISH]
    parts = [Schedule.from_manifest(manifest) for manifest in manifests if manifest]
    return Schedule.in_sequence(parts) if parts else None


def schedule_of(module: fx.GraphModule) -> Schedule:
    """For a module at any stage: captured, lowered or compiled."""
    if (schedule := compiled_schedule(module)) is not None:
        return schedule
    for token in module.graph.find_nodes(op="call_function", target=TOKEN):
        require_readable("the program", queries.named_arguments(token)["format"], PROGRAM_FORMAT)
    if any(map(is_stock_collective, queries.all_nodes(module))):
        module = queries.copy_module(module)
        pipeline.run(CANONICAL, module, Context())
    return read_schedule(module, None)


def read_schedule(module: fx.GraphModule, emitter: Emitter | None) -> Schedule:
    """From the opaque ops of a graph. The branches of control flow count one after the other."""
    collectives: list[ScheduledCollective] = []
    started: dict[int, int] = {}
    computed = 0.0
    for node in _in_program_order(module):
        computed += cost.compute_seconds(node)
        if not is_site(node):
            continue
        site = Site.of(node)
        if site.call.phase == "wait":
            index = started.pop(site.call.slot)
            collectives[index] = dataclasses.replace(collectives[index], awaited_after=computed)
        else:
            started[site.call.slot] = len(collectives)
            collectives.append(_describe(site, computed))
    return Schedule(collectives, None if emitter is None else emitter.name, computed)


def _outermost_graphs(module: torch.nn.Module) -> Iterator[tuple[str, fx.GraphModule]]:
    for name, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            yield name, child
        else:
            yield from ((f"{name}.{inner}", graph) for inner, graph in _outermost_graphs(child))


def _in_program_order(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        yield node
        for body in queries.called_graphs(node):
            yield from _in_program_order(body)


def _plain_size(size: Size) -> int | str:
    value = value_of(size)
    return value if isinstance(value, int) else str(size if value is None else value)


def _describe(site: Site, computed: float) -> ScheduledCollective:
    call, tensors, meta = site.call, site.tensors() or [], site.node.meta
    return ScheduledCollective(
        kind=call.kind.name,
        ranks=call.group.ranks,
        position=call.group.position,
        reduction=call.reduction,
        root=call.root,
        dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
        shapes=[list(map(_plain_size, tensor.shape)) for tensor in tensors],
        send_splits=list(map(_plain_size, call.send_splits)),
        recv_splits=list(map(_plain_size, call.recv_splits)),
        bytes=site.byte_bounds()[1],
        source=call.lines[0] if call.lines else queries.source_line(site.node),
        placement=site.placement,
        placement_reason=meta.get(PLACEMENT_REASON, "the program is not compiled"),
        strategy=call.strategy,
        overlapped=call.phase == "start",
        strategy_reason=meta.get(STRATEGY_REASON, "the default"),
        slot=call.slot,
        staging_bytes=call.staging_bytes,
        link_seconds=cost.link_seconds(site),
        issued_after=computed,
        awaited_after=computed,
        epilogue=call.epilogue.name,
        epilogue_reason=meta.get(EPILOGUE_REASON, "the program has it" if call.epilogue else NO_EPILOGUE_PASS),
        sends_to=tuple(call.sends_to),
        receives_from=tuple(call.receives_from),
        tags=tuple(call.tags),
        lines=tuple(call.lines),
    )
