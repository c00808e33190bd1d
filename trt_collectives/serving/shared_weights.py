"""A compiled model shares its matrices with the original, and holds copies of its vectors."""

from collections.abc import Iterable
from typing import Self

import torch
from torch.distributed.tensor import DTensor

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations.torch.tensors import local_tensor


class CopiedVectors:
    """The vectors of a model whose matrices the engines share. New matrices with old vectors would be neither model."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        # By value, since a write through ``data`` or in inference mode leaves no other trace.
        self._bytes = [x.detach().view(-1).view(torch.uint8) for x in tensors if x.dim() < 2 and x.is_contiguous()]
        self._as_compiled = torch.cat(self._bytes) if self._bytes else None

    @classmethod
    def of(cls, model: torch.nn.Module, device: torch.device) -> Self:
        return cls(tensor for tensor in local_tensors(model) if tensor.device == device)

    def require_unchanged(self) -> None:
        if self._as_compiled is not None and not torch.equal(torch.cat(self._bytes), self._as_compiled):
            raise CollectiveError(
                "the original model's weights have been overwritten, but the engines share only its matrices, and hold "
                "its old biases and norms; compile it again"
            )


def local_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    return [local_tensor(x) if isinstance(x, DTensor) else x for x in (*model.parameters(), *model.buffers())]
