"""A call of the compiled model itself, which gives the logits of all positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from trt_collectives.distributed.requests import Entry
from trt_collectives.llm import prompt
from trt_collectives.llm.layout import Layout
from trt_collectives.llm.runner import Runner
from trt_collectives.runtime.peers import Peers

# The purpose of its request.
FORWARD = "forward"
# These change no logit, and no cache is returned.
_IGNORED = ("use_cache", "return_dict")


class Scores:
    """The caller's part. All that can fail on its rank alone comes before the first collective, or after the last."""

    def __init__(self, arguments: Mapping[str, Any], layout: Layout, config: Any, device: torch.device) -> None:
        if not layout.has_logit_positions:
            raise ValueError("this model was saved by a release that gave only the last logits; compile it again")
        others = prompt.without_token_types(arguments, config)
        input_ids, mask, positions = (others.pop(name) for name in ("input_ids", "attention_mask", "position_ids"))
        self._labels, kept = others.pop("labels", None), others.pop("logits_to_keep", 0)
        for name, value in others.items():
            if value is not None and value is not False and name not in _IGNORED:
                prompt.refuse(name)
        if not isinstance(input_ids, torch.Tensor):
            raise ValueError(f"input_ids must be a tensor, not {type(input_ids).__name__}")
        if positions is None:
            positions = torch.arange(input_ids.shape[-1] if input_ids.dim() else 0, device=input_ids.device)[None]
        self.prompt, self._is_tuple = prompt.Prompt(input_ids, mask, positions), others.get("return_dict") is False
        self.prompt.require_within(layout, config, new_tokens=0)
        every = torch.arange(input_ids.shape[1], device="cpu")
        self._kept = every[-kept:] if isinstance(kept, int) else every[kept.cpu()]
        dtype = getattr(torch, layout.logits_dtype)
        self.logits = torch.empty(len(input_ids), len(self._kept), layout.vocabulary, dtype=dtype, device=device)

    def keep(self, start: int, chunk: torch.Tensor) -> None:
        """Takes those that are wanted among the logits from this position on."""
        [places] = ((self._kept >= start) & (self._kept < start + chunk.shape[1])).nonzero(as_tuple=True)
        self.logits[:, places.to(chunk.device)] = chunk[:, (self._kept[places] - start).to(chunk.device)]

    def result(self) -> Any:
        logits = self.logits
        loss = None if self._labels is None else ForCausalLMLoss(logits, self._labels, logits.shape[-1])
        output = CausalLMOutputWithPast(loss=loss, logits=logits)
        return output.to_tuple() if self._is_tuple else output


def score(runner: Runner, own: Scores | None, arrivals: Sequence[Entry], peers: Peers, device: torch.device) -> None:
    """Fills in the logits. A follower has none, and only takes part."""
    input_ids, mask, positions = prompt.shared(own.prompt if own else None, arrivals, peers, device)
    with runner.request(len(input_ids), mask):
        start = 0
        for chunk in runner.all_logits(input_ids, positions):
            if own is not None:
                own.keep(start, chunk)
            start += chunk.shape[1]
