"""Pickled lowered modules of format 1 call ``run_in_c10d`` for a reduce, a gather or a scatter."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import fx

from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.groups import Group
from trt_collectives.runtime import connection

# Each takes the group, and then arguments as the c10d op has them.
_ROOTED: dict[str, Callable[..., object]] = {
    "reduce_": lambda group, tensors, op, root, *_: dist.reduce(
        tensors[0], op=getattr(dist.ReduceOp, op.upper()), group=group, group_dst=root
    ),
    "gather_": lambda group, outputs, inputs, root, *_: dist.gather(
        inputs[0], list(outputs[0]) if outputs else None, group=group, group_dst=root
    ),
    "scatter_": lambda group, outputs, inputs, root, *_: dist.scatter(
        outputs[0], list(inputs[0]) if inputs else None, group=group, group_src=root
    ),
}


@fx.node.has_side_effect
def run_in_c10d(name: str, ranks: tuple[int, ...], position: int, arguments: list[Any]) -> None:
    first = tree_leaves(arguments)[0]
    if isinstance(first, fx.Proxy):
        # Unpickling a module traces its code.
        first.tracer.create_proxy("call_function", run_in_c10d, (name, ranks, position, arguments), {})
    else:
        group = connection.current().ranks.process_group(Group(tuple(ranks), position), first.device.type)
        _ROOTED[name](group, *arguments)
