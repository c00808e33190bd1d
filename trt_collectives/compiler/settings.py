"""Torch-TensorRT's settings, as a graph with collectives needs them."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

from trt_collectives.graph.meta import PLACEMENT_REASON
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.dtypes import Trait, dtypes_with

logger = logging.getLogger("trt_collectives")


def refuse_unsafe(settings: Any) -> None:
    if settings.enable_resource_partitioning:
        reason = "enable_resource_partitioning splits by each process's memory use, so ranks would split differently"
    elif settings.enable_autocast and settings.autocast_calibration_dataloader is not None:
        reason = "autocast calibration runs the model, and its collectives, during compilation; cast the model instead"
    elif settings.enable_cross_compile_for_windows:
        reason = "cross_compile_for_windows builds for a system that has no NCCL"
    elif settings.engine_capability.name != "STANDARD":
        reason = f"engine_capability={settings.engine_capability.name} builds for a runtime that has no NCCL"
    elif settings.device.device_type.name == "DLA":
        reason = "device names a DLA, but collectives run on a GPU"
    else:
        return
    raise ValueError(f"this setting cannot be used with collectives: {reason}")


def keep_small_blocks(settings: Any) -> None:
    """A collective, or a write in place, must not fall out of the engine for having few neighbours."""
    settings.min_block_size = 1


def adapt(settings: Any) -> None:
    keep_small_blocks(settings)
    # Otherwise torch.compile goes on in PyTorch after a failed build, on that rank alone.
    settings.pass_through_build_failures = True
    if settings.cache_built_engines or settings.reuse_cached_engines:
        logger.warning(
            "the engine cache is off for this graph: its key does not tell groups, reductions or shards apart"
        )
        settings.cache_built_engines = settings.reuse_cached_engines = False
    # The file is written with no lock.
    suffix = f".rank{dist.get_rank()}" if dist.is_initialized() else ""
    if not str(settings.timing_cache_path).endswith(suffix):
        settings.timing_cache_path = f"{settings.timing_cache_path}{suffix}"


def require_one_engine(module: fx.GraphModule, converts: Callable[[fx.Node], bool]) -> None:
    """What ``require_full_compilation`` asks. Torch-TensorRT's own error does not say why a collective stays out."""
    if reason := why_not_one_engine(module, converts):
        raise ValueError(f"require_full_compilation is set, but {reason}")


def why_not_one_engine(module: fx.GraphModule, converts: Callable[[fx.Node], bool]) -> str | None:
    outside = [node for node in module.graph.nodes if node.op == "call_function" and not converts(node)]
    if not outside:
        return None
    # A collective takes its token with it, and is the better explanation.
    node = max(outside, key=lambda node: PLACEMENT_REASON in node.meta)
    return (
        f"{node.target} stays in PyTorch: {node.meta.get(PLACEMENT_REASON, 'Torch-TensorRT has no converter for it')}"
    )


def unbindable_dtypes(settings: Any, *, in_runtime: bool) -> tuple[torch.dtype, ...]:
    """What cannot be an engine's input or output. ``in_runtime`` says that Torch-TensorRT's will run it."""
    is_cpp = in_runtime and upstream.FEATURES.get().torch_tensorrt_runtime
    # TensorRT has no float64, and only with this setting does Torch-TensorRT cast it around an engine.
    float64 = () if settings.truncate_double else (torch.float64,)
    return (*(dtypes_with(Trait.NOT_IN_CPP_RUNTIME) if is_cpp else ()), *float64)
