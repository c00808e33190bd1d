"""All that a compiled causal LM is made of, and that ``save`` stores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.llm.layout import Layout


class Parts(NamedTuple):
    prefill: fx.GraphModule
    decode: fx.GraphModule
    # The matrices that prefill and decode both take as inputs, by name.
    weights: Mapping[str, torch.Tensor]
    layout: Layout
    config: Any
    generation_config: Any
