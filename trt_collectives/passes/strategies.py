"""The ways in which the core can run a collective, other than as a plain NCCL call. Each needs a symmetric window.

A strategy says which collectives it takes, and what its slot must hold. A new one needs a class and its pass at the end
of this file, that pass's row in ``table.py`` with a switch in options.py, and a member of ``Strategy`` in
csrc/core/collective.h with its name, its check in ``Collective::validate``, its route in launcher.cpp and its
window's self-test in windows.cpp.
"""

import abc
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import fx

from trt_collectives.graph import cost
from trt_collectives.graph.meta import OVERLAPS, STRATEGY_REASON
from trt_collectives.graph.sites import Site, is_site, issued, waits_by_start
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.ops.groups import Ranks
from trt_collectives.ops.kinds import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, DIRECT, REDUCE_SCATTER, Kind
from trt_collectives.options import Options
from trt_collectives.passes.context import Context
from trt_collectives.passes.slots import MAX_IN_FLIGHT, aligned, padding_for, staged_bytes, why_not_staged


class Strategy(abc.ABC):
    # Programs and plugins store it.
    name: ClassVar[str]
    # For reports: what it uses, and why a collective takes it.
    title: ClassVar[str]
    benefit: ClassVar[str]
    # What the runtime must test before the first call: the fused kernel's mailboxes, or the kernel that sums pieces.
    has_mailboxes: ClassVar[bool] = False
    needs_sum_kernel: ClassVar[bool] = False

    @abc.abstractmethod
    def candidates(self, graph: fx.Graph, context: Context) -> dict[Site, str | None]:
        """The collectives that it is meant for, each with the reason why it cannot take it, if any."""

    @abc.abstractmethod
    def slot_bytes(self, site: Site, options: Options) -> int | None: ...

    def slot_key(self, earlier_uses: int) -> Hashable:
        """A group's collectives with the same key share a slot. All ranks must agree, wherever each one waits."""
        return self.name

    def unsupported_reason(self, group_size: int, nccl_version: tuple[int, ...]) -> str | None:
        """For a whole group. It is asked again at connection, where NCCL may be another."""
        return None

    def apply(self, module: fx.GraphModule, context: Context) -> None:
        """Switches each collective that its whole group proposes."""
        target, proposed = context.target, []
        for site, reason in self.candidates(module.graph, context).items():
            nccl_version = target.nccl_version or torch.cuda.nccl.version()
            reason = reason or self.unsupported_reason(site.call.group.size, nccl_version)
            reason = reason or (None if target.has_windows(site.call.group.ranks) else _NO_WINDOWS)
            self._note(site, f"no {self.title}: {reason or 'another rank does not propose it'}")
            if reason is None:
                proposed.append(site)
            else:
                context.skip(site.node, reason)
        for site in context.agreed(self.name, module.graph, proposed, lambda site: [site]):
            self._note(site, self.benefit)
            if site.call.strategy == DIRECT:
                # Any splits are even.
                site.update(strategy=self.name, send_splits=(), recv_splits=())
                context.changed(f"switched to the {self.title}")

    def _note(self, site: Site, reason: str) -> None:
        site.node.meta[STRATEGY_REASON] = reason


_NO_WINDOWS = "the group has no symmetric memory"


class Fused(Strategy):
    """Our own all-reduce kernel over peer memory, which also applies the epilogue.

    The core applies the size rule on each call: one-shot, two-shot, or NCCL above ``fused_all_reduce_max_bytes``. So
    with dynamic shapes one engine uses the kernel while decoding, and NCCL for a long prompt.
    """

    name, title = "fused", "fused kernel"
    benefit = "one launch sums it over peer memory, up to fused_all_reduce_max_bytes"
    has_mailboxes = True
    # As kMaxFusedRanks in csrc/kernels/all_reduce.h, and Packet in csrc/kernels/packet.h.
    _MAX_RANKS, _PACKET_BYTES = 8, 16

    def candidates(self, graph: fx.Graph, context: Context) -> dict[Site, str | None]:
        def reason(site: Site) -> str | None:
            too_large = "it exceeds fused_all_reduce_max_bytes" if self.is_too_large(site, context.options) else None
            return self.why_not_fusable(site) or why_not_staged(site, context) or too_large

        return {site: reason(site) for site in issued(graph) if site.call.kind is ALL_REDUCE}

    def unsupported_reason(self, group_size: int, nccl_version: tuple[int, ...]) -> str | None:
        return f"its group has more than {self._MAX_RANKS} ranks" if group_size > self._MAX_RANKS else None

    def slot_bytes(self, site: Site, options: Options) -> int:
        """Two buffers, each with room for a message's terms and its sums. Every rank gets a share of whole packets."""
        return 4 * aligned(options.fused_all_reduce_max_bytes, site.call.group.size * self._PACKET_BYTES)

    @staticmethod
    def why_not_fusable(site: Site) -> str | None:
        """Why a collective can have neither the kernel nor an epilogue, if so."""
        call, tensors = site.call, site.tensors()
        if call.kind is not ALL_REDUCE or call.reduction != "sum":
            return "it is not an all-reduce that sums"
        if call.phase != "whole":
            return "compute already hides it"
        if tensors is None:
            return "its shapes are not recorded"
        if len(tensors) > 1:
            return "it has several tensors; bucket_bytes=0 keeps independent all-reduces apart"
        return None if tensors[0].dtype in FLOATS else "it is not float32, float16 or bfloat16"

    @staticmethod
    def is_too_large(site: Site, options: Options) -> bool:
        """For the kernel, on every call."""
        return site.byte_bounds()[0] > options.fused_all_reduce_max_bytes


class Symmetric(Strategy):
    """Stages a small reduction through the window, where NCCL uses its low-latency kernels.

    A message that outgrows the slot at run time goes straight to NCCL.
    """

    name, title = "symmetric", "window"
    benefit = "it is small enough to be bound by latency"

    def candidates(self, graph: fx.Graph, context: Context) -> dict[Site, str | None]:
        return {
            site: why_not_staged(site, context) or self._reason(site, context.options)
            for site in issued(graph)
            if site.call.kind in (ALL_REDUCE, REDUCE_SCATTER) and site.call.strategy in (DIRECT, self.name)
        }

    def slot_bytes(self, site: Site, options: Options) -> int:
        """For the site's largest message, or for one of ``symmetric_max_bytes`` if that is smaller."""
        size, largest, limit = staged_bytes(site), site.byte_bounds()[1], options.symmetric_max_bytes
        if size is not None and largest is not None and largest <= limit:
            return size
        # The slot holds the inputs and then the results. A scatter's result is one rank's piece of its input.
        result = limit // site.call.group.size if site.call.kind.splits_input else limit
        return aligned(limit) + aligned(result) + padding_for(len(site.inputs))

    def takes_tensors(self, count: int) -> bool:
        return count == 1

    def _reason(self, site: Site, options: Options) -> str | None:
        if site.call.reduction != "sum" or any(tensor.dtype not in FLOATS for tensor in site.tensors() or ()):
            return "only sums of float32, float16 and bfloat16 have symmetric kernels"
        if not self.takes_tensors(len(site.inputs)):
            return "it has several tensors, and NCCL gives no symmetric kernels to grouped calls"
        if site.call.phase != "whole":
            return "compute already hides it"
        return "it exceeds symmetric_max_bytes" if site.byte_bounds()[0] > options.symmetric_max_bytes else None

    def _note(self, site: Site, reason: str) -> None:
        # An overlapped collective keeps the reason that it has.
        if site.call.phase == "whole":
            super()._note(site, reason)


@dataclass
class _Surroundings:
    """What goes on while a collective is in flight."""

    compute_seconds: float = 0.0
    groups: set[Ranks] = field(default_factory=set)


class CopyEngine(Strategy):
    """Moves large gathers, scatters and all-to-alls to the copy engines, which take no SMs from compute."""

    name, title = "copy_engine", "copy engines"
    benefit = "it is large, and leaves the SMs to compute"
    needs_sum_kernel = True
    kinds: tuple[Kind, ...] = (ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
    # The copy engines are slower than NCCL's kernels, which only pays if this much of the transfer is hidden.
    _MIN_HIDDEN_SHARE = 0.5

    def candidates(self, graph: fx.Graph, context: Context) -> dict[Site, str | None]:
        surroundings = self._survey(graph)
        return {
            site: why_not_staged(site, context) or self._reason(site, surroundings[site.node], context.options)
            for site in issued(graph)
            if site.call.kind in self.kinds
        }

    def unsupported_reason(self, group_size: int, nccl_version: tuple[int, ...]) -> str | None:
        # NVIDIA/nccl#2290.
        can_hang = group_size == 2 and nccl_version < (2, 31, 2)
        return "this NCCL can hang in a copy-engine collective of two ranks" if can_hang else None

    def slot_key(self, earlier_uses: int) -> Hashable:
        return self.name, earlier_uses % MAX_IN_FLIGHT

    def slot_bytes(self, site: Site, options: Options) -> int | None:
        # A reduce-scatter receives every peer's piece before it sums them.
        return staged_bytes(site, receives_all=site.call.kind.reduces)

    def _reason(self, site: Site, surroundings: _Surroundings, options: Options) -> str | None:
        call, dtypes = site.call, {tensor.dtype for tensor in site.tensors() or ()}
        if call.kind.reduces and (call.reduction not in ("sum", "avg") or not dtypes.issubset(FLOATS)):
            return "only sums and averages of float32, float16 and bfloat16 are supported"
        if not site.has_even_splits():
            return "its splits are uneven"
        if staged_bytes(site) is None:
            return "its size has no bound"
        if site.byte_bounds()[0] // (call.group.size if call.kind.splits_input else 1) < options.copy_engine_min_bytes:
            return "it can be smaller than copy_engine_min_bytes"
        needed = max(cost.NEGLIGIBLE_SECONDS, self._MIN_HIDDEN_SHARE * cost.link_seconds(site))
        if options.copy_engine_needs_overlap and surroundings.compute_seconds < needed:
            return "too little compute overlaps it"
        return "another group's collective is in flight" if surroundings.groups - {call.group.ranks} else None

    @staticmethod
    def _survey(graph: fx.Graph) -> dict[fx.Node, _Surroundings]:
        starts = {wait.node: start for start, wait in waits_by_start(graph).items()}
        surroundings: dict[fx.Node, _Surroundings] = {}
        in_flight: dict[fx.Node, Ranks] = {}
        for node in graph.nodes:
            if node in starts:
                del in_flight[starts[node]]
            elif is_site(node):
                call = Site.of(node).call
                surroundings[node] = _Surroundings(groups=set(in_flight.values()))
                for start in in_flight:
                    surroundings[start].groups.add(call.group.ranks)
                if call.phase == "start":
                    in_flight[node] = call.group.ranks
            elif node.meta.get(OVERLAPS):
                for start in in_flight:
                    surroundings[start].compute_seconds += cost.compute_seconds(node)
        return surroundings


STRATEGIES = {each.name: each for each in (Fused(), Symmetric(), CopyEngine())}
# The passes.
fused_kernel, symmetric, copy_engine = Fused().apply, Symmetric().apply, CopyEngine().apply
