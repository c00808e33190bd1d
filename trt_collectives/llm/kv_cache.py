"""The KV caches of a model, and the state of the request that is using them, as inputs for the engines."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from trt_collectives.llm.layout import BITS_IN_A_WORD, Layout

# Activations, execution contexts and communicators come after the check, so its advice leaves them this much.
_ROOM_FOR_THE_REST = 2 << 30


def require_memory(layout: Layout, other_bytes: int, device: torch.device) -> None:
    """``other_bytes`` have yet to be placed on the device too."""
    needed = layout.position_bytes() * layout.max_batch * layout.max_length
    if needed + other_bytes > _free_bytes(device):
        # A dropped model may hold GPU memory until the garbage collector runs.
        gc.collect()
    if needed > (free := max(0, _free_bytes(device) - other_bytes)):
        raise ValueError(
            f"the KV cache for max_batch={layout.max_batch} and max_length={layout.max_length} takes {needed:,} bytes "
            f"on this rank, but its GPU has {free:,} free beside the weights; keep max_batch * max_length below "
            f"{max(0, free - _ROOM_FOR_THE_REST) // layout.position_bytes():,}, or use more ranks"
        )


def _free_bytes(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return torch.cuda.mem_get_info(device)[0] + unused


class KVCache:
    """Decode's inputs stay at their addresses, for its CUDA graphs. A batch has the first rows of each tensor."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._types = layout.step_inputs() | (layout.kernel_inputs() if layout.kernel_calls else {})
        most = {"batch": layout.max_batch, "tokens": 1, "kv_len": layout.max_length, "logits": 1}
        self._tensors = {
            name: torch.zeros(each.shape(most), dtype=each.dtype, device=device) for name, each in self._types.items()
        }
        self.tensors = [self._tensors[name] for name in layout.cache_types()]
        # The request's mask over all of max_length. The input attention_mask holds the first kv_len columns.
        self._mask = torch.ones_like(self._tensors["attention_mask"])
        if layout.kernel_calls:
            # The kernel's thread blocks count their arrivals here, so that the last one merges the KV splits.
            counters = layout.max_batch * max(call.heads for call in layout.kernel_calls)
            self._counters = torch.zeros(counters, dtype=torch.int32, device=device)
            addresses = [tensor.data_ptr() for tensor in (self._counters, *self.tensors)]
            self._tensors["cache_addresses"].copy_(torch.tensor(addresses))
            self._tensors["cache_slots"].copy_(torch.arange(layout.max_batch))
            self._tensors["past_len"] = self._tensors["past_lens"][:1]
        self._batch = self._kv_len = self.past_len = 0

    @contextlib.contextmanager
    def in_use(self, batch: int, attention_mask: torch.Tensor | None) -> Iterator[None]:
        """The caches hold zeros before and after. A mask alone would not hide a NaN from the next request."""
        self._batch, self._kv_len = batch, 0
        self._mask.fill_(True)
        if attention_mask is not None:
            self._mask[:batch, : attention_mask.shape[1]].copy_(attention_mask)
        if self._layout.kernel_calls:
            self._describe_mask_to_kernel()
        try:
            yield
        finally:
            for tensor in self.tensors:
                tensor[:batch, :, : self.past_len].zero_()
            self.past_len = 0

    def for_prefill(self, input_ids: torch.Tensor, position_ids: torch.Tensor, logits: int) -> dict[str, torch.Tensor]:
        """Asks for the logits of so many last positions. Counts the tokens as written."""
        self._advance(length := input_ids.shape[1])
        tokens = {"input_ids": input_ids, "position_ids": position_ids.expand_as(input_ids)}
        tokens["logit_positions"] = torch.arange(length - logits, length, device=self._device)
        inputs = {name: tensor.to(self._device, torch.int64) for name, tensor in tokens.items()}
        return self._rows() | inputs | {"attention_mask": self._mask[: self._batch, : self.past_len]}

    def stage_token(self, input_ids: torch.Tensor, position_ids: torch.Tensor, kv_len: int) -> None:
        """Puts each row's next token where decode reads it, and counts it as written."""
        self._advance(1)
        self._tensors["input_ids"][: self._batch].copy_(input_ids)
        self._tensors["position_ids"][: self._batch].copy_(position_ids)
        if kv_len != self._kv_len:
            # The model's causal rule hides the columns after the new token.
            self._decode_mask(kv_len).copy_(self._mask[: self._batch, :kv_len])
            self._kv_len = kv_len

    def for_decode(self, kv_len: int) -> dict[str, torch.Tensor]:
        return self._rows() | {"attention_mask": self._decode_mask(kv_len)}

    def _advance(self, tokens: int) -> None:
        # TensorRT ignores a write past the end.
        if self.past_len + tokens > self._layout.max_length:
            raise ValueError(f"the cache is full: it was compiled with max_length={self._layout.max_length}")
        self._tensors.get("past_lens", self._tensors["past_len"]).fill_(self.past_len)
        self.past_len += tokens

    def _rows(self) -> dict[str, torch.Tensor]:
        whole = self._layout.cache_types() if self._layout.decode_has_kv_len else ()
        return {
            name: tensor[: self._batch] if self._types[name].sizes[0] == "batch" and name not in whole else tensor
            for name, tensor in self._tensors.items()
        }

    def _decode_mask(self, kv_len: int) -> torch.Tensor:
        return self._tensors["attention_mask"].view(-1)[: self._batch * kv_len].view(self._batch, kv_len)

    def _describe_mask_to_kernel(self) -> None:
        mask, words = self._mask[: self._batch], self._tensors["visible_bits"][: self._batch]
        self._tensors["left_padding"][: self._batch].copy_(mask.int().argmax(1))
        bits = torch.nn.functional.pad(mask, (0, words.shape[1] * BITS_IN_A_WORD - mask.shape[1]))
        places = torch.arange(BITS_IN_A_WORD, dtype=torch.int32, device=self._device)
        words.copy_((bits.view(*words.shape, -1).int() << places).sum(-1))
