"""``enable``, ``disable`` and ``offline``."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from trt_collectives import options as global_options
from trt_collectives.compiler import availability
from trt_collectives.compiler.driverless import Build, driverless
from trt_collectives.options import Options
from trt_collectives.runtime.core import cpp

_installed = contextlib.ExitStack()
_is_offline = False


def enable(**options: Any) -> None:
    """Makes Torch-TensorRT compile collectives, for the rest of the process.

    Call it before ``compile`` or ``load``. Calling it again replaces the options, which ``Options`` lists.
    """
    _activate(options)


def disable() -> None:
    """Restores stock lowering. Engines that are already built keep running."""
    _installed.close()
    global_options.set_enabled(None)


@contextlib.contextmanager
def offline(compute_capability: tuple[int, int] = (8, 0), **options: Any) -> Iterator[Build]:
    """A dry run: inside it the package is enabled, and ``torch_tensorrt`` imports and compiles with no GPU.

    Yields a build whose ``engines`` each hold a serialized ``plan``. The compiled modules cannot be run.
    """
    global _is_offline
    Options(**options)
    before, was_offline = global_options.given(), _is_offline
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


def refuse_to_run(*_: object) -> NoReturn:
    raise RuntimeError(
        "this engine was built under trt_collectives.offline() and cannot run; lower() runs on any backend"
    )


def _activate(arguments: Mapping[str, Any]) -> None:
    options = Options(**arguments)
    version = availability.torch_tensorrt_version()
    if version is None:
        raise RuntimeError(f"Torch-TensorRT is not installed; {availability.INSTALL_ADVICE}")
    _import_torch_tensorrt()
    if version.release[:2] != availability.TESTED_RELEASE:
        tested = ".".join(map(str, availability.TESTED_RELEASE))
        warnings.warn(f"trt_collectives is tested with Torch-TensorRT {tested}, not {version}", stacklevel=3)
    emitter = availability.choose_emitter(options.backend)

    # These need TensorRT, which importing the package must not.
    from trt_collectives.compiler import entry_points, front_end, hooks
    from trt_collectives.converters import plugin_emitter

    # Whatever the emitter, since a saved engine may hold plugins.
    if availability.obstacle_to("plugin") is None:
        plugin_emitter.creator()
        # Before 2.15, Torch-TensorRT ignores a failed enqueue.
        cpp.end_process_on_unchecked_failure(version.release[:2] < (2, 15))
    disable()
    with contextlib.ExitStack() as stack:
        hooks.install(stack, dataclasses.replace(options, connect=False) if _is_offline else options, emitter)
        front_end.install(stack)
        entry_points.install(stack)
        _installed.push(stack.pop_all())
    global_options.set_enabled(arguments)


def _import_torch_tensorrt() -> None:
    try:
        importlib.import_module("torch_tensorrt")
    except Exception as error:
        if torch.cuda.is_available():
            raise
        raise RuntimeError(
            "Torch-TensorRT does not import without a GPU; use `with trt_collectives.offline():` instead of enable()"
        ) from error
