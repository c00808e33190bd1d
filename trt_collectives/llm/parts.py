"""All that a compiled causal LM is made of, and that ``save`` stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.llm.layout import Layout


class Parts(NamedTuple):
    prefill: fx.GraphModule
    decode: fx.GraphModule
    # The matrices that both take as inputs, by name.
    weights: Mapping[str, torch.Tensor]
    layout: Layout
    config: Any
    generation_config: Any


def configs_from(plain: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's config and its generation config."""
    import transformers

    # The class of a model with code of its own is not known here, and generate needs only what all have.
    kind, model_type = transformers.PreTrainedConfig, plain["config"]["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[model_type]
    return kind.from_dict(plain["config"]), transformers.GenerationConfig.from_dict(plain["generation_config"])
