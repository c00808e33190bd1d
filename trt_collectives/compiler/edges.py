"""The dtypes that Torch-TensorRT's runtime cannot pass into or out of an engine. The pass ``place`` keeps them away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.compiler import availability, bare_engine
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT
from trt_collectives.integrations import torch_tensorrt as upstream


def unbindable_dtypes(settings: Any) -> tuple[torch.dtype, ...]:
    """TensorRT has no float64, and only with ``truncate_double`` does Torch-TensorRT cast it around an engine."""
    return missing_in_the_runtime() + (() if settings.truncate_double else (torch.float64,))


def missing_in_the_runtime() -> tuple[torch.dtype, ...]:
    """The C++ runtime maps no uint8 to torch, and no float8 before 2.15. The Python runtime maps both."""
    if bare_engine.is_being_built.get() or not upstream.FEATURES.get().torch_tensorrt_runtime:
        return ()
    version = availability.torch_tensorrt_version()
    has_float8 = version is not None and version.release[:2] >= (2, 15)
    return (torch.uint8,) if has_float8 else (torch.uint8, torch.float8_e4m3fn)


def has_converter(stock: Callable[..., bool], registry: Any, key: object) -> bool:
    """Both partitioners ask this. Their settings can keep out an operator, but not one node."""
    is_kept_out = isinstance(key, fx.Node) and key.meta.get(PLACEMENT) == IN_PYTORCH
    return not is_kept_out and stock(registry, key)
