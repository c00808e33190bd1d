"""What verify sends through a TCP store, for 64 to 1,024 simulated ranks that agree on 160 collectives."""

import dataclasses
import time

import torch.distributed as dist

from tests.support.programs import all_reduce, data, fake_world, trace
from tests.support.simulated_ranks import Job
from trt_collectives.schedule import schedule_of

with fake_world(2):
    [EXAMPLE] = schedule_of(trace(all_reduce, data(4))).collectives


def measure(size):
    job = Job(size, dist.TCPStore("127.0.0.1", 0, is_master=True))
    collectives = [dataclasses.replace(EXAMPLE, ranks=job.world)] * 160
    began = time.perf_counter()
    results = job.run(lambda rank: rank.verify(collectives, seconds=600))
    seconds = time.perf_counter() - began
    assert results == [None] * size, results
    moved, largest = job.total("written") + job.total("read"), max(rank.store.largest for rank in job.ranks)
    print(
        f"{size:5} ranks: {moved / 1e3:6.1f} kB of values, {moved / size:.0f} B a rank, the largest {largest} B; "
        f"{job.total('requests') / size:.0f} requests a rank; {seconds:.1f} s"
    )


for ranks in (64, 256, 1024):
    measure(ranks)
