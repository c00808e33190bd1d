"""Keeps ``gather`` in the engine, as an MoE router needs. Torch-TensorRT converts it only for static shapes.

Before::

    topk_weights = aten.gather(scores, 1, topk_ids)

After::

    topk_weights = trt_collectives.gather(scores, 1, topk_ids)
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.data_sizes import symbols_from_data
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import dtype_of, value_of
from trt_collectives.ops.dtypes import Trait, dtypes_with
from trt_collectives.ops.routing import GATHER
from trt_collectives.passes.context import Context


def dynamic_gathers(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.gather.default):
        x, dim, index, _ = queries.named_arguments(node).values()
        if dtype_of(node) not in dtypes_with(Trait.CONSTANT) or symbols_from_data(node, x, index):
            continue
        shapes = value_of(x).shape, value_of(index).shape
        if all(shapes) and any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
            editor.replace(node, Editor(node).add(GATHER, (x, dim % len(shapes[0]), index), {}, value_of(node)))
            context.changed("gathers put into a form for dynamic shapes")
