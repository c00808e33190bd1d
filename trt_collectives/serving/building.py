"""Builds the engines of a model that has our own runner."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from trt_collectives import options
from trt_collectives.compiler import activation
from trt_collectives.graph import queries
from trt_collectives.report.partition import partition_of

logger = logging.getLogger("trt_collectives")

# torch's decomposition of complex numbers, as in Llama 4's RoPE, would fix the dynamic sizes.
_DEFAULT_SETTINGS = {"use_complex_decomposition": False}
_FIXED_SETTINGS = {
    # There is no second copy of the weights to make room for.
    "offload_module_to_cpu": False,
    # The decode attention kernel runs only in an engine.
    "min_block_size": 1,
    # This mode would only turn each linear into a transpose and a matmul.
    "use_distributed_mode_trace": False,
}


def settings_with(given: Mapping[str, Any]) -> dict[str, Any]:
    """For ``torch_tensorrt.dynamo.compile``."""
    for field in dataclasses.fields(options.Options):
        if field.name in given:
            raise TypeError(f"{field.name} is not a setting of Torch-TensorRT; pass it to trt_collectives.enable")
    return _DEFAULT_SETTINGS | dict(given) | _FIXED_SETTINGS


def warn_of_splits(stages: Mapping[str, fx.GraphModule]) -> None:
    for stage, module in stages.items():
        partition = partition_of(module)
        if partition.engines > 1 or partition.in_pytorch:
            outside = [node for node in queries.all_nodes(module) if queries.name_of(node) in partition.in_pytorch]
            lines = {queries.name_of(node): queries.source_line(node) for node in reversed(outside)}
            ops = ", ".join(f"{name} at {lines[name]}" for name in partition.in_pytorch) or "a collective"
            logger.warning(
                "%s is split into %d engine(s) around what runs in PyTorch: %s. That is slow%s",
                *(stage, partition.engines, ops, ", and keeps it out of a CUDA graph" * (stage == "decode")),
            )


def engines_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def require_enabled() -> None:
    if options.enabled() is None:
        activation.enable()
