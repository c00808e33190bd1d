"""Keeps the ranks of a sharded model on the same request, the same tokens and the same last step.

Logits may differ in the last bit, since each rank's builder picks its own kernels. So the first rank broadcasts its
tokens, even in greedy search.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import transformers

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.groups import Group
from trt_collectives.runtime import connection

# These stopping criteria depend only on the tokens, and on settings that the ranks compare.
_SAME_ON_ALL_RANKS = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


class Peers:
    """The ranks that share a model. On a mesh, a collective over each group in turn reaches them all."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self._device = device
        everything = [set(group.ranks) for group in groups]
        widest = [group for group in groups if group.size > 1 and not any(set(group.ranks) < x for x in everything)]
        ranks = connection.current().ranks
        self._groups = [(ranks.process_group(group, device.type), ranks[group.ranks][0]) for group in widest]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def broadcast_from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        # generate keeps its tensors where the prompt is, which may be the CPU.
        shared = tensor.to(self._device)
        for group, first in self._groups:
            dist.broadcast(shared, first, group)
        return shared.to(tensor.device)

    def all_reduce_max(self, tensor: torch.Tensor) -> torch.Tensor:
        shared = tensor.to(self._device)
        for group, _ in self._groups:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return shared.to(tensor.device)

    @contextlib.contextmanager
    def all_or_none(self, what: str) -> Iterator[None]:
        """Raises on every rank if what is inside raises on one."""
        has_failed = torch.zeros(1, dtype=torch.int32, device=self._device)
        try:
            yield
        except Exception:
            self.all_reduce_max(has_failed.fill_(1))
            raise
        if self.all_reduce_max(has_failed):
            raise CollectiveError(f"another rank could not {what}; its error has the reason")

    def compare(self, request: Mapping[str, object], flag: bool) -> bool:
        """Raises on every rank unless all have the same request. Returns whether any has raised the flag."""
        digests = [int.from_bytes(hashlib.sha256(repr(part).encode()).digest()[:7]) for part in request.values()]
        own = torch.tensor([flag, *digests, *(-digest for digest in digests)], device=self._device)
        any_flag, *extremes = self.all_reduce_max(own).tolist()
        for name, greatest, negated_least in zip(request, extremes, extremes[len(digests) :], strict=False):
            if greatest != -negated_least:
                raise CollectiveError(
                    f"the ranks called generate with different {name}; give every rank the same request"
                )
        return bool(any_flag)


class Consensus:
    """One request. ``choose`` is its last logits processor, and ``should_stop`` its only stopping criterion."""

    def __init__(
        self, peers: Peers, prompt: Mapping[str, torch.Tensor | None], criteria: Sequence[Any], config: Any
    ) -> None:
        self._peers, self._criteria = peers, transformers.StoppingCriteriaList(criteria)
        self._samples = bool(config.do_sample)
        # The model's scores. transformers collects only the one-hot scores that ``choose`` returns.
        self.scores: tuple[torch.Tensor, ...] = ()
        self._keeps_scores = config.return_dict_in_generate and config.output_scores

        ends = [each.eos_token_id.tolist() for each in criteria if isinstance(each, transformers.EosTokenCriteria)]
        request: dict[str, object] = {name: None if x is None else x.tolist() for name, x in prompt.items()}
        request["lengths to generate"] = self._criteria.max_length
        request["end or padding tokens"] = ends, config.pad_token_id
        self._stops_may_differ = peers.compare(request, any(type(c) not in _SAME_ON_ALL_RANKS for c in criteria))

    def choose(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Returns one-hot scores that select the first rank's token."""
        if self._keeps_scores:
            self.scores += (scores,)
        tokens = torch.multinomial(scores.softmax(-1), 1) if self._samples else scores.argmax(-1, keepdim=True)
        return torch.zeros_like(scores).scatter_(1, self._peers.broadcast_from_first(tokens), 1.0)

    def should_stop(self, input_ids: torch.Tensor, scores: object, **kwargs: Any) -> torch.Tensor:
        """A row stops if it does on any rank."""
        stops: torch.Tensor = self._criteria(input_ids, self.scores if self._keeps_scores else None, **kwargs)
        return self._peers.all_reduce_max(stops.int()).bool() if self._stops_may_differ else stops

    def criteria(self) -> Any:
        """transformers reads the length limit and the end tokens from the list itself, so those stay in it."""
        if not self._stops_may_differ:
            return self._criteria
        own = [each for each in self._criteria if type(each) in _SAME_ON_ALL_RANKS]
        return transformers.StoppingCriteriaList([*own, self.should_stop])
