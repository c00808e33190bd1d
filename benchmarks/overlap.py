"""A simulation: the share of link time that overlap hides, on the fake's link and the network executor."""

import logging
import sys
import time

import torch
import torch.distributed as dist

import trt_collectives
from benchmarks.timing import median_seconds, say
from tests.support import fake_gpu, messages, models
from tests.support.compiler import Compiler, engines_of, running_engines
from tests.support.programs import Program, data, size

LAYERS, WIDTH = 16, 96


def slow_down_matrix_products(engine, seconds):
    for step in engine.steps:
        if step.kind == "MATRIX_MULTIPLY":
            step.function = lambda *inputs, multiply=step.function: time.sleep(seconds) or multiply(*inputs)


def worst_seconds(model, x, product_seconds, **options):
    """Over the order that waits first and starts last, the reverse, and some random ones."""
    compiled = Compiler().compile(model, [x], bucket_bytes=0, **options)
    [engine] = [module.executor for module in engines_of(compiled)]
    slow_down_matrix_products(engine, product_seconds)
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


def simulate(model, x, *, products, product_seconds, transfers, transfer_bytes, transfer_seconds):
    with fake_gpu.settings(link_bytes_per_second=int(transfer_bytes / transfer_seconds)):
        blocking, overlapped = (worst_seconds(model, x, product_seconds, overlap=each) for each in (False, True))
    compute, link = products * product_seconds, transfers * transfer_seconds
    say(f"simulated: {compute:.2f} s of compute, {link:.2f} s of link")
    say(f"blocking {blocking:.2f} s, overlapped {overlapped:.2f} s")
    # Whatever is not compute counts as exposed link time, the executor's own work included.
    say(f"{1 - (overlapped - compute) / link:.0%} of link time hidden")


def weight_sharded():
    model = models.weight_sharded(LAYERS, WIDTH)
    link = {"transfers": LAYERS, "transfer_bytes": model.weights[0].nbytes * (size() - 1), "transfer_seconds": 0.04}
    simulate(model, data(64, WIDTH), products=LAYERS, product_seconds=0.04, **link)


def ring():
    """A block of keys and values takes as long to travel as its two products take."""
    model, x = Program(lambda x: messages.ring_attention(x, is_causal=False)), data(1, 2, 128, 16)
    link = {"transfers": size() - 1, "transfer_bytes": 2 * x.nbytes, "transfer_seconds": 0.4}
    simulate(model, x, products=2 * size(), product_seconds=0.2, **link)


logging.disable(logging.WARNING)
fake_gpu.load()
trt_collectives.init_distributed()
with running_engines(), torch.no_grad():
    ring() if sys.argv[1:] == ["ring"] else weight_sharded()
dist.destroy_process_group()
