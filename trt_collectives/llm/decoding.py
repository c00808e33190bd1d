"""The loop of a request, which all ranks run in step whatever goes wrong on one.

Each token has one small all-reduce, the *vote*. It carries the first rank's choice, even in greedy search, since each
rank's builder picks its own kernels. It also carries whether any rank has failed, which ends all rows on the device, so
the host waits for nothing more. All that may fail on one rank alone is the ``Caller``'s, and runs behind the shield.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.utils import DeferredStopCheck, StopCheck

from trt_collectives.distributed.requests import FOLLOW, Entry, Request
from trt_collectives.llm import prompt
from trt_collectives.llm.arguments import Arguments, Limits
from trt_collectives.llm.runner import Runner
from trt_collectives.runtime.peers import Peers


class Caller:
    """What the caller of ``generate`` adds to the loop, as transformers does it. A follower has none."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, config = arguments, arguments.config
        self._scores, self._logits = (
            list[torch.Tensor]() if is_wanted and config.return_dict_in_generate else None
            for is_wanted in (config.output_scores, config.output_logits)
        )

    def choose(self, sequences: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits = logits[:, -1].to(sequences.device, torch.float32, copy=True)
        scores = self.arguments.processors(sequences, logits)
        if scores.shape != logits.shape:
            raise ValueError(f"a logits processor returned the shape {list(scores.shape)}, not {list(logits.shape)}")
        for kept, value in ((self._scores, scores), (self._logits, logits)):
            if kept is not None:
                kept.append(value)
        samples = self.arguments.config.do_sample
        tokens: torch.Tensor = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if samples else scores.argmax(-1)
        return tokens

    def stops(self, sequences: torch.Tensor) -> torch.Tensor:
        stops: torch.Tensor = self.arguments.own_criteria(sequences, None if self._scores is None else (*self._scores,))
        return stops.expand(len(sequences)).long()

    def result(self, sequences: torch.Tensor) -> Any:
        if not self.arguments.config.return_dict_in_generate:
            return sequences
        new = sequences.shape[1] - self.arguments.input_ids.shape[1]
        scores, logits = (None if kept is None else tuple(kept[:new]) for kept in (self._scores, self._logits))
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)


class Decoding:
    """A request that is open."""

    def __init__(self, request: Request, arrivals: Sequence[Entry], peers: Peers, caller: Caller | None) -> None:
        self._request, self._peers, self._caller = request, peers, caller
        callers = [entry for entry in arrivals if entry.purpose != FOLLOW]
        self._limits, self._arrivals = Limits.in_terms(callers[0].terms), arrivals
        # A row stops if any rank's criteria stop it, which takes a second vote.
        self._has_criteria = any(entry.preferences["has_criteria"] for entry in callers)
        self._pads = any(entry.preferences["pads"] for entry in callers)
        self._defers = all(entry.preferences["defers"] for entry in callers)
        self._streamer = None if caller is None else caller.arguments.streamer
        # For each token that is on its way to the streamer, whether it came after a failure.
        self._are_void: deque[torch.Tensor] = deque()

    def run(self, runner: Runner, device: torch.device) -> Any:
        own = None if self._caller is None else self._caller.arguments.prompt
        sequences, mask, positions = prompt.shared(own, self._arrivals, self._peers, device)
        # No choice or stop, and then each value of the failure's flag.
        batch = len(sequences)
        self._nothing, *self._flags = torch.tensor([0] * batch + [0, 1], device=device).split([batch, 1, 1])
        with runner.request(batch, mask):
            sequences, has_failed = self._loop(runner, sequences, positions)
        if has_failed:
            self._request.abandon()
        return None if self._caller is None else self._caller.result(sequences)

    def put(self, tokens: torch.Tensor) -> None:
        """Stands in for the streamer."""
        if not self._are_void.popleft() and self._streamer is not None:
            self._request.attempt(self._streamer.put, tokens)

    def _loop(self, runner: Runner, sequences: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, bool]:
        limits, streamer = self._limits, None if self._streamer is None else self
        # Deferred, the host launches each step before it waits for the last one's token, and takes the extra step back.
        check = DeferredStopCheck(sequences, limits.max_length, None, False, streamer) if self._defers else None
        check = check or StopCheck(streamer)
        inputs, is_running = sequences, sequences.new_ones(len(sequences), dtype=torch.bool)
        end_tokens = sequences.new_tensor(limits.end_tokens)
        while True:
            logits = runner(inputs, positions)
            choice = self._of_caller(Caller.choose, sequences, logits)
            tokens, has_failed = self._vote(choice if self._peers.is_first else None, sequences.device)
            if streamer is not None:
                self._are_void.append(has_failed.to("cpu", non_blocking=True))
            if self._pads and limits.pad_token is not None:
                tokens = tokens.where(is_running, limits.pad_token)
            inputs = tokens[:, None]
            sequences, positions = torch.cat([sequences, inputs], 1), positions[:, -1:] + 1
            stops = has_failed
            if self._has_criteria:
                stops, has_failed = self._vote(self._of_caller(Caller.stops, sequences), sequences.device)
                stops = stops | has_failed
            is_running = is_running.masked_fill(stops.bool(), False)
            if limits.end_tokens:
                is_running &= (inputs != end_tokens).all(1)
            length = sequences.shape[1]
            if check(is_running, tokens, length) or length >= limits.max_length:
                return sequences[:, : length - check.finish()], bool(has_failed)

    def _of_caller(self, step: Callable[..., torch.Tensor], *args: torch.Tensor) -> torch.Tensor | None:
        return None if self._caller is None else self._request.attempt(step, self._caller, *args)

    def _vote(self, values: torch.Tensor | None, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The greatest value for each row, and whether any rank has failed. Both are on the prompt's device."""
        own = self._nothing if values is None else values.to(self._nothing.device)
        result = self._peers.all_reduce_max(torch.cat([own, self._flags[self._request.has_failed()]])).to(device)
        return result[:-1], result[-1:]
