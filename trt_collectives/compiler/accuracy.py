"""Keeps TensorRT from two defaults that give other results than eager PyTorch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import temporarily
from trt_collectives.ops.attention import ATTEND

# This decode kernel is reported to ignore its mask from about 1,088 positions, in fp16 on TensorRT 11.4
# (pytorch/TensorRT, tools/llm/static_cache_v3.py). A builder that has it lists this knob.
_KERNEL_THAT_IGNORES_MASKS = "-mha_fusion:gemv_mha_v2"


@contextlib.contextmanager
def as_in_eager(*, in_fp32: bool) -> Iterator[None]:
    """For the engines that are built inside. ``in_fp32`` has their fp16 matmuls accumulate in fp32."""

    def construct(stock: Callable[[Any], None], interpreter: Any) -> None:
        # Only for the converters. Stored with the engine, the setting would make refit decompose attention otherwise.
        settings = interpreter.compilation_settings
        with temporarily(settings, "use_fp32_acc", settings.use_fp32_acc or in_fp32):
            stock(interpreter)

    with patches.CONSTRUCT_NETWORK.wrapped(construct), patches.BUILDER_CONFIG.wrapped(_keeping_masks):
        yield


def _keeping_masks(stock: Callable[..., Any], interpreter: Any, *args: Any, **kwargs: Any) -> Any:
    config = stock(interpreter, *args, **kwargs)
    has_kernel = _KERNEL_THAT_IGNORES_MASKS in getattr(config, "all_build_routes", "")
    if has_kernel and any(map(_may_be_masked_attention, interpreter.module.graph.nodes)):
        config.build_route = f"{config.build_route} {_KERNEL_THAT_IGNORES_MASKS}=off".strip()
    return config


def _may_be_masked_attention(node: fx.Node) -> bool:
    """The builder also recognizes attention that is spelled out."""
    name = queries.name_of(node)
    if "scaled_dot_product" in name:
        arguments = queries.named_arguments(node)
        return any(arguments.get(mask) is not None for mask in ("attn_mask", "attn_bias"))
    return node.target is ATTEND or "softmax" in name
