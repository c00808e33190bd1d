"""Makes a buffer of a dynamic size in the engine. Torch-TensorRT would make it in PyTorch, and split the graph there.

Before::

    pieces = aten.empty([rows, 3])    # to gather or receive into

After::

    pieces = trt_collectives.unwritten([rows, 3], ...)
"""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.meta import PLACEMENT
from trt_collectives.graph.shapes import is_contiguous, tensor_of
from trt_collectives.ops.ordering import UNWRITTEN
from trt_collectives.passes.context import Context

# Those of which every TensorRT takes a constant.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)


def empty_buffers(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.empty.memory_format):
        tensor, sizes = tensor_of(node), queries.named_arguments(node)["size"]
        if tensor is None or all(isinstance(size, int) for size in sizes):
            continue
        if tensor.dtype not in _DTYPES or not is_contiguous(node) or symbols_from_data(node):
            context.skip(node, "an engine cannot make a buffer of its dtype, strides or size")
            continue
        # Without an index, the device is the current one of whichever rank runs the program.
        buffer = Editor(node).add(UNWRITTEN, (sizes, tensor.dtype, torch.device(tensor.device.type)), {}, tensor)
        buffer.meta[PLACEMENT] = context.target.emitter
        editor.replace(node, buffer)
        context.changed("buffers made in the engine")
