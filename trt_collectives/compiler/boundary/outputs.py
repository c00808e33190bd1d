"""Makes a module return what its model does, though an engine returns only distinct, real, non-empty tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.compiler import bare_engine
from trt_collectives.compiler.boundary.requirements import InputRequirements
from trt_collectives.converters import kv_cache
from trt_collectives.converters.layers import Layers, trt
from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.state import is_in_place
from trt_collectives.integrations import torch_tensorrt as upstream

# In a module's meta. Torch-TensorRT makes these complex again only if the engine has no other output.
_COMPLEX_OUTPUTS = "complex_output_indices"


class Returned:
    """Takes constants such as None out of a graph's outputs, and puts them back once the engines are built."""

    def __init__(self, graph: fx.Graph) -> None:
        outputs = queries.outputs(graph)
        self._constants = {index: each for index, each in enumerate(outputs) if not isinstance(each, fx.Node)}
        nodes = [each for each in outputs if isinstance(each, fx.Node)]
        self._values = list(map(tensor_of, nodes))
        self._in_pairs: list[int] = []
        queries.set_outputs(graph, nodes)

    def note_lowered(self, module: fx.GraphModule) -> None:
        """Lowering turns a complex tensor into pairs of real numbers."""
        module.meta.pop(_COMPLEX_OUTPUTS, None)
        pairs = zip(self._values, map(tensor_of, queries.outputs(module.graph)), strict=False)
        self._in_pairs = [index for index, (old, new) in enumerate(pairs) if _is_complex(old) and not _is_complex(new)]

    def restore_in(self, outer: fx.Graph) -> None:
        outputs, editor = queries.outputs(outer), Editor(outer.output_node())
        for index in self._in_pairs:
            as_complex = torch.ops.aten.view_as_complex.default
            outputs[index] = editor.add(as_complex, (outputs[index],), {}, self._values[index])
        for index, constant in self._constants.items():
            outputs.insert(index, constant)
        queries.set_outputs(outer, outputs)


def mark_outputs(
    requirements: InputRequirements,
    stock: Callable[..., Any],
    interpreter: Any,
    target: str,
    args: Sequence[Any],
    kwargs: Any,
) -> Any:
    """Goes around the step of Torch-TensorRT that marks a network's outputs."""
    requirements.add_profile(interpreter.module, interpreter.input_specs)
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
    if nodes and is_in_place(nodes[-1]) and not all(map(is_in_place, nodes)) and not bare_engine.is_being_built.get():
        marked.append(kv_cache.small_output(layers))
        interpreter.output_dtypes = [*interpreter.output_dtypes, upstream.DTYPE.get().i32]
    # An empty tensor has a null address, with which TensorRT does not run. An allocator is asked for a byte at least.
    if any(value is not None and requirements.may_be_empty(value) for value in values):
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


def _is_complex(value: torch.Tensor | None) -> bool:
    return value is not None and value.is_complex()
