"""The model that ``compile_causal_lm`` returns. Its ``generate`` is transformers' own."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutput

from trt_collectives.compiler.activation import refuse_to_run
from trt_collectives.errors import CollectiveError
from trt_collectives.llm import attention_report
from trt_collectives.llm.consensus import Consensus, Peers
from trt_collectives.llm.folder import save
from trt_collectives.llm.parts import Parts
from trt_collectives.llm.runner import Runner
from trt_collectives.schedule import schedule_of

_USUAL_ARGUMENTS = ("attention_mask", "position_ids", "use_cache", "synced_gpus", "streamer", "tokenizer")


class CompiledCausalLM(torch.nn.Module, transformers.GenerationMixin):  # type: ignore[misc]
    """Every rank calls ``generate`` with the same request, and gets the same tokens."""

    main_input_name = "input_ids"

    def __init__(self, parts: Parts, device: torch.device, *, can_run: bool = True) -> None:
        super().__init__()
        self.prefill, self.decode, self.weights, self.layout = parts[:4]
        self.config, self.generation_config = copy.deepcopy(parts.config), copy.deepcopy(parts.generation_config)
        self.device, self.dtype = device, getattr(torch, self.layout.caches[0][2])
        self.runner = Runner(parts, device)
        self._groups = schedule_of(self.prefill).groups()
        self._busy, self._can_run = threading.Lock(), can_run
        self._kernel_checks: list[str] = []
        if can_run:
            with self._on_own_device():
                self._kernel_checks = self.runner.start()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of transformers' ``generate``, for greedy search and sampling."""
        # transformers leaves its usual path for these before it calls any method below.
        if kwargs.get("custom_generate") is not None:
            _refuse("custom_generate")
        if kwargs.get("cache_implementation") == "paged":
            _refuse("cache_implementation='paged'")
        return super().generate(*args, **kwargs)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes this rank's files into the folder, for ``load_causal_lm``. Collective over the model's groups.

        A model that the folder holds already is replaced only once every rank has written the new one.
        """
        save(folder, Parts(self.prefill, self.decode, self.weights, self.layout, self.config, self.generation_config))

    def describe_attention(self) -> list[str]:
        """For ``explain``."""
        return attention_report.describe(self.layout, self._kernel_checks)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        **_: Any,
    ) -> Any:
        if position_ids is None or not self._busy.locked():
            raise TypeError("this model is called only by its generate, which gives logits with output_logits=True")
        return CausalLMOutput(logits=self.runner(input_ids, position_ids))

    # The methods below are those that transformers' generate calls.

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def _get_deprecated_gen_repo(self, generation_mode: Any, *_: Any, **__: Any) -> None:
        """The first hook that sees the mode. For some modes, transformers would go on to download code."""
        if generation_mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            _refuse(generation_mode.value.replace("_", " "))

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> None:
        """The runner owns the KV cache. The options overridden here would not change the tokens."""
        if generation_config.cache_implementation not in (None, "dynamic", "static"):
            _refuse(f"cache_implementation={generation_config.cache_implementation!r}")
        generation_config.use_cache, generation_config.prefill_chunk_size = True, None

    def _valid_auto_compile_criteria(self, *_: Any, **__: Any) -> bool:
        """For a compiled model, transformers launches each step before it waits for the last one's token."""
        return self.device.type == "cuda"

    def get_compiled_call(self, *_: Any) -> Any:
        return self.__call__

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        """transformers calls this for greedy search too."""
        _require_supported(generation_config, kwargs)
        mask, position_ids = kwargs.get("attention_mask"), kwargs["position_ids"]
        self._require_within_limits(input_ids, mask, position_ids, stopping_criteria.max_length)
        prompt = {"prompts": input_ids, "masks": mask, "positions": position_ids}
        kwargs["synced_gpus"] = False
        if not self._can_run:
            refuse_to_run()
        peers = Peers(self._groups, self.device)
        with self._serving(peers, len(input_ids), mask):
            if not peers:
                return super()._sample(input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)
            consensus = Consensus(peers, prompt, stopping_criteria, generation_config)
            processors = transformers.LogitsProcessorList([*logits_processor, consensus.choose])
            generation_config.do_sample = False
            result = super()._sample(input_ids, processors, consensus.criteria(), generation_config, **kwargs)
        if consensus.scores:
            result.scores = consensus.scores[: len(result.scores)]
        return result

    @contextlib.contextmanager
    def _serving(self, peers: Peers, batch: int, mask: torch.Tensor | None) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise CollectiveError("the model is generating already, and has one cache; run one request at a time")
        try:
            with self._on_own_device():
                with contextlib.ExitStack() as undo:
                    undo.callback(self.runner.free)
                    with peers.all_or_none("allocate its KV cache or its execution contexts"):
                        self.runner.prepare(batch)
                    undo.pop_all()
                with self.runner.request(batch, mask):
                    yield
        finally:
            self._busy.release()

    def _on_own_device(self) -> contextlib.AbstractContextManager[object]:
        """A streamer's thread starts on the first GPU."""
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def _require_within_limits(self, input_ids: Any, mask: Any, position_ids: Any, total: int) -> None:
        layout = self.layout
        if input_ids.dim() != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"input_ids must be integers of shape [batch, tokens], with one token at least, not {input_ids.dtype} "
                f"of shape {list(input_ids.shape)}"
            )
        batch, length = input_ids.shape
        if batch > layout.max_batch:
            raise ValueError(
                f"the request has {batch} sequences, but the model was compiled with max_batch={layout.max_batch}; "
                "split the batch, or compile for a larger one"
            )
        if total > layout.max_length:
            remaining = layout.max_length - length
            hint = f"pass max_new_tokens={remaining} or less" if remaining > 0 else "shorten the prompt"
            raise ValueError(
                f"the request is for {length} tokens of prompt and {total - length} new ones, but the model was "
                f"compiled with max_length={layout.max_length}; {hint}, or compile for a greater length"
            )
        if mask is not None and mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, but input_ids has {[batch, length]}")
        if position_ids.shape not in ((batch, length), (1, length)):
            # transformers drops a mask of all ones, once it has derived the positions from it.
            name = "attention_mask or position_ids" if mask is None else "position_ids"
            raise ValueError(f"{name} has shape {list(position_ids.shape)}, but input_ids has {[batch, length]}")
        # An engine does not check its indices.
        for token in map(int, input_ids.aminmax()):
            if not 0 <= token < layout.vocabulary:
                raise ValueError(f"input_ids holds the token {token}, but the model has {layout.vocabulary} tokens")


def _require_supported(config: Any, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in _USUAL_ARGUMENTS:
            _refuse(name)
    if config.guidance_scale not in (None, 1):
        _refuse("guidance_scale")


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"{what} is not supported: a compiled model does greedy search and sampling, from input_ids and with a cache "
        "of its own. Leave it out, or use the uncompiled model"
    )
