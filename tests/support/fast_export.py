"""Takes fixed costs out of torch's export, which weigh on a suite of small models. No graph changes.

Only pytest's own processes use this. Tests marked ``stock_export``, the demo, the examples and the benchmarks
run on torch as it is.
"""

import collections.abc
import contextlib
import functools
import sys
import traceback
import typing
from unittest import mock

import torch._export.utils
import torch._ops
from torch.export import exported_program
from torch.fx import proxy

KEY_LISTS = ("_BACKEND_KEYS_TO_OVERRIDE", "_AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE")


def _for_our_devices(keys):
    devices = ("CPU", "Meta", *["CUDA"] * torch.cuda.is_available())
    return [key for key in keys if key.name.removeprefix("Autograd") in devices]


class _FramesOfForward:
    """For each node torch describes the whole stack, and then keeps only these frames."""

    def __init__(self, frame):
        self._frame = frame

    @classmethod
    def extract(cls, stock=proxy.CapturedTraceback):
        caller = sys._getframe(1)
        return cls(caller) if caller.f_locals["self"]._record_forward_stack_traces_only else stock.extract(skip=1)

    def summary(self):
        frame, kept = self._frame, []
        while frame := frame.f_back:
            place = frame.f_code.co_filename, frame.f_code.co_name
            if place[1] == "forward" or place[0].endswith("torch/__init__.py") or place in proxy._STACK_TRACE_ANCHORS:
                kept.append(traceback.FrameSummary(place[0], frame.f_lineno, place[1]))
        return traceback.StackSummary(reversed(kept))


@functools.cache
def _find_composite_ops(_module_count, stock=torch._export.utils._materialize_cpp_cia_ops):
    """torch scans its whole dispatcher for each namespace, on each export. Only an import adds to what it finds."""
    return stock()


def with_room_for_frames(function):
    """Python maps and unmaps memory each time its stack crosses the end of a chunk, as a deep trace does all the time.

    One frame of over 1 MiB gets it a chunk of 2 MiB.
    """

    def call(**arguments):
        return function(**arguments)

    call.__code__ = call.__code__.replace(co_stacksize=1 << 17)
    return call


def assert_export_is_stock():
    assert torch._export.utils._materialize_cpp_cia_ops.__module__ == "torch._export.utils"
    assert all(
        getattr(exported_program, name) != _for_our_devices(getattr(exported_program, name)) for name in KEY_LISTS
    )
    assert torch._ops.Callable is collections.abc.Callable


@contextlib.contextmanager
def fast_export():
    exporter = torch._export.utils
    fewer_keys = {name: _for_our_devices(getattr(exported_program, name)) for name in KEY_LISTS}
    with (
        mock.patch.object(exporter, "_materialize_cpp_cia_ops", lambda: _find_composite_ops(len(sys.modules))),
        # Each export overrides the kernels of hundreds of ops, for a dozen kinds of device.
        mock.patch.multiple(exported_program, **fewer_keys),
        # Each override evaluates annotations, which this Callable caches.
        mock.patch.object(torch._ops, "Callable", typing.Callable),
        mock.patch.object(proxy, "CapturedTraceback", _FramesOfForward),
        # pytest gives this logger a handler, for which torch then prints every graph.
        mock.patch.object(torch._logging._internal.trace_log, "handlers", []),
    ):
        yield
