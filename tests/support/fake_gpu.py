"""Runs the C++ core on the fake of CUDA and NCCL in tests/cpp/fake. It is not a GPU."""

import contextlib
import ctypes
import functools
import sys
from unittest import mock

import torch

import trt_collectives
from tests.support.launch import CPP_BUILD
from trt_collectives.integrations import device
from trt_collectives.runtime.core import cpp

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def load():
    """Must come before the first use of the C++ module, which then binds to this library instead of its own."""
    path = CPP_BUILD / "fake" / "libtrt_collectives.so"
    assert path.exists(), "build the fake first: make build-tests"
    library = ctypes.CDLL(str(path))
    library.fake_get.restype = ctypes.c_long
    assert cpp.library_path() == str(path), "the shipped library was loaded first"
    sys.path.append(str(CPP_BUILD))
    return library


def get(name):
    return load().fake_get(name.encode())


@contextlib.contextmanager
def settings(**values):
    """See tests/cpp/fake/control.h."""
    before = {name: get(name) for name in values}
    try:
        for name, value in values.items():
            load().fake_set(name.encode(), ctypes.c_long(value))
        yield
    finally:
        for name, value in before.items():
            load().fake_set(name.encode(), ctypes.c_long(value))


@contextlib.contextmanager
def failing(function, skip=0):
    load().fake_fail(function.encode(), ctypes.c_long(skip))
    try:
        yield
    finally:
        load().fake_fail(function.encode(), ctypes.c_long(-1))


def synchronize():
    """Waits for the default stream. PyTorch's CPU ops then count as that stream's next kernels."""
    assert load().cudaStreamSynchronize(None) == 0


@contextlib.contextmanager
def as_the_device():
    """Makes the runtime take CPU tensors for those of its GPU."""
    load()

    def and_wait(launch):
        @functools.wraps(launch)
        def launch_and_wait(*args, **kwargs):
            launch(*args, **kwargs)
            synchronize()

        return launch_and_wait

    with (
        mock.patch.multiple(device, is_available=lambda: True, holds=lambda _: True, stream_for=lambda _: 0),
        mock.patch.multiple(device, synchronize=synchronize, current_stream=lambda: 0),
        mock.patch.multiple(cpp, launch=and_wait(cpp.launch), decode_attention=and_wait(cpp.decode_attention)),
    ):
        try:
            yield
        finally:
            trt_collectives.disconnect()


class Graph:
    """A captured graph of the default stream."""

    capturing = None

    def __init__(self):
        self._handle = ctypes.c_void_p()
        self._callbacks, self._errors = [], []
        # As in torch's graphs, what is allocated during the capture lives as long as the graph.
        self.pool = []
        # What must still be true at each replay.
        self.conditions = []
        # Device-side assertions on what a replay has computed.
        self.assertions = []

    def __enter__(self):
        assert load().cudaStreamBeginCapture(None, 0) == 0
        Graph.capturing = self
        return self

    def __exit__(self, *_):
        Graph.capturing = None
        status = load().cudaStreamEndCapture(None, ctypes.byref(self._handle))
        assert status == 0, f"the capture ended with CUDA error {status}"

    def add(self, function):
        def run(_):
            try:
                # A kernel may write to any tensor, whatever mode it was made in.
                with torch.inference_mode():
                    function()
            except Exception as error:
                self._errors.append(error)

        self._callbacks.append(HostFunction(run))
        assert load().cudaLaunchHostFunc(None, self._callbacks[-1], None) == 0

    def replay(self):
        assert all(holds() for holds in self.conditions), "an execution context has changed since its capture"
        assert load().cudaGraphLaunch(self._handle, None) == 0
        synchronize()
        if self._errors:
            raise self._errors[0]
        for check in self.assertions:
            check()

    def reset(self):
        load().cudaGraphDestroy(self._handle)
