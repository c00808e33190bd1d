"""``torch.cuda``'s graphs and streams, as torch/cuda/graphs.py describes them, on the double."""

import contextlib
import types
import weakref
from unittest import mock

import torch

from tests.support import gpu_double
from trt_collectives.engine import stepping
from trt_collectives.generation import replay


class _Pool:
    """Can be shared only while a graph uses it."""

    def __init__(self):
        self.graphs = weakref.WeakSet()


class CUDAGraph:
    on_side_stream = False

    def __init__(self):
        self._graph = self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert CUDAGraph.on_side_stream, "CUDA graphs must be captured on a non-default stream"
        assert self._graph is None, "this CUDAGraph instance already owns a captured graph"
        assert pool is None or pool.graphs, "the pool has been released"
        self._pool = pool or _Pool()
        self._pool.graphs.add(self)
        self._graph = gpu_double.Graph().__enter__()

    def capture_end(self):
        self._graph.__exit__()

    def pool(self):
        return self._pool

    def replay(self):
        self._graph.replay()

    def reset(self):
        self._pool.graphs.discard(self)
        self._graph.reset()
        self._graph = None

    def __del__(self):
        if self._graph is not None:
            self.reset()


def _synchronize():
    assert gpu_double.Graph.capturing is None, "a stream cannot be synchronized during a capture"
    gpu_double.synchronize()


def _assert_async(condition, message, stock=torch._assert_async):
    """On a GPU it is a kernel, which a capture records and does not run."""
    assert len(message.encode()) < 255, "Message length must be smaller than 255"
    if graph := gpu_double.Graph.capturing:
        graph.assertions.append(lambda: stock(condition, message))
    else:
        stock(condition, message)


@contextlib.contextmanager
def standing_in():
    """The double has one stream. Like full TensorRT, and unlike TensorRT-RTX, the executor can be captured."""
    stream = types.SimpleNamespace(synchronize=_synchronize)
    cuda = types.SimpleNamespace(
        CUDAGraph=CUDAGraph,
        Stream=lambda _device: stream,
        current_stream=lambda: stream,
        stream=lambda _: mock.patch.object(CUDAGraph, "on_side_stream", True),
    )
    with (
        mock.patch.object(replay, "cuda", cuda),
        mock.patch.object(stepping, "swaps_kernels", lambda: False),
        mock.patch.object(torch, "_assert_async", _assert_async),
    ):
        yield
