"""Two costs of CPython's that a long trace pays over and over."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
# A trace keeps millions of objects. At the default of 700, collections take a fifth of its time.
_ALLOCATIONS_PER_COLLECTION = 100_000
# CPython maps and unmaps memory each time its stack crosses the end of a chunk, as a deep trace does all the time.
# One frame of over 1 MiB gets it a chunk of 2 MiB.
_SLOTS_OF_A_LARGE_FRAME = 1 << 17


def tuned_for_tracing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        threshold = gc.get_threshold()[0]
        # 0 turns collections off.
        gc.set_threshold(threshold and max(threshold, _ALLOCATIONS_PER_COLLECTION))
        try:
            return function(*args, **kwargs)
        finally:
            gc.set_threshold(threshold)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS_OF_A_LARGE_FRAME)
    return functools.wraps(function)(call)
