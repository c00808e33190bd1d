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
        return [torch.zeros(*shape, dtype=dtype, device=device) for dtype, shape in self._caches()]

    def examples(self, device: torch.device) -> tuple[list[torch.Tensor], Any]:
        """Arguments of ``Step.forward``, and their ``dynamic_shapes`` for export."""
        ranges = self._ranges(PREFILL)
        dims = {name: torch.export.Dim(name, min=1, max=most) for name, (_, _, most) in ranges.items() if most > 1}
        examples, dynamic = [], torch.export.ShapesCollection()
        for dtype, sizes in self._inputs():
            shape = [ranges[size][1] if isinstance(size, str) else size for size in sizes]
            examples.append(torch.empty(shape, dtype=dtype, device=device))
            dynamic[examples[-1]] = {dim: dims[size] for dim, size in enumerate(sizes) if size in dims}
        return examples, dynamic

    def input_specs(self) -> list[Any]:
        """The same as Torch-TensorRT's ``Input``s, with a profile for prefill and one for decode."""
        import torch_tensorrt

        def profile(index: int, sizes: Sequence[Any]) -> dict[str, tuple[int, ...]]:
            shapes = zip(*(self._ranges(index).get(size, (size,) * 3) for size in sizes), strict=True)
            return dict(zip(("min_shape", "opt_shape", "max_shape"), shapes, strict=True))

        return [
            torch_tensorrt.Input(profiles=[profile(PREFILL, sizes), profile(DECODE, sizes)], dtype=dtype)
            if any(isinstance(size, str) for size in sizes)
            else torch_tensorrt.Input(sizes, dtype=dtype)
            for dtype, sizes in self._inputs()
        ]

    def _inputs(self) -> list[tuple[torch.dtype, Sequence[Any]]]:
        """The dtype and shape of each, with names for the sizes that vary."""
        tokens = (torch.int64, ("batch", "tokens"))
        return [tokens, tokens, (torch.bool, ("batch", "span")), (torch.int32, (1,)), *self._caches()]

    def _caches(self) -> list[tuple[torch.dtype, Sequence[int]]]:
        return [
            (getattr(torch, dtype), (self.max_batch, heads, self.max_length, width))
            for heads, width, dtype in self.caches
        ]

    def _ranges(self, profile: int) -> dict[str, tuple[int, int, int]]:
        """The least, the usual and the greatest value of each size."""
        # For exactly one row, the builder stores each matrix a second time, in a layout for vectors.
        tokens = (2 if self.max_batch == 1 else 1) if profile == DECODE else self.max_tokens
        return {
            "batch": (1, self.max_batch, self.max_batch),
            "tokens": (1, 1 if profile == DECODE else min(tokens, _USUAL_LENGTH), tokens),
            "span": (1, min(self.max_length, _USUAL_LENGTH), self.max_length),
        }
