"""TensorRT's layer that writes to a cache in place. The cache is an input of the engine, and an output aliases it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.engine import upstream
from trt_collectives.engine.layers import Layers, Tensor, trt
from trt_collectives.engine.requirements import InputRequirements
from trt_collectives.graph import queries
from trt_collectives.graph.meta import COPY_REASON
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.state import is_in_place, new_value, set_in_place
from trt_collectives.ops.cache import HEADS, WIDTH

aten = torch.ops.aten


def emit(layers: Layers, node: fx.Node, cache: Tensor, update: Any, at: Any, in_place: bool) -> Tensor:
    # The builder must know these two sizes, and loses them in a reshape to dynamic ones. A zero keeps a size.
    update = layers.reshape(layers.tensor(update), (0, cache.shape[HEADS], 0, cache.shape[WIDTH]))
    starts = layers.cast(layers.tensor(at), trt.int32)
    written = upstream.EMIT_CACHE_UPDATE.get()(layers.ctx, node.name, cache, update, starts)
    if written is None:
        raise RuntimeError(f"TensorRT refused the write to a cache at {queries.source_line(node)}; its log says why")
    return written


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
    is_whole = all(converts(node) for node in computed if node not in at_end and queries.name_of(node)[:4] == "aten")
    edges = graph.output_node().all_input_nodes if is_whole else computed
    if any(requirements.may_be_empty(tensor) for tensor in map(tensor_of, edges) if tensor is not None):
        return "an engine's output may be empty"
    return None
