"""The four ways in which Torch-TensorRT compiles a graph. Each call of one of its entry points has a ``Mode``."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch import fx

from trt_collectives import options
from trt_collectives.compiler import activation, keywords
from trt_collectives.compiler.exporting import has_our_ops
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.calls import OpenCall, open_call
from trt_collectives.formats.refit_record import Record
from trt_collectives.graph.state import writes_state
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import set_to
from trt_collectives.passes.table import PASSES


@dataclasses.dataclass
class Mode:
    """``compile``, which all ranks call together, and which gives a module around the engines."""

    # Whether all ranks are known to be in this call. If not, nothing may wait for them or change what they observe.
    is_collective: ClassVar[bool] = True
    # Whether the caller already checks all that the trace assumed of the inputs.
    is_guarded: ClassVar[bool] = False
    # Whether engines are built, and whether a graph around them then carries out the effects.
    builds: ClassVar[bool] = True
    has_outer_graph: ClassVar[bool] = True

    call: OpenCall
    # Those that the user gave. Torch-TensorRT's own object does not tell them from its defaults.
    given_settings: Mapping[str, Any]

    @classmethod
    @contextlib.contextmanager
    def entered(cls, given_settings: Mapping[str, Any]) -> Iterator[None]:
        """Applies the compiler's patches, with this mode as the current one."""
        chosen = options.with_defaults({})
        with (
            patches.COMPILE.entered(),
            patches.GRAPH_EDIT.entered(),
            open_call("compile", is_collective=cls.is_collective and (chosen.verify or chosen.connect)) as call,
            set_to(current, cls(call, given_settings)),
        ):
            yield

    def claims(self, module: fx.GraphModule, settings: Any) -> bool:
        """Whether the graph goes through our passes. Torch-TensorRT drops most writes to state."""
        return has_our_ops(module) or writes_state(module) or keywords.are_fixed_in(module)

    def lifts_buffers(self, module: fx.GraphModule, settings: Any) -> bool:
        return self.claims(module, settings)

    def plan(self, settings: Any) -> Record:
        chosen = options.with_defaults({"connect": False} if activation.is_offline() else {})
        # A module that compile leaves unconnected is verified by connect. A bare engine holds all its collectives.
        unverified = not self.is_collective or (self.has_outer_graph and chosen.connect and not chosen.verify)
        passes = list(PASSES.values())
        return Record(chosen, activation.emitter(), passes, is_never_verified=unverified and has_peers())


class TorchCompile(Mode):
    """The backend of ``torch.compile``, where one rank may recompile alone for a new shape."""

    is_collective, is_guarded = False, True

    def plan(self, settings: Any) -> Record:
        plan = super().plan(settings)
        observable = [each.name for each in plan.passes if each.is_observable and each.is_optional]
        alone = dataclasses.replace(plan.options, verify=False, skip_passes=[*plan.options.skip_passes, *observable])
        return dataclasses.replace(plan, options=alone)


class Refit(Mode):
    """Lowers as the compilation that made the engine did, to find the same constants again."""

    is_collective, builds = False, False

    def claims(self, module: fx.GraphModule, settings: Any) -> bool:
        return has_our_ops(module) or Record.is_stored_in(settings)

    def plan(self, settings: Any) -> Record:
        record = Record.stored_in(settings)
        return dataclasses.replace(record, options=dataclasses.replace(record.options, verify=False, connect=False))


class BareEngine(Mode):
    """One engine with no module around it, for a program that connects by itself."""

    has_outer_graph = False

    def lifts_buffers(self, module: fx.GraphModule, settings: Any) -> bool:
        # Otherwise the caller has asked for Torch-TensorRT's own step, which refuses what it cannot alias.
        return has_our_ops(module)


current = contextvars.ContextVar[Mode]("mode")
