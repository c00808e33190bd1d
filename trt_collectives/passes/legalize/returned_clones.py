"""Keeps a returned clone of an input a copy.

Torch-TensorRT takes a clone that is an input's only user for one that it added itself, and drops it. The caller then
gets the input, and sees in it whatever is written there later, as by ``old = x.clone(); dist.all_reduce(x)``.

Before::

    old = aten.clone(x)

After::

    old = aten._to_copy(x, dtype=x.dtype)
"""

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def returned_clones(module: fx.GraphModule, context: Context) -> None:
    for clone in module.graph.find_nodes(op="call_function", target=aten.clone.default):
        tensor = tensor_of(clone)
        if tensor is not None and queries.operand(clone).op == "placeholder" and queries.is_returned(clone):
            clone.target = aten._to_copy.default
            clone.update_kwarg("dtype", tensor.dtype)
            context.changed("clones of inputs kept")
