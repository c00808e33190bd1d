"""Decides which writes an engine makes in place, through an output that aliases its input."""

from collections.abc import Callable

import torch
from torch import fx

from trt_collectives.compiler import settings as trt_settings
from trt_collectives.compiler.boundary.check_inputs import InputRequirements
from trt_collectives.compiler.boundary.context import EngineContext
from trt_collectives.graph import queries
from trt_collectives.graph.meta import COPY_REASON
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.state import is_in_place, new_value, set_in_place
from trt_collectives.integrations import torch_tensorrt as upstream

aten = torch.ops.aten


def copy_unaliasable_caches(module: fx.GraphModule, context: EngineContext) -> None:
    """Takes back what the pass ``cache_writes`` allowed, where Torch-TensorRT stands in the way."""
    graph, converts = module.graph, context.target.converts
    copies = [copy for copy in queries.write_backs(graph) if is_in_place(new_value(copy))]
    for_all = _need_for_an_allocator(graph, converts, context.requirements) if copies else None
    for copy in copies:
        if reason := (for_all if converts(new_value(copy)) else "torch_executed_ops keeps it out of the engine"):
            set_in_place(new_value(copy), False)
            copy.meta[COPY_REASON] = reason
    if any(map(is_in_place, graph.nodes)):
        trt_settings.keep_small_blocks(context.settings)


def forbid_stock_aliasing(module: fx.GraphModule, context: EngineContext) -> None:
    """Torch-TensorRT overwrites the operand of these ops even if it is still needed, and ignores a slice's step."""
    for op in (aten.slice_scatter.default, aten.index_copy.default):
        for node in module.graph.find_nodes(op="call_function", target=op):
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
