"""Replays a call that repeats as a CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import cuda


class Replay:
    """One graph for each key, captured once. A key has its own execution context, whose shapes never change."""

    def __init__(self, device: torch.device) -> None:
        self._stream = cuda.Stream(device)
        self._graphs: dict[Hashable, tuple[Any, torch.Tensor]] = {}

    def __call__(self, key: Hashable, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        """``call`` must read and write the same memory whenever the key is the same."""
        if key not in self._graphs:
            # TensorRT cannot be captured in its first run with new shapes. A capture runs nothing.
            result = call()
            self._graphs[key] = self._captured(call)
            return result
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def forget(self) -> None:
        """Does not synchronize, since a collective may be stuck. CUDA keeps a graph until its launches have ended."""
        while self._graphs:
            _, (graph, _) = self._graphs.popitem()
            graph.reset()

    def _captured(self, call: Callable[[], torch.Tensor]) -> tuple[Any, torch.Tensor]:
        """Not ``torch.cuda.graph``, which would also empty torch's allocator."""
        graph = cuda.CUDAGraph()
        cuda.current_stream().synchronize()
        with cuda.stream(self._stream), _without_collections():
            # Other threads, such as watchdogs and a server's own, go on using CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                try:
                    result = call()
                finally:
                    graph.capture_end()
            except BaseException:
                graph.reset()
                raise
        return graph, result


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A dropped model's engines would free their memory, which invalidates a capture on this thread."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield
