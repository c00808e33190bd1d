"""Splits a maximum or a minimum whose indices are used, as a router's are. Torch-TensorRT leaves that to PyTorch.

Before::

    weight, expert = max(scores, dim)

After::

    weight, expert = amax(scores, [dim]), argmax(scores, dim)
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import result_index
from trt_collectives.passes.context import Context

aten = torch.ops.aten
_PARTS = {
    aten.max.dim: (aten.amax.default, aten.argmax.default),
    aten.min.dim: (aten.amin.default, aten.argmin.default),
}


def extremes(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in [node for node in module.graph.nodes if node.target in _PARTS]:
        source, dim, keepdim = queries.named_arguments(node).values()
        tensor, (value, index) = tensor_of(source), _PARTS[node.target]
        # TensorRT would compare integers as float32.
        if tensor is None or not tensor.is_floating_point() or not tensor.dim():
            continue
        if any(result_index(item) == 1 and item.users for item in node.users):
            edit, dim = Editor(node), dim % tensor.dim()
            for item in list(node.users):
                part = (index, source, dim) if result_index(item) else (value, source, [dim])
                editor.replace(item, edit.call(*part, keepdim))
            context.changed("extremes split from their indices")
