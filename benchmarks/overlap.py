"""A simulation: the share of link time that overlap hides, on the double's link and the network executor."""

import logging
import time

import torch
import torch.distributed as dist

import trt_collectives
from benchmarks.timing import median_seconds, say
from tests.support import gpu_double, models
from tests.support.compiler import Compiler, engines_of, running_engines
from tests.support.programs import data, size

LAYERS, WIDTH, LAYER_SECONDS = 16, 96, 0.04


def slow_down_matrix_products(engine):
    for step in engine.steps:
        if step.kind == "MATRIX_MULTIPLY":
            step.function = lambda *inputs, multiply=step.function: time.sleep(LAYER_SECONDS) or multiply(*inputs)


def worst_seconds(model, x, **options):
    """Over the order that waits first and starts last, the reverse, and some random ones."""
    compiled = Compiler().compile(model, [x], bucket_bytes=0, **options)
    [engine] = [module.executor for module in engines_of(compiled)]
    slow_down_matrix_products(engine)
    urgency = {"wait": 0, "whole": 0, None: 1, "start": 2}
    orders = [
        lambda pick=pick: engine.reorder(lambda ready: pick(ready, key=lambda s: urgency[s.phase]))
        for pick in (min, max)
    ]
    orders += [lambda seed=seed: engine.shuffle(seed) for seed in range(2)]
    times = []
    for set_order in orders:
        set_order()
        times.append(median_seconds(lambda: compiled(x), calls=1, rounds=1))
    return max(times)


logging.disable(logging.WARNING)
gpu_double.load()
trt_collectives.init_distributed()
with running_engines(), torch.no_grad():
    model, x = models.weight_sharded(LAYERS, WIDTH), data(64, WIDTH)
    received = model.weights[0].nbytes * (size() - 1)
    with gpu_double.settings(link_bytes_per_second=int(received / LAYER_SECONDS)):
        blocking, overlapped = worst_seconds(model, x), worst_seconds(model, x, overlap=True)
# Whatever is not compute counts as exposed link time, the executor's own work included.
compute = link = LAYERS * LAYER_SECONDS
say(f"simulated: {compute:.2f} s each of compute and link; blocking {blocking:.2f} s, overlapped {overlapped:.2f} s")
say(f"{1 - (overlapped - compute) / link:.0%} of link time hidden")
dist.destroy_process_group()
