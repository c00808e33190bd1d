"""What happens to a graph with collectives between Torch-TensorRT's capture and its finished module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.engine import settings as trt_settings
from trt_collectives.engine import upstream
from trt_collectives.engine.hidden_outputs import HiddenOutputs, keeping_collectives
from trt_collectives.errors import CollectiveError
from trt_collectives.graph.sites import IN_PYTORCH, PLACEMENT_REASON
from trt_collectives.ops.groups import Ranks, actual_ranks
from trt_collectives.options import Options, to_plain
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context, Proposals, Target
from trt_collectives.peers import verification
from trt_collectives.peers.rendezvous import Rendezvous
from trt_collectives.runtime import buffers, connection, device
from trt_collectives.runtime.core import nccl_version
from trt_collectives.runtime.error_check import check_of
from trt_collectives.schedule import Schedule, read_schedule

logger = logging.getLogger("trt_collectives")

Lowering = Callable[[fx.GraphModule], fx.GraphModule]
# An attribute of the settings, which Torch-TensorRT stores with each engine and hands to refit.
_RECORD = "trt_collectives_record"
# Raise it when the same options come to give another graph, and keep the old rules for older records.
RECORD_FORMAT = 2
# They decide which exchanges a rank takes part in.
_SHARED_OPTIONS = ("connect", "skip_passes", "merge_reductions", "copy_engine", "symmetric", "fused_all_reduce")


class Compilation:
    """One graph on its way to engines.

    ``may_be_alone`` says that peers might not be compiling now, as when ``torch.compile`` recompiles for a new
    shape. Then nothing may wait for them or change what they observe.
    """

    def __init__(self, options: Options, emitter: str, settings: Any, *, may_be_alone: bool = False) -> None:
        if may_be_alone:
            options = dataclasses.replace(
                options,
                verify=False,
                bucket_bytes=0,
                merge_reductions=False,
                overlap=options.overlap or options.copy_engine,
                copy_engine=False,
                symmetric=False,
                skip_passes=[*options.skip_passes, "fused_kernel"],
            )
        has_peers = dist.is_initialized() and dist.get_backend() != "fake"
        self._verifies = options.verify and has_peers
        self._connects = options.connect and has_peers and device.is_available() and not settings.dryrun
        self._options, self._emitter, self._settings, self._may_be_alone = options, emitter, settings, may_be_alone
        self._hidden = HiddenOutputs()
        self._schedule = Schedule([])
        # What the group agreed on, for each exchange of each pass; None where nothing was exchanged.
        self._agreed: dict[str, list[Any]] | None = None
        self._replayed_format: int | None = None

    @staticmethod
    def replaying(settings: Any) -> Compilation:
        """Lowers as the compilation that made ``settings`` did, with no exchange. Refit needs the same graph again."""
        if not hasattr(settings, _RECORD):
            raise ValueError("the new weights' program has collectives, but the engine was compiled without any")
        record = json.loads(getattr(settings, _RECORD))
        if (version := record.get("format", 1)) > RECORD_FORMAT:
            raise CollectiveError(
                f"the engine's refit record has format {version}, but this trt_collectives reads up to "
                f"{RECORD_FORMAT}; upgrade it"
            )
        options = Options(**(record["options"] | {"verify": False, "connect": False}))
        replay = Compilation(options, record["emitter"], settings)
        replay._agreed, replay._replayed_format = record["agreed"], version
        return replay

    def lower(self, module: fx.GraphModule, stock_lowering: Lowering) -> fx.GraphModule:
        settings = self._settings
        trt_settings.adapt(settings)
        context = Context(self._options, self._local_target())
        pipeline.run(pipeline.FUSE, module, context)
        if any(map(pipeline.is_stock_collective, module.graph.nodes)):
            raise ValueError("in-place collectives cannot be compiled without the functionalize pass")
        as_issued = read_schedule(module, self._emitter)

        with contextlib.ExitStack() as stack:
            meeting = None
            if self._verifies and as_issued.collectives:
                meeting = stack.enter_context(verification.meet_for(as_issued, self._options.timeout, "compile"))
                context.target = self._agree_with_peers(meeting, as_issued, context.target)
            elif self._agreed is not None:
                if self._replayed_format == 1:
                    self._agreed = _from_format_1(self._agreed, as_issued)
                context.target = dataclasses.replace(context.target, agree=self._recall)
            trt_settings.refuse_unsafe(settings)

            pipeline.run(pipeline.TIDY, module, context)
            self._hidden.hide_writes(module.graph)
            module = keeping_collectives(module, stock_lowering)
            upstream.CONVERTERS.get().set_compilation_settings(settings)
            pipeline.run(pipeline.SCHEDULE, module, context)
            self._schedule = read_schedule(module, self._emitter)
            self._announce()
            if meeting is not None:
                verification.compare(meeting, self._schedule)

        if self._schedule.collectives:
            self._hidden.hide_token(module.graph)
        if settings.require_full_compilation and not self._may_be_alone:
            self._require_one_engine(module, context.target)
        pipeline.recompile(module)
        if self._replayed_format is None:
            record = {"options": to_plain(self._options), "emitter": self._emitter, "agreed": self._agreed}
            setattr(settings, _RECORD, json.dumps(record | {"format": RECORD_FORMAT}))
        return module

    def build(self, stock_build: Callable[[], fx.GraphModule]) -> fx.GraphModule:
        # Before the build, whose length differs from rank to rank.
        reservation = self._connect() if self._connects and self._schedule.collectives else None
        compiled = stock_build()
        self._hidden.restore(compiled, self._schedule.to_manifest() if self._schedule.collectives else None)
        if reservation is not None:
            connection.install(compiled, reservation)
        elif self._emitter == "plugin":
            check_of(compiled)
        return compiled

    def _local_target(self) -> Target:
        settings = self._settings
        support = upstream.operator_support(settings)
        return Target(
            emitter=self._emitter,
            world_size=dist.get_world_size() if dist.is_initialized() else None,
            converts=lambda node: bool(support.is_node_supported({}, node)),
            nccl_version=nccl_version() if self._emitter == "plugin" else None,
            buckets_only_in_a_row=self._replayed_format == 1,
            windows_for_buckets=self._replayed_format == 1,
        )

    def _agree_with_peers(self, meeting: Rendezvous, as_issued: Schedule, target: Target) -> Target:
        plain = to_plain(self._options)
        shared = {f"the option {name}": plain[name] for name in _SHARED_OPTIONS}
        verification.compare(meeting, as_issued, shared | {"whether bucket_bytes is 0": plain["bucket_bytes"] == 0})

        self._agreed = {}
        target = dataclasses.replace(target, agree=functools.partial(self._exchange, meeting))
        wants_windows = self._options.copy_engine or self._options.symmetric or self._options.fused_all_reduce
        if self._connects and self._emitter == "plugin" and wants_windows:
            connection.open_groups(meeting, _assigned(as_issued), self._options.timeout)
            supported = buffers.probe_windows(meeting)
            target = dataclasses.replace(target, has_windows=lambda ranks: supported[actual_ranks(ranks)])
        return target

    def _exchange(self, meeting: Rendezvous, step: str, proposals: Proposals) -> Proposals:
        assert self._agreed is not None
        accepted = verification.agree(meeting, step, proposals)
        exchange = [[ranks, sorted(keys)] for ranks, keys in accepted.items()]
        self._agreed.setdefault(_pass_of(step), []).append(exchange)
        return accepted

    def _recall(self, step: str, proposals: Proposals) -> Proposals:
        assert self._agreed is not None
        exchanges = self._agreed.get(_pass_of(step))
        exchange = exchanges.pop(0) if exchanges else []
        if isinstance(exchange, Counter):
            # Format 1 tells only how many were accepted, which settles it if that is all or none.
            return {ranks: keys for ranks, keys in proposals.items() if exchange[ranks] >= len(keys)}
        return {tuple(ranks): set(map(tuple, keys)) for ranks, keys in exchange}

    def _connect(self) -> int | None:
        schedule, timeout = self._schedule, self._options.timeout
        if self._emitter == "native":
            connection.prepare_native(schedule)
            return None
        wanted = _assigned(schedule)
        if self._may_be_alone:
            # Peers connected these groups when they first met them, and will not come again.
            wanted = {ranks: actual for ranks, actual in wanted.items() if not connection.is_connected(ranks)}
        with Rendezvous(wanted.values(), timeout, "compile") as meeting:
            connection.open_groups(meeting, wanted, timeout)
            reservation = buffers.reserve(schedule, None if self._may_be_alone else meeting)
            meeting.exchange("ready", {})
        return reservation

    def _require_one_engine(self, module: fx.GraphModule, target: Target) -> None:
        outside = [node for node in module.graph.nodes if node.op == "call_function" and not target.converts(node)]
        if outside:
            # A collective takes its token with it, and is the better explanation.
            node = max(outside, key=lambda node: PLACEMENT_REASON in node.meta)
            reason = node.meta.get(PLACEMENT_REASON, "Torch-TensorRT has no converter for it")
            raise ValueError(f"require_full_compilation is set, but {node.target} stays in PyTorch: {reason}")
        # With it, Torch-TensorRT 2.15 returns a bare engine, with no outer graph to take the hidden outputs.
        self._settings.require_full_compilation = False

    def _announce(self) -> None:
        collectives = self._schedule.collectives
        outside = [collective for collective in collectives if collective.placement == IN_PYTORCH]
        for (source, kind, reason), count in Counter((c.source, c.kind, c.placement_reason) for c in outside).items():
            logger.warning(
                "%s at %s stays in PyTorch%s: %s", kind, source, f" {count} times" if count > 1 else "", reason
            )
        logger.info("%s", self._schedule.summary())


def _pass_of(step: str) -> str:
    """Without its position in the pipeline, which a new pass would shift."""
    return step.partition("-")[2]


def _from_format_1(agreed: dict[str, list[Any]], as_issued: Schedule) -> dict[str, list[Any]]:
    """It kept only each pass's last exchange, and so lost which scatter and gather pairs were merged.

    Their number is that of the calls which the rest of the record does not account for.
    """
    last = {_pass_of(step): exchange for step, exchange in agreed.items()}
    pairs = Counter(collective.ranks for collective in as_issued.collectives)
    for ranks, keys in [*last.get("merge_reductions", ()), *last.get("bucket", ())]:
        pairs[tuple(ranks)] -= sum(len(turns) - 1 for turns in keys)
    for ranks, keys in last["place"]:
        pairs[tuple(ranks)] -= max((turn + 1 for [turn] in keys), default=0)
    return {name: [pairs, exchange] if name == "merge_reductions" else [exchange] for name, exchange in last.items()}


def _assigned(schedule: Schedule) -> dict[Ranks, Ranks]:
    return {group.ranks: actual_ranks(group.ranks) for group in schedule.groups()}
