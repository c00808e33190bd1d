"""Feeds tokens to the engines of prefill and decode, and owns their KV cache and CUDA graphs."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import fx

from trt_collectives.compiler import stepping
from trt_collectives.integrations import device as gpu
from trt_collectives.llm.kv_cache import KVCache
from trt_collectives.llm.layout import profile_for
from trt_collectives.llm.parts import Parts
from trt_collectives.report.partition import partition_of
from trt_collectives.runtime import attention_check, connection
from trt_collectives.runtime.replay import Replay
from trt_collectives.schedule import schedule_of

logger = logging.getLogger("trt_collectives")

# Where decode takes kv_len as a size, it is rounded up to a power of two, at least this, to need few CUDA graphs.
LEAST_KV_LEN = 256


class _Stage:
    """The module of prefill or of decode. It takes its inputs by the names of its placeholders."""

    def __init__(self, module: fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> None:
        self.module, self.engines, self._weights = module, stepping.engines_in(module), weights
        self._names = [str(node.target) for node in module.graph.find_nodes(op="placeholder")]

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        arguments = (inputs[name] if name in inputs else self._weights[name] for name in self._names)
        logits: torch.Tensor = self.module(*arguments)[0]
        return logits


class Runner:
    def __init__(self, parts: Parts, device: torch.device) -> None:
        self._prefill_stage = _Stage(parts.prefill, parts.weights)
        self._decode_stage = _Stage(parts.decode, parts.weights)
        self._engines = list(dict.fromkeys([*self._prefill_stage.engines, *self._decode_stage.engines]))
        self._layout, self._device = parts.layout, device
        self._groups = [group.ranks for group in schedule_of(parts.decode).groups()]
        self._captured_on: object = None
        self._replay: Replay | None = None
        self.cache: KVCache | None = None

    def __del__(self) -> None:
        # The engines are in the cycles of their graph modules, and their contexts would hold the weights and caches.
        if hasattr(self, "cache") and not sys.is_finalizing():
            self.free()

    def start(self) -> list[str]:
        """Loads the engines, and checks our kernel on this GPU. Returns what the checks found."""
        for engine in self._engines:
            engine.load(self._device)
        layout = self._layout
        kinds = {(replace(call, cache=0), layout.caches[2 * call.cache][2]): None for call in layout.kernel_calls}
        return [attention_check.check(vars(call), getattr(torch, dtype), self._device) for call, dtype in kinds]

    def prepare(self, batch: int) -> None:
        """Makes all that a request needs, so that a rank which is short of memory fails before its first collective."""
        if self.cache is None:
            self._allocate()
        # A CUDA graph holds the communicators of the groups that it was captured on.
        if (groups := [connection.current().ranks[each] for each in self._groups]) != self._captured_on:
            self.release_graphs()
            self._captured_on = groups
        connection.current().graph_holders.add(self)
        for profile in range(len(self._layout.prefill_profiles)):
            self._select_prefill(profile)
        self._select_decode(batch, self._kv_len_after(0))

    def _allocate(self) -> None:
        """The KV cache, and the memory for activations that all execution contexts share."""
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            size = max((engine.cuda_engine.device_memory_size_v2 for engine in self._engines), default=0)
            activations = torch.empty(size, dtype=torch.uint8, device=self._device)
            self.cache, self._activations = KVCache(self._layout, self._device), activations
        self._replay = Replay(self._device) if self._may_replay(activations) else None

    def free(self) -> None:
        self.release_graphs()
        for engine in self._engines:
            engine.drop_contexts()
        self.cache = self._replay = None
        vars(self).pop("_activations", None)

    def release_graphs(self) -> None:
        """Drops the CUDA graphs and the contexts that hold torch's communicator, until the next request."""
        if self._replay is not None:
            self._replay.forget()
        for engine in self._engines:
            if engine.bindings.has_native_collectives:
                engine.drop_contexts()

    def request(self, batch: int, attention_mask: torch.Tensor | None) -> contextlib.AbstractContextManager[None]:
        """After ``prepare``. ``attention_mask`` is the prompt's, or None if it has no padding."""
        assert self.cache is not None
        return self.cache.in_use(batch, attention_mask)

    def __call__(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        """Decode for one token, else chunked prefill. Returns the last logits, which the next call overwrites."""
        if input_ids.shape[1] == 1:
            return self._decode(input_ids, position_ids)
        *_, logits = self._prefill(input_ids, position_ids, gives_all=False)
        return logits

    def all_logits(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> Iterator[torch.Tensor]:
        """Those of each position, a chunk at a time. The next chunk overwrites them."""
        return self._prefill(input_ids, position_ids, gives_all=True)

    def _prefill(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, *, gives_all: bool
    ) -> Iterator[torch.Tensor]:
        assert self.cache is not None
        self._select_prefill(index := profile_for(len(input_ids), self._layout.prefill_profiles))
        profile = self._layout.prefill_profiles[index]
        size = profile.logits if gives_all else profile.tokens
        for ids, positions in zip(input_ids.split(size, 1), position_ids.split(size, 1), strict=True):
            yield self._prefill_stage(self.cache.for_prefill(ids, positions, ids.shape[1] if gives_all else 1))

    def _decode(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        cache = self.cache
        assert cache is not None
        batch, kv_len = len(input_ids), self._kv_len_after(cache.past_len)
        cache.stage_token(input_ids, position_ids, kv_len)

        def run() -> torch.Tensor:
            self._select_decode(batch, kv_len)
            return self._decode_stage(cache.for_decode(kv_len))

        return run() if self._replay is None else self._replay((batch, kv_len), run)

    def _kv_len_after(self, past_len: int) -> int:
        most = self._layout.max_length
        return min(most, max(LEAST_KV_LEN, 1 << past_len.bit_length())) if self._layout.decode_has_kv_len else most

    def _select_prefill(self, profile: int) -> None:
        for engine in self._prefill_stage.engines:
            engine.select(("prefill", profile), profile, self._activations)

    def _select_decode(self, batch: int, kv_len: int) -> None:
        profile = profile_for(batch, self._layout.decode_profiles)
        for engine in self._decode_stage.engines:
            engine.select(("decode", batch, kv_len), profile, self._activations)

    def _may_replay(self, on_device: torch.Tensor) -> bool:
        if not (self._engines and gpu.holds(on_device)):
            return False
        partition = partition_of(self._decode_stage.module)
        is_inside = all(each.placement != "pytorch" for each in schedule_of(self._decode_stage.module).collectives)
        # Between engines, a size travels through the host.
        is_one_engine = partition.engines == 1 and not partition.in_pytorch and is_inside
        reason = stepping.why_no_cuda_graph() if is_one_engine else "it is not one engine"
        if any(engine.cuda_engine.streamable_weights_size for engine in self._decode_stage.engines):
            reason = "TensorRT cannot capture an engine that streams its weights"
        if reason is not None:
            logger.info("decode is not captured as a CUDA graph: %s", reason)
        return reason is None
