"""Makes empty tensors in PyTorch, so that none is an engine's output.

Torch-TensorRT binds an empty output to a null address. TensorRT then refuses to run the whole engine, and
Torch-TensorRT hands out its other outputs unwritten.

Before::

    [received] = trt_collectives.all_to_all([x], ...)    # no rows on this rank
    return received * 2

After::

    trt_collectives.all_to_all([x], ...)
    return trt_collectives.empty([0, 3], ...)
"""

import torch
from torch import fx

from trt_collectives.graph import editor
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import element_bounds, tensor_of
from trt_collectives.ops.ordering import EMPTY
from trt_collectives.passes.context import Context


def empty_results(module: fx.GraphModule, context: Context) -> None:
    computed = [node for node in module.graph.nodes if node.op == "call_function" and node.target is not EMPTY]
    empties = [node for node in computed if (x := tensor_of(node)) is not None and element_bounds(x.shape)[1] == 0]
    if context.target.emitter is None or not empties:
        return
    # With one engine, only what the model returns leaves it.
    is_split = not all(map(context.target.converts, computed))
    # Last first, so that what only an empty tensor needed is gone before its turn.
    for node in reversed(empties):
        if not any(is_split or user.op == "output" for user in node.users):
            continue
        tensor = node.meta["val"]
        if not all(isinstance(size, int) for size in tensor.shape):
            context.skip(node, "it has a dynamic size, so its engine gets an output allocator")
            continue
        # Without an index, the device is the current one of whichever rank runs the program.
        arguments = (list(tensor.shape), tensor.dtype, torch.device(tensor.device.type))
        editor.replace(node, Editor(node).add(EMPTY, arguments, {}, tensor))
        context.changed("empty tensors kept out of the engine")
