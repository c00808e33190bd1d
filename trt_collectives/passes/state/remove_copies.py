"""Removes the copy that a functionalized in-place collective, or ``write_cache``, leaves behind.

Before::

    [gathered] = trt_collectives.all_gather([x], ...)
    y = aten.copy(new_empty(...), gathered)

After::

    [y] = trt_collectives.all_gather([x], ...)
"""

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import replace
from trt_collectives.graph.shapes import is_contiguous, same_type
from trt_collectives.graph.sites import is_result
from trt_collectives.ops.cache import WRITE_CACHE
from trt_collectives.passes.context import Context


def remove_copies(module: fx.GraphModule, context: Context) -> None:
    is_functional = queries.is_functional(module.graph)
    for copy in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        source = queries.named_arguments(copy)["src"]
        if not isinstance(source, fx.Node):
            continue
        if not is_result(result := queries.view_root(source)) and source.target is not WRITE_CACHE:
            continue
        if not is_functional:
            context.skip(copy, "the graph writes in place")
        elif not same_type(copy, source):
            context.skip(copy, "it converts or broadcasts")
        elif not is_contiguous(copy) or not is_contiguous(source):
            context.skip(copy, "it changes strides")
        elif queries.is_returned(copy) and queries.is_returned(result):
            context.skip(copy, "two outputs would share memory")
        else:
            replace(copy, source)
            context.changed("copies removed")
