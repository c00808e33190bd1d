"""The sizes that an engine for generation is built for, and its inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

# The optimization profiles, by index.
PREFILL, DECODE = 0, 1
# A longer prompt takes several calls, which bounds the engine's activations.
_LONGEST_CALL = 2048
# The length that TensorRT tunes for.
_USUAL_LENGTH = 512


@dataclasses.dataclass(frozen=True)
class Layout:
    """Saved models hold it as JSON: only add fields, with defaults."""

    max_batch: int
    max_length: int
    # The most tokens of each row in one call.
    max_tokens: int
    vocabulary: int
    # Heads, width and dtype of this rank's keys and then values, layer after layer.
    caches: Sequence[tuple[int, int, str]]

    @staticmethod
    def of(updates: Sequence[torch.Tensor], vocabulary: int, max_batch: int, max_length: int) -> Layout:
        caches = [(x.shape[1], x.shape[3], str(x.dtype).removeprefix("torch.")) for x in updates]
        return Layout(max_batch, max_length, min(max_length, _LONGEST_CALL), vocabulary, caches)

    def new_caches(self, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.zeros(self.max_batch, heads, self.max_length, width, dtype=getattr(torch, dtype), device=device)
            for heads, width, dtype in self.caches
        ]

    def input_specs(self) -> list[Any]:
        """Torch-TensorRT's ``Input``s for the arguments of ``Step.forward``."""
        import torch_tensorrt

        batch = (1, self.max_batch, self.max_batch)
        tokens = (1, min(self.max_tokens, _USUAL_LENGTH), self.max_tokens)
        span = (1, min(self.max_length, _USUAL_LENGTH), self.max_length)
        ranges = {
            PREFILL: {"batch": batch, "tokens": tokens, "span": span},
            DECODE: {"batch": batch, "tokens": (1, 1, 1), "span": span},
        }

        def dynamic(dtype: torch.dtype, *names: str) -> Any:
            shapes = [zip(*(ranges[profile][name] for name in names), strict=True) for profile in sorted(ranges)]
            profiles = [dict(zip(("min_shape", "opt_shape", "max_shape"), each, strict=True)) for each in shapes]
            shared = {dim: name for dim, name in enumerate(names) if ranges[PREFILL][name][-1] > 1}
            return torch_tensorrt.Input(profiles=profiles, shared_dims=shared, dtype=dtype)

        return [
            dynamic(torch.int64, "batch", "tokens"),
            dynamic(torch.int64, "batch", "tokens"),
            dynamic(torch.bool, "batch", "span"),
            torch_tensorrt.Input((1,), dtype=torch.int32),
            *(
                torch_tensorrt.Input((self.max_batch, heads, self.max_length, width), dtype=getattr(torch, dtype))
                for heads, width, dtype in self.caches
            ),
        ]
