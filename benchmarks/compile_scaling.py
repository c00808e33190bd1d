"""CPU time of an offline compile of 60 and of 600 independent all-reduces, by whose code it is spent in.

Stock Torch-TensorRT builds the same model beside it, with no order among the collectives, and then one in which each
takes an element of the one before, as the native emitter's layers do to keep the order.
"""

import argparse
import contextlib
import functools
import logging
import time
from collections import Counter
from unittest import mock

import torch

import trt_collectives
from tests.support.programs import Program, all_reduce, data, fake_world
from trt_collectives.compiler import driver, exporting, hooks
from trt_collectives.converters import registry
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.passes import pipeline

OURS, EXPORT, TORCH_TENSORRT, BUILDER = "ours", "torch's export", "Torch-TensorRT", "TensorRT's builder"


class Clock:
    """Charges each moment to the innermost of the functions that it wraps."""

    def __init__(self):
        self.spent, self.owners, self.last = Counter(), [TORCH_TENSORRT], time.process_time()

    def tick(self):
        now = time.process_time()
        self.spent[self.owners[-1]] += now - self.last
        self.last = now

    def call(self, owner, function, *args, **kwargs):
        self.tick()
        self.owners.append(owner)
        try:
            return function(*args, **kwargs)
        finally:
            self.tick()
            self.owners.pop()

    def wrap(self, owner, holder, name):
        function = getattr(holder, name)
        return mock.patch.object(holder, name, lambda *args, **kwargs: self.call(owner, function, *args, **kwargs))


def independent(count, x):
    return [all_reduce(x * (index + 2)) for index in range(count)]


def chained(count, x):
    results = [x]
    for index in range(count):
        results.append(all_reduce(x * (index + 2) + results[-1][:1]))
    return results[1:]


def measure(count, *, forward=independent, stock=False):
    model = Program(functools.partial(forward, count))
    with contextlib.ExitStack() as stack:
        clock = Clock()
        # Each of our hooks is ours, less the stock function that it calls.
        for owner, holder, name in (
            (OURS, exporting, "export_with"),
            (OURS, hooks, "lower"),
            (OURS, hooks, "build"),
            (OURS, registry, "_with_layers"),
            (OURS, driver.Compilation, "lower"),
            (OURS, pipeline, "run"),
            (EXPORT, torch.export._trace, "_export"),
            (EXPORT, torch.export.ExportedProgram, "run_decompositions"),
            (BUILDER, tensorrt.bindings().Builder, "build_serialized_network"),
        ):
            stack.enter_context(clock.wrap(owner, holder, name))
        for name in (patches.LOWER, patches.BUILD_MODULE):
            stack.enter_context(name.wrapped(lambda *args, **kwargs: clock.call(TORCH_TENSORRT, *args, **kwargs)))
        stack.enter_context(trt_collectives.offline())
        if stock:
            trt_collectives.disable()
        import torch_tensorrt

        clock.tick()
        clock.spent.clear()
        torch_tensorrt.compile(model, ir="dynamo", inputs=[data(4)], min_block_size=1)
        clock.tick()
    return {owner: clock.spent[owner] for owner in (OURS, EXPORT, TORCH_TENSORRT, BUILDER)} | {
        "all": clock.spent.total()
    }


def report(title, counts, **how):
    print(f"{title}, {counts[0]} to {counts[1]} collectives:")
    small, large = (measure(count, **how) for count in counts)
    for owner in filter(small.get, small):
        print(
            f"  {owner:20}{small[owner]:6.2f} s to {large[owner]:6.2f} s, {large[owner] / small[owner]:4.1f} times",
            flush=True,
        )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--counts", type=int, nargs=2, default=(60, 600))
counts = parser.parse_args().counts
logging.disable(logging.WARNING)
with fake_world(4), torch.no_grad():
    with trt_collectives.offline():
        import torch_tensorrt

        # The first one loads the builder.
        torch_tensorrt.compile(Program(all_reduce), ir="dynamo", inputs=[data(4)])
    report("With trt_collectives", counts)
    report("Stock", counts, stock=True)
    report("Stock, chained", counts, forward=chained, stock=True)
