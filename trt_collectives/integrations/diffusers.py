"""diffusers' plans for parallelism, and what stands in the way of tracing one of its models."""

from collections.abc import Mapping
from typing import Any

import torch


def context_parallel_plan(model: Any) -> Mapping[str, Any] | None:
    plan: Mapping[str, Any] | None = model._cp_plan
    return plan


def tensor_parallel_plan(model: Any) -> Mapping[str, Any] | None:
    plan: Mapping[str, Any] | None = model._tp_plan
    return plan


def is_parallel(model: Any) -> bool:
    return model._parallel_config is not None


def hooks_of(model: torch.nn.Module) -> list[str]:
    """Those of diffusers and accelerate, as for caches and offloading."""
    names = [name for each in model.modules() for name in getattr(vars(each).get("_diffusers_hook"), "hooks", ())]
    return names + ["offloading"] * any(hasattr(each, "_hf_hook") for each in model.modules())


def use_torchs_attention(model: torch.nn.Module) -> None:
    """In place of an opaque kernel, such as flash-attn's."""
    for processor in (getattr(each, "processor", None) for each in model.modules()):
        if hasattr(processor, "_attention_backend"):
            vars(processor)["_attention_backend"] = "native"


def progress_bar_config(pipeline: Any) -> dict[str, Any]:
    return dict(getattr(pipeline, "_progress_bar_config", {}))
