"""Keeps a ``cumsum`` of integers in integers, as a router needs for each token's place at its expert.

Torch-TensorRT makes a loop of it with one iteration per element, whose result is float32 and so is no index.
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.ops.routing import RUNNING_SUM
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def integer_sums(module: fx.GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.cumsum.default):
        result, edit = tensor_of(node), Editor(node)
        if result is None or result.dtype not in (torch.int32, torch.int64) or not result.dim():
            continue
        if context.target.emitter is not None:
            source, dim, _ = queries.named_arguments(node).values()
            terms = edit.call(aten._to_copy.default, source, dtype=result.dtype)
            editor.replace(node, edit.call(RUNNING_SUM, terms, dim % result.dim()))
            context.changed("running sums kept in integers")
