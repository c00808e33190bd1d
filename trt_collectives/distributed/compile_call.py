"""One call of ``compile`` as peers see it: they hear of its failure, however early or late that comes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import torch.distributed as dist

from trt_collectives.distributed.attendance import Failure, attendance, has_peers
from trt_collectives.options import Options

PURPOSE = "compile"


class CompileCall:
    def __init__(self, purpose: str) -> None:
        self.call = attendance().begin(purpose)
        # Until then, any rank may be waiting for this one.
        self.knows_its_groups = False
        # Holds its meeting, which so hears of a failure in Torch-TensorRT's last steps too.
        self.until_the_end = contextlib.ExitStack()


_current: contextvars.ContextVar[CompileCall | None] = contextvars.ContextVar(__name__, default=None)


def current() -> CompileCall | None:
    return _current.get()


@contextlib.contextmanager
def compiling(options: Options, purpose: str = PURPOSE) -> Iterator[None]:
    """Around each way into the compiler, and around loading what it made. Only the outermost counts."""
    own = None
    if current() is None and has_peers() and (options.verify or options.connect):
        # A model without collectives must compile even when the store has gone with rank 0.
        with contextlib.suppress(dist.DistError):
            own = CompileCall(purpose)
    if own is None:
        yield
        return
    token = _current.set(own)
    try:
        with own.until_the_end:
            yield
    except BaseException as error:
        if not own.knows_its_groups:
            with contextlib.suppress(dist.DistError):
                attendance().give_up(own.call, Failure.of(dist.get_rank(), purpose, error), None, options.timeout)
        raise
    finally:
        _current.reset(token)
