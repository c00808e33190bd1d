"""Finds the writes that an engine can make in place, and notes for the others why it cannot.

Before::

    new = aten.copy(cache, trt_collectives.write_cache(cache, update, at))
    aten.copy_(cache, new)

After::

    new = trt_collectives.write_cache(cache, update, at, in_place=True)
    aten.copy_(cache, new)
"""

from __future__ import annotations

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import replace
from trt_collectives.graph.meta import COPY_REASON
from trt_collectives.graph.shapes import is_contiguous, tensor_of
from trt_collectives.graph.state import is_in_place, new_value, set_in_place
from trt_collectives.ops.cache import WRITE_CACHE
from trt_collectives.passes.context import Context

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def cache_writes(module: fx.GraphModule, context: Context) -> None:
    graph = module.graph
    if not queries.is_functional(graph):
        return
    for write in graph.find_nodes(op="call_function", target=WRITE_CACHE):
        while copy := next(filter(_copies_into_its_own_operand, write.users), None):
            replace(copy, write)
    for write_back in queries.write_backs(graph):
        write = new_value(write_back)
        if write.target is not WRITE_CACHE or is_in_place(write):
            continue
        if reason := _obstacle(write_back, {write}):
            write_back.meta[COPY_REASON] = reason
            context.skip(write, reason)
        else:
            set_in_place(write, True)
            context.changed("caches written in place")


def _copies_into_its_own_operand(node: fx.Node) -> bool:
    source = node.args[1] if node.target is aten.copy.default else None
    return isinstance(source, fx.Node) and source.all_input_nodes[:1] == [queries.operand(node)]


def _obstacle(write_back: fx.Node, writers: set[fx.Node]) -> str | None:
    cache = queries.operand(write_back)
    tensor = tensor_of(cache)
    if queries.operand(new_value(write_back)) is not cache:
        return "it is written more than once, or through a view"
    if tensor is None or not all(isinstance(size, int) for size in tensor.shape):
        return "its shape is dynamic"
    if tensor.dtype not in _DTYPES:
        return f"TensorRT writes no {tensor.dtype} in place"
    if not is_contiguous(cache):
        return "it is not contiguous"
    if any(user not in writers and user is not write_back and user.target != "_guards_fn" for user in cache.users):
        return "its old value is read too"
    return None
