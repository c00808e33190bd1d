"""What a loop that calls one module over and over needs of its engines, whether they were compiled or loaded."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from trt_collectives.engine import availability, upstream


class Engines:
    """Torch-TensorRT's own ``optimization_profile`` finds no engine in a loaded module."""

    def __init__(self, module: torch.nn.Module) -> None:
        values = [value for each in module.modules() for value in vars(each).values()]
        self._engines: list[Any] = [value for value in values if hasattr(value, "set_active_profile")]

    def __len__(self) -> int:
        return len(self._engines)

    def use_profile(self, index: int) -> None:
        """Waits for the current stream."""
        for engine in self._engines:
            engine.set_active_profile(index)


@contextlib.contextmanager
def building_for_single_tokens() -> Iterator[None]:
    """Torch-TensorRT warns that an engine will take no size below 2, which is untrue where profiles are given."""

    def is_true(record: logging.LogRecord) -> bool:
        return "0/1 specialization" not in str(record.msg)

    logger = logging.getLogger("torch_tensorrt.dynamo._compiler")
    logger.addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)


def obstacle_to_capture() -> str | None:
    """Why a CUDA graph must not be captured around an engine just now."""
    if upstream.ENGINES_REPLAY_GRAPHS.get()():
        return "Torch-TensorRT's own CUDA graphs are on"
    if swaps_kernels():
        return "TensorRT-RTX swaps kernels while it runs; torch_tensorrt.runtime.set_cudagraphs_mode(True) uses its own"
    return None


def swaps_kernels() -> bool:
    return availability.is_rtx()
