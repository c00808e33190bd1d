"""Wall-clock timing across ranks."""

import statistics
import time

import torch
import torch.distributed as dist


def median_seconds(function, *, calls, rounds=9):
    """The median over rounds of the time per call. Ranks start each round together."""
    times = []
    for _ in range(rounds + 1):
        dist.barrier()
        _synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            function()
        _synchronize()
        times.append((time.perf_counter() - began) / calls)
    # The first round warms up.
    return statistics.median(times[1:])


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def _synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
