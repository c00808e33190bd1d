"""The converter of ``expert_linear`` for MoE: one batched matmul, whose shapes follow from the token count alone.

The pairs of a token and an expert are sorted into blocks of rows, each of one expert, whose weights it gathers. With P
pairs and E experts a block has max(1, P // E) rows, and min(P, 2E - 1) blocks hold any routing. So decode has a block
for each selected expert, and prefill has fewer than two for each expert, however long the prompt.

Sizes from the data would be tighter, but make the host wait in each layer, which no CUDA graph can hold. TensorRT's own
MoE layer runs on few GPUs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph.shapes import value_of


class _Blocks(NamedTuple):
    # Sizes, each a tensor of one element.
    number: Tensor
    rows: Tensor
    # [tokens, experts]: the row that a token has if it chooses an expert, counted over all blocks.
    places: Tensor
    # [blocks]; None if each expert has one block, in order.
    owners: Tensor | None


def emit(layers: Layers, node: fx.Node, x: Any, weights: Any, topk_ids: Any, is_transposed: bool) -> Tensor:
    weights = layers.tensor(weights)

    def multiply(blocks: Tensor, of_owners: Callable[[Tensor], Tensor]) -> Tensor:
        return layers.matmul(blocks, of_owners(weights), transpose_second=not is_transposed)

    sizes = weights.shape[0], weights.shape[2 if is_transposed else 1]
    x, traced = layers.cast(layers.tensor(x), weights.dtype), (value_of(node.args[0]), value_of(node.args[2]))
    return routed(layers, x, topk_ids, traced, sizes, multiply)


def routed(
    layers: Layers,
    x: Tensor,
    topk_ids: Any,
    traced: Sequence[torch.Tensor],
    sizes: Sequence[int],
    multiply: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor],
) -> Tensor:
    """``sizes`` are the experts and out_features. ``multiply`` gets the blocks, and what picks each one's expert."""
    n, topk_ids = _Integers(layers), layers.cast(layers.tensor(topk_ids), trt.int32)
    # The builder may not know these sizes as numbers.
    (experts, out_features), (_, rows_of_a_token, in_features), top_k = sizes, traced[0].shape, int(traced[1].shape[1])
    topk_ids, tokens = layers.reshape(topk_ids, (-1, top_k)), n.length(topk_ids)

    local_ids = n.apply("MIN", n.apply("MAX", topk_ids, 0), experts - 1)
    is_local = n.apply("EQUAL", local_ids, topk_ids)
    # With at most top_k experts one token may select them all, so gathering their weights saves nothing.
    blocks = _one_for_each(n, tokens, experts) if experts <= top_k else _sorted(n, topk_ids, tokens, experts, top_k)
    rows = n.gather(blocks.places, local_ids, axis=1, mode=trt.GatherMode.ELEMENT)

    pairs = _pairs_in_rows(n, blocks, rows, is_local, n.apply("PROD", tokens, top_k))
    sources = n.apply("FLOOR_DIV", pairs, top_k) if rows_of_a_token == 1 else pairs
    outputs = multiply(
        n.gather(layers.reshape(x, (-1, int(in_features))), sources),
        lambda of_experts: of_experts if blocks.owners is None else n.gather(of_experts, blocks.owners),
    )
    results = layers.reshape(outputs, (-1, out_features))
    results = n.gather(results, layers.select(is_local, rows, n.constant(0, 2)))
    zero = layers.scalar_like(results, 0)
    return layers.select(layers.reshape(is_local, (0, 0, 1)), results, zero)


def emit_running_sum(layers: Layers, node: fx.Node, x: Any, dim: int) -> Tensor:
    # Converters may give indices as int32 where torch has int64.
    dtype = trt.int64 if value_of(node).dtype == torch.int64 else trt.int32
    return _Integers(layers).running_sum(layers.cast(layers.tensor(x), dtype), dim)


def emit_gather(layers: Layers, node: fx.Node, x: Any, dim: int, index: Any) -> Tensor:
    index = layers.cast(layers.tensor(index), trt.int32)
    return _Integers(layers).gather(layers.tensor(x), index, axis=dim, mode=trt.GatherMode.ELEMENT)


def _one_for_each(n: _Integers, tokens: Tensor, experts: int) -> _Blocks:
    firsts = n.apply("PROD", n.up_to(experts, (1, -1)), n.layers.reshape(tokens, (1, 1)))
    return _Blocks(n.constant(experts, 1), tokens, n.apply("SUM", firsts, n.up_to(tokens, (-1, 1))), None)


def _sorted(n: _Integers, topk_ids: Tensor, tokens: Tensor, experts: int, top_k: int) -> _Blocks:
    """A counting sort. Both sizes only grow with the tokens, so a profile's greatest shapes bound the memory."""
    reshape, pairs = n.layers.reshape, n.apply("PROD", tokens, top_k)
    number, rows = n.apply("MIN", pairs, 2 * experts - 1), n.apply("MAX", n.apply("FLOOR_DIV", pairs, experts), 1)
    height = reshape(rows, (1, 1))

    matches = n.apply("EQUAL", reshape(topk_ids, (0, 0, 1)), n.up_to(experts, (1, 1, -1)))
    chooses = n.reduce("MAX", matches, axis=1, keep=False)
    counts = n.reduce("SUM", chooses, axis=0, keep=True)
    needed = n.apply("FLOOR_DIV", n.apply("SUM", counts, n.apply("SUB", height, 1)), height)
    ends = n.running_sum(needed, 1)
    firsts = n.apply("PROD", n.apply("SUB", ends, needed), height)
    places = n.apply("SUM", firsts, n.running_sum(chooses, 0, is_exclusive=True))

    # Spare blocks repeat the last one that is used, so that they read no further expert.
    last = n.apply("SUB", n.reduce("SUM", needed, axis=1, keep=True), 1)
    used = n.apply("MIN", n.up_to(number, (-1, 1)), last)
    owners = n.reduce("SUM", n.apply("LESS", n.apply("SUB", ends, 1), used), axis=1, keep=False)
    return _Blocks(number, rows, places, owners)


def _pairs_in_rows(n: _Integers, blocks: _Blocks, rows: Tensor, is_local: Tensor, pair_count: Tensor) -> Tensor:
    """The inverse of ``rows``, as [blocks, rows]. A spare row has pair 0, and its result is never read."""
    flat, network = functools.partial(n.layers.reshape, shape=(-1,)), n.layers.network
    total, pairs = n.apply("PROD", blocks.number, blocks.rows), n.up_to(pair_count, (-1,))
    # Pairs of other ranks' experts go past the end.
    targets = n.layers.select(flat(is_local), flat(rows), n.apply("SUM", pairs, total))
    zeros = n.first(n.constant(0, 1), n.apply("SUM", total, pair_count), step=0)
    scatter = network.add_scatter(zeros, targets, pairs, trt.ScatterMode.ELEMENT)
    grid = n.layers.named(network.add_shuffle(n.first(n.layers.output(scatter), total, step=1)))
    grid.set_input(1, n.layers.output(network.add_concatenation([blocks.number, blocks.rows])))
    return grid.get_output(0)


class _Integers:
    """Layers for arithmetic on int32 indices and sizes."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self._network = layers, layers.network

    def constant(self, value: int, rank: int) -> Tensor:
        return self.layers.reshape(self.layers.constant(value, torch.int32, rank), (1,) * rank)

    def length(self, tensor: Tensor) -> Tensor:
        shape = self.layers.cast(self.layers.output(self._network.add_shape(tensor)), trt.int32)
        return self.layers.output(self._network.add_slice(shape, (0,), (1,), (1,)))

    def up_to(self, count: Tensor | int, shape: tuple[int, ...]) -> Tensor:
        fill = self.layers.named(self._network.add_fill((1,), trt.FillOperation.LINSPACE, trt.int32))
        fill.set_input(0, self.constant(count, 1) if isinstance(count, int) else count)
        fill.set_input(1, self.constant(0, 0))
        fill.set_input(2, self.constant(1, 1))
        return self.layers.reshape(fill.get_output(0), shape)

    def first(self, vector: Tensor, count: Tensor, *, step: int) -> Tensor:
        layer = self.layers.named(self._network.add_slice(vector, (0,), (1,), (step,)))
        layer.set_input(2, count)
        return layer.get_output(0)

    def apply(self, operation: str, first: Tensor, second: Tensor | int) -> Tensor:
        second = self.constant(second, len(first.shape)) if isinstance(second, int) else second
        return self.layers.elementwise(operation, first, second)

    def gather(self, tensor: Tensor, indices: Tensor, *, axis: int = 0, mode: Any = trt.GatherMode.DEFAULT) -> Tensor:
        layer = self.layers.named(self._network.add_gather_v2(tensor, indices, mode))
        layer.axis = axis
        return layer.get_output(0)

    def reduce(self, operation: str, tensor: Tensor, *, axis: int, keep: bool) -> Tensor:
        return self.layers.reduce(operation, self.layers.cast(tensor, trt.int32), axis=axis, keep=keep)

    def running_sum(self, tensor: Tensor, axis: int, *, is_exclusive: bool = False) -> Tensor:
        axis_tensor, operation = self.constant(axis, 0), trt.CumulativeOperation.SUM
        return self.layers.output(self._network.add_cumulative(tensor, axis_tensor, operation, is_exclusive, False))
