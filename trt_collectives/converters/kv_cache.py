"""TensorRT's in-place KV cache update. The cache is an input of the engine, and an output aliases it."""

from typing import Any

import torch
from torch import fx

from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph import queries
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.ops.cache import BATCH, HEAD_DIM, HEADS, POSITIONS


def emit(layers: Layers, node: fx.Node, cache: Tensor, update: Any, at: Any, in_place: bool) -> Tensor:
    update = layers.tensor(update)
    # Converters give a scalar one dimension, and so a stack of scalars two.
    starts = layers.reshape(layers.cast(layers.tensor(at), trt.int32), (-1,))
    if update.shape[BATCH] != cache.shape[BATCH]:
        update, starts = _for_every_sequence(layers, cache, update, starts)
    # The builder must know these sizes, and loses them in a reshape to dynamic ones. A zero keeps a size.
    update = layers.reshape(update, (cache.shape[BATCH], cache.shape[HEADS], 0, cache.shape[HEAD_DIM]))
    written = upstream.EMIT_CACHE_UPDATE.get()(layers.ctx, node.name, cache, update, starts)
    if written is None:
        raise RuntimeError(f"TensorRT refused the write to a cache at {queries.source_line(node)}; its log says why")
    return written


def _for_every_sequence(layers: Layers, cache: Tensor, update: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The layer takes as many sequences as the cache has. Absent ones write past the end, which it ignores."""
    with unset_fake_temporarily():
        sequences = layers.tensor(torch.arange(cache.shape[BATCH], dtype=torch.int32, device="cpu"))
    count = layers.cast(layers.output(layers.network.add_shape(starts)), trt.int32)
    is_given = layers.elementwise("LESS", sequences, count)
    sources = layers.elementwise("PROD", sequences, layers.cast(is_given, trt.int32))
    update, starts = (layers.output(layers.network.add_gather(x, sources, 0)) for x in (update, starts))
    end = layers.constant(cache.shape[POSITIONS], torch.int32, 1)
    return update, layers.select(is_given, starts, end)


def small_output(layers: Layers) -> Tensor:
    """A copy of some write's int32 positions. A constant would be a weight that refit does not know."""
    network = layers.network
    added = map(network.get_layer, range(network.num_layers))
    write = next(layer for layer in added if layer.type == trt.LayerType.KV_CACHE_UPDATE)
    return layers.output(network.add_identity(write.get_input(2)))
