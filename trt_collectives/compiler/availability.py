"""Which emitters this installation has. It does not import Torch-TensorRT, which needs a driver."""

from __future__ import annotations

import importlib
import logging
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

from trt_collectives.errors import CollectiveError
from trt_collectives.runtime.core import plugin_headers_version

logger = logging.getLogger("trt_collectives")

TESTED_RELEASE = (2, 14)
INSTALL_ADVICE = "install this package with the extra `tensorrt`, or `rtx` on a machine without a GPU"
REBUILD_ADVICE = (
    "reinstall this package with TRT_COLLECTIVES_REQUIRE_PLUGINS=1, and either TENSORRT_ROOT set to the TensorRT "
    "that you run, or that unset and TRT_COLLECTIVES_DOWNLOAD_HEADERS=1"
)


def installed_version(distribution: str) -> Version | None:
    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def is_rtx() -> bool:
    return installed_version("torch-tensorrt-rtx") is not None


def torch_tensorrt_version() -> Version | None:
    return installed_version("torch-tensorrt-rtx" if is_rtx() else "torch-tensorrt")


def tensorrt() -> Any:
    """The bindings that Torch-TensorRT uses, or None."""
    try:
        return importlib.import_module("tensorrt_rtx" if is_rtx() else "tensorrt")
    except (ImportError, OSError):
        return None


def obstacle_to_compiling() -> str | None:
    """Why no engine can be built here, on a GPU or offline, with the cure; None if one can."""
    if torch_tensorrt_version() is None:
        return f"Torch-TensorRT is not installed; {INSTALL_ADVICE}"
    if not is_rtx() and not torch.cuda.is_available():
        return (
            "full TensorRT needs a GPU, and torch finds none that it can use; "
            "install a driver for CUDA 13 (580 or later), or use the extra `rtx` in a new environment"
        )
    return None


def obstacle_to(emitter: str) -> str | None:
    """Why an emitter is not available, with the cure; None if it is."""
    trt = tensorrt()
    if trt is None:
        return f"TensorRT is not installed; {INSTALL_ADVICE}"
    if emitter == "native":
        return (
            None if hasattr(trt.INetworkDefinition, "add_dist_collective") else "it needs TensorRT 11 or TensorRT-RTX"
        )
    if not hasattr(trt.INetworkDefinition, "add_plugin_v3"):
        return "TensorRT-RTX takes no plugins; on a machine with a GPU, use the extra `tensorrt` in a new environment"
    try:
        headers = plugin_headers_version()
    except CollectiveError as error:
        return str(error)
    if headers is None:
        return f"the plugins were not built; {REBUILD_ADVICE}"
    # TensorRT-RTX has version numbers of its own.
    if not is_rtx() and headers[0] != Version(trt.__version__).major:
        return f"the plugins were built for TensorRT {headers[0]}, but {trt.__version__} is loaded; {REBUILD_ADVICE}"
    return None


def choose_emitter(backend: str) -> str:
    """Resolves the ``backend`` option, or raises if that emitter is not available."""
    if backend == "auto":
        obstacle = obstacle_to("plugin")
        if obstacle is None:
            return "plugin"
        backend = "native"
        if not is_rtx() and obstacle_to("native") is None:
            logger.warning("using the native emitter, which has no subgroups or fast paths, because %s", obstacle)
    if (obstacle := obstacle_to(backend)) is not None:
        raise RuntimeError(f"the {backend} emitter is not available: {obstacle}")
    return backend
