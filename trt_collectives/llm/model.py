"""The model that ``compile_causal_lm`` returns. transformers reads the arguments of its ``generate``."""

import contextlib
import copy
import inspect
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import transformers
from transformers.generation import GenerationMode

from trt_collectives.compiler.activation import refuse_to_run
from trt_collectives.distributed.calls import open_call
from trt_collectives.distributed.requests import FOLLOW, RELEASE, Request
from trt_collectives.errors import CollectiveError
from trt_collectives.llm import attention_report
from trt_collectives.llm.arguments import Arguments
from trt_collectives.llm.decoding import Caller, Decoding
from trt_collectives.llm.files import save
from trt_collectives.llm.parts import Parts
from trt_collectives.llm.prompt import refuse, shape_in, without_token_types
from trt_collectives.llm.runner import Runner
from trt_collectives.llm.scoring import FORWARD, Scores, score
from trt_collectives.runtime.peers import Peers
from trt_collectives.schedule import schedule_of
from trt_collectives.serving.shared_weights import CopiedVectors

logger = logging.getLogger("trt_collectives")
# A pipeline knows models only by the names of their classes, and would say that it does not support this one.
logging.getLogger("transformers.pipelines.base").addFilter(lambda x: "'CompiledCausalLM' is not" not in str(x.msg))
_GENERATE = inspect.signature(transformers.GenerationMixin.generate)


class CompiledCausalLM(torch.nn.Module, transformers.GenerationMixin):  # type: ignore[misc]
    """Every rank calls ``generate`` with the same request and gets the same tokens, or all but the first ``follow``."""

    main_input_name = "input_ids"

    def __init__(
        self, parts: Parts, device: torch.device, vectors: CopiedVectors | None = None, *, can_run: bool = True
    ) -> None:
        super().__init__()
        self.prefill, self.decode, self.weights, self.layout = parts[:4]
        self.config, self.generation_config = copy.deepcopy(parts.config), copy.deepcopy(parts.generation_config)
        self.device, self.dtype = device, getattr(torch, self.layout.caches[0][2])
        self.name_or_path = self.config.name_or_path
        self.runner = Runner(parts, device)
        self._peers, self._vectors = Peers(schedule_of(self.prefill).groups()), vectors or CopiedVectors([])
        self._busy, self._can_run = threading.Lock(), can_run
        self._kernel_checks: list[str] = []
        if can_run:
            with self._on_own_device():
                self._kernel_checks = self.runner.start()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of transformers' ``generate``, for greedy search and sampling.

        If it fails on one rank, all ranks leave the request, and its streamer ends.
        """
        streamer = (dict(zip(list(_GENERATE.parameters)[1:], args, strict=False)) | kwargs).get("streamer")
        with _ending(streamer), self._serving(request := self._request("generate")):
            prepared = request.attempt(self._prepare, args, kwargs)
            caller, terms, preferences = prepared or (None, {}, {})
            arrivals = request.open(terms, preferences)
            return Decoding(request, arrivals, self._peers, caller).run(self.runner, self.device)

    def follow(self) -> None:
        """Serves each request of the model's first rank, however long that idles, until it calls ``release``.

        A request that fails raises on the first rank, and this one goes on to the next.
        """
        if self._peers.is_first:
            raise ValueError("follow is for the model's other ranks; this is its first, which calls generate")
        while (first := self._peers.team(FOLLOW).await_first()) is not None:
            request = self._request(FOLLOW)
            try:
                with self._serving(request):
                    request.attempt(self._make_room, shape_in(first.terms)[0])
                    arrivals = request.open({}, {})
                    if first.purpose == FORWARD:
                        score(self.runner, None, arrivals, self._peers, self.device)
                    else:
                        Decoding(request, arrivals, self._peers, None).run(self.runner, self.device)
            except (CollectiveError, TimeoutError, torch.OutOfMemoryError) as error:
                if not request.is_abandoned:
                    raise
                logger.warning("a request ended early: %s", error)

    def release(self) -> None:
        """On the model's first rank: makes the others return from ``follow``, and waits until they do."""
        if not self._peers.is_first:
            raise ValueError("release is for the model's first rank; this one calls follow")
        with self._serving(request := self._request(RELEASE)):
            request.open({}, {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes this rank's files into the folder, for ``load_causal_lm``. Collective over the model's groups.

        A model that the folder holds already is replaced only once every rank has written the new one.
        """
        with open_call("save", is_collective=bool(self._peers)):
            self._vectors.require_unchanged()
        save(folder, Parts(self.prefill, self.decode, self.weights, self.layout, self.config, self.generation_config))

    def describe_attention(self) -> list[str]:
        """For ``explain``."""
        return attention_report.describe(self.layout, self._kernel_checks)

    def describe_matmuls(self) -> list[str]:
        """For ``explain``."""
        return [f"{stage}: {count} matmul(s) of {form}: {how}" for stage, form, how, count in self.layout.matmuls]

    def forward(self, input_ids: Any = None, attention_mask: Any = None, position_ids: Any = None, **more: Any) -> Any:
        """The logits of all positions, and the loss if there are ``labels``. It is a request, as ``generate`` is."""
        arguments = more | {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        with self._serving(request := self._request(FORWARD)):
            scores, terms = request.attempt(self._prepare_scores, arguments) or (None, {})
            score(self.runner, scores, request.open(terms, {}), self._peers, self.device)
        assert scores is not None
        return scores.result()

    def generate_batch(self, *_: Any, **__: Any) -> NoReturn:
        refuse("generate_batch, or continuous batching,")

    init_continuous_batching = continuous_batching_context_manager = generate_batch

    def _prepare_scores(self, arguments: dict[str, Any]) -> tuple[Scores, dict[str, Any]]:
        scores = Scores(arguments, self.layout, self.config, self.device)
        self._make_room(len(scores.logits))
        return scores, scores.prompt.terms()

    def _prepare(self, args: Any, kwargs: dict[str, Any]) -> tuple[Caller, dict[str, Any], dict[str, bool]]:
        # transformers leaves its usual path for these before it calls any method of ours.
        if kwargs.get("custom_generate") is not None:
            refuse("custom_generate")
        if kwargs.get("cache_implementation") == "paged":
            refuse("cache_implementation='paged'")
        arguments: Arguments = super().generate(*args, **without_token_types(kwargs, self.config))
        arguments.require_within(self.layout, self.config)
        self._make_room(len(arguments.input_ids))
        return Caller(arguments), arguments.terms(), arguments.preferences()

    def _make_room(self, batch: int) -> None:
        """A failure frees nothing: all ranks must replay CUDA graphs that they captured together."""
        self._vectors.require_unchanged()
        self.runner.prepare(batch)

    def _request(self, purpose: str) -> Request:
        return self._peers.request(purpose) if self._can_run else refuse_to_run()

    @contextlib.contextmanager
    def _serving(self, request: Request) -> Iterator[None]:
        with request.held(), contextlib.ExitStack() as stack, self._on_own_device(), torch.no_grad():
            if self._busy.acquire(blocking=False):
                stack.callback(self._busy.release)
            else:
                request.error = CollectiveError("the model is generating already; run one request at a time")
            yield

    def _on_own_device(self) -> contextlib.AbstractContextManager[object]:
        """A streamer's thread starts on the first GPU."""
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    # The methods below are those that transformers' generate and pipelines call.

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def is_remote_code(cls) -> bool:
        return False

    def _get_deprecated_gen_repo(self, generation_mode: Any, *_: Any, **__: Any) -> None:
        """The first hook that sees the mode. For some modes, transformers would go on to download code."""
        if generation_mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            refuse(generation_mode.value.replace("_", " "))

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> None:
        """The runner owns the KV cache. The options overridden here would not change the tokens."""
        if generation_config.cache_implementation not in (None, "dynamic", "static"):
            refuse(f"cache_implementation={generation_config.cache_implementation!r}")
        generation_config.use_cache, generation_config.prefill_chunk_size = True, None

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Arguments:
        """Its last step, for greedy search too. Its own loop could not be left on one rank alone, so we run ours."""
        return Arguments(input_ids, logits_processor, stopping_criteria, generation_config, rest)


@contextlib.contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """Also after a failure, or its reader would wait for ever. And last, as that may at once make the next request."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):
            if streamer is not None:
                streamer.end()
        raise
    if streamer is not None:
        streamer.end()
