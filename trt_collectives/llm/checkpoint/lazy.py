"""Tensors that are still in their files, and views of them, of which only the elements asked for are read."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch

# For each dimension, the indices to read, in ascending order.
Indices = Sequence[torch.Tensor]
# The pages of a mapped file count as this process's memory, so a large tensor is read in pieces, and its file is
# opened anew after some. Not after each, since that parses a header which may list thousands of tensors.
_ELEMENTS_IN_A_READ, _ELEMENTS_WHILE_OPEN = 1 << 21, 1 << 23


@dataclasses.dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Fills a tensor, of any dtype and device, that has an element for each combination of the indices.
    read_into: Callable[[torch.Tensor, Indices], object]

    def read(self, indices: Indices, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        result = torch.empty([len(each) for each in indices], dtype=dtype, device=device)
        self.read_into(result, indices)
        return result

    def narrow(self, dim: int, start: int, length: int) -> Lazy:
        def read_into(result: torch.Tensor, indices: Indices) -> None:
            self.read_into(result, _with(indices, dim, indices[dim] + start))

        return Lazy(_with(self.shape, dim, length), self.dtype, read_into)

    def transpose(self, first: int, second: int) -> Lazy:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]

        def read_into(result: torch.Tensor, indices: Indices) -> None:
            self.read_into(result.permute(order), [indices[dim] for dim in order])

        return Lazy(tuple(self.shape[dim] for dim in order), self.dtype, read_into)

    def with_leading_dimension(self) -> Lazy:
        return Lazy((1, *self.shape), self.dtype, lambda result, indices: self.read_into(result[0], indices[1:]))

    def spread(self, shape: Sequence[int], block: Sequence[int]) -> Lazy:
        """A tensor of that shape, each of whose blocks holds one element of this one."""
        grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))

        def read_into(result: torch.Tensor, indices: Indices) -> None:
            wanted = [each // step for each, step in zip(indices, block, strict=True)]
            if self.shape == grid:
                pairs = [each.unique_consecutive(return_inverse=True) for each in wanted]
                cells, wanted = [cell for cell, _ in pairs], [place for _, place in pairs]
                values = self.read(cells, result.dtype, result.device)
            else:
                values = self.read(list(map(up_to, self.shape)), result.dtype, result.device).view(grid)
            for dim, each in enumerate(wanted):
                if len(each) != values.shape[dim] or self.shape != grid:
                    values = values.index_select(dim, each.to(values.device))
            result.copy_(values)

        return Lazy(tuple(shape), self.dtype, read_into)


def up_to(size: int) -> torch.Tensor:
    return torch.arange(size, device="cpu")


def cat(parts: Sequence[Lazy], dim: int) -> Lazy:
    if len({(_with(part.shape, dim, 0), part.dtype.itemsize == 1) for part in parts}) > 1:
        raise ValueError(f"its parts do not fit together: {sorted({(x.shape, str(x.dtype)) for x in parts})}")
    ends = [0, *itertools.accumulate(part.shape[dim] for part in parts)]

    def read_into(result: torch.Tensor, indices: Indices) -> None:
        places = torch.searchsorted(indices[dim], indices[dim].new_tensor(ends)).tolist()
        for part, offset, (start, end) in zip(parts, ends, itertools.pairwise(places), strict=False):
            if start < end:
                own = _with(indices, dim, indices[dim][start:end] - offset)
                part.read_into(result.narrow(dim, start, end - start), own)

    return Lazy(_with(parts[0].shape, dim, ends[-1]), parts[0].dtype, read_into)


def tensors_in(*paths: Path) -> dict[str, Lazy]:
    """Reads only the headers of safetensors files."""
    files, tensors = _Files(), {}
    for path in paths:
        try:
            file = files.opened(path, 0)
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {each.get_dtype(): each for each in slices.values()}
            # An empty slice tells torch's dtype.
            dtypes = {name: (each[:0] if each.get_shape() else each[...]).dtype for name, each in kinds.items()}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}); download or copy it again") from error
        for name, each in slices.items():
            tensors[name] = _stored(files, path, name, each.get_shape(), dtypes[each.get_dtype()])
    return tensors


class _Files:
    """Keeps one file open."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._elements = 0

    def opened(self, path: Path, elements: int) -> Any:
        if path != self._path or self._elements > _ELEMENTS_WHILE_OPEN:
            self._path, self._file, self._elements = path, safetensors.safe_open(path, "pt"), 0
        self._elements += elements
        return self._file


def _stored(files: _Files, path: Path, name: str, shape: Sequence[int], dtype: torch.dtype) -> Lazy:
    def read_into(result: torch.Tensor, indices: Indices) -> None:
        row = max(1, torch.Size(shape[1:]).numel())
        longest = max(1, _ELEMENTS_IN_A_READ // row)
        runs = [list(_runs(each, longest if dim == 0 else len(each))) for dim, each in enumerate(indices)]
        for box in itertools.product(*runs):
            file = files.opened(path, row * (box[0][0].stop - box[0][0].start) if box else 1)
            piece = file.get_slice(name)[tuple(source for _, source in box)] if box else file.get_tensor(name)
            result[tuple(target for target, _ in box)].copy_(piece)

    return Lazy(tuple(shape), dtype, read_into)


def _runs(indices: torch.Tensor, longest: int) -> Iterator[tuple[slice, slice]]:
    """The runs of consecutive indices: where each is among them, and what it covers."""
    breaks = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    for first, last in itertools.pairwise(breaks):
        for start in range(first, last, max(1, longest)):
            count, source = min(longest, last - start), int(indices[start])
            yield slice(start, start + count), slice(source, source + count)


def _with(items: Sequence[Any], dim: int, item: Any) -> tuple[Any, ...]:
    return (*items[:dim], item, *items[dim % len(items) + 1 :])
