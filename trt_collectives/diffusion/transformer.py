"""What takes a transformer's place in its pipeline."""

import collections
import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from trt_collectives.compiler import stepping
from trt_collectives.compiler.activation import refuse_to_run
from trt_collectives.diffusion.arguments import Arguments
from trt_collectives.diffusion.signature import Signature
from trt_collectives.diffusion.skeleton import Skeleton
from trt_collectives.diffusion.step import Built
from trt_collectives.diffusion.team import Team
from trt_collectives.integrations.torch.tensors import tree_map
from trt_collectives.ops.input_checks import CHECK_INPUTS
from trt_collectives.runtime import connection
from trt_collectives.serving.shared_weights import CopiedVectors

# Guidance alternates between prompts, whose lengths may differ.
_SIZES_REMEMBERED = 4


class _Made(NamedTuple):
    """The inputs that the host made for some sizes, and the values from which it made them."""

    inputs: Mapping[str, torch.Tensor]
    sources: Mapping[str, torch.Tensor]


class Activations:
    """The memory that the engines of a pipeline's transformers share, since one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.size, self._device = 0, device
        self._memory: torch.Tensor | None = None

    def get(self) -> torch.Tensor:
        if self._memory is None:
            self._memory = torch.empty(self.size, dtype=torch.uint8, device=self._device)
        return self._memory


class CompiledTransformer(nn.Module):
    """It has the model's ``config`` and other data. Every rank calls it alike, and gets the whole result."""

    def __init__(
        self,
        skeleton: Skeleton,
        signature: Signature,
        built: Built,
        team: Team,
        activations: Activations | None,
        vectors: CopiedVectors,
    ) -> None:
        """Without ``activations`` it cannot run, as when it is built offline."""
        super().__init__()
        self.skeleton, self.signature, self.built, self.step = skeleton, signature, built, built.module
        self.vectors, self._team, self._activations = vectors, team, activations
        self._engines = stepping.engines_in(built.module)
        self._made = collections.OrderedDict[object, _Made]()
        self._output_like: Any = None
        for engine in self._engines if activations is not None else ():
            engine.load(skeleton.device)
            assert activations is not None
            activations.size = max(activations.size, engine.cuda_engine.device_memory_size_v2)

    def __del__(self) -> None:
        # The engines are in the cycles of their graph module, and their contexts would hold the weights.
        for engine in () if sys.is_finalizing() else vars(self).get("_engines", ()):
            engine.drop_contexts()

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if "skeleton" not in vars(self):
            raise AttributeError(name)
        if callable(value := getattr(self.skeleton.model, name)) and not isinstance(value, nn.Module):
            raise AttributeError(f"a compiled transformer has no {name}; call that before compile_diffusion")
        return value

    def cache_context(self, *_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def release_graphs(self) -> None:
        """Drops the contexts that hold torch's communicator, until the next call."""
        for engine in self._engines:
            if engine.bindings.has_native_collectives:
                engine.drop_contexts()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._activations is None:
            refuse_to_run()
        with self._team.request("a denoising step") as request, torch.inference_mode(False), torch.no_grad():
            inputs, terms, device = request.attempt(self._prepare, args, kwargs) or ([], {}, None)
            request.open(terms, {})
            results = iter(self.step(*inputs))
            # The next call overwrites the engine's outputs, while guidance still needs these.
            return tree_map(lambda _: next(results).to(device, copy=True), self._output_like)

    def _prepare(self, args: Any, kwargs: Any) -> tuple[list[torch.Tensor], dict[str, str], torch.device]:
        """All that can fail on one rank alone."""
        given, device = Arguments.of(self.skeleton.model, args, kwargs), self.skeleton.device
        arguments = self.signature.accepted(given.to(device), device)
        tensors = arguments.tensors | dict(self._made_on_host(arguments))
        inputs = [*(tensors[name] for name in self.signature.inputs), *self.built.weights.values()]
        CHECK_INPUTS(inputs, [], self.built.requirements)
        self.vectors.require_unchanged()
        if self._output_like is None:
            self._output_like = self.skeleton.run(arguments, self.signature.read_by_tables).output
        assert self._activations is not None
        connection.current().graph_holders.add(self)
        for engine in self._engines:
            engine.select("denoise", 0, self._activations.get())
        return inputs, {"sizes or constants": repr(arguments.key())}, next(iter(given.tensors.values())).device

    def _made_on_host(self, arguments: Arguments) -> Mapping[str, torch.Tensor]:
        read, made = self.signature.read_by_tables, self._made.pop(key := arguments.key(), None)
        if made is None or not all(torch.equal(arguments.tensors[name], made.sources[name]) for name in read):
            outline = self.skeleton.run(arguments, read, until=self.signature.extent)
            inputs = self.signature.made_on_host(outline, self.skeleton.device)
            made = _Made(inputs, {name: arguments.tensors[name].clone() for name in read})
        self._made[key] = made
        if len(self._made) > _SIZES_REMEMBERED:
            self._made.popitem(last=False)
        return made.inputs
