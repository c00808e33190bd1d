"""Keeps the ranks of a pipeline in step. Its call is a series of requests: its start, each denoising step, and its end.

A rank that fails anywhere posts that as its next request, where its peers then find it.
"""

import base64
import contextlib
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from trt_collectives.distributed.requests import Entry, Request
from trt_collectives.integrations.torch.tensors import tree_leaves, tree_map
from trt_collectives.ops.groups import Group
from trt_collectives.runtime.peers import Peers

Result = TypeVar("Result")
# Arguments of a pipeline in which ranks may differ, by how their names begin.
_OF_ONE_RANK = ("generator", "callback", "output_type", "return_dict")


class Team:
    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self._peers, self._device = Peers(groups, can_follow=False), device
        # Whether the peers know of the error that is on its way out of the pipeline.
        self._is_abandoned = False

    @contextlib.contextmanager
    def request(self, purpose: str) -> Iterator[Request]:
        request = self._peers.request(purpose)
        try:
            with request.held(), torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
                yield request
        finally:
            self._is_abandoned = request.is_abandoned

    def call(self, stock: Callable[..., Result], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
        """All ranks run the pipeline with the first one's random numbers and tensors."""
        if not self._peers:
            return stock(*args, **kwargs)
        self._is_abandoned = False
        try:
            bound = inspect.signature(stock).bind(*args, **kwargs)
            bound.apply_defaults()
            with self._as_on_the_first_rank(bound.arguments):
                result = stock(*bound.args, **bound.kwargs)
        except BaseException as error:
            if self._is_abandoned:
                raise
            with self.request("the pipeline") as request:
                request.error = error
                request.open({}, {})
        with self.request("the end of the pipeline") as request:
            request.open({}, {})
        return result

    @contextlib.contextmanager
    def _as_on_the_first_rank(self, arguments: dict[str, Any]) -> Iterator[None]:
        shared = [name for name in arguments if not name.startswith(_OF_ONE_RANK)]
        terms = {name: _digest_of(arguments[name]) for name in shared}
        generator, defaults = arguments.get("generator"), self._default_generators()
        states = {"own": tree_map(_state_of, generator), "default": list(map(_state_of, defaults))}
        with self.request("the pipeline") as request:
            arrivals: list[Entry] = request.open(terms, states if self._peers.is_first else {})
            for name in shared:
                if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(arguments[name])):
                    arguments[name] = tree_map(self._broadcast, arguments[name])
        if self._peers.is_first:
            yield
            return
        first = next(entry.preferences for entry in arrivals if entry.is_first)
        if "generator" in arguments:
            arguments["generator"] = tree_map(self._generator_in, first["own"])
        with torch.random.fork_rng([self._device.index] if self._device.type == "cuda" else []):
            for each, state in zip(defaults, first["default"], strict=True):
                each.set_state(self._generator_in(state).get_state())
            yield

    def _default_generators(self) -> list[torch.Generator]:
        on_gpu = [torch.cuda.default_generators[self._device.index]] if self._device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def _generator_in(self, state: str | None) -> Any:
        if state is None:
            return None
        kind, _, text = state.partition(" ")
        generator = torch.Generator(self._device if kind == self._device.type else kind)
        return generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))

    def _broadcast(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self._peers.broadcast(leaf.detach().to(self._device)).to(leaf.device)


def _state_of(generator: torch.Generator | None) -> str | None:
    if generator is None:
        return None
    return f"{generator.device.type} {base64.b64encode(generator.get_state().numpy().tobytes()).decode()}"


def _digest_of(argument: Any) -> str:
    def text_of(leaf: Any) -> object:
        if isinstance(leaf, torch.Tensor):
            return str(leaf.dtype), list(leaf.shape)
        # As arrays and pictures have.
        if hasattr(type(leaf), "__array_interface__"):
            return hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest()
        return leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__

    return hashlib.sha256(repr(tree_map(text_of, argument)).encode()).hexdigest()[:16]
