"""The sizes that the prefill and decode engines are built for, and their inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trt_collectives.ops.attention import DecodeAttention
from trt_collectives.ops.dtypes import dtype_name

# The most tokens of the whole batch in one chunk of prefill, which bounds its activations.
PREFILL_TOKENS = 2048
# A batch has at least 1/N of the rows of its profile, which keeps prefill compute-bound.
_ROWS_BETWEEN_PROFILES = 4
# Up to so many rows, a matmul is memory-bound.
_FEW_ROWS = 16
# The most rows of logits from one chunk. With a large vocabulary they would else be most of the activations.
_LOGIT_ROWS = 256
# The length that TensorRT tunes for.
_USUAL_LENGTH = 512
BITS_IN_A_WORD = 32

# For each optimization profile: the min, opt and max value of each dynamic size.
Ranges = Sequence[Mapping[str, tuple[int, int, int]]]


class TensorType(NamedTuple):
    dtype: torch.dtype
    # Each is a number, or the name of a dynamic size: "batch", "tokens", "kv_len" or "logits".
    sizes: Sequence[int | str]

    def shape(self, dynamic: Mapping[str, int]) -> list[int]:
        return [dynamic[size] if isinstance(size, str) else size for size in self.sizes]


class Profile(NamedTuple):
    """The greatest sizes in one of an engine's optimization profiles."""

    batch: int
    tokens: int

    @property
    def logits(self) -> int:
        """The most positions whose logits a call gives."""
        return min(self.tokens, max(2, _LOGIT_ROWS // self.batch))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Saved models hold a Layout as JSON: only add fields, with defaults."""

    max_batch: int
    max_length: int
    vocabulary: int
    # The KV cache: heads, head_dim and dtype of this rank's keys and then values, layer after layer.
    caches: Sequence[tuple[int, int, str]]
    # Each engine's optimization profiles. A batch takes the last one that it fits.
    prefill_profiles: Sequence[Profile]
    decode_profiles: Sequence[Profile]
    # The layers that decode with our kernel.
    kernel_calls: Sequence[DecodeAttention] = ()
    # The caches that decode attends to with TensorRT's layers, by index, and why.
    masked_caches: Sequence[int] = ()
    why_masked: str = ""
    # Whether those layers take kv_len as a size, as in format 1. Otherwise they read all of max_length.
    decode_has_kv_len: bool = False
    # Whether prefill is told which positions' logits to give. Before format 3 it gave the last one's.
    has_logit_positions: bool = False
    logits_dtype: str = "float32"
    # The quantized matmuls: the stage, the format, the method, and how many.
    matmuls: Sequence[tuple[str, str, str, int]] = ()

    @staticmethod
    def of(updates: Sequence[torch.Tensor], logits: torch.Tensor, max_batch: int, max_length: int) -> Layout:
        caches = [(x.shape[1], x.shape[3], dtype_name(x.dtype)) for x in updates]
        prefill, rows = list[Profile](), max_batch
        while not prefill or prefill[-1].tokens < min(max_length, PREFILL_TOKENS // 2):
            prefill.append(Profile(rows, min(max_length, max(2, PREFILL_TOKENS // rows))))
            rows = -(-rows // _ROWS_BETWEEN_PROFILES)
        decode = [Profile(rows, 1) for rows in dict.fromkeys((max_batch, min(max_batch, _FEW_ROWS)))]
        layout = Layout(max_batch, max_length, logits.shape[-1], caches, prefill, decode)
        return dataclasses.replace(layout, has_logit_positions=True, logits_dtype=dtype_name(logits.dtype))

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> Layout:
        fields = dict(plain)
        fields["caches"] = list(map(tuple, plain["caches"]))
        fields["kernel_calls"] = [DecodeAttention(**each) for each in plain["kernel_calls"]]
        for name in ("prefill_profiles", "decode_profiles"):
            fields[name] = list(map(Profile._make, plain[name]))
        return Layout(**fields)

    def cache_types(self) -> dict[str, TensorType]:
        """An engine is given the first rows of each cache."""
        return {
            f"caches_{index}": TensorType(getattr(torch, dtype), ("batch", heads, self.max_length, head_dim))
            for index, (heads, head_dim, dtype) in enumerate(self.caches)
        }

    def step_inputs(self) -> dict[str, TensorType]:
        """The arguments of ``Step.forward``."""
        tokens = TensorType(torch.int64, ("batch", "tokens"))
        return {
            "input_ids": tokens,
            "position_ids": tokens,
            "attention_mask": TensorType(torch.bool, ("batch", "kv_len")),
            "past_len": TensorType(torch.int32, (1,)),
            **({"logit_positions": TensorType(torch.int64, ("logits",))} if self.has_logit_positions else {}),
            **self.cache_types(),
        }

    def kernel_inputs(self) -> dict[str, TensorType]:
        """What all calls of the decode kernel share, in the plugin's order."""
        of_rows = TensorType(torch.int32, ("batch",))
        return {
            "cache_addresses": TensorType(torch.int64, (1 + len(self.caches),)),
            "cache_slots": of_rows,
            "left_padding": of_rows,
            "past_lens": of_rows,
            "visible_bits": TensorType(torch.int32, (self.max_batch, -(-self.max_length // BITS_IN_A_WORD))),
        }

    def position_bytes(self, caches: Sequence[int] | None = None) -> int:
        """What one position of one row takes in these caches, or in all."""
        chosen = self.caches if caches is None else [self.caches[index] for index in caches]
        return sum(heads * head_dim * getattr(torch, dtype).itemsize for heads, head_dim, dtype in chosen)

    def ranges(self, profiles: Sequence[Profile]) -> Ranges:
        usual = min(self.max_length, _USUAL_LENGTH)
        return [
            {
                "batch": (1, batch, batch),
                "tokens": (1, min(tokens, usual), tokens),
                "kv_len": (self.max_length,) * 3 if tokens == 1 else (1, usual, self.max_length),
                "logits": (1, 1, Profile(batch, tokens).logits),
            }
            for batch, tokens in profiles
        ]


def profile_for(batch: int, profiles: Sequence[Profile]) -> int:
    return max(index for index, profile in enumerate(profiles) if batch <= profile.batch)
