"""Gives each collective that runs through buffers of our own a slot, and says how large it must be."""

from __future__ import annotations

import itertools
from collections import Counter

import torch
from torch import fx

from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.shapes import element_bounds, value_of
from trt_collectives.graph.sites import Site, sites, waits_by_start
from trt_collectives.ops.kinds import BITWISE_REDUCTIONS
from trt_collectives.passes.context import Context
from trt_collectives.passes.schedule.place import WIDENED_DTYPES

# The scheduler never has more in flight, and waits in the order that it starts.
MAX_IN_FLIGHT = 4
# As kStagingAlignment in csrc/core/staging.h.
_ALIGNMENT = 256
# As Packet in csrc/kernels/packet.h.
_PACKET_BYTES = 16
# What NCCL's symmetric kernels and our own can sum.
SUMMABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def obstacle_to_staging(site: Site, context: Context) -> str | None:
    """Why a collective can use none of the fast paths, if so."""
    if context.target.emitter == "native":
        return "the native emitter has no fast paths"
    if context.target.emitter is not None and site.placement == IN_PYTORCH:
        return "it runs in PyTorch"
    if site.call.reduction in BITWISE_REDUCTIONS:
        return "NCCL does not run it"
    return "its shapes are not recorded" if site.tensors() is None else None


def staged_bytes(site: Site) -> int | None:
    """The most that the inputs and results take in a slot; None if that has no bound."""
    call, total = site.call, 0
    for index, tensor in enumerate(site.tensors() or ()):
        # A copy-engine reduce-scatter receives every peer's piece before it sums them.
        receives_all = call.kind.result_rows is None or (call.strategy == "copy_engine" and call.kind.reduces)
        if call.recv_splits and not site.has_even_splits():
            result = [sum(map(value_of, call.recv_splits)), *tensor.shape[1:]]
        else:
            result = list(tensor.shape) if receives_all or call.recv_splits else call.result_shape(tensor.shape)
        has_result = index in call.answered(len(site.inputs))
        for shape in [tensor.shape] * call.has_input(index) + [result] * has_result:
            _, elements = element_bounds(shape)
            if elements is None:
                return None
            total += _aligned(elements * (4 if tensor.dtype in WIDENED_DTYPES else tensor.dtype.itemsize))
    return total


def staging(module: fx.GraphModule, context: Context) -> None:
    starts = {wait.node: start for start, wait in waits_by_start(module.graph).items()}
    numbers: dict[object, int] = {}
    copy_engine_uses: Counter[object] = Counter()
    busy: dict[fx.Node, object] = {}

    for site in sites(module.graph):
        call, ranks = site.call, site.call.group.ranks
        if call.phase == "wait":
            start = Site.of(starts[site.node]).call
            site.update(strategy=start.strategy, slot=start.slot, staging_bytes=start.staging_bytes)
            del busy[starts[site.node]]
            continue
        size = staged_bytes(site) if call.strategy != "direct" or call.phase == "start" else None
        # All ranks must pick the same window, so that choice cannot depend on where this rank waits.
        if call.strategy == "symmetric":
            key: object = (ranks, "symmetric")
            size = _symmetric_bytes(site, size, context.options.symmetric_max_bytes)
        elif call.strategy == "fused":
            key = (ranks, "fused")
            size = _mailbox_bytes(call.group.size, context.options.fused_all_reduce_max_bytes)
        elif call.strategy == "copy_engine":
            key = (ranks, copy_engine_uses[ranks] % MAX_IN_FLIGHT)
            copy_engine_uses[ranks] += 1
        elif call.phase == "start":
            key = next(index for index in itertools.count() if index not in busy.values())
        else:
            continue
        if call.phase == "start":
            busy[site.node] = key
        site.update(slot=numbers.setdefault(key, len(numbers)), staging_bytes=size)
        context.changed("collectives given a staging buffer")


def _symmetric_bytes(site: Site, size: int | None, limit: int) -> int:
    """The slot for the site's largest message, or for one of ``limit`` bytes if that is smaller.

    ``size`` is what the largest takes. A message that outgrows the slot at run time goes straight to NCCL.
    """
    _, largest = site.byte_bounds()
    if size is not None and largest is not None and largest <= limit:
        return size
    # The slot holds the inputs and then the results. A scatter's result is one rank's piece of its input.
    result = limit // site.call.group.size if site.call.kind.splits_input else limit
    # Each further tensor's input and result start at an aligned address of their own.
    padding = 2 * _ALIGNMENT * (len(site.inputs) - 1)
    return _aligned(limit) + _aligned(result) + padding


def _mailbox_bytes(ranks: int, limit: int) -> int:
    """Two buffers, each with room for a message's terms and for its sums. Every rank gets a share of whole packets."""
    unit = ranks * _PACKET_BYTES
    return 4 * -(-limit // unit) * unit


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
