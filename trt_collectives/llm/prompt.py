"""The tokens of a request, the limits that they must keep, and how followers get them."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from trt_collectives.distributed.requests import FOLLOW, Entry
from trt_collectives.llm.layout import Layout
from trt_collectives.runtime.peers import Peers

_INTEGERS = (torch.int32, torch.int64)
_PROMPTS = "prompts"
# A multimodal processor marks the tokens of images in these.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclasses.dataclass(frozen=True)
class Prompt:
    input_ids: torch.Tensor
    mask: torch.Tensor | None
    position_ids: torch.Tensor

    def stacked(self) -> torch.Tensor:
        mask = torch.ones_like(self.input_ids) if self.mask is None else self.mask.bool()
        parts = (self.input_ids, mask, self.position_ids.expand_as(self.input_ids))
        return torch.stack([part.to(self.input_ids.device, torch.int64) for part in parts])

    def terms(self) -> dict[str, Any]:
        """What all ranks must ask for alike."""
        tokens, mask, positions = (hashlib.sha256(part.numpy()).hexdigest()[:16] for part in self.stacked().cpu())
        return {_PROMPTS: (self.input_ids.shape, tokens), "masks": mask, "positions": positions}

    def require_within(self, layout: Layout, config: Any, new_tokens: int) -> None:
        """``config`` is the model's. An engine checks no index."""
        self._require_sizes(layout, new_tokens)
        for token in map(int, self.input_ids.aminmax()):
            if not 0 <= token < layout.vocabulary:
                raise ValueError(f"input_ids holds the token {token}, but the model has {layout.vocabulary} tokens")
        self._require_positions(config, new_tokens)

    def _require_sizes(self, layout: Layout, new_tokens: int) -> None:
        input_ids = self.input_ids
        if input_ids.dim() != 2 or not input_ids.numel() or input_ids.dtype not in _INTEGERS:
            raise ValueError(
                f"input_ids must be integers of shape [batch, tokens], with one token at least, not {input_ids.dtype} "
                f"of shape {list(input_ids.shape)}"
            )
        batch, length = input_ids.shape
        if batch > layout.max_batch:
            raise ValueError(
                f"the request has {batch} sequences, but the model was compiled with max_batch={layout.max_batch}; "
                "split the batch, or compile for a larger one"
            )
        if length + new_tokens > layout.max_length:
            remaining = layout.max_length - length
            hint = f"pass max_new_tokens={remaining} or less" if remaining > 0 else "shorten the prompt"
            raise ValueError(
                f"the request is for {length} tokens of prompt and {new_tokens} new ones, but the model was "
                f"compiled with max_length={layout.max_length}; {hint}, or compile for a greater length"
            )
        if self.mask is not None and self.mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask has shape {list(self.mask.shape)}, but input_ids has {[batch, length]}")
        if self.position_ids.shape not in ((batch, length), (1, length)):
            # transformers drops a mask of all ones, once it has derived the positions from it.
            name = "attention_mask or position_ids" if self.mask is None else "position_ids"
            raise ValueError(f"{name} has shape {list(self.position_ids.shape)}, but input_ids has {[batch, length]}")

    def _require_positions(self, config: Any, new_tokens: int) -> None:
        positions = self.position_ids
        if positions.dtype not in _INTEGERS:
            raise ValueError(f"position_ids must be integers, not {positions.dtype}")
        if (bound := position_bound(config)) is None:
            return
        least, greatest = map(int, positions.aminmax())
        greatest = max(greatest, int(positions[:, -1].max()) + new_tokens - 1)
        if least < 0 or greatest >= bound[0]:
            raise ValueError(
                f"position_ids and the new tokens take the positions from {least} to {greatest}, but {bound[1]}; "
                f"keep them from 0 to {bound[0] - 1}"
            )


def shape_in(terms: Mapping[str, Any]) -> tuple[int, int]:
    batch, length = terms[_PROMPTS][0]
    return batch, length


def shared(own: Prompt | None, arrivals: Sequence[Entry], peers: Peers, device: torch.device) -> torch.Tensor:
    """The stacked prompt, also on a follower, which has none of its own."""
    callers = [entry for entry in arrivals if entry.purpose != FOLLOW]
    if own is not None and len(callers) == len(arrivals):
        return own.stacked()
    least = torch.full((3, *shape_in(callers[0].terms)), torch.iinfo(torch.int64).min, device=device)
    received = peers.all_reduce_max(least if own is None else own.stacked().to(device))
    return received if own is None else own.stacked()


def without_token_types(arguments: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Those of a prompt that is all text change nothing. In a model without images, they would be embedded."""
    is_multimodal = config.get_text_config(decoder=True) is not config
    given = (name for name in _TOKEN_TYPES if is_multimodal and arguments.get(name) is not None)
    unused = [name for name in given if not torch.as_tensor(arguments[name]).any()]
    return {name: value for name, value in arguments.items() if name not in unused}


def position_bound(config: Any) -> tuple[int, str] | None:
    """The number of positions that a compiled model with this config gets right, and why; None if it is any."""
    config = config.get_text_config(decoder=True)
    most, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None)
    if not rope:
        return None if most is None else (most, f"the model has only {most} positions")
    bounds: list[tuple[Any, str]] = []
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (kind := parameters["rope_type"]) == "longrope" or "dynamic" in kind:
            limit = parameters["original_max_position_embeddings"] if kind == "longrope" else most
            change = f"changes its frequencies after {limit} positions, which would outdate the cache"
            bounds.append((limit, f"the model's {kind} rotary embedding {change}"))
    return min(bounds, default=None)


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{what} is not supported: a compiled model does greedy search and sampling, from input_ids and with a cache "
        "of its own. Leave it out, or use the uncompiled model"
    )
