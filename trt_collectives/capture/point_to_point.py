"""Traces P2P calls: ``send``, ``recv`` and their asynchronous forms."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch

from trt_collectives.capture.interception import users_line
from trt_collectives.capture.messages import Message, Postponed
from trt_collectives.capture.tracing import TracedWork, Tracing
from trt_collectives.errors import CaptureError
from trt_collectives.integrations.patching import set_to
from trt_collectives.integrations.torch.distributed import enclosing_batch
from trt_collectives.ops.groups import Group

_postponed: contextvars.ContextVar[Postponed] = contextvars.ContextVar(__name__)


class MessageWork(TracedWork):
    def __init__(self, ticket: object) -> None:
        self._ticket = ticket

    def wait(self, timeout: object = None) -> bool:
        with _refusing():
            _postponed.get().wait(Tracing(), self._ticket)
        return True


@contextlib.contextmanager
def following_messages() -> Iterator[None]:
    """Wraps a call of the model. Messages that the model never waits for are issued at the end of the call."""
    with set_to(_postponed, Postponed()):
        yield
        with _refusing():
            _postponed.get().finish(Tracing())


def start(group: Group, position: int, tensor: torch.Tensor, tag: int, *, is_sent: bool) -> MessageWork:
    message = Message.on(group, position, tensor, is_sent=is_sent, tag=tag, source=users_line())
    ticket = enclosing_batch() or message
    _postponed.get().add(message, ticket)
    return MessageWork(ticket)


def before_collective(group: Group) -> None:
    with _refusing():
        _postponed.get().before_collective(Tracing(), group)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CaptureError(str(error)) from error
