"""What happens to a graph with collectives or state between Torch-TensorRT's capture and its finished module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.compiler import accuracy, bare_engine, edges
from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary import positions
from trt_collectives.compiler.boundary.effects import Effects, keeping_collectives
from trt_collectives.compiler.boundary.outputs import Returned, mark_outputs
from trt_collectives.compiler.boundary.requirements import InputRequirements
from trt_collectives.compiler.boundary.written_buffers import WrittenBuffers
from trt_collectives.converters import kv_cache
from trt_collectives.distributed import compile_call, verification
from trt_collectives.distributed.agreement import Agreement, LiveAgreement
from trt_collectives.distributed.attendance import has_peers
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.formats.refit_record import Record
from trt_collectives.graph import queries
from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.state import is_in_place
from trt_collectives.graph.stock import has_collectives, is_stock_collective
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.integrations.torch.graphs import recompile_now
from trt_collectives.options import Options
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Context, Target
from trt_collectives.passes.table import PASSES
from trt_collectives.runtime import connection, device, leases, native_communicator
from trt_collectives.runtime.core import nccl_version
from trt_collectives.runtime.engine_guard import EngineGuard
from trt_collectives.schedule import Schedule, read_schedule

logger = logging.getLogger("trt_collectives")

Lowering = Callable[[fx.GraphModule], fx.GraphModule]


class Compilation:
    """One graph on its way to engines.

    ``may_be_alone`` says that peers might not be compiling now, as when ``torch.compile`` recompiles for a new
    shape. Then nothing may wait for them or change what they observe.
    """

    def __init__(self, options: Options, emitter: str, settings: Any, *, may_be_alone: bool = False) -> None:
        if may_be_alone:
            observable = [each.name for each in PASSES if each.is_observable and each.is_optional]
            options = dataclasses.replace(options, verify=False, skip_passes=[*options.skip_passes, *observable])
        self._verifies = options.verify and has_peers()
        self._connects = options.connect and has_peers() and device.is_available() and not settings.dryrun
        self._options, self._emitter, self._settings, self._may_be_alone = options, emitter, settings, may_be_alone
        self._effects = Effects(has_outer_graph=not bare_engine.is_being_built.get())
        self._schedule = Schedule([])
        self._replayed: Record | None = None
        self._meeting: Rendezvous | None = None

    @staticmethod
    def replaying(settings: Any) -> Compilation:
        """Lowers as the compilation that made ``settings`` did, with no exchange. Refit needs the same graph again."""
        record = Record.stored_in(settings)
        replay = Compilation(dataclasses.replace(record.options, verify=False, connect=False), record.emitter, settings)
        replay._replayed = record
        return replay

    def lower(self, module: fx.GraphModule, stock_lowering: Lowering) -> fx.GraphModule:
        if communicates := has_collectives(module):
            trt_settings.adapt(self._settings)
        elif self._may_be_alone:
            # After a failed build, torch.compile runs the graph that it gave, which must still have its writes.
            module = queries.copy_module(module)
        context = Context(self._options, self._local_target())
        as_issued = self._make_canonical(module, context)
        self._meeting = self._meet(as_issued)

        with self._telling_peers_of_failure():
            agreement = self._agreement_on(as_issued)
            agreement.require_same(as_issued, self._options)
            if communicates:
                trt_settings.refuse_unsafe(self._settings)
            context.target = self._with_peers(context.target, agreement, as_issued)

            self._buffers = WrittenBuffers(module)
            self._requirements = InputRequirements(module, is_guarded=self._may_be_alone)
            pipeline.run(pipeline.of_stages("compat", "optimize"), module, context)
            upstream.CONVERTERS.get().set_compilation_settings(self._settings)
            self._take_writes(module.graph, context.target)
            self._returned = Returned(module.graph)
            module = keeping_collectives(module, stock_lowering)
            if not self._has_rules_of_format_1():
                self._effects.keep_outputs_apart(module.graph)
            pipeline.run(pipeline.of_stages("schedule"), module, context)

            self._schedule = read_schedule(module, self._emitter)
            _announce(self._schedule)
            agreement.require_same(self._schedule)
            self._schedule = agreement.stamped(self._schedule)

            self._returned.note_lowered(module)
            self._effects.take_last_token(module.graph, self._schedule)
            if self._settings.require_full_compilation and not self._may_be_alone:
                trt_settings.require_one_engine(self._settings, module, context.target.converts)
            pipeline.recompile(module)
        if self._replayed is None:
            Record(self._options, self._emitter, agreement.accepted).store_in(self._settings)
        elif not self._has_rules_of_format_1():
            kv_cache.forbid_stock_aliasing(module.graph)
        return module

    def build(self, stock_build: Callable[[], fx.GraphModule]) -> fx.GraphModule:
        call = compile_call.current()
        with contextlib.ExitStack() as stack:
            if self._meeting is not None:
                stack.enter_context(self._meeting)
            reservation = self._connect() if self._connects and self._schedule.collectives else None
            unclaimed = stack.enter_context(contextlib.ExitStack())
            if reservation is not None:
                unclaimed.callback(leases.end, reservation)
            if self._meeting is not None:
                # Builds differ in length, and the first call of a rank that went ahead would time out.
                stack.enter_context(self._meeting.long_work())
            with (
                accuracy.as_in_eager(),
                upstream.RANGES_OF_INPUTS.wrapped(self._requirements.exclude_empty_inputs),
                upstream.MARK_OUTPUTS.wrapped(functools.partial(mark_outputs, self._requirements)),
                # torch.compile builds under a fake mode, in which the converter of index_put cannot make its constants.
                unset_fake_temporarily(),
            ):
                compiled = self._finish(stock_build())
            if self._schedule.collectives:
                guard = EngineGuard.of(compiled, self._schedule)
                guard.connects_itself = self._connects
                if reservation is not None:
                    connection.install(guard, self._schedule, reservation)
                    unclaimed.pop_all()
            if call is not None:
                call.until_the_end.push(stack.pop_all())
        return compiled

    def build_bare(self, stock_build: Callable[..., Any], module: fx.GraphModule, **arguments: Any) -> Any:
        """One engine, for a program that connects by itself. ``arguments`` are those of ``stock_build``."""
        with self._meeting or contextlib.nullcontext():
            bare_engine.require_possible(module, self._settings, self._buffers.names)
            arguments["output_binding_names"] = bare_engine.announce_outputs(
                module.graph, self._effects, arguments["input_binding_names"], arguments["output_binding_names"]
            )
            marking = upstream.MARK_OUTPUTS.wrapped(functools.partial(mark_outputs, self._requirements))
            with accuracy.as_in_eager(), marking:
                return stock_build(module, **arguments)

    def _take_writes(self, graph: fx.Graph, target: Target) -> None:
        if self._has_rules_of_format_1():
            self._effects.take_writes(graph, None)
        else:
            kv_cache.copy_where_impossible(graph, target.converts, self._requirements)
            if any(map(is_in_place, graph.nodes)):
                trt_settings.keep_small_blocks(self._settings)
            self._effects.take_writes(graph, positions.check_positions(graph))

    def _has_rules_of_format_1(self) -> bool:
        return self._replayed is not None and self._replayed.format == 1

    def _finish(self, compiled: fx.GraphModule) -> fx.GraphModule:
        """Makes the outer graph do what the engines cannot."""
        self._returned.restore_in(compiled.graph)
        self._effects.carry_out_in(compiled.graph)
        self._requirements.check_in(compiled.graph, self._effects.written_inputs())
        self._buffers.put_back_in(compiled)
        recompile_now(compiled)
        upstream.disown_outputs(compiled)
        return compiled

    def _local_target(self) -> Target:
        support = upstream.operator_support(self._settings)
        has_rules_of_format_1 = self._has_rules_of_format_1()
        return Target(
            emitter=self._emitter,
            world_size=dist.get_world_size() if dist.is_initialized() else None,
            converts=lambda node: bool(support.is_node_supported({}, node)),
            nccl_version=nccl_version() if self._emitter == "plugin" else None,
            unbindable_dtypes=() if has_rules_of_format_1 else edges.unbindable_dtypes(self._settings),
            buckets_only_in_a_row=has_rules_of_format_1,
            windows_for_buckets=has_rules_of_format_1,
            flattens_sums=has_rules_of_format_1,
        )

    def _make_canonical(self, module: fx.GraphModule, context: Context) -> Schedule:
        pipeline.run(pipeline.of_stages("canonical"), module, context)
        if any(map(is_stock_collective, module.graph.nodes)):
            raise ValueError("in-place collectives cannot be compiled without the functionalize pass")
        return read_schedule(module, self._emitter)

    def _meet(self, as_issued: Schedule) -> Rendezvous | None:
        """One meeting lasts from lowering to the end of the build."""
        call = compile_call.current()
        meeting = None
        if as_issued.collectives and (self._verifies or self._connects):
            connection.forget_destroyed_world()
            # Peers connected these groups when they first met them, and may not come again.
            is_connected = functools.partial(connection.is_connected, needs_core=self._emitter == "plugin")
            present = [
                c for c in as_issued.collectives if c.is_exchange or not (self._may_be_alone and is_connected(c.ranks))
            ]
            meeting = verification.meet_for(
                Schedule(present), self._options.timeout, compile_call.PURPOSE if call is None else call.call
            )
        if call is not None:
            call.knows_its_groups = True
            call.until_the_end.enter_context(meeting or contextlib.nullcontext())
        return meeting

    @contextlib.contextmanager
    def _telling_peers_of_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._meeting is not None:
                self._meeting.close(error)
            raise

    def _agreement_on(self, as_issued: Schedule) -> Agreement:
        if self._verifies and self._meeting is not None:
            return LiveAgreement(self._meeting)
        return Agreement() if self._replayed is None else self._replayed.agreement(as_issued)

    def _with_peers(self, target: Target, agreement: Agreement, as_issued: Schedule) -> Target:
        target, options = dataclasses.replace(target, agree=agreement.agree), self._options
        wants_windows = self._emitter == "plugin" and (
            options.copy_engine or options.symmetric or options.fused_all_reduce
        )
        if agreement.meeting is None or not self._connects or not wants_windows:
            return target
        supported = connection.groups_with_windows(agreement.meeting, as_issued, options.timeout)
        return dataclasses.replace(target, has_windows=supported.__contains__)

    def _connect(self) -> int:
        assert self._meeting is not None
        reservation = connection.connect_to_compile(
            self._meeting, self._schedule, self._options.timeout, may_be_alone=self._may_be_alone
        )
        native_communicator.prepare(self._schedule)
        # So that no rank begins a long build when a peer has already failed.
        self._meeting.exchange("ready", {})
        return reservation


def _announce(schedule: Schedule) -> None:
    outside = [collective for collective in schedule.collectives if collective.placement == IN_PYTORCH]
    for (source, kind, reason), count in Counter((c.source, c.kind, c.placement_reason) for c in outside).items():
        logger.warning("%s at %s stays in PyTorch%s: %s", kind, source, f" {count} times" if count > 1 else "", reason)
    logger.info("%s", schedule.summary())
