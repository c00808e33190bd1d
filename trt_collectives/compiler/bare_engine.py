"""An engine with no module around it, as ``convert_exported_program_to_serialized_trt_engine`` builds.

Nothing carries out its effects, so the values behind them are outputs which the caller has to know of.
"""

import logging
from collections.abc import Sequence

from torch import fx

from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary.context import EngineContext, Outputs
from trt_collectives.graph import queries

logger = logging.getLogger("trt_collectives")

_ENTRY_POINT = "convert_exported_program_to_serialized_trt_engine"


def require_possible(module: fx.GraphModule, context: EngineContext) -> None:
    if context.buffers:
        raise ValueError(
            f"{_ENTRY_POINT} cannot carry out the model's writes to its buffers {context.buffers}; "
            "pass them as inputs, or use torch_tensorrt.compile"
        )
    if reason := trt_settings.why_not_one_engine(module, context.target.converts):
        raise ValueError(f"{_ENTRY_POINT} builds one engine, but {reason}")


def announce_outputs(
    graph: fx.Graph, outputs: Outputs, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> list[str] | None:
    """Returns the names that the caller gave to the model's outputs, if any, and then those of the others."""
    inputs = input_names or [node.name for node in graph.find_nodes(op="placeholder")]
    meanings = [name.format(*inputs) for name in outputs.names if name not in outputs.of_model]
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
