"""Recognises what a model does to its queries and keys between their projection and attention: a norm, then RoPE.

The matches hold only for decode: with one token, moving the tokens' dimension moves no element.
"""

from typing import NamedTuple

import torch
from torch import fx

from trt_collectives.graph import pointwise, queries
from trt_collectives.graph.norms import norm_of
from trt_collectives.graph.shapes import dtype_of, same_shape, same_size, tensor_of, value_of
from trt_collectives.ops.kinds import Size

aten = torch.ops.aten
# How far to search from a norm's result back to its input, however it is spelled.
_MOST_NODES_IN_A_NORM = 8


class Rotated(NamedTuple):
    """RoPE: ``source[..., :dim] * cos + rotate_half(source[..., :dim]) * sin``, and then the rest of ``source``."""

    source: fx.Node
    cos: fx.Node
    sin: fx.Node
    dim: int


class Normalized(NamedTuple):
    source: fx.Node
    step: str
    weight: fx.Node


class Piece(NamedTuple):
    """``whole[..., start:end]``."""

    whole: fx.Node
    start: int
    end: int


def origin_of(node: fx.Node, tokens: Size) -> fx.Node:
    """The earliest node that has the same elements in the same order."""
    while _keeps_elements(node, tokens):
        node = queries.operand(node)
    return node


def rotation_of(node: fx.Node, tokens: Size) -> Rotated | None:
    """``node`` is [batch, heads, tokens, head_dim]."""
    if (halves := _halves_joined_by(node)) is not None:
        rotated, rest = rotation_of(halves[0], tokens), piece_of(halves[1])
        if rotated is None or rest is None or piece_of(rotated.source) != (rest.whole, 0, rotated.dim):
            return None
        return rotated._replace(source=rest.whole) if rest[1:] == (rotated.dim, _last_dim(rest.whole)) else None
    terms = [_tensors_in(term, "mul") for term in _tensors_in(node, "add")]
    if len(terms) != 2 or not all(terms):
        return None
    (source, cos), (swapped, sin) = terms
    if not _is_rotated_half(swapped, source) or not same_shape(value_of(source).shape, value_of(node).shape):
        return None
    batch, _, _, dim = value_of(node).shape
    is_table = [same_shape(value_of(x).shape, (batch, 1, tokens, dim)) for x in (cos, sin)]
    if not all(is_table) or {value_of(x).dtype for x in (source, cos, sin)} != {value_of(node).dtype}:
        return None
    # Each layer unsqueezes the same two tables anew.
    cos, sin = (queries.operand(x) if x.target is aten.unsqueeze.default and x.args[1] == 1 else x for x in (cos, sin))
    return Rotated(source, cos, sin, dim)


def normalization_of(node: fx.Node, head_dim: int) -> Normalized | None:
    """An RMSNorm of each head, with a weight."""
    source: fx.Node | None = node
    for _ in range(_MOST_NODES_IN_A_NORM if _last_dim(node) == head_dim else 0):
        if source is None or (source := _operand_like(source, node)) is None:
            return None
        norm = norm_of(source) if value_of(source).dtype == value_of(node).dtype else None
        if norm is not None and origin_of(norm.result, 1) is node:
            is_known = norm.step.name == "rms_norm" and norm.step.weight and not norm.step.shifts
            return Normalized(source, str(norm.step), norm.extras[0]) if is_known else None
    return None


def piece_of(node: fx.Node) -> Piece | None:
    """For a slice, or a part of a split, of the last dimension."""
    split = queries.operand(node) if node.all_input_nodes else None
    if split is not None and split.target in (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default):
        whole, index = queries.operand(split), node.args[1]
        if not _is_last(queries.named_arguments(split)["dim"], whole) or not isinstance(index, int):
            return None
        start = sum(part.shape[-1] for part in value_of(split)[:index])
        return Piece(whole, start, start + _last_dim(node))
    if node.target is not aten.slice.Tensor:
        return None
    whole, dim, start, end, step = queries.named_arguments(node).values()
    size = _last_dim(whole)
    if not _is_last(dim, whole) or step != 1 or not all(isinstance(x, int | None) for x in (start, end, size)):
        return None
    return Piece(whole, *slice(start, end).indices(size)[:2])


def _keeps_elements(node: fx.Node, tokens: Size) -> bool:
    if node.target in (aten.transpose.int, aten.permute.default):
        sizes = value_of(queries.operand(node)).shape
        order: list[int] = list(range(len(sizes)))
        if node.target is aten.permute.default:
            order = [dim % len(sizes) for dim in queries.named_arguments(node)["dims"]]
        else:
            _, first, second = queries.named_arguments(node).values()
            order[first], order[second] = order[second], order[first]
        moved = [dim for dim in order if not same_size(sizes[dim], tokens) and not same_size(sizes[dim], 1)]
        return moved == sorted(moved)
    is_copy = node.target in queries.RESHAPES or pointwise.is_cast_or_copy(node)
    return is_copy and dtype_of(node) == dtype_of(queries.operand(node))


def _is_rotated_half(node: fx.Node, source: fx.Node) -> bool:
    halves, dim = _halves_joined_by(node), _last_dim(source)
    if halves is None or halves[0].target is not aten.neg.default or dim % 2:
        return False
    pieces = piece_of(queries.operand(halves[0])), piece_of(halves[1])
    return pieces == ((source, dim // 2, dim), (source, 0, dim // 2))


def _halves_joined_by(node: fx.Node) -> list[fx.Node] | None:
    if node.target is not aten.cat.default:
        return None
    parts, dim = queries.named_arguments(node).values()
    return list(parts) if len(parts) == 2 and _is_last(dim, node) else None


def _tensors_in(node: fx.Node, name: str) -> tuple[fx.Node, ...]:
    operands = pointwise.operands(node, name) or ()
    return operands if all(tensor_of(each) is not None for each in operands) else ()


def _operand_like(node: fx.Node, like: fx.Node) -> fx.Node | None:
    def is_alike(source: fx.Node) -> bool:
        # An op with several results, such as a fused norm, has the one that counts first.
        value = value_of(source)[0] if isinstance(value_of(source), tuple | list) else value_of(source)
        return isinstance(value, torch.Tensor) and same_shape(value.shape, value_of(like).shape)

    source = next(filter(is_alike, node.all_input_nodes), None)
    return source if source is None or tensor_of(source) is not None else _operand_like(source, like)


def _is_last(dim: int, node: fx.Node) -> bool:
    return dim in (-1, value_of(node).dim() - 1)


def _last_dim(node: fx.Node) -> int:
    size: int = value_of(node).shape[-1]
    return size
