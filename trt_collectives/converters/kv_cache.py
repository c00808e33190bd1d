"""TensorRT's layer that writes to a cache in place. The cache is an input of the engine, and an output aliases it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.dlpack import from_dlpack

from trt_collectives.compiler.boundary.requirements import InputRequirements
from trt_collectives.converters.layers import Layers, Tensor, trt
from trt_collectives.graph import queries
from trt_collectives.graph.meta import COPY_REASON
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.state import is_in_place, new_value, set_in_place
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dispatch import unset_fake_temporarily
from trt_collectives.ops.cache import BATCH, HEADS, POSITIONS, WIDTH

aten = torch.ops.aten


def emit(layers: Layers, node: fx.Node, cache: Tensor, update: Any, at: Any, in_place: bool) -> Tensor:
    update = layers.tensor(update)
    # Converters give a scalar one dimension, and so a stack of scalars two.
    starts = layers.reshape(layers.cast(layers.tensor(at), trt.int32), (-1,))
    if update.shape[BATCH] != cache.shape[BATCH]:
        update, starts = _for_every_sequence(layers, cache, update, starts)
    # The builder must know these sizes, and loses them in a reshape to dynamic ones. A zero keeps a size.
    update = layers.reshape(update, (cache.shape[BATCH], cache.shape[HEADS], 0, cache.shape[WIDTH]))
    written = upstream.EMIT_CACHE_UPDATE.get()(layers.ctx, node.name, cache, update, starts)
    if written is None:
        raise RuntimeError(f"TensorRT refused the write to a cache at {queries.source_line(node)}; its log says why")
    return written


def _for_every_sequence(layers: Layers, cache: Tensor, update: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The layer takes as many sequences as the cache has. The others write past the end, which it ignores."""
    with unset_fake_temporarily():
        sequences = layers.tensor(torch.arange(cache.shape[BATCH], dtype=torch.int32, device="cpu"))
    count = layers.cast(layers.named(layers.network.add_shape(starts)).get_output(0), trt.int32)
    is_given = layers.elementwise("LESS", sequences, count)
    sources = layers.elementwise("PROD", sequences, layers.cast(is_given, trt.int32))
    update, starts = (layers.named(layers.network.add_gather(x, sources, 0)).get_output(0) for x in (update, starts))
    end = layers.constant(cache.shape[POSITIONS], torch.int32, 1)
    return update, layers.named(layers.network.add_select(is_given, starts, end)).get_output(0)


def small_output(layers: Layers) -> Tensor:
    """A copy of some write's int32 positions. A constant would be a weight that refit does not know."""
    network = layers.network
    write = next(
        x for x in map(network.get_layer, range(network.num_layers)) if x.type == trt.LayerType.KV_CACHE_UPDATE
    )
    return layers.named(network.add_identity(write.get_input(2))).get_output(0)


@contextlib.contextmanager
def without_copies_in_the_runtime() -> Iterator[None]:
    with upstream.PYTHON_ENGINES_OUTPUTS.wrapped(_outputs_in_place), upstream.USE_ALLOCATOR.wrapped(_use_allocator):
        yield


def _outputs_in_place(stock: Callable[..., list[torch.Tensor]], engine: Any) -> list[torch.Tensor]:
    """The Python runtime clones an output that has an input's storage. So each gets another, of the same memory."""
    pairs = zip(engine.out_binding_names, stock(engine), strict=True)
    return [from_dlpack(each.detach()) if name in engine.aliased_io else each for name, each in pairs]


def _use_allocator(stock: Callable[..., None], module: Any, enable: bool) -> None:
    if enable and module.aliased_io:
        raise ValueError(
            "enable_output_allocator cannot be used with this module: an allocator would give a cache that is written "
            "in place another address; leave it out, or compile with skip_passes=['cache_writes']"
        )
    stock(module, enable)


def copy_where_impossible(
    graph: fx.Graph, converts: Callable[[fx.Node], bool], requirements: InputRequirements
) -> None:
    """Takes back what the pass ``cache_writes`` allowed, where Torch-TensorRT stands in the way."""
    copies = [copy for copy in queries.write_backs(graph) if is_in_place(new_value(copy))]
    obstacle = _need_for_an_allocator(graph, converts, requirements) if copies else None
    for copy in copies:
        if reason := (obstacle if converts(new_value(copy)) else "torch_executed_ops keeps it out of the engine"):
            set_in_place(new_value(copy), False)
            copy.meta[COPY_REASON] = reason


def forbid_stock_aliasing(graph: fx.Graph) -> None:
    """Torch-TensorRT overwrites the operand of these ops even if it is still needed, and ignores a slice's step."""
    for op in (aten.slice_scatter.default, aten.index_copy.default):
        for node in graph.find_nodes(op="call_function", target=op):
            node.meta[upstream.NO_ALIAS] = True


def _need_for_an_allocator(
    graph: fx.Graph, converts: Callable[[fx.Node], bool], requirements: InputRequirements
) -> str | None:
    """Torch-TensorRT runs no engine that has both an aliased output and an allocator for its outputs."""
    computed = [node for node in graph.nodes if node.op == "call_function"]
    if any(map(upstream.NEEDS_OUTPUT_ALLOCATOR.get(), computed)):
        return "a shape in the graph depends on data"
    at_end = set(queries.write_backs(graph))
    # Torch-TensorRT has yet to drop the assertions, which have no users.
    ops = [node for node in computed if node.users and node not in at_end and queries.name_of(node).startswith("aten")]
    is_whole = all(map(converts, ops))
    edges = graph.output_node().all_input_nodes if is_whole else computed
    if any(requirements.may_be_empty(tensor) for tensor in map(tensor_of, edges) if tensor is not None):
        return "an engine's output may be empty; give each dynamic size a minimum of 1"
    return None
