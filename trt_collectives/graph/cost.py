"""Rough times in seconds. They steer the scheduler and draw the picture; no result depends on them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from trt_collectives.graph.shapes import typical_elements, value_of
from trt_collectives.graph.sites import Site
from trt_collectives.integrations.torch.dispatch import outside_tracing
from trt_collectives.integrations.torch.graphs import OpOverload
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.kinds import EXCHANGE

aten = torch.ops.aten

# Round figures for a data-centre GPU with NVLink.
FLOPS = 1e14
MEMORY_BYTES_PER_SECOND = 2e12
LINK_BYTES_PER_SECOND = 2e11
# Compute shorter than this hides no collective, however small.
NEGLIGIBLE_SECONDS = 1e-8

# torch's counter has no formula for these, but counts the ops that they are made of.
_COMPOSITES = (aten.linear, aten.matmul, aten.conv1d, aten.conv2d, aten.conv3d, aten.scaled_dot_product_attention)


class _Operand(NamedTuple):
    """A hashable stand-in for a tensor, for memoizing FLOP counts."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def compute_seconds(node: fx.Node) -> float:
    """The time of a matmul, convolution or attention; 0 for any other op, which is too brief to hide behind."""
    op, arguments, keywords = node.target, node.args, node.kwargs
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
        op, arguments, keywords = aten._scaled_dot_product_flash_attention.default, arguments[:3], {}
    if not isinstance(op, OpOverload) or not (op.overloadpacket in flop_registry or op.overloadpacket in _COMPOSITES):
        return 0.0
    if any(value_of(each) is None for each in (node, *node.all_input_nodes)):
        return 0.0
    flops = _count_flops(op, _typical(arguments), tuple((name, _typical(x)) for name, x in keywords.items()))
    tensors = [x for x in tree_leaves(list(map(value_of, (node, *node.args)))) if isinstance(x, torch.Tensor)]
    return max(flops / FLOPS, sum(map(_typical_bytes, tensors)) / MEMORY_BYTES_PER_SECOND)


def link_seconds(site: Site) -> float:
    if site.call.kind is EXCHANGE:
        # A link carries both ways at once.
        sizes, sent = list(map(_typical_bytes, site.tensors() or ())), len(site.call.sends_to)
        return max(sum(sizes[:sent]), sum(sizes[sent:])) / LINK_BYTES_PER_SECOND
    size = site.call.group.size
    sent = sum(map(_typical_bytes, site.tensors() or ())) * site.call.kind.traffic(size)
    return sent * (size - 1) / size / LINK_BYTES_PER_SECOND


def _typical(argument: Any) -> Any:
    """The argument as it was with the example inputs, and hashable."""
    value = value_of(argument)
    if isinstance(value, torch.Tensor):
        return _Operand(tuple(typical_elements([size]) for size in value.shape), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_typical, value))
    if isinstance(value, torch.SymInt):
        return typical_elements([value])
    # A symbolic float is a scale, which changes no count.
    return 1.0 if isinstance(value, torch.SymFloat) else value


@functools.lru_cache(maxsize=4096)
def _count_flops(op: OpOverload, arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> int:
    def on_meta(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, _Operand) else x

    with outside_tracing(), FlopCounterMode(display=False) as counter:
        op(*map(on_meta, arguments), **{name: on_meta(x) for name, x in keywords})
    return int(counter.get_total_flops())


def _typical_bytes(tensor: torch.Tensor) -> int:
    return typical_elements(tensor.shape) * tensor.dtype.itemsize
