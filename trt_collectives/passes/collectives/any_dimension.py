"""Replaces the split and cat around a collective on a dimension other than 0.

Before, with nodes for each rank::

    [gathered] = trt_collectives.all_gather([x], ...)
    pieces = split(gathered, rows)
    y = cat([pieces[0], pieces[1], ...], dim)

After, a transpose between reshapes; or one reshape, where the sizes before ``dim`` are 1::

    y = reshape(permute(reshape(gathered, [ranks, *x.shape]), ...), ...)

The same goes for the input of a scatter, where the padding of uneven pieces becomes one pad.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.regroup import regroup
from trt_collectives.graph.shapes import MAX_DIMENSIONS, is_contiguous, same_shape, same_size, tensor_of, value_of
from trt_collectives.graph.sites import is_result, is_site, result_index
from trt_collectives.ops.kinds import Size
from trt_collectives.passes.context import Context

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default)
_SAME_VALUES = (aten.clone.default, aten.contiguous.default, aten.alias.default)


@dataclass(frozen=True)
class _Piece:
    """``size`` entries of ``source`` along ``dim``, from ``start``."""

    source: fx.Node
    dim: int
    start: Size
    size: Size
    drops_dim: bool = False
    is_padded: bool = False


def any_dimension(module: fx.GraphModule, context: Context) -> None:
    is_functional = queries.is_functional(module.graph)
    for cat in module.graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, dim = queries.named_arguments(cat).values()
        joined, first = tensor_of(cat), _piece(parts[0])
        if joined is None or first is None:
            continue
        root = queries.view_root(first.source)
        if not is_result(root) and not _only_feeds_collectives(cat):
            continue

        dim %= joined.dim()
        if not is_functional:
            context.skip(cat, "the graph writes in place")
        elif not _tile_their_source(parts, first):
            context.skip(cat, "its inputs are not the equal pieces of one tensor, in order")
        elif joined.dim() >= MAX_DIMENSIONS:
            # Regrouping needs one more dimension than the pieces have.
            context.skip(cat, "it has too many dimensions")
        elif not is_contiguous(cat):
            context.skip(cat, "its result is not contiguous")
        elif queries.is_returned(cat) and queries.is_returned(root):
            context.skip(cat, "two outputs could share memory")
        else:
            edit = Editor(cat)
            source = _padded(edit, parts, first) if _has_padding(parts) else first.source
            replace(cat, regroup(edit, source, len(parts), first.dim, dim, unbind=first.drops_dim))
            context.changed("split and cat chains replaced")


def _only_feeds_collectives(node: fx.Node) -> bool:
    """Also through another split and cat, as when uneven pieces are padded first."""
    pending, seen = list(node.users), set(node.users)
    while pending:
        user = pending.pop()
        if user.target in (*_SPLITS, *_SAME_VALUES, operator.getitem, aten.cat.default):
            pending += user.users.keys() - seen
            seen.update(user.users)
        elif not is_site(user):
            return False
    return bool(node.users)


def _zero_padding(node: fx.Node) -> list[Size] | None:
    if node.target not in (aten.constant_pad_nd.default, aten.pad.default):
        return None
    arguments = queries.named_arguments(node)
    is_zero = arguments.get("mode", "constant") == "constant" and not arguments["value"]
    return list(arguments["pad"]) if is_zero else None


def _piece(node: fx.Node) -> _Piece | None:
    while node.target in _SAME_VALUES:
        node = queries.operand(node)
    if tensor_of(node) is None:
        return None
    if (widths := _zero_padding(node)) is not None:
        return _padded_piece(node, widths)

    cutter = queries.operand(node) if node.target is operator.getitem else node
    if cutter.target not in (*_SPLITS, aten.unbind.int, aten.select.int, aten.slice.Tensor):
        return None
    arguments, source = queries.named_arguments(cutter), queries.operand(cutter)
    if tensor_of(source) is None:
        return None
    dim = arguments["dim"] % source.meta["val"].dim()
    if cutter.target is aten.unbind.int:
        return _Piece(source, dim, result_index(node), 1, drops_dim=True)
    if cutter.target is aten.select.int:
        return _Piece(source, dim, value_of(arguments["index"]), 1, drops_dim=True)
    size = node.meta["val"].shape[dim]
    if cutter.target is aten.slice.Tensor:
        start = value_of(arguments["start"] or 0)
        return _Piece(source, dim, start, size) if same_size(arguments["step"], 1) else None
    return _Piece(source, dim, sum(earlier.shape[dim] for earlier in cutter.meta["val"][: result_index(node)]), size)


def _padded_piece(pad: fx.Node, widths: list[Size]) -> _Piece | None:
    """A piece with zeros after it, along the dimension that it was cut on."""
    piece = _piece(queries.operand(pad))
    if piece is None or piece.drops_dim:
        return None
    end = 2 * (pad.meta["val"].dim() - piece.dim) - 1
    if not all(isinstance(w, int) and (w == 0 or (w > 0 and i == end)) for i, w in enumerate(widths)):
        return None
    return _Piece(piece.source, piece.dim, piece.start, piece.size, is_padded=piece.is_padded or any(widths))


def _is_filler(node: fx.Node) -> bool:
    """Zeros that stand for a piece beyond the end of the source."""
    while node.target in _SAME_VALUES:
        node = queries.operand(node)
    padded = None if _zero_padding(node) is None else tensor_of(queries.operand(node))
    return padded is not None and same_size(padded.numel(), 0)


def _has_padding(parts: list[fx.Node]) -> bool:
    return any(piece is None or piece.is_padded for piece in map(_piece, parts))


def _tile_their_source(parts: list[fx.Node], first: _Piece) -> bool:
    covered: Size = 0
    total = first.source.meta["val"].shape[first.dim]
    shape: Any = parts[0].meta["val"].shape
    for part in parts:
        tensor = tensor_of(part)
        if tensor is None or not same_shape(tensor.shape, shape):
            return False
        if same_size(covered, total) and not first.drops_dim and _is_filler(part):
            continue
        piece = _piece(part)
        if piece is None or (piece.source, piece.dim, piece.drops_dim) != (first.source, first.dim, first.drops_dim):
            return False
        if not same_size(piece.start, covered):
            return False
        covered = covered + piece.size
        if piece.is_padded and not same_size(covered, total):
            return False
    return same_size(covered, total) and (not _has_padding(parts) or isinstance(total + shape[first.dim], int))


def _padded(edit: Editor, parts: list[fx.Node], first: _Piece) -> fx.Node:
    source = first.source.meta["val"]
    missing = len(parts) * parts[0].meta["val"].shape[first.dim] - source.shape[first.dim]
    widths = [0] * (2 * (source.dim() - first.dim) - 1) + [missing]
    return edit.call(aten.constant_pad_nd.default, first.source, widths, 0)
