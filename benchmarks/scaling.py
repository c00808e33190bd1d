"""Time and peak memory of lower() at 60 and 600 layers, with merging, overlap and windows on."""

import gc
import time
import tracemalloc

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F

import trt_collectives
from tests.support.programs import all_gather, all_reduce, fake_world, trace

OPTIONS = {"merge_reductions": True, "symmetric": True, "copy_engine": True, "copy_engine_min_bytes": 1 << 20}
OPTIONS |= {"bucket_bytes": 1 << 20}


def layers(count):
    """Each layer gives work to every pass."""

    def forward(x, shard, weight):
        for _ in range(count):
            h = F.linear(x, all_gather(shard))
            h = collectives.reduce_scatter_single(h, "sum", 1, torch.distributed.group.WORLD).relu()
            h = collectives.all_gather_single(h, 1, torch.distributed.group.WORLD)
            x = x + all_reduce(F.linear(h, weight)) + all_reduce(F.linear(h.sin(), weight))
        return x

    return trace(forward, *(torch.empty(shape, device="meta") for shape in ((2, 64, 1024), (256, 1024), (1024, 1024))))


def measure(module):
    times = []
    for _ in range(3):
        gc.collect()
        began = time.perf_counter()
        trt_collectives.lower(module, **OPTIONS)
        times.append(time.perf_counter() - began)
    tracemalloc.start()
    trt_collectives.lower(module, **OPTIONS)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(times), peak


with fake_world(4):
    small, large = measure(layers(60)), measure(layers(600))
print(f"time:   {small[0]:.2f} s to {large[0]:.2f} s, {large[0] / small[0]:.1f} times")
print(f"memory: {small[1] / 1e6:.1f} MB to {large[1] / 1e6:.1f} MB, {large[1] / small[1]:.1f} times")
