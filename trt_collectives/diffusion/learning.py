"""Makes a ``Signature`` that holds the calls which were observed, and all sizes between them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from trt_collectives.diffusion.arguments import Arguments, form_of
from trt_collectives.diffusion.mesh import Mesh
from trt_collectives.diffusion.probing import Observed
from trt_collectives.diffusion.signature import Mask, Range, Signature, own_rows, rows_name, tables_in, with_masks
from trt_collectives.diffusion.skeleton import Outline, Skeleton
from trt_collectives.diffusion.support import refuse
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.dtypes import dtype_name


class _Withheld:
    """Stands for an argument that only position tables may read. Any other use of it fails."""

    def _fail(self, *_: object) -> NoReturn:
        raise TypeError("an argument is read outside the position tables")

    __bool__ = __eq__ = __hash__ = __format__ = _fail


def learn(skeleton: Skeleton, observed: Observed, mesh: Mesh) -> tuple[Signature, Arguments, Outline]:
    """And an example to trace, in which no argument is left that may vary."""
    masks = _masks_in([arguments for arguments, _ in observed])
    calls = [with_masks(arguments, masks, skeleton.device) for arguments, _ in observed]
    first, whole = calls[0], skeleton.run(calls[0], real=calls[0].tensors) if masks else observed[0][1]
    free = _read_only_by_tables(skeleton, calls, whole)
    forms = {name: form for name, form in first.forms.items() if name not in free}
    _require_alike(skeleton, calls, forms)

    def beginning(arguments: Arguments, real: Sequence[str]) -> Outline:
        return skeleton.run(arguments, real, until=whole.extent())

    read = list(first.tensors)
    for name in first.tensors:
        if not beginning(first, fewer := [each for each in read if each != name]).modules_with_fake_tables():
            read = fewer
    outlines = [beginning(call, read) for call in calls]
    if any(each.lengths.keys() != whole.lengths.keys() or each.extent() != whole.extent() for each in outlines):
        refuse(skeleton.model, "it takes different paths in these calls, but one engine has one")
    sequences: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for place in whole.lengths:
        sequences[tuple(each.lengths[place] for each in outlines)].append(place)

    places, corners = list(sequences.values()), []
    for corner in list(_corners(calls)):
        # A model that also takes its sizes as numbers may find that they do not fit.
        with contextlib.suppress(RuntimeError, ValueError):
            corner = _with_fitting_lengths(corner, beginning(corner, read), places)
            outlines.append(beginning(corner, read))
            corners.append(corner)
    inputs = {name: Range.of([call.tensors[name] for call in (*calls, *corners)]) for name in first.tensors}
    tables = list(map(tables_in, outlines))
    inputs |= {name: Range.of([each[name] for each in tables]) for name in tables[0]}
    places = places if mesh.context_size > 1 else []
    for place, *_ in places:
        inputs[rows_name(place)] = Range.of([own_rows(each.lengths[place], 0, mesh.context_size) for each in outlines])
    signature = Signature(
        *(inputs, _equal_sizes(calls), forms, masks, skeleton.table_modules, read, places, whole.extent()),
        *(mesh.context_position, mesh.context_size),
    )
    return signature, _withholding(first, free), whole


def _equal_sizes(calls: Sequence[Arguments]) -> list[tuple[int, list[str]]]:
    """Only in the same dimension, since a height and a width, or frames and the batch, may be equal by chance."""
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, tensor in calls[0].tensors.items():
        for dim in range(tensor.dim()):
            groups[dim, *(call.tensors[name].shape[dim] for call in calls)].append(name)
    return [(dim, names) for (dim, *sizes), names in groups.items() if len(names) > 1 and len(set(sizes)) > 1]


def _masks_in(calls: Sequence[Arguments]) -> dict[str, Mask]:
    masks = {}
    for name in (name for name in calls[0].values if name.endswith("mask")):
        having = [call.tensors for call in calls if name in call.tensors]
        if having and len(having) < len(calls):
            sizes = [_source_of(having, name, dim) for dim in range(having[0][name].dim())]
            masks[name] = Mask(dtype_name(having[0][name].dtype), sizes)
    return masks


def _source_of(calls: Sequence[Mapping[str, torch.Tensor]], mask: str, dim: int) -> int | tuple[str, int]:
    """The tensor that a mask is for has its sizes in the same dimensions. Of several, the nearest in name."""
    others = [name for name, x in calls[0].items() if not name.endswith("mask") and x.dim() > dim]
    fitting = [name for name in others if all(x[name].shape[dim] == x[mask].shape[dim] for x in calls if name in x)]
    fitting.sort(key=lambda name: len(set(name.split("_")) ^ set(mask.split("_"))))
    return (fitting[0], dim) if fitting else calls[0][mask].shape[dim]


def _read_only_by_tables(skeleton: Skeleton, calls: Sequence[Arguments], whole: Outline) -> list[str]:
    """The arguments, such as a height, that may change from call to call though they are no tensors."""
    first = calls[0]
    numbers = [name for name in first.values if all(call.holds_only_numbers(name) for call in calls)]
    varying = [name for name in numbers if len({call.forms[name] for call in calls}) > 1]
    given = set(map(form_of, whole.given_to_tables))
    passed_on = [name for name in numbers if first.forms[name] in given]

    def can_withhold(names: Sequence[str]) -> bool:
        try:
            skeleton.run(_withholding(first, names), real=(), tables=whole.tables)
        except (TypeError, AttributeError, RuntimeError):
            return False
        return True

    candidates = list(dict.fromkeys(varying + passed_on))
    if not candidates or can_withhold(candidates):
        return candidates
    return [name for name in candidates if can_withhold([name])]


def _withholding(arguments: Arguments, names: Sequence[str]) -> Arguments:
    return arguments.with_values({name: _Withheld() for name in names})


def _require_alike(skeleton: Skeleton, calls: Sequence[Arguments], forms: Mapping[str, str]) -> None:
    for call in calls:
        for name, form in forms.items():
            if (other := call.forms.get(name)) != form:
                refuse(
                    skeleton.model, f"its {name} is {form} in one call and {other} in another, but an engine has one"
                )
            if not all(map(_is_plain, tree_leaves(call.values[name]))):
                refuse(skeleton.model, f"its {name} holds an object, and an engine takes only tensors and constants")
        for name, tensor in call.tensors.items():
            if (tensor.dtype, tensor.dim()) != (calls[0].tensors[name].dtype, calls[0].tensors[name].dim()):
                both = Range.of([calls[0].tensors[name]]), Range.of([tensor])
                refuse(skeleton.model, f"its {name} is {both[0]} in one call and {both[1]} in another")


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | int | float | str | torch.dtype | torch.device | None)


def _corners(calls: Sequence[Arguments]) -> Iterator[Arguments]:
    """A tall picture and a wide one also allow one that is both, which has more tokens than either."""
    ranges = {name: Range.of([call.tensors[name] for call in calls]) for name in calls[0].tensors}
    for side in ("least", "greatest"):
        zeros = {name: _zeros(x, getattr(ranges[name], side)) for name, x in calls[0].tensors.items()}
        yield from {str(call.forms): call.with_tensors(zeros) for call in calls}.values()


def _with_fitting_lengths(corner: Arguments, outline: Outline, sequences: Sequence[Sequence[str]]) -> Arguments:
    """An argument with a row for each token, such as a timestep, gets as many as the model makes of the others."""
    resized = {}
    for places in sequences:
        made = [outline.lengths[place] for place in places if place not in corner.tensors]
        for place in (place for place in places if made and place in corner.tensors):
            shape = list(corner.tensors[place].shape)
            shape[outline.dims[place]] = made[0]
            resized[place] = _zeros(corner.tensors[place], shape)
    return corner.with_tensors(resized)


def _zeros(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return like.new_zeros(()).expand(shape)
