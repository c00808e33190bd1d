"""Gives each collective that runs through buffers of our own a slot, and says how large it must be."""

import itertools
from collections import Counter

from torch import fx

from trt_collectives.graph.sites import Site, sites, waits_by_start
from trt_collectives.passes.context import Context
from trt_collectives.passes.slots import staged_bytes
from trt_collectives.passes.strategies import STRATEGIES


def staging(module: fx.GraphModule, context: Context) -> None:
    starts = {wait.node: start for start, wait in waits_by_start(module.graph).items()}
    numbers: dict[object, int] = {}
    uses: Counter[object] = Counter()
    busy: dict[fx.Node, object] = {}

    for site in sites(module.graph):
        call, ranks = site.call, site.call.group.ranks
        if call.phase == "wait":
            start = Site.of(starts[site.node]).call
            site.update(strategy=start.strategy, slot=start.slot, staging_bytes=start.staging_bytes)
            site.update(send_splits=start.send_splits, recv_splits=start.recv_splits)
            del busy[starts[site.node]]
            continue
        if (strategy := STRATEGIES.get(call.strategy)) is not None:
            key: object = (ranks, strategy.slot_key(uses[ranks, strategy]))
            size = strategy.slot_bytes(site, context.options)
            uses[ranks, strategy] += 1
        elif call.phase == "start":
            key, size = next(index for index in itertools.count() if index not in busy.values()), staged_bytes(site)
        else:
            continue
        if call.phase == "start":
            busy[site.node] = key
        site.update(slot=numbers.setdefault(key, len(numbers)), staging_bytes=size)
        context.changed("collectives given a staging buffer")
