"""What an engine takes, and how a transformer's arguments become that.

Its inputs are the tensors among the arguments, the position tables, and for each sequence that is split the indices of
this rank's tokens. The last two are made on the host, once for each size.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trt_collectives.diffusion.arguments import Arguments
from trt_collectives.diffusion.skeleton import Outline
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.dtypes import dtype_name

_ADD_A_CALL = "add such a call to the calls of compile_diffusion"


@dataclasses.dataclass(frozen=True)
class Range:
    dtype: str
    least: Sequence[int]
    greatest: Sequence[int]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor]) -> Range:
        sizes = list(zip(*(tensor.shape for tensor in tensors), strict=True))
        return Range(dtype_name(tensors[0].dtype), list(map(min, sizes)), list(map(max, sizes)))

    def holds(self, tensor: torch.Tensor) -> bool:
        bounds = zip(self.least, tensor.shape, self.greatest, strict=False)
        is_alike = (dtype_name(tensor.dtype), tensor.dim()) == (self.dtype, len(self.least))
        return is_alike and all(least <= size <= greatest for least, size, greatest in bounds)

    def __str__(self) -> str:
        sizes = (str(a) if a == b else f"{a} to {b}" for a, b in zip(self.least, self.greatest, strict=True))
        return f"{self.dtype} of shape [{', '.join(sizes)}]"


@dataclasses.dataclass(frozen=True)
class Mask:
    """An argument that a pipeline leaves out where it would be all ones."""

    dtype: str
    # Each size, or the tensor and the dimension that has it too.
    sizes: Sequence[int | tuple[str, int]]

    def of_ones(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> torch.Tensor:
        shape = [size if isinstance(size, int) else tensors[size[0]].shape[size[1]] for size in self.sizes]
        return torch.ones(shape, dtype=getattr(torch, self.dtype), device=device)


@dataclasses.dataclass(frozen=True)
class Signature:
    """Saved pipelines hold it as JSON: only add fields, with defaults."""

    # The engine's inputs in order, without the weights.
    inputs: Mapping[str, Range]
    # Sizes that the calls have in common, such as the batch: a dimension, and the tensors.
    equal_sizes: Sequence[tuple[int, Sequence[str]]]
    # As in ``Arguments``. Those that only position tables read may be anything, and are left out.
    forms: Mapping[str, str]
    masks: Mapping[str, Mask]
    table_modules: Sequence[str]
    # The tensors on whose values the tables depend.
    read_by_tables: Sequence[str]
    # For each sequence, the places in the plan where it is split.
    sequences: Sequence[Sequence[str]]
    # That of an ``Outline`` which has all tables and places.
    extent: Sequence[int]
    # Among the ranks that share the tokens.
    position: int
    ranks: int

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> Signature:
        inputs = {name: Range(**each) for name, each in plain["inputs"].items()}
        masks = {name: Mask(**each) for name, each in plain["masks"].items()}
        return Signature(**{**plain, "inputs": inputs, "masks": masks})

    def accepted(self, arguments: Arguments, device: torch.device) -> Arguments:
        """With all masks. Raises for what the engine does not take."""
        arguments = with_masks(arguments, self.masks, device)
        for name, form in self.forms.items():
            if (given := arguments.forms.get(name, "left out")) != form:
                raise ValueError(f"the transformer was compiled for {name} = {form}, but it is {given}; {_ADD_A_CALL}")
        self.require_in_range(arguments.tensors)
        return arguments

    def require_in_range(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            if name not in self.inputs or not self.inputs[name].holds(tensor):
                raise ValueError(
                    f"the transformer was compiled for {name} as {self.inputs.get(name, 'no tensor')}, but it is "
                    f"{Range.of([tensor])}; {_ADD_A_CALL}"
                )

    def made_on_host(self, outline: Outline, device: torch.device) -> dict[str, torch.Tensor]:
        if outline.extent() != tuple(self.extent):
            raise ValueError(f"the transformer takes another path than it was compiled for; {_ADD_A_CALL}")
        inputs = {name: tensor.to(device) for name, tensor in tables_in(outline).items()}
        for first, *others in self.sequences:
            for other in (other for other in others if outline.lengths[other] != outline.lengths[first]):
                raise ValueError(
                    f"the transformer was compiled for as many tokens in {other} as in {first}; {_ADD_A_CALL}"
                )
            inputs[rows_name(first)] = own_rows(outline.lengths[first], self.position, self.ranks).to(device)
        self.require_in_range(inputs)
        return inputs


def with_masks(arguments: Arguments, masks: Mapping[str, Mask], device: torch.device) -> Arguments:
    absent = [name for name in masks if arguments.values.get(name) is None]
    return arguments.with_values({name: masks[name].of_ones(arguments.tensors, device) for name in absent})


def tables_in(outline: Outline) -> dict[str, torch.Tensor]:
    """An engine takes a complex table as pairs of reals, and one of float64 rounded."""
    leaves = [(name, leaf) for name, table in outline.tables for leaf in tree_leaves(table)]
    reals = [(name, torch.view_as_real(x) if x.is_complex() else x) for name, x in leaves]
    return {
        f"table {index} from {name}": (x.float() if x.dtype == torch.float64 else x).contiguous()
        for index, (name, x) in enumerate(reals)
    }


def rows_name(place: str) -> str:
    return f"a rank's share of {place}"


def own_rows(tokens: int, position: int, ranks: int) -> torch.Tensor:
    """All ranks get as many. The padding repeats the last token, so it is finite in any dtype and through any layer."""
    share = -(-tokens // ranks)
    return torch.arange(position * share, (position + 1) * share, device="cpu").clamp_(max=tokens - 1)
