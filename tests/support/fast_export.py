"""Takes out fixed costs of torch's export, which are about 40% of compiling a small model. No graph changes.

Only pytest's own processes use this. The demo, the examples and the benchmarks run on torch as it is.
"""

import contextlib
import functools
import gc
import sys
import typing
from unittest import mock

import torch._export.utils
import torch._ops


@contextlib.contextmanager
def fast_export():
    find_composite_ops = torch._export.utils._materialize_cpp_cia_ops
    # torch scans its whole dispatcher for each namespace, on each export. Only an import adds to what it finds.
    once_per_import = functools.cache(lambda _module_count: find_composite_ops())
    thresholds = gc.get_threshold()
    # Each export overrides thousands of kernels, and so would set off full collections of a very large heap.
    gc.set_threshold(100_000)
    try:
        with (
            mock.patch.object(
                torch._export.utils, "_materialize_cpp_cia_ops", lambda: once_per_import(len(sys.modules))
            ),
            # Each override evaluates annotations, and only this Callable caches them.
            mock.patch.object(torch._ops, "Callable", typing.Callable),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
