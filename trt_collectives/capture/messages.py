"""P2P sends and receives, and how they become the op ``exchange``, a batched send/recv.

An exchange is one call with all the messages that must be in flight together. A graph has no call that returns while
its message is still waiting for the peer, so an asynchronous one is postponed until something depends on it.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from trt_collectives.graph.shapes import value_of
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import EXCHANGE, Collective, Size
from trt_collectives.ops.ordering import UNWRITTEN

aten = torch.ops.aten
# A tensor, or the node that computes one.
Value = Any


class Builder(Protocol):
    """Runs ops on the tensors of a trace, or adds them to a graph."""

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...

    def collective(self, call: Collective, inputs: Sequence[Value]) -> list[Value]: ...

    def shape(self, tensor: Value) -> list[Size]: ...

    def source_line(self) -> str: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    # What is sent, or where it is received.
    tensor: Value
    is_sent: bool
    # Global ranks: this one, and the other end.
    rank: int
    peer: int
    # A hash of the process group and the user's tag. A send and its receive must have the same.
    tag: int
    source: str

    @staticmethod
    def on(group: Group, position: int, tensor: Value, *, is_sent: bool, tag: int, source: str) -> Message:
        """A message to or from the member at ``position``."""
        if position not in range(group.size):
            raise ValueError(f"group {list(group.ranks)} has no position {position}")
        own, folded = group.ranks[group.position], zlib.crc32(repr((group.ranks, tag)).encode())
        return Message(tensor, is_sent, own, group.ranks[position], folded, source)


def exchange(build: Builder, messages: Sequence[Message]) -> None:
    """Issues the messages as one batched send/recv, and copies what arrives into the receive buffers."""
    sent, received = (
        [each for each in messages if each.is_sent == is_sent and each.peer != each.rank] for is_sent in (True, False)
    )
    if travelling := [*sent, *received]:
        own = travelling[0].rank
        ranks = tuple(sorted({own, *(each.peer for each in travelling)}))
        call = Collective(
            EXCHANGE,
            Group(ranks, ranks.index(own)),
            sends_to=tuple(ranks.index(each.peer) for each in sent),
            receives_from=tuple(ranks.index(each.peer) for each in received),
            tags=tuple(each.tag for each in travelling),
            lines=tuple(each.source for each in travelling),
        )
        inputs = [*(each.tensor for each in sent), *(_unwritten_like(build, each.tensor) for each in received)]
        for message, result in zip(received, build.collective(call, inputs), strict=True):
            build.call(aten.copy_.default, message.tensor, result)
    _copy_own(build, [each for each in messages if each.peer == each.rank])


def _unwritten_like(build: Builder, tensor: Value) -> Value:
    """A stand-in for a receive buffer, which Torch-TensorRT might have to allocate in PyTorch."""
    traced = value_of(tensor)
    # Without an index, the device is the current one of whichever rank runs the program.
    return build.call(UNWRITTEN, build.shape(tensor), traced.dtype, torch.device(traced.device.type))


def _copy_own(build: Builder, messages: Sequence[Message]) -> None:
    sent, received = ([each for each in messages if each.is_sent == is_sent] for is_sent in (True, False))
    if len(sent) != len(received):
        raise ValueError(f"the message at {messages[0].source} is from this rank to itself, but has no other end")
    for source, target in zip(sent, received, strict=True):
        build.call(aten.copy_.default, target.tensor, source.tensor)


class Postponed:
    """The messages that a model has started and not yet waited for. A ticket names those that were started together."""

    def __init__(self) -> None:
        self._tickets: dict[Message, object] = {}

    def add(self, message: Message, ticket: object) -> None:
        self._tickets[message] = ticket

    def messages(self) -> list[Message]:
        return list(self._tickets)

    def wait(self, build: Builder, ticket: object) -> None:
        """A peer may need any open send to get on, and may not receive before its own sends are taken.

        With an open send, all messages are therefore issued. Without one, receives that were posted early stay open.
        """
        awaited = [message for message, own in self._tickets.items() if own == ticket]
        if awaited and self._has_sends():
            self.finish(build)
        elif awaited:
            until_awaited = self.messages()[: self.messages().index(awaited[-1]) + 1]
            self._run(build, [each for each in until_awaited if each.peer in {message.peer for message in awaited}])

    def before_collective(self, build: Builder, group: Group) -> None:
        """Issues the messages that a peer may be blocked on before it reaches the collective."""
        if self._has_sends():
            self.finish(build)
        else:
            self._run(build, [each for each in self._tickets if each.peer in group.ranks])

    def finish(self, build: Builder) -> None:
        self._run(build, self.messages())

    def _has_sends(self) -> bool:
        return any(message.is_sent for message in self._tickets)

    def _run(self, build: Builder, messages: Sequence[Message]) -> None:
        for message in messages:
            del self._tickets[message]
        exchange(build, messages)
