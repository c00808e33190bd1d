"""Removes the copy that a functionalized in-place collective leaves behind.

Before::

    [gathered] = trt_collectives.all_gather([x], ...)
    y = aten.copy(new_empty(...), gathered)

After::

    [y] = trt_collectives.all_gather([x], ...)
"""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.passes import graphs
from trt_collectives.passes.context import Context
from trt_collectives.passes.editor import replace
from trt_collectives.passes.shapes import is_contiguous, same_type
from trt_collectives.passes.sites import is_result


def remove_copies(module: fx.GraphModule, context: Context) -> None:
    is_functional = graphs.is_functional(module.graph)
    for copy in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        source = graphs.named_arguments(copy)["src"]
        if not isinstance(source, fx.Node) or not is_result(result := graphs.view_root(source)):
            continue
        if not is_functional:
            context.skip(copy, "the graph writes in place")
        elif not same_type(copy, source):
            context.skip(copy, "it converts or broadcasts")
        elif not is_contiguous(copy) or not is_contiguous(source):
            context.skip(copy, "it changes strides")
        elif graphs.is_returned(copy) and graphs.is_returned(result):
            context.skip(copy, "two outputs would share memory")
        else:
            replace(copy, source)
            context.changed("copies removed")
