"""A Hugging Face model's MoE experts in a form that can be traced, through transformers' ``ExpertsInterface``."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.distributed import expert_parallel
from transformers.integrations.moe import ExpertsInterface

from trt_collectives.errors import CaptureError
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import temporarily
from trt_collectives.llm.quantized import QuantizedMatrix
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.ops.routing import EXPERT_LINEAR

_IMPLEMENTATION = "trt_collectives"


def is_routed(module: torch.nn.Module) -> bool:
    """Whether it holds experts behind the interface."""
    return hasattr(module, "has_gate") and hasattr(module, "down_proj")


def registered() -> str:
    """The name of our implementation."""
    ExpertsInterface.register(_IMPLEMENTATION, _experts)
    return _IMPLEMENTATION


@contextlib.contextmanager
def traceable(model: Any) -> Iterator[None]:
    """Inside, the model's experts use our op, whichever implementation they were loaded with."""
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if is_routed(module):
                if not isinstance(module.down_proj, QuantizedMatrix) and module.down_proj.dtype not in FLOATS:
                    raise CaptureError(
                        f"compile_causal_lm cannot take {type(model).__name__}: {name} has weights of "
                        f"{module.down_proj.dtype}; pass the checkpoint's name instead of the model"
                    )
                stack.enter_context(temporarily(module.config, "_experts_implementation_internal", registered()))
        stack.enter_context(patches.EXPERT_DISPATCH.replaced(lambda _: _all_reduce_dispatch))
        yield


def _all_reduce_dispatch(dispatch: Any, *routed: torch.Tensor) -> Any:
    """Every rank has all of a request's tokens, so expert parallelism needs no all-to-all and no host sync."""
    if not dispatch.shares_batch:
        raise CaptureError("compile_causal_lm gives every rank the same batch, so it needs ep_size equal to tp_size")
    return expert_parallel.AllReduceEP.__call__(dispatch, *routed)


def _experts(
    module: Any, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    """The weights are this rank's. Another rank's expert has an id past them, and a top-k weight of 0."""
    top_k = topk_ids.shape[1]
    local_ids = topk_ids.clamp(max=len(module.down_proj) - 1).flatten()

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weights = getattr(module, name)
        is_quantized = isinstance(weights, QuantizedMatrix)
        pairs = weights(x, topk_ids) if is_quantized else EXPERT_LINEAR(x, weights, topk_ids, module.is_transposed)
        rows: torch.Tensor = pairs.flatten(0, 1)
        return rows + getattr(module, f"{name}_bias")[local_ids] if module.has_bias else rows

    if module.has_gate:
        inner = module._apply_gate(project(hidden_states.unsqueeze(1), "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden_states.unsqueeze(1), "up_proj"))
    results = project(inner.unflatten(0, (-1, top_k)), "down_proj")
    if module.has_post_expert_norm:
        results = module._apply_post_expert_norm(results, local_ids)
    weighted: torch.Tensor = results.unflatten(0, (-1, top_k)) * topk_weights.unsqueeze(-1)
    return weighted.sum(1, dtype=torch.float32).to(hidden_states.dtype)
