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


@contextlib.contextmanager
def fast_export():
    exporter = torch._export.utils
    find_composite_ops = exporter._materialize_cpp_cia_ops
    # torch scans its whole dispatcher for each namespace, on each export. Only an import adds to what it finds.
    once_per_import = functools.cache(lambda _module_count: find_composite_ops())
    with (
        mock.patch.object(exporter, "_materialize_cpp_cia_ops", lambda: once_per_import(len(sys.modules))),
        # Each export overrides thousands of kernels. Each override evaluates annotations, which this Callable caches.
        mock.patch.object(torch._ops, "Callable", typing.Callable),
    ):
        yield
