"""One call of ``compile`` as peers see it: they hear of its failure, however early or late that comes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import torch.distributed as dist

from trt_collectives.options import Options
from trt_collectives.peers.attendance import Failure, attendance, has_peers
from trt_collectives.peers.rendezvous import Rendezvous

PURPOSE = "compile"


class CompileCall:
    def __init__(self) -> None:
        self.call = attendance().begin(PURPOSE)
        # Until one of these is set, any rank may be waiting for this one.
        self.is_local = False
        self.meeting: Rendezvous | None = None


_current: contextvars.ContextVar[CompileCall | None] = contextvars.ContextVar(__name__, default=None)


def current() -> CompileCall | None:
    return _current.get()


@contextlib.contextmanager
def compiling(options: Options) -> Iterator[None]:
    """Around each way into the compiler. Only the outermost counts."""
    if current() is not None or not has_peers() or not (options.verify or options.connect):
        yield
        return
    own = CompileCall()
    token, failed = _current.set(own), None
    try:
        yield
    except BaseException as error:
        failed = error
        raise
    finally:
        _current.reset(token)
        if own.meeting is not None:
            own.meeting.close(failed)
        elif failed is not None and not own.is_local:
            with contextlib.suppress(dist.DistError):
                attendance().give_up(own.call, Failure.of(dist.get_rank(), PURPOSE, failed), None, options.timeout)
        # The error's traceback holds this frame.
        del failed
