"""What this installation can do, and where its libraries differ from those that the package was written for."""

import logging
import sys

import torch
from packaging.version import Version

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.emitters import EMITTERS, NATIVE, PLUGIN, Emitter
from trt_collectives.runtime.core import plugin_headers_version

logger = logging.getLogger("trt_collectives")

TESTED_RELEASE = (2, 14)
VERSION_HINT = "install torch 2.14 and Torch-TensorRT 2.14"
INSTALL_HINT = "install this package with the extra `tensorrt`, or `rtx` on a machine without a GPU"
REBUILD_HINT = (
    "reinstall this package with TRT_COLLECTIVES_REQUIRE_PLUGINS=1, and either TENSORRT_ROOT set to the TensorRT "
    "that you run, or that unset and TRT_COLLECTIVES_DOWNLOAD_HEADERS=1"
)


def differences_upstream() -> tuple[list[str], list[str]]:
    """The names that we need and cannot find, and a sentence on each other change. Torch-TensorRT must be imported."""
    version, missing, changed = tensorrt.torch_tensorrt_version(), [], []
    if version is not None and version.release[:2] != TESTED_RELEASE:
        changed.append(f"trt_collectives is not tested with Torch-TensorRT {version}")
    missing += [str(symbol) for symbol in upstream.SYMBOLS if not symbol.exists()]
    for patch in (patch for scope in patches.SCOPES for patch in scope.patches):
        if patch is patches.TORCHSCRIPT and not upstream.FEATURES.get().torchscript_frontend:
            continue
        for target in patch.targets:
            is_optional = target.path.startswith("transformers.")
            if is_optional and "transformers.modeling_utils" not in sys.modules:
                continue
            if not target.exists() and not is_optional:
                missing.append(str(target))
            elif change := patch.change_in(target):
                changed.append(f"trt_collectives patches {target}, but {change}")
    return missing, changed


def why_cannot_compile() -> str | None:
    """Why no engine can be built here, on a GPU or offline, with a hint; None if one can."""
    if tensorrt.torch_tensorrt_version() is None:
        return f"Torch-TensorRT is not installed; {INSTALL_HINT}"
    if not tensorrt.is_rtx() and not torch.cuda.is_available():
        return (
            "full TensorRT needs a GPU, and torch finds none that it can use; "
            "install a driver for CUDA 13 (580 or later), or use the extra `rtx` in a new environment"
        )
    return None


def why_unavailable(emitter: Emitter) -> str | None:
    """With a hint; None if it is available."""
    trt = tensorrt.bindings()
    if trt is None:
        return f"TensorRT is not installed; {INSTALL_HINT}"
    if emitter is NATIVE:
        has_layer = hasattr(trt.INetworkDefinition, "add_dist_collective")
        return None if has_layer else "it needs TensorRT 11 or TensorRT-RTX"
    if not hasattr(trt.INetworkDefinition, "add_plugin_v3"):
        return "TensorRT-RTX takes no plugins; on a machine with a GPU, use the extra `tensorrt` in a new environment"
    try:
        headers = plugin_headers_version()
    except CollectiveError as error:
        return str(error)
    if headers is None:
        return f"the plugins were not built; {REBUILD_HINT}"
    # TensorRT-RTX has version numbers of its own.
    if not tensorrt.is_rtx() and headers[0] != Version(trt.__version__).major:
        return f"the plugins were built for TensorRT {headers[0]}, but {trt.__version__} is loaded; {REBUILD_HINT}"
    return None


def best_emitter() -> Emitter | None:
    return next((each for each in EMITTERS.values() if why_unavailable(each) is None), None)


def choose_emitter(backend: str) -> Emitter:
    """Resolves the ``backend`` option, or raises if that emitter is not available."""
    emitter = EMITTERS.get(backend) or best_emitter() or NATIVE
    if (reason := why_unavailable(emitter)) is not None:
        raise RuntimeError(f"the {emitter} emitter is not available: {reason}")
    if backend == "auto" and emitter is NATIVE and not tensorrt.is_rtx():
        logger.warning(
            "using the native emitter, which has no subgroups or fast paths, because %s", why_unavailable(PLUGIN)
        )
    return emitter
