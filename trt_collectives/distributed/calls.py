"""One call of ``compile`` or of a load as peers see it: they hear of its failure, however early or late that comes."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch.distributed as dist

from trt_collectives import options
from trt_collectives.distributed.aborts import Abort, Failure, abort_log, has_peers
from trt_collectives.distributed.rendezvous import call_of_user
from trt_collectives.integrations.patching import set_to


class OpenCall(contextlib.ExitStack):
    """Holds the call's rendezvous to its end, which so hears of a failure in Torch-TensorRT's last steps too."""

    # While the call does not know its groups, any rank may be waiting for this one.
    may_keep_anyone_waiting = False


_current = contextvars.ContextVar[OpenCall](__name__)


@contextlib.contextmanager
def open_call(purpose: str, *, is_collective: bool) -> Iterator[OpenCall]:
    """Inside another, it is that one."""
    if (call := _current.get(None)) is not None:
        yield call
        return
    call, begun = OpenCall(), call_of_user(purpose)
    # A model without collectives must compile even when the store has gone with rank 0.
    with contextlib.suppress(dist.DistError):
        if is_collective and has_peers():
            abort_log().begin(begun)
            call.may_keep_anyone_waiting = True
    try:
        with set_to(_current, call), call:
            yield call
    except BaseException as error:
        if call.may_keep_anyone_waiting:
            with contextlib.suppress(dist.DistError):
                record = Abort(Failure.of(dist.get_rank(), purpose, error), begun.line, None, [])
                abort_log().abort(record, options.timeout_or_default())
        raise
