"""Turns a write of one value through a mask into a select, as a vocabulary-sharded embedding needs.

Before, which TensorRT-RTX cannot convert and TensorRT only with data-dependent shapes::

    y = index_put(x, [mask], zero)

After::

    y = where(unsqueeze(mask, -1), zero, x)
"""

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.shapes import is_contiguous, tensor_of
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def masked_writes(module: fx.GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, indices, value, accumulates = queries.named_arguments(node).values()
        tensor, mask, written = tensor_of(target), tensor_of(indices[0]), tensor_of(value)
        if tensor is None or written is None or mask is None or mask.dtype != torch.bool:
            continue
        if accumulates or any(index is not None for index in indices[1:]) or written.dim() > 0:
            context.skip(node, "it does not write one value through one mask")
        elif (written.dtype, mask.device) != (tensor.dtype, tensor.device):
            context.skip(node, "its operands differ in dtype or device")
        elif not is_contiguous(node) or not is_contiguous(indices[0]):
            context.skip(node, "its result would have another layout")
        else:
            edit, condition = Editor(node), indices[0]
            for dim in range(mask.dim(), tensor.dim()):
                condition = edit.call(aten.unsqueeze.default, condition, dim)
            replace(node, edit.call(aten.where.self, condition, value, target))
            context.changed("masked writes made selects")
