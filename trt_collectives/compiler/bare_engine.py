"""An engine with no module around it, as ``convert_exported_program_to_serialized_trt_engine`` builds.

Nothing carries out its effects, so the values behind them are outputs which the caller has to know of.
"""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from trt_collectives.compiler import accuracy
from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary.effects import Effects
from trt_collectives.graph import queries
from trt_collectives.integrations import torch_tensorrt as upstream

logger = logging.getLogger("trt_collectives")

_ENTRY_POINT = "convert_exported_program_to_serialized_trt_engine"
is_being_built = contextvars.ContextVar("is_being_built", default=False)


def convert(stock: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
    before = is_being_built.set(True)
    try:
        with accuracy.noting_choices(kwargs):
            return stock(*args, **kwargs)
    finally:
        is_being_built.reset(before)


def require_possible(module: fx.GraphModule, settings: Any, written_buffers: Sequence[str]) -> None:
    if written_buffers:
        raise ValueError(
            f"{_ENTRY_POINT} cannot carry out the model's writes to its buffers {written_buffers}; "
            "pass them as inputs, or use torch_tensorrt.compile"
        )
    support = upstream.operator_support(settings)
    if obstacle := trt_settings.obstacle_to_one_engine(module, lambda node: support.is_node_supported({}, node)):
        raise ValueError(f"{_ENTRY_POINT} builds one engine, but {obstacle}")


def announce_outputs(
    graph: fx.Graph, effects: Effects, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> list[str] | None:
    """Returns the names that the caller gave to the model's outputs, if any, and then those of the others."""
    inputs = input_names or [node.name for node in graph.find_nodes(op="placeholder")]
    meanings = effects.describe(inputs)
    own = len(queries.outputs(graph)) - len(meanings)
    # As Torch-TensorRT names any output by default.
    added = {f"output{index}": meaning for index, meaning in enumerate(meanings, own)}
    if output_names is not None and len(output_names) != own:
        raise ValueError("an engine has no output for a constant such as None; return only tensors")
    if taken := added.keys() & {*inputs, *(output_names or ())}:
        raise ValueError(f"the binding name {min(taken)} is needed for an output that collectives add; use another")
    if added:
        listed = "; ".join(f"{name}, {meaning}" for name, meaning in added.items())
        logger.warning("after the model's outputs, the engine has more that must be bound: %s", listed)
    return None if output_names is None else [*output_names, *added]
