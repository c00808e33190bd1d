"""``bincount`` as a router uses it: one count for each destination, so that the result's size is known."""

from __future__ import annotations

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.library import define


def _count(values: torch.Tensor, length: int, source: str) -> torch.Tensor:
    counts = torch.bincount(values, minlength=length)
    if len(counts) > length:
        raise CollectiveError(
            f"bincount at {source} was traced for values below its minlength, {length}, but got {len(counts) - 1}"
        )
    return counts


COUNT = define(
    "count(Tensor values, int length, str source) -> Tensor",
    _count,
    lambda values, length, _: values.new_empty(length, dtype=torch.int64),
    foldable=True,
)
