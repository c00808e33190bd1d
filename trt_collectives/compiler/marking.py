"""Marks a network's outputs. An engine returns only distinct, non-empty tensors that are none of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from trt_collectives.compiler.boundary.context import EngineContext
from trt_collectives.converters import kv_cache
from trt_collectives.converters.layers import Layers, trt
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.state import is_in_place
from trt_collectives.integrations import torch_tensorrt as upstream


def mark_outputs(
    context: EngineContext,
    stock: Callable[..., Any],
    interpreter: Any,
    target: str,
    args: Sequence[Any],
    kwargs: Any,
) -> Any:
    context.requirements.add_profile(interpreter.module, interpreter.input_specs)
    layers, nodes = Layers(interpreter.ctx, target), queries.outputs(interpreter.module.graph)
    marked, values = _with_scalars(layers, nodes, args), list(map(tensor_of, nodes))
    caches = {id(each.output_tensor) for each in interpreter.ctx.aliased_outputs}
    for index, (tensor, node) in enumerate(zip(marked, nodes, strict=True)):
        if not isinstance(tensor, trt.ITensor) or tensor_of(node) is None or is_in_place(node):
            continue
        # Converters answer a clone with its source, which may be an input, a cache or marked already.
        if tensor.is_network_input or id(tensor) in caches or any(tensor is each for each in marked[:index]):
            marked[index] = layers.named(layers.network.add_identity(tensor)).get_output(0)
    # Torch-TensorRT's module drops the aliased outputs that follow the last other one, though the graph reads them.
    if nodes and is_in_place(nodes[-1]) and not all(map(is_in_place, nodes)) and context.mode.has_outer_graph:
        marked.append(kv_cache.small_output(layers))
        interpreter.output_dtypes = [*interpreter.output_dtypes, upstream.DTYPE.get().i32]
    # An empty tensor has a null address, with which TensorRT does not run. An allocator is asked for a byte at least.
    if any(value is not None and context.requirements.may_be_empty(value) for value in values):
        interpreter.ctx.requires_output_allocator = True
    return stock(interpreter, target, (tuple(marked),), kwargs)


def mark_scalars(stock: Callable[..., Any], interpreter: Any, target: str, args: Sequence[Any], kwargs: Any) -> Any:
    """The same for any other graph. Under ``torch.compile`` it may return a counter that the model then keeps."""
    marked = _with_scalars(Layers(interpreter.ctx, target), queries.outputs(interpreter.module.graph), args)
    return stock(interpreter, target, (tuple(marked),), kwargs)


def _with_scalars(layers: Layers, nodes: Sequence[fx.Node], args: Sequence[Any]) -> list[Any]:
    """The tensors to mark. Converters give a scalar one dimension."""
    marked = list(args[0] if isinstance(args[0], Sequence) else args)
    for index, (tensor, value) in enumerate(zip(marked, map(tensor_of, nodes), strict=True)):
        if isinstance(tensor, trt.ITensor) and value is not None and value.dim() == 0 and len(tensor.shape) > 0:
            marked[index] = layers.reshape(tensor, ())
    return marked
