"""Which TensorRT and Torch-TensorRT are installed. It does not import the latter, which needs a driver."""

import functools
import importlib
from importlib import metadata
from typing import Any

from packaging.version import Version


@functools.cache
def installed_version(distribution: str) -> Version | None:
    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def is_rtx() -> bool:
    return installed_version("torch-tensorrt-rtx") is not None


def torch_tensorrt_version() -> Version | None:
    return installed_version("torch-tensorrt-rtx" if is_rtx() else "torch-tensorrt")


def bindings() -> Any:
    """Those that Torch-TensorRT uses, or None."""
    try:
        return importlib.import_module("tensorrt_rtx" if is_rtx() else "tensorrt")
    except (ImportError, OSError):
        return None
