"""What stands in for ``torch.distributed``'s own objects while a model is traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta

from trt_collectives.capture.interception import users_line
from trt_collectives.errors import CaptureError
from trt_collectives.graph.meta import STARTED
from trt_collectives.ops import library
from trt_collectives.ops.kinds import EXCHANGE, Collective


@contextlib.contextmanager
def noting(key: str, note: object) -> Iterator[None]:
    """Annotates the nodes traced in this context. In the other order, the two managers annotate later nodes too."""
    with annotate({key: note}), preserve_node_meta():
        yield


class TracedWork:
    """What an asynchronous call returns."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise CaptureError(f"Work.{name} at {users_line()}: a graph can only wait() for a collective")


class Tracing:
    """The ``Builder`` for the tensors of a running trace. ``started`` is as in ``graph.meta.STARTED``."""

    def __init__(self, started: tuple[str, str | int] | None = None) -> None:
        self._started = started

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def collective(self, call: Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        op, args = library.pack(call, inputs)
        with contextlib.nullcontext() if call.kind is EXCHANGE else noting(STARTED, self._started):
            return list(op(*args))[: len(call.answered(len(inputs)))]

    def shape(self, tensor: torch.Tensor) -> list[Any]:
        return list(tensor.shape)

    def source_line(self) -> str:
        return users_line()
