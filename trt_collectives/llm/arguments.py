"""What a call of ``generate`` asks for, once transformers has read its arguments, and the limits that it must keep."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers
from transformers.generation.utils import DeferredStopCheck

from trt_collectives.llm.layout import Layout

_USUAL_ARGUMENTS = ("attention_mask", "position_ids", "use_cache", "synced_gpus", "streamer", "tokenizer")
_INTEGERS = (torch.int32, torch.int64)
_PROMPTS, _LENGTH, _TOKENS = "prompts", "lengths to generate", "end or padding tokens"


@dataclasses.dataclass(frozen=True)
class Limits:
    """When a request ends. Every rank can tell that from the tokens alone."""

    shape: tuple[int, int]
    max_length: int
    end_tokens: list[int]
    pad_token: int | None

    @staticmethod
    def in_terms(terms: Mapping[str, Any]) -> "Limits":
        return Limits(tuple(terms[_PROMPTS][0]), terms[_LENGTH], *terms[_TOKENS])


@dataclasses.dataclass
class Arguments:
    """Those of transformers' ``_sample``."""

    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    others: dict[str, Any]

    def __post_init__(self) -> None:
        for name, value in self.others.items():
            if value is not None and name not in _USUAL_ARGUMENTS:
                refuse(name)
        if self.config.guidance_scale not in (None, 1):
            refuse("guidance_scale")
        self.mask: torch.Tensor | None = self.others.get("attention_mask")
        self.position_ids: torch.Tensor = self.others["position_ids"]
        self.streamer = self.others.get("streamer")
        lengths = [each for each in self.criteria if type(each) is transformers.MaxLengthCriteria]
        ends = [each for each in self.criteria if type(each) is transformers.EosTokenCriteria]
        # These may stop on one rank and not on another.
        self.own_criteria = transformers.StoppingCriteriaList(x for x in self.criteria if x not in lengths + ends)
        self._pads = any(hasattr(each, "eos_token_id") for each in self.criteria)
        pad = self.config._pad_token_tensor
        self.limits = Limits(
            (len(self.input_ids), self.input_ids.shape[-1]),
            min([self.criteria.max_length, *(each.max_length for each in lengths)]),
            [token for each in ends for token in each.eos_token_id.tolist()],
            None if pad is None else int(pad),
        )

    def prompt(self) -> torch.Tensor:
        """The tokens, the mask and the positions, stacked."""
        mask = torch.ones_like(self.input_ids) if self.mask is None else self.mask.bool()
        parts = (self.input_ids, mask, self.position_ids.expand_as(self.input_ids))
        return torch.stack([part.to(self.input_ids.device, torch.int64) for part in parts])

    def terms(self) -> dict[str, Any]:
        """What all ranks must ask for alike."""
        tokens, mask, positions = (hashlib.sha256(part.numpy()).hexdigest()[:16] for part in self.prompt().cpu())
        return {
            _PROMPTS: (self.limits.shape, tokens),
            "masks": mask,
            "positions": positions,
            _LENGTH: self.limits.max_length,
            _TOKENS: (self.limits.end_tokens, self.limits.pad_token),
        }

    def preferences(self) -> dict[str, bool]:
        defers = DeferredStopCheck.is_supported(self.input_ids.device, None, False, False, is_compiled=True)
        return {"has_criteria": bool(self.own_criteria), "pads": self._pads, "defers": defers}

    def require_within(self, layout: Layout, config: Any) -> None:
        """``config`` is the model's. An engine checks no index."""
        self._require_sizes(layout)
        if self.mask is not None and not self.mask[:, -1].all():
            row = self.mask[:, -1].bool().tolist().index(False)
            raise ValueError(
                f"row {row} of attention_mask ends in padding, from which no token can follow; pad on the left, as "
                "with the tokenizer's padding_side='left', and give each row a token at least"
            )
        for token in map(int, self.input_ids.aminmax()):
            if not 0 <= token < layout.vocabulary:
                raise ValueError(f"input_ids holds the token {token}, but the model has {layout.vocabulary} tokens")
        self._require_pad_token(layout.vocabulary)
        self._require_positions(config)

    def _require_sizes(self, layout: Layout) -> None:
        input_ids, total = self.input_ids, self.limits.max_length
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
        if max(total, length + 1) > layout.max_length:
            remaining = layout.max_length - length
            hint = f"pass max_new_tokens={remaining} or less" if remaining > 0 else "shorten the prompt"
            raise ValueError(
                f"the request is for {length} tokens of prompt and {total - length} new ones, but the model was "
                f"compiled with max_length={layout.max_length}; {hint}, or compile for a greater length"
            )
        if self.mask is not None and self.mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask has shape {list(self.mask.shape)}, but input_ids has {[batch, length]}")
        if self.position_ids.shape not in ((batch, length), (1, length)):
            # transformers drops a mask of all ones, once it has derived the positions from it.
            name = "attention_mask or position_ids" if self.mask is None else "position_ids"
            raise ValueError(f"{name} has shape {list(self.position_ids.shape)}, but input_ids has {[batch, length]}")

    def _require_pad_token(self, vocabulary: int) -> None:
        """A row that has ended is fed that token. By default it is the first end token, which may be none at all."""
        pad, ends = self.limits.pad_token, self.limits.end_tokens
        may_end = bool(self.own_criteria) or any(0 <= token < vocabulary for token in ends)
        is_fed = self._pads and may_end and len(self.input_ids) > 1
        if (is_fed or self.config.pad_token_id is not None) and (pad is None or not 0 <= pad < vocabulary):
            raise ValueError(f"pad_token_id is {pad}, but the model has {vocabulary} tokens; pass one of those")

    def _require_positions(self, config: Any) -> None:
        positions = self.position_ids
        if positions.dtype not in _INTEGERS:
            raise ValueError(f"position_ids must be integers, not {positions.dtype}")
        if (bound := position_bound(config)) is None:
            return
        least, greatest = map(int, positions.aminmax())
        greatest = max(greatest, int(positions[:, -1].max()) + self.limits.max_length - positions.shape[1] - 1)
        if least < 0 or greatest >= bound[0]:
            raise ValueError(
                f"position_ids and the new tokens take the positions from {least} to {greatest}, but {bound[1]}; "
                f"keep them from 0 to {bound[0] - 1}"
            )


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
