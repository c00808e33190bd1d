"""Takes fixed costs out of torch's export, which weigh on a suite of small models. No graph changes.

Only pytest's own processes use this. Tests marked ``stock_export``, the demo, the examples and the benchmarks
run on torch as it is.
"""

import collections.abc
import contextlib
import functools
import sys
import typing
from unittest import mock

import torch._export.utils
import torch._ops
from torch.export import exported_program
from torch.fx import proxy

from trt_collectives.integrations.torch.export import PythonTraceback

KEY_LISTS = ("_BACKEND_KEYS_TO_OVERRIDE", "_AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE")


def _for_our_devices(keys):
    devices = ("CPU", "Meta", *["CUDA"] * torch.cuda.is_available())
    return [key for key in keys if key.name.removeprefix("Autograd") in devices]


@functools.cache
def _composite_ops(_module_count, _namespaces, stock=torch._export.utils._collect_all_valid_cia_ops):
    """torch scans its whole dispatcher for each namespace, on each export. Only an import adds to what it finds."""
    torch._export.utils._materialize_cpp_cia_ops()
    with mock.patch.object(torch._export.utils, "_materialize_cpp_cia_ops"):
        return stock()


def assert_export_is_stock():
    assert exported_program._collect_all_valid_cia_ops.__module__ == "torch._export.utils"
    assert all(
        getattr(exported_program, name) != _for_our_devices(getattr(exported_program, name)) for name in KEY_LISTS
    )
    assert torch._ops.Callable is collections.abc.Callable


@contextlib.contextmanager
def fast_export():
    def composite_ops():
        return set(_composite_ops(len(sys.modules), len(torch.ops._dir)))

    fewer_keys = {name: _for_our_devices(getattr(exported_program, name)) for name in KEY_LISTS}
    with (
        mock.patch.object(torch._export.utils, "_collect_all_valid_cia_ops", composite_ops),
        # Each export overrides the kernels of hundreds of ops, for a dozen kinds of device.
        mock.patch.multiple(exported_program, _collect_all_valid_cia_ops=composite_ops, **fewer_keys),
        # Each override evaluates annotations, which this Callable caches.
        mock.patch.object(torch._ops, "Callable", typing.Callable),
        mock.patch.object(proxy, "CapturedTraceback", PythonTraceback(proxy.CapturedTraceback)),
    ):
        yield
