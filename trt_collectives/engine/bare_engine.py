"""An engine with no module around it, as ``convert_exported_program_to_serialized_trt_engine`` builds.

Nothing carries out its effects, so the values behind them are outputs which the caller has to know of.
"""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from trt_collectives.engine import settings as trt_settings
from trt_collectives.engine import upstream, written_buffers
from trt_collectives.graph.stock import has_collectives

logger = logging.getLogger("trt_collectives")

ENTRY_POINT = "convert_exported_program_to_serialized_trt_engine"
is_being_built = contextvars.ContextVar("is_being_built", default=False)
# In a lowered module's meta: how many outputs the model has, and the buffers that it writes.
_BEFORE_LOWERING = "trt_collectives.before_lowering"


def convert(stock: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
    before = is_being_built.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        is_being_built.reset(before)


def lower(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, settings: Any) -> fx.GraphModule:
    if not has_collectives(module):
        return stock(module, settings)
    facts = _output_count(module), written_buffers.names_in(module)
    module = stock(module, settings)
    module.meta[_BEFORE_LOWERING] = facts
    return module


def build(
    stock: Callable[..., Any],
    module: fx.GraphModule,
    *,
    settings: Any,
    output_binding_names: Sequence[str] | None = None,
    **arguments: Any,
) -> Any:
    names = output_binding_names
    if _BEFORE_LOWERING in module.meta:
        own, buffers = module.meta[_BEFORE_LOWERING]
        if buffers:
            raise ValueError(
                f"{ENTRY_POINT} cannot carry out the model's writes to its buffers {buffers}; "
                "pass them as inputs, or use torch_tensorrt.compile"
            )
        support = upstream.operator_support(settings)
        if obstacle := trt_settings.obstacle_to_one_engine(module, lambda node: support.is_node_supported({}, node)):
            raise ValueError(f"{ENTRY_POINT} builds one engine, but {obstacle}")
        added = [f"output{index}" for index in range(own, _output_count(module))]
        if taken := set(added) & {*(names or ()), *(arguments.get("input_binding_names") or ())}:
            raise ValueError(f"the binding name {min(taken)} is needed for an output that collectives add; use another")
        names = None if names is None else [*names, *added]
        if added:
            logger.warning(
                "after the model's outputs, the engine has %s: the new value of each input that the model writes to, "
                "and then one float that orders the collectives. Bind them all",
                ", ".join(added),
            )
    return stock(module, settings=settings, output_binding_names=names, **arguments)


def _output_count(module: fx.GraphModule) -> int:
    [returned] = module.graph.output_node().args
    return len(returned) if isinstance(returned, Sequence) else 1
