"""Cuts a tensor into equal pieces and joins them along another dimension, in a fixed number of nodes."""

import operator

import torch
from torch import fx

from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import same_size


def regroup(
    editor: Editor, source: fx.Node, count: int, cut_dim: int, join_dim: int, *, unbind: bool = False
) -> fx.Node:
    """``cat(source.chunk(count, cut_dim), join_dim)``, or the same with ``source.unbind(cut_dim)``."""
    piece = editor.shape(source)
    if unbind:
        del piece[cut_dim]
    else:
        piece[cut_dim] = editor.call(operator.floordiv, piece[cut_dim], count)
    joined = list(piece)
    joined[join_dim] = editor.call(operator.mul, piece[join_dim], count)

    # The index of the piece moves from before one dimension to before the other. Past sizes of 1, no element moves.
    if not all(same_size(size, 1) for size in piece[min(cut_dim, join_dim) : max(cut_dim, join_dim)]):
        if not unbind:
            source = editor.reshape(source, [*piece[:cut_dim], count, *piece[cut_dim:]])
        order = [dim for dim in range(len(piece) + 1) if dim != cut_dim]
        order.insert(join_dim, cut_dim)
        source = editor.call(torch.ops.aten.permute.default, source, order)
    return editor.reshape(source, joined)
