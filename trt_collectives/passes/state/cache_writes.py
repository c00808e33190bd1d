"""Finds the KV cache writes that an engine can make in place, and notes for other writes why it cannot.

Before, or likewise with a slice, an index or ``write_cache``::

    new = aten.index_copy(cache, 2, arange(tokens) + past_len, update)
    aten.copy_(cache, new)

After::

    new = trt_collectives.write_cache(cache, update, expand(past_len, [batch]), in_place=True)
    aten.copy_(cache, new)
"""

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.editor import Editor, replace
from trt_collectives.graph.meta import COPY_REASON
from trt_collectives.graph.runs import WRITES, NotARun, Run, run_written_by
from trt_collectives.graph.shapes import is_contiguous, same_shape, same_type, tensor_of, value_of
from trt_collectives.graph.state import is_in_place, new_value, set_in_place
from trt_collectives.ops.cache import BATCH, WRITE_CACHE
from trt_collectives.ops.dtypes import FLOATS
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def cache_writes(module: fx.GraphModule, context: Context) -> None:
    if not queries.is_functional(module.graph):
        return
    # Caches that are written at the same positions share one tensor of them, and so one check.
    starts: dict[object, fx.Node] = {}
    for write_back in sorted(queries.write_backs(module.graph), key=new_value):
        _drop_copies_of_whole_values(queries.operand(write_back))
        if is_in_place(new_value(write_back)):
            continue
        try:
            write = _as_write_cache(new_value(write_back), _run_into(write_back), starts)
        except NotARun as reason:
            write_back.meta[COPY_REASON] = str(reason)
            continue
        if any(user not in (write, write_back) and user.op != "call_module" for user in queries.operand(write).users):
            write_back.meta[COPY_REASON] = "its old value is read too"
        else:
            set_in_place(write, True)
            context.changed("caches written in place")


def _drop_copies_of_whole_values(cache: fx.Node) -> None:
    """``cache.copy_(new)`` leaves such a copy, which reads nothing of the cache."""
    for copy in sorted(user for user in cache.users if user.target is aten.copy.default):
        target, source = copy.args[:2]
        if target is cache and isinstance(source, fx.Node) and source.target in WRITES and same_type(source, cache):
            replace(copy, source)


def _run_into(write_back: fx.Node) -> Run:
    cache = queries.operand(write_back)
    tensor = tensor_of(cache)
    if tensor is None or tensor.dim() != 4:
        raise NotARun("it is no cache of four dimensions")
    if not all(isinstance(size, int) for size in tensor.shape):
        raise NotARun("its shape is dynamic")
    if tensor.dtype not in FLOATS:
        raise NotARun(f"TensorRT writes no {tensor.dtype} in place")
    if not is_contiguous(cache):
        raise NotARun("it is not contiguous")
    run = run_written_by(new_value(write_back))
    if run.base is not cache:
        raise NotARun("it is written more than once")
    return run


def _as_write_cache(new: fx.Node, run: Run, starts: dict[object, fx.Node]) -> fx.Node:
    if new.target is WRITE_CACHE:
        return new
    edit = Editor(new)
    update = run.update(edit)
    batch = value_of(update).shape[BATCH]
    if (key := (run.origin, str(batch))) not in starts:
        starts[key] = run.starts(edit)
        if not same_shape(value_of(starts[key]).shape, [batch]):
            starts[key] = edit.call(aten.expand.default, starts[key], [edit.size(update, BATCH)])
    write = edit.call(WRITE_CACHE, run.base, update, starts[key])
    replace(new, write)
    return write
