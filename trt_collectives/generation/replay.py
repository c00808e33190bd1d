"""Replays a call that repeats as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import cuda


class Replay:
    """Holds one graph at a time, since TensorRT's graphs are valid only until their context takes other shapes."""

    def __init__(self, device: torch.device) -> None:
        self._stream = cuda.Stream(device)
        self._shapes: Hashable = None
        self._graph: Any = None
        self._result: Any = None
        # A memory pool lives as long as some graph uses it. This one lets each capture reuse the last one's memory, and
        # holds no collective, which disconnect would wait for.
        self._keeper, _ = self._captured(lambda: torch.zeros(1, device=device), pool=None)

    def __call__(self, call: Callable[[], torch.Tensor], shapes: Hashable) -> torch.Tensor:
        """``call`` must read the same memory whenever ``shapes`` are the same. The next call overwrites the result."""
        if shapes != self._shapes:
            self.forget()
            # TensorRT cannot be captured in its first run with new shapes.
            result = call()
            self._shapes = shapes
            return result
        if self._graph is None:
            self._graph, self._result = self._captured(call, self._keeper.pool())
        self._graph.replay()
        return self._result  # type: ignore[no-any-return]

    def forget(self) -> None:
        """Must come before any other use of the engine."""
        if self._graph is not None:
            cuda.current_stream().synchronize()
            self._graph.reset()
        self._shapes = self._graph = self._result = None

    def _captured(self, call: Callable[[], torch.Tensor], pool: Any) -> tuple[Any, torch.Tensor]:
        """``torch.cuda.graph`` would also empty torch's allocator, in each request."""
        graph = cuda.CUDAGraph()
        cuda.current_stream().synchronize()
        with cuda.stream(self._stream):
            # Other threads, such as watchdogs and a server's own, go on using CUDA meanwhile.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                try:
                    result = call()
                finally:
                    graph.capture_end()
            except BaseException:
                graph.reset()
                raise
        return graph, result
