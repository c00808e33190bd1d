"""``torch.cuda``'s graphs and streams, as torch/cuda/graphs.py describes them, on the fake."""

import contextlib
import types
from unittest import mock

import torch

from tests.support import fake_gpu
from trt_collectives.compiler import stepping
from trt_collectives.runtime import executable, replay


class CUDAGraph:
    on_side_stream = False

    def __init__(self):
        self._graph = None

    def capture_begin(self, capture_error_mode="global"):
        assert CUDAGraph.on_side_stream, "CUDA graphs must be captured on a non-default stream"
        assert self._graph is None, "this CUDAGraph instance already owns a captured graph"
        self._graph = fake_gpu.Graph().__enter__()

    def capture_end(self):
        self._graph.__exit__()

    def replay(self):
        self._graph.replay()

    def reset(self):
        self._graph.reset()
        self._graph = None

    def __del__(self):
        if self._graph is not None:
            self.reset()


@contextlib.contextmanager
def graph(cuda_graph, stream=None):
    _synchronize()
    with mock.patch.object(CUDAGraph, "on_side_stream", True):
        cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def _synchronize(_device=None):
    assert fake_gpu.Graph.capturing is None, "a stream cannot be synchronized during a capture"
    fake_gpu.synchronize()


def _assert_async(condition, message, stock=torch._assert_async):
    """On a GPU it is a kernel, which a capture records and does not run."""
    assert len(message.encode()) < 255, "Message length must be smaller than 255"
    if graph := fake_gpu.Graph.capturing:
        graph.assertions.append(lambda: stock(condition, message))
    else:
        stock(condition, message)


@contextlib.contextmanager
def standing_in():
    """The fake has one stream. Like full TensorRT, and unlike TensorRT-RTX, the executor can be captured."""
    stream = types.SimpleNamespace(cuda_stream=0, synchronize=_synchronize, wait_stream=lambda _: None)
    cuda = types.SimpleNamespace(
        CUDAGraph=CUDAGraph,
        Stream=lambda _device: stream,
        current_stream=lambda _device=None: stream,
        default_stream=lambda _device: stream,
        synchronize=_synchronize,
        stream=lambda _: mock.patch.object(CUDAGraph, "on_side_stream", True),
    )
    with (
        mock.patch.object(replay, "cuda", cuda),
        mock.patch.object(executable, "cuda", cuda),
        mock.patch.object(stepping, "swaps_kernels", lambda: False),
        mock.patch.object(torch, "_assert_async", _assert_async),
    ):
        yield
