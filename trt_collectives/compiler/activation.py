"""``enable``, ``disable`` and ``offline``."""

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from trt_collectives import options as global_options
from trt_collectives.compiler import availability, modules
from trt_collectives.compiler.driverless import Build, driverless
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.emitters import PLUGIN, Emitter
from trt_collectives.options import Options
from trt_collectives.runtime.core import cpp

_installed = contextlib.ExitStack()
_emitter = PLUGIN
_is_offline = False


def enable(**options: Any) -> None:
    """Makes Torch-TensorRT compile collectives, until ``disable``. Call it before ``compile`` or ``load``.

    Args:
        options: Any fields of ``Options``. They replace those of an earlier call.
    """
    _activate(options)


def disable() -> None:
    """Restores stock Torch-TensorRT. Engines that are already built keep running."""
    _installed.close()
    global_options.set_enabled(None)


@contextlib.contextmanager
def offline(compute_capability: tuple[int, int] = (8, 0), **options: Any) -> Iterator[Build]:
    """A dry run: inside it the package is enabled, and ``torch_tensorrt`` imports and compiles with no GPU.

    Args:
        compute_capability: Of the GPU to build for, as ``(major, minor)``.
        options: As for ``enable``.

    Yields:
        A build whose ``engines`` each hold a serialized ``plan``. The compiled modules cannot be run.
    """
    global _is_offline
    Options(**options)
    before, was_offline = global_options.enabled(), _is_offline
    with driverless(compute_capability, lambda module: module.register_forward_pre_hook(refuse_to_run)) as build:
        try:
            _is_offline = True
            _activate(options)
            yield build
        finally:
            _is_offline = was_offline
            disable()
            if before is not None:
                _activate(before)


def is_offline() -> bool:
    return _is_offline


def emitter() -> Emitter:
    return _emitter


def refuse_to_run(*_: object) -> NoReturn:
    raise RuntimeError(
        "this engine was built under trt_collectives.offline() and cannot run; lower() runs on any backend"
    )


def _activate(arguments: Mapping[str, Any]) -> None:
    global _emitter
    options = Options(**arguments)
    _import_torch_tensorrt()
    chosen = availability.choose_emitter(options.backend)
    missing, changed = availability.differences_upstream()
    if missing:
        raise RuntimeError(f"trt_collectives needs {', '.join(missing)}, which is gone; {availability.VERSION_HINT}")
    for change in changed:
        warnings.warn(f"{change}; {availability.VERSION_HINT}", stacklevel=3)

    # These need TensorRT, which importing the package must not.
    from trt_collectives.compiler import entry_points
    from trt_collectives.converters import plugin_emitter, registry

    # Whatever the emitter, since a saved engine may hold plugins.
    if availability.why_unavailable(PLUGIN) is None:
        plugin_emitter.creator()
        # Torch-TensorRT ignores a failed enqueue.
        cpp.end_process_on_unchecked_failure(True)
    disable()
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.ENABLED.entered())
        if upstream.FEATURES.get().torchscript_frontend:
            stack.enter_context(patches.TORCHSCRIPT.wrapped(entry_points.compile_torchscript))
        stack.enter_context(registry.registered())
        stack.enter_context(modules.watching())
        _installed.push(stack.pop_all())
    _emitter = chosen
    global_options.set_enabled(arguments)


def _import_torch_tensorrt() -> None:
    if tensorrt.torch_tensorrt_version() is None:
        raise RuntimeError(f"Torch-TensorRT is not installed; {availability.INSTALL_HINT}")
    try:
        importlib.import_module("torch_tensorrt")
    except Exception as error:
        if torch.cuda.is_available():
            raise
        raise RuntimeError(
            "Torch-TensorRT does not import without a GPU; use `with trt_collectives.offline():` instead of enable()"
        ) from error
