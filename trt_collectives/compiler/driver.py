"""Takes a graph with collectives or state from Torch-TensorRT's capture to its finished module."""

import contextlib
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.compiler import accuracy, bare_engine, modules
from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary.context import EngineContext, OuterGraph, Outputs
from trt_collectives.compiler.marking import mark_outputs
from trt_collectives.compiler.modes import Mode
from trt_collectives.distributed import verification
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.agreement import LiveAgreement, stamped_by
from trt_collectives.distributed.origins import Origin
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.graph import queries
from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.stock import has_collectives, is_stock_collective
from trt_collectives.integrations import device, patches
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.integrations.torch.graphs import calling_convention, recompile_now
from trt_collectives.passes import pipeline
from trt_collectives.passes.context import Target
from trt_collectives.passes.table import BEFORE_BUILD, CANONICAL, PASSES
from trt_collectives.runtime import connection
from trt_collectives.runtime.core import nccl_version
from trt_collectives.runtime.engine_guard import EngineGuard
from trt_collectives.schedule import Schedule, read_schedule

logger = logging.getLogger("trt_collectives")


class Compilation:
    """One graph on its way to engines: ``lower``, and then ``build`` or ``build_bare`` unless it is refitted."""

    def __init__(self, mode: Mode, settings: Any) -> None:
        self._mode, self._settings, self._plan = mode, settings, mode.plan(settings)
        options = self._plan.options
        self._verifies = options.verify and has_peers()
        self._connects = options.connect and has_peers() and device.is_available() and not settings.dryrun

    def lower(self, module: fx.GraphModule, stock: Callable[[fx.GraphModule], fx.GraphModule]) -> fx.GraphModule:
        mode, settings, plan = self._mode, self._settings, self._plan
        if communicates := has_collectives(module):
            trt_settings.adapt(settings)
        elif mode.is_guarded:
            # After a failed build, torch.compile runs the graph that it gave, which must still have its writes.
            module = queries.copy_module(module)
        outputs = Outputs(module.graph)
        context = self._context = EngineContext(
            plan.options, self._target(), mode=mode, settings=settings, stock_lowering=stock, outputs=outputs
        )
        pipeline.run([each for each in plan.passes if each in CANONICAL], module, context)
        if any(map(is_stock_collective, module.graph.nodes)):
            raise ValueError("in-place collectives cannot be compiled without the functionalize pass")

        as_issued = read_schedule(module, plan.emitter)
        self._meet(as_issued)
        is_live = self._verifies and bool(as_issued.collectives)
        agreement = LiveAgreement(self._rendezvous, self._ranks) if is_live else plan.agreement(as_issued)
        agreement.require_same(as_issued, plan.options)
        if communicates:
            trt_settings.refuse_unsafe(settings)
        context.target = dataclasses.replace(context.target, agree=agreement.agree)
        if is_live and self._connects and self._may_want_windows():
            supported = self._open(as_issued).buffers.groups_with_windows(self._rendezvous, as_issued.whole_groups())
            context.target = dataclasses.replace(context.target, has_windows=supported.__contains__)

        # Whatever interprets the graph meanwhile would try to pack its outputs into the model's return type.
        self._convention = calling_convention(module.graph)
        module.graph.set_codegen(fx.graph.CodeGen())
        module = pipeline.run([each for each in plan.passes if each not in CANONICAL + BEFORE_BUILD], module, context)
        schedule = read_schedule(module, plan.emitter)
        _announce(schedule)
        agreement.require_same(schedule)
        context.schedule = agreement.stamped(schedule)
        if settings.require_full_compilation and not mode.is_guarded:
            trt_settings.require_one_engine(module, context.target.converts)
        pipeline.recompile(module)
        if mode.builds:
            dataclasses.replace(plan, accepted=agreement.accepted).store_in(settings)
        else:
            self._run_last_passes(module)
        return module

    def build(self, module: fx.GraphModule, stock: Callable[[], fx.GraphModule]) -> fx.GraphModule:
        schedule, attachment = self._context.schedule, None
        with contextlib.ExitStack() as on_failure:
            if self._connects and schedule.collectives:
                current = self._open(schedule)
                if self._mode.is_collective:
                    # Ranks that connect have met, also if they did not verify.
                    schedule = self._context.schedule = stamped_by(self._rendezvous, self._ranks, schedule)
                attachment = current.attach(self._rendezvous, schedule)
                on_failure.callback(attachment.end)
            # Builds differ in length, and the first call of a rank that went ahead would time out.
            self._mode.call.enter_context(self._rendezvous.long_work())
            excluding_empty_inputs = patches.INPUT_RANGES.wrapped(self._context.requirements.exclude_empty_inputs)
            # torch.compile builds under a fake mode, in which the converter of index_put cannot make its constants.
            with self._building(module), excluding_empty_inputs, unset_fake_temporarily():
                compiled = self._finish(stock())
            on_failure.pop_all()
        guard = EngineGuard.of(compiled, schedule)
        if schedule.collectives:
            Origin.of(compiled).stamps_in_file = None
            guard.connects_itself, guard.attachment = self._connects, attachment
        modules.note_one_of_ours()
        return compiled

    def build_bare(self, module: fx.GraphModule, stock: Callable[..., Any], **arguments: Any) -> Any:
        bare_engine.require_possible(module, self._context)
        names = arguments["input_binding_names"], arguments["output_binding_names"]
        arguments["output_binding_names"] = bare_engine.announce_outputs(module.graph, self._context.outputs, *names)
        with self._building(module):
            return stock(module, **arguments)

    def _target(self) -> Target:
        upstream.CONVERTERS.get().set_compilation_settings(self._settings)
        support, emitter = upstream.operator_support(self._settings), self._plan.emitter
        # The engines of a causal LM or a pipeline have our own runner.
        in_runtime = self._mode.has_outer_graph and not patches.SERVING.is_entered_here()
        return Target(
            emitter=emitter,
            world_size=dist.get_world_size() if dist.is_initialized() else None,
            converts=lambda node: bool(support.is_node_supported({}, node)),
            nccl_version=nccl_version() if emitter.uses_core else None,
            unbindable_dtypes=trt_settings.unbindable_dtypes(self._settings, in_runtime=in_runtime),
            is_never_verified=self._plan.is_never_verified,
        )

    def _meet(self, as_issued: Schedule) -> None:
        """One rendezvous lasts from here to the end of the user's call."""
        present, current = Schedule([]), connection.current()
        if as_issued.collectives and (self._verifies or self._connects):
            current, present = connection.in_this_world(), as_issued
            if not self._mode.is_collective:
                # Peers connected these groups when they first met them, and may not come again.
                is_open = functools.partial(current.is_open, uses_core=as_issued.uses_core)
                present = Schedule([c for c in as_issued.collectives if c.is_exchange or not is_open(c.ranks)])
        self._ranks = current.ranks.of(present.groups())
        uses = verification.uses_of(present, self._ranks)
        rendezvous = Rendezvous(self._ranks.values(), self._plan.options.timeout, "compile", uses)
        self._rendezvous = self._mode.call.enter_context(rendezvous)
        self._mode.call.may_keep_anyone_waiting = False

    def _may_want_windows(self) -> bool:
        strategies = [each for each in PASSES.values() if each.path.startswith("passes.strategies.")]
        is_asked = any(getattr(self._plan.options, name) for each in strategies for name in each.switches)
        return is_asked and self._plan.emitter.uses_core

    def _open(self, schedule: Schedule) -> connection.Connection:
        current = connection.current()
        # Ranks that compile together are in step, whatever calls they refused before.
        current.refused_before.clear()
        current.open(self._rendezvous, schedule, self._ranks, uses_core=schedule.uses_core)
        return current

    def _run_last_passes(self, module: fx.GraphModule) -> None:
        pipeline.run([each for each in self._plan.passes if each in BEFORE_BUILD], module, self._context)

    @contextlib.contextmanager
    def _building(self, module: fx.GraphModule) -> Iterator[None]:
        self._run_last_passes(module)
        marking = patches.MARK_OUTPUTS.wrapped(functools.partial(mark_outputs, self._context))
        with accuracy.as_in_eager(in_fp32="use_fp32_acc" not in self._mode.given_settings), marking:
            yield

    def _finish(self, compiled: fx.GraphModule) -> fx.GraphModule:
        """Makes the outer graph do what the engines cannot."""
        outer = OuterGraph(compiled, self._context.outputs)
        for finish in reversed(self._context.finishers):
            finish(outer)
        queries.set_outputs(compiled.graph, map(outer.output, self._context.outputs.of_model))
        compiled.graph.set_codegen(self._convention)
        recompile_now(compiled)
        upstream.disown_outputs(compiled)
        return compiled


def _announce(schedule: Schedule) -> None:
    outside = [collective for collective in schedule.collectives if collective.placement == IN_PYTORCH]
    for (source, kind, reason), count in Counter((c.source, c.kind, c.placement_reason) for c in outside).items():
        logger.warning("%s at %s stays in PyTorch%s: %s", kind, source, f" {count} times" if count > 1 else "", reason)
    logger.info("%s", schedule.summary())
