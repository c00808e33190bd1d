"""Carries out a model's writes to its own buffers, such as the one that a gather fills.

Torch-TensorRT makes each such buffer an input, and its new value an extra output. It then writes that value nowhere,
and forgets the structure of the model's arguments and outputs. Caches that an engine updates in place are left to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives import torch_internals
from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.stock import has_collectives

# In a module's meta: the buffers whose new values end its outputs.
_WRITTEN = "_copyback_mutation_buffers"
# The same, once they are ours to carry out.
_TAKEN = "trt_collectives.written_buffers"


class _Lifted(list[tuple[str, str, torch.Tensor]]):
    """Each buffer's placeholder, name and tensor. Torch-TensorRT hands this list from one step to the other."""

    written: list[str]
    convention: fx.graph.CodeGen


def lift(stock: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, Any]:
    convention, meta = torch_internals.calling_convention(module.graph), module.meta
    module, buffers = stock(module, *args, **kwargs)
    if not buffers or not has_collectives(module):
        return module, buffers
    # The module is a new one, without the notes of what the trace assumed.
    module.meta = meta | module.meta
    lifted = _Lifted(buffers)
    lifted.convention, lifted.written, module.meta[_WRITTEN] = convention, module.meta[_WRITTEN], []
    module.meta[_TAKEN] = lifted.written
    return module, lifted


def names_in(module: fx.GraphModule) -> list[str]:
    """The buffers that a module writes to with a copy, whether or not they have been lifted."""
    targets = map(queries.operand, queries.write_backs(module.graph))
    return [*module.meta.get(_TAKEN, ()), *(str(target.target) for target in targets if target.op == "get_attr")]


def inline(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, lifted: Any) -> fx.GraphModule:
    if not isinstance(lifted, _Lifted):
        return stock(module, lifted)
    graph, output = module.graph, module.graph.output_node()
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    targets = {name: placeholders[placeholder] for placeholder, name, _ in lifted}
    values: Any = output.args[0]
    count = len(values) - len(lifted.written)
    copies = {}
    for name, value in zip(lifted.written, values[count:], strict=True):
        target = targets[name]
        copies[name] = Editor(output).add(torch.ops.aten.copy_.default, (target, value), {}, target.meta["val"])
    output.args = (tuple(values[:count]),)

    module = stock(module, lifted)
    # In place of Torch-TensorRT's copies, so that the model's own tensors receive the writes, as in eager.
    for _, name, tensor in lifted:
        if name in copies:
            setattr(module, str(copies[name].all_input_nodes[0].target), tensor)
    module.graph.set_codegen(lifted.convention)
    module.recompile()
    return module
