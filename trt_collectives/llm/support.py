"""The kinds of causal LM that cannot be compiled, as far as that shows before one runs."""

import inspect
from typing import Any, NoReturn

import transformers
from transformers import cache_utils

from trt_collectives.errors import CaptureError
from trt_collectives.llm.prompt import position_bound

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)
# By a word in the name of transformers' class for the state.
_OTHER_LAYERS = {
    "LinearAttention": "linear attention, Mamba or convolutions",
    "Compressed": "sparse or compressed attention",
}


def refuse(model: Any, reason: str) -> NoReturn:
    """``model`` may be a name."""
    name = model if isinstance(model, str) else type(model).__name__
    raise CaptureError(f"compile_causal_lm cannot take {name}: {reason}")


def require_supported_config(model: Any, config: Any, max_length: int) -> None:
    if config.is_encoder_decoder:
        refuse(model, "it has an encoder")
    for layer in transformers.DynamicCache(config=config.get_text_config(decoder=True)).layers:
        if type(layer) not in _PLAIN_LAYERS:
            name = type(layer).__name__
            kind = "".join(f" for {kind}," for word, kind in _OTHER_LAYERS.items() if word in name)
            refuse(model, f"it keeps other state than keys and values,{kind} in a {name}")
    if (bound := position_bound(config)) is not None and max_length > bound[0]:
        raise ValueError(f"max_length is {max_length}, but {bound[1]}; use max_length={bound[0]} or less")


def require_supported_code(model: Any) -> None:
    if not model._supports_attention_backend:
        refuse(model, "its attention does not go through transformers' AttentionInterface")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        refuse(model, "its forward takes no position_ids")
