"""Says on rank 0 what a long compilation is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from trt_collectives import options
from trt_collectives.integrations import patches

# A compilation that takes less says nothing.
SECONDS_BETWEEN_LINES = 20.0
_STAGES = (
    (patches.PRE_LOWER, "lowering its graph"),
    (patches.BUILD_MODULE, "converting it to TensorRT's layers"),
    (patches.BUILDER_CONFIG, "building the engine, here or on a peer"),
)


@contextlib.contextmanager
def shown(name: str, stage: str = "tracing the model") -> Iterator[None]:
    if dist.is_initialized() and dist.get_rank() != 0:
        yield
        return
    began, ended, has_spoken = time.monotonic(), threading.Event(), False

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] compiling {name}: {text}", file=sys.stderr, flush=True)

    def keep_saying() -> None:
        nonlocal has_spoken
        while not ended.wait(SECONDS_BETWEEN_LINES):
            say(stage)
            has_spoken = True

    def entering(text: str) -> Callable[..., Any]:
        def wrapper(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal stage
            stage = text
            return stock(*args, **kwargs)

        return wrapper

    thread = threading.Thread(target=keep_saying, name="trt_collectives progress", daemon=True)
    with contextlib.ExitStack() as stack:
        # Without a GPU, real or pretended, Torch-TensorRT cannot be imported.
        for patch, text in _STAGES if options.enabled() is not None else ():
            stack.enter_context(patch.wrapped(entering(text)))
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
    if has_spoken:
        say("done")
