"""Sorts a vector as a matrix of one row, since TensorRT's top-k layer takes at least two dimensions.

Before::

    values, order = sort(x)

After::

    values, order = (squeeze(each, 0) for each in sort(unsqueeze(x, 0), -1))
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.graph.sites import result_index
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def vector_sorts(module: fx.GraphModule, context: Context) -> None:
    for node in [node for node in module.graph.nodes if node.target in (aten.sort.default, aten.topk.default)]:
        arguments, edit = queries.named_arguments(node), Editor(node)
        source, *others = (arguments | {"dim": -1}).values()
        if getattr(tensor_of(source), "ndim", None) != 1:
            continue
        in_a_row = edit.call(node.target, edit.call(aten.unsqueeze.default, source, 0), *others)
        for item in list(node.users):
            editor.replace(item, edit.call(aten.squeeze.dim, editor.output(in_a_row, result_index(item)), 0))
        context.changed("vectors sorted as rows")
