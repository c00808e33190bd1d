"""Ranks as threads that meet through one real store, for jobs too large or too slow to start as processes."""

import concurrent.futures
import dataclasses
from collections import Counter
from datetime import timedelta

import torch.distributed as dist

from trt_collectives.distributed import verification
from trt_collectives.distributed.aborts import AbortLog
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.schedule import Schedule


class CountingStore:
    """Counts the bytes of the values that one rank writes and reads, and its requests."""

    def __init__(self, store):
        self.store, self.counts, self.largest = store, Counter(), 0

    def __getattr__(self, name):
        self.counts["requests"] += 1
        return getattr(self.store, name)

    def set(self, key, value):
        self.counts.update(requests=1, written=len(value))
        self.largest = max(self.largest, len(value))
        self.store.set(key, value)

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        values = self.store.multi_get(keys)
        self.counts.update(requests=1, read=sum(map(len, values)))
        return values


class SimulatedRank:
    def __init__(self, rank, size, store):
        self.rank, self.store = rank, CountingStore(store)
        self.log = AbortLog(rank, size, lambda: self.store)

    def rendezvous(self, groups, seconds=60, purpose="verify"):
        return Rendezvous(groups, timedelta(seconds=seconds), purpose, log=self.log)

    def verify(self, collectives, seconds=60):
        own = [dataclasses.replace(c, position=c.ranks.index(self.rank)) for c in collectives]
        with self.rendezvous({c.ranks for c in own}, seconds) as rendezvous:
            verification.compare(rendezvous, Schedule(own))


class Job:
    def __init__(self, size, store=None):
        self.store, self.world = store or dist.HashStore(), tuple(range(size))
        self.ranks = [SimulatedRank(rank, size, self.store) for rank in self.world]

    def run(self, function, only=None):
        """Each rank's result or exception."""
        ranks = [self.ranks[rank] for rank in only or self.world]
        with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
            return [each.exception() or each.result() for each in [pool.submit(function, rank) for rank in ranks]]

    def barrier(self):
        for rank in self.ranks:
            with rank.log.in_barrier():
                pass

    def total(self, name):
        return sum(rank.store.counts[name] for rank in self.ranks)
