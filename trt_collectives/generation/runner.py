"""Feeds tokens to a compiled ``Step``, and owns its caches."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import torch

from trt_collectives.engine import stepping
from trt_collectives.generation.layout import DECODE, PREFILL, Layout
from trt_collectives.generation.replay import Replay
from trt_collectives.report.report import explain
from trt_collectives.runtime import device as gpu

logger = logging.getLogger("trt_collectives")

# Decode reads the filled part of the cache rounded up to this, so that one CUDA graph serves as many tokens.
SPAN_STEP = 256


class Runner:
    def __init__(self, module: torch.nn.Module, layout: Layout, device: torch.device) -> None:
        self._module, self._layout, self._device = module, layout, device
        self._engines = stepping.Engines(module)
        report = explain(module)
        self._is_one_engine = len(self._engines) == 1 and not report.in_pytorch
        self._replay: Replay | None = None
        self._replays = False
        self._profile: int | None = None
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self.caches = layout.new_caches(device)
            # Decode's inputs stay at these addresses.
            self._input_ids, self._position_ids = (
                torch.zeros(layout.max_batch, 1, dtype=torch.int64, device=device) for _ in range(2)
            )
            self._is_token = torch.ones(layout.max_batch * layout.max_length, dtype=torch.bool, device=device)
            self._filled = torch.zeros(1, dtype=torch.int32, device=device)
        self._length = 0

    @contextlib.contextmanager
    def request(self, batch: int) -> Iterator[None]:
        """The caches hold zeros before and after. A mask alone would not hide a NaN from the next request."""
        self._replays = self._may_replay()
        self._profile = None
        self._is_token.fill_(True)
        try:
            yield
        finally:
            if self._replay is not None:
                self._replay.forget()
            for cache in self.caches:
                cache[:batch, :, : self._length].zero_()
            self._length = 0

    def __call__(self, input_ids: torch.Tensor, position_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        """The last logits after the new tokens. ``mask`` covers the earlier ones too; None means no padding."""
        if input_ids.shape[1] == 1:
            return self._decode(input_ids, position_ids, mask)
        size = self._layout.max_tokens
        for ids, positions in zip(input_ids.split(size, 1), position_ids.split(size, 1), strict=True):
            logits = self._prefill(ids, positions, mask)
        return logits

    def _prefill(self, input_ids: torch.Tensor, position_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        self._begin_call(PREFILL, input_ids.shape[1])
        is_token = self._mask_of(len(input_ids), self._length) if mask is None else mask[:, : self._length].bool()
        inputs = input_ids.long(), position_ids.long().expand_as(input_ids), is_token
        return self._run(*(tensor.contiguous() for tensor in inputs))

    def _decode(self, input_ids: torch.Tensor, position_ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        self._begin_call(DECODE, 1)
        batch, span = len(input_ids), min(-(-self._length // SPAN_STEP) * SPAN_STEP, self._layout.max_length)
        # The model's causal rule hides the columns after the new token, whatever they hold.
        is_token = self._mask_of(batch, span)
        if mask is not None:
            is_token[:, : self._length].copy_(mask)
        inputs = self._input_ids[:batch].copy_(input_ids), self._position_ids[:batch].copy_(position_ids), is_token
        if not self._replays:
            return self._run(*inputs)
        self._replay = self._replay or Replay(self._device)
        return self._replay(lambda: self._run(*inputs), span)

    def _begin_call(self, profile: int, tokens: int) -> None:
        # TensorRT ignores a write past the end.
        if self._length + tokens > self._layout.max_length:
            raise ValueError(f"the cache is full: it was compiled with max_length={self._layout.max_length}")
        if profile != self._profile:
            if self._replay is not None:
                self._replay.forget()
            self._engines.use_profile(profile)
            self._profile = profile
        self._filled.fill_(self._length)
        self._length += tokens

    def _mask_of(self, batch: int, span: int) -> torch.Tensor:
        return self._is_token[: batch * span].view(batch, span)

    def _run(self, *inputs: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._module(*inputs, self._filled, *self.caches)
        return logits

    def _may_replay(self) -> bool:
        if not (self._engines and gpu.holds(self._filled)):
            return False
        # Between engines, a size travels through the host.
        obstacle = stepping.obstacle_to_capture() if self._is_one_engine else "the model is not one engine"
        if obstacle is not None:
            logger.info("decode is not captured as a CUDA graph: %s", obstacle)
        return obstacle is None
