"""One call of a Hugging Face causal LM, as a module of plain tensors that can be traced.

The step uses transformers' own extension points (KV cache, attention function and mask function), and so knows no
model family.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor

from trt_collectives.integrations import hugging_face
from trt_collectives.integrations.patching import temporarily
from trt_collectives.llm import experts, masks
from trt_collectives.llm.layout import Layout
from trt_collectives.llm.support import refuse, require_supported_code, require_supported_config
from trt_collectives.ops.attention import ATTEND
from trt_collectives.ops.cache import write_cache
from trt_collectives.ops.dtypes import FLOATS

_IMPLEMENTATION = "trt_collectives"


class Step(torch.nn.Module):
    """Must be called inside ``adapted``."""

    def __init__(self, model: Any, layers: Sequence[int]) -> None:
        """``layers`` are those that have a cache."""
        super().__init__()
        self.model, self._layers = model, layers

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        past_len: torch.Tensor,
        logit_positions: torch.Tensor,
        *caches: torch.Tensor,
    ) -> torch.Tensor:
        """Writes the new tokens to the caches, after their first ``past_len[0]`` positions.

        ``attention_mask`` is false for padding. Attention reads as many positions as it has columns. Returns the logits
        of the new tokens at ``logit_positions``.
        """
        pairs = dict(zip(self._layers, zip(caches[::2], caches[1::2], strict=True), strict=True))
        at = past_len.expand(input_ids.shape[0])

        def write(layer: int, *updates: torch.Tensor) -> Sequence[torch.Tensor]:
            return [write_cache(cache, update, at) for cache, update in zip(pairs[layer], updates, strict=True)]

        cache = _Cache(write, past_len, attention_mask.shape[1])
        return _logits(self.model, input_ids, position_ids, attention_mask, cache, logit_positions)


def step_and_layout(model: Any, max_batch: int, max_length: int) -> tuple[Step, Layout]:
    """Runs one token in PyTorch, since only that shows which heads a plan has left on this rank."""
    updates: dict[int, Sequence[torch.Tensor]] = {}

    def note(layer: int, *pair: torch.Tensor) -> Sequence[torch.Tensor]:
        for update in pair:
            if isinstance(update, DTensor):
                refuse(model, "its keys and values are DTensors; shard the projections with use_local_output=True")
            if update.dim() != 4 or update.dtype not in FLOATS:
                refuse(model, f"a cache holds 4-D tensors of {FLOATS}, not {update.dim()}-D of {update.dtype}")
        if updates.setdefault(layer, pair) is not pair:
            refuse(model, f"layer {layer} writes to its cache twice")
        return pair

    zero = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    logits = _logits(model, zero, zero, zero == 0, _Cache(note, zero[0], 1), zero[0])
    if not updates:
        refuse(model, "it keeps no keys and values")
    flat = [update for pair in updates.values() for update in pair]
    return Step(model, list(updates)), Layout.of(flat, logits, max_batch, max_length)


@contextlib.contextmanager
def adapted(model: Any, max_length: int) -> Iterator[None]:
    """Inside, the model uses our attention and experts, no kernel from the Hub, and is in evaluation mode."""
    require_supported_config(model, model.config, max_length)
    require_supported_code(model)
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, masks.mask)
    with contextlib.ExitStack() as stack:
        text = model.config.get_text_config(decoder=True)
        # A sharded attention has a copy, with its own numbers of heads.
        for config in (text, *(x.config for x in model.modules() if type(getattr(x, "config", None)) is type(text))):
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _IMPLEMENTATION
        if getattr(text, "use_bidirectional_attention", None) == "vision":
            # Requests have no images, and the mask of their blocks would fix the number of tokens.
            stack.callback(setattr, text, "use_bidirectional_attention", "vision")
            text.use_bidirectional_attention = None
        for module in model.modules():
            stack.enter_context(temporarily(module, "training", False))
            if hasattr(module, "rope_type"):
                _freeze_rope(stack, module)
        stack.enter_context(hugging_face.without_hub_kernels(model))
        stack.enter_context(experts.traceable(model))
        stack.enter_context(torch.no_grad())
        for parameter in model.parameters():
            # Outside inference mode, torch cannot export such a parameter.
            if parameter.is_inference() and parameter.requires_grad:
                stack.callback(torch.inference_mode()(parameter.requires_grad_))
                parameter.requires_grad_(False)
        yield


def _freeze_rope(stack: contextlib.ExitStack, rotary: Any) -> None:
    """Dynamic RoPE and LongRoPE change their frequencies past some length. Up to that, they are plain RoPE."""
    is_by_layer = isinstance(rotary.rope_type, dict)
    kinds = dict(rotary.rope_type) if is_by_layer else {"": rotary.rope_type}
    for layer_type, kind in kinds.items():
        if kind != "longrope" and "dynamic" not in kind:
            continue
        kinds[layer_type], prefix = "default", f"{layer_type}_" if is_by_layer else ""
        # An earlier, longer call may have left other frequencies.
        stack.callback(setattr, rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}inv_freq"))
        setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq").clone())
    stack.enter_context(temporarily(rotary, "rope_type", kinds if is_by_layer else kinds[""]))


def _logits(
    model: Any,
    input_ids: torch.Tensor,
    position_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    cache: _Cache,
    positions: torch.Tensor,
) -> torch.Tensor:
    names = inspect.signature(model.forward).parameters
    arguments: dict[str, Any] = {"cache" if "cache" in names else "past_key_values": cache}
    if "logits_to_keep" in names:
        arguments["logits_to_keep"] = positions
    with cache.after_latent_attentions_expand(model):
        logits: torch.Tensor = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            use_cache=True,
            return_dict=True,
            **arguments,
        ).logits
    if isinstance(logits, DTensor):
        logits = logits.full_tensor()
    return logits if "logits_to_keep" in names else logits.index_select(1, positions)


class _Cache(transformers.Cache):  # type: ignore[misc]
    """Gives attention whole caches. Sliding windows are left to the mask."""

    def __init__(self, write: Callable[..., Sequence[torch.Tensor]], past_len: torch.Tensor, kv_len: int) -> None:
        super().__init__(layers=[])
        self._write, self._past_len, self._kv_len = write, past_len, kv_len
        self._latent_layers: set[int] = set()

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        return (keys, values) if layer_idx in self._latent_layers else self._write(layer_idx, keys, values)

    @contextlib.contextmanager
    def after_latent_attentions_expand(self, model: Any) -> Iterator[None]:
        """Multi-head latent attention (MLA) would expand all of its cache in each call. We keep each head's keys."""

        def write(layer: int, expand: Callable[..., Sequence[torch.Tensor]], *latent: Any) -> Sequence[torch.Tensor]:
            return self._write(layer, *expand(*latent))

        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if hasattr(module, "expand_kv"):
                    self._latent_layers.add(module.layer_idx)
                    writing = functools.partial(write, module.layer_idx, module.expand_kv)
                    stack.enter_context(temporarily(module, "expand_kv", writing))
            yield

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._past_len

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._kv_len, 0


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    # Ignoring a further tensor, such as an attention bias, would silently change the tokens.
    for name, value in others.items():
        if isinstance(value, torch.Tensor) and name not in ("position_ids", "logits_to_keep"):
            refuse(module, f"its attention takes the tensor {name}")
    if attention_mask is None or attention_mask.dtype != torch.bool or not getattr(module, "is_causal", True):
        refuse(module, "its attention is not causal, or makes a mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = s_aux.to_local() if isinstance(s_aux, DTensor) else s_aux
    if sinks is not None and sinks.shape != query.shape[1:2]:
        refuse(module, f"it has {sinks.numel()} attention sinks for the {query.shape[1]} heads of this rank")
    attended: torch.Tensor = ATTEND(query, keys, values, attention_mask, scale, softcap or 0.0, sinks)
    # A model may take a view of it.
    return attended.transpose(1, 2).clone(memory_format=torch.contiguous_format), None
