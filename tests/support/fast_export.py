"""Takes fixed costs out of torch's export, which weigh on a suite of small models. No graph changes.

Only pytest's own processes use this. The demo, the examples and the benchmarks run on torch as it is.
"""

import contextlib
import functools
import sys
import typing
from unittest import mock

import torch._export.utils
import torch._ops
from torch.export import exported_program


def _for_our_devices(keys):
    return [key for key in keys if key.name.removeprefix("Autograd") in ("CPU", "CUDA", "Meta")]


@contextlib.contextmanager
def fast_export():
    exporter = torch._export.utils
    find_composite_ops = exporter._materialize_cpp_cia_ops
    # torch scans its whole dispatcher for each namespace, on each export. Only an import adds to what it finds.
    once_per_import = functools.cache(lambda _module_count: find_composite_ops())
    key_lists = ("_BACKEND_KEYS_TO_OVERRIDE", "_AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE")
    fewer_keys = {name: _for_our_devices(getattr(exported_program, name)) for name in key_lists}
    with (
        mock.patch.object(exporter, "_materialize_cpp_cia_ops", lambda: once_per_import(len(sys.modules))),
        # Each export overrides the kernels of hundreds of ops, for a dozen kinds of device.
        mock.patch.multiple(exported_program, **fewer_keys),
        # Each override evaluates annotations, which this Callable caches.
        mock.patch.object(torch._ops, "Callable", typing.Callable),
    ):
        yield
