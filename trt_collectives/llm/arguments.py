"""What a call of ``generate`` asks for, once transformers has read its arguments, and the limits that it must keep."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.generation.utils import DeferredStopCheck

from trt_collectives.llm.layout import Layout
from trt_collectives.llm.prompt import Prompt, refuse, shape_in

_USUAL_ARGUMENTS = ("attention_mask", "position_ids", "use_cache", "synced_gpus", "streamer", "tokenizer")
_LENGTH, _TOKENS = "lengths to generate", "end or padding tokens"


@dataclasses.dataclass(frozen=True)
class Limits:
    """When a request ends. Every rank can tell that from the tokens alone."""

    shape: tuple[int, int]
    max_length: int
    end_tokens: list[int]
    pad_token: int | None

    @staticmethod
    def in_terms(terms: Mapping[str, Any]) -> "Limits":
        return Limits(shape_in(terms), terms[_LENGTH], *terms[_TOKENS])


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
        self.prompt = Prompt(self.input_ids, self.mask, self.others["position_ids"])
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

    def terms(self) -> dict[str, Any]:
        """What all ranks must ask for alike."""
        limits = self.limits
        return self.prompt.terms() | {_LENGTH: limits.max_length, _TOKENS: (limits.end_tokens, limits.pad_token)}

    def preferences(self) -> dict[str, bool]:
        defers = DeferredStopCheck.is_supported(self.input_ids.device, None, False, False, is_compiled=True)
        return {"has_criteria": bool(self.own_criteria), "pads": self._pads, "defers": defers}

    def require_within(self, layout: Layout, config: Any) -> None:
        self.prompt.require_within(layout, config, max(1, self.limits.max_length - self.input_ids.shape[-1]))
        if self.mask is not None and not self.mask[:, -1].all():
            row = self.mask[:, -1].bool().tolist().index(False)
            raise ValueError(
                f"row {row} of attention_mask ends in padding, from which no token can follow; pad on the left, as "
                "with the tokenizer's padding_side='left', and give each row a token at least"
            )
        self._require_pad_token(layout.vocabulary)

    def _require_pad_token(self, vocabulary: int) -> None:
        """A row that has ended is fed that token. By default it is the first end token, which may be none at all."""
        pad, ends = self.limits.pad_token, self.limits.end_tokens
        may_end = bool(self.own_criteria) or any(0 <= token < vocabulary for token in ends)
        is_fed = self._pads and may_end and len(self.input_ids) > 1
        if (is_fed or self.config.pad_token_id is not None) and (pad is None or not 0 <= pad < vocabulary):
            raise ValueError(f"pad_token_id is {pad}, but the model has {vocabulary} tokens; pass one of those")
