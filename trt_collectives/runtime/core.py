"""Loads the C++ module."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

from trt_collectives.errors import CollectiveError

if TYPE_CHECKING:
    from trt_collectives import _cpp as cpp
else:

    class _LoadOnUse:
        """Lowering and the eager ops on gloo work even where the C++ module does not load."""

        def __getattr__(self, name):
            return getattr(_load(), name)

    cpp = _LoadOnUse()

__all__ = ["cpp", "nccl_version", "plugin_headers_version"]


@functools.cache
def _load() -> object:
    try:
        return importlib.import_module("trt_collectives._cpp")
    except ImportError as error:
        raise CollectiveError(f"the C++ module does not load ({error}); reinstall trt_collectives") from error


def _version(code: int) -> tuple[int, int, int]:
    return code // 10000, code // 100 % 100, code % 100


def nccl_version() -> tuple[int, int, int]:
    return _version(cpp.nccl_version())


def plugin_headers_version() -> tuple[int, int, int] | None:
    """The TensorRT that the plugins were built for; None if they were not built."""
    code = cpp.tensorrt_version()
    return _version(code) if code else None
