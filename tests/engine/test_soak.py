"""A server's life, at random: every call gives eager's result, or raises exactly when it must, and none hangs."""

import copy
import io
import random
import time
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.compiler import STRATEGIES, Compiler, needs_double, profile
from tests.support.programs import Program, all_gather, all_reduce, assert_same, data, rank, reduce_scatter, size
from trt_collectives import CollectiveError

STEPS, TIMEOUT, MOST_MODULES = 2000, 60, 5
FORWARDS = [
    lambda x: all_reduce(x * 2) + 1,
    lambda x: all_gather(reduce_scatter(x * 3).sin()),
    lambda x: all_reduce(x.cos(), "max") * all_reduce(x),
]
OPTIONS = [
    {"backend": "native"},
    {"backend": "plugin"},
    {"backend": "plugin", "fused_all_reduce": True},
    {"backend": "plugin"} | STRATEGIES["symmetric"],
]


@dataclass
class Served:
    module: torch.nn.Module
    model: Program
    is_native: bool
    # Since the last disconnect; or it is new, and will connect itself.
    can_run: bool = True


class Server:
    """All ranks draw the same numbers."""

    def __init__(self):
        self.random, self.served, self.outcomes = random.Random(0), [], Counter()

    def input(self):
        return data(size() * self.random.randint(1, 4), 8, seed=self.random.randrange(1000))

    def pick(self, condition=lambda served: True):
        candidates = list(filter(condition, self.served))
        return self.random.choice(candidates) if candidates else None

    def be_late(self):
        if rank() == self.random.randrange(size()):
            time.sleep(0.03)

    def add(self, served):
        self.served = [*self.served[1 - MOST_MODULES :], served]

    def compile(self):
        model, options = Program(self.random.choice(FORWARDS)), self.random.choice(OPTIONS)
        shapes = profile((size(), 8), (2 * size(), 8), (4 * size(), 8))
        self.be_late()
        compiled = Compiler(**options, timeout=TIMEOUT).compile(model, [shapes])
        self.add(Served(compiled, model, options["backend"] == "native"))

    def load(self):
        old = self.pick()
        if self.random.random() < 0.5:
            module = copy.deepcopy(old.module)
        else:
            torch.save(old.module, file := io.BytesIO())
            module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.add(Served(module, old.model, old.is_native))

    def delete(self):
        if len(self.served) > 1:
            del self.served[self.random.randrange(len(self.served))]

    def call(self):
        served, x = self.pick(), self.input()
        run = served.module.forward if self.random.random() < 0.2 else served.module
        try:
            result = run(x)
        except CollectiveError as error:
            assert not served.can_run, error
            self.outcomes["raised"] += 1
        else:
            assert_same(result, served.model(x))
            self.outcomes["right"] += 1

    def late_call(self):
        self.be_late()
        self.call()

    def refused_call(self):
        served = self.pick()
        self.be_late()
        with pytest.raises(CollectiveError, match="the module needs"):
            served.module(data(5 * size(), 8 + rank()))

    def call_refused_on_one_rank(self):
        """The peers make no call: on a GPU theirs would return, and on the double it would wait."""
        served, x = self.pick(), self.input()
        trt_collectives.connect(served.module, timeout=TIMEOUT)
        dist.barrier()
        trt_collectives.connect(served.module, timeout=1)
        if rank() == self.random.randrange(size()):
            with pytest.raises(CollectiveError, match="the module needs"):
                served.module(x[:, :1])
            with pytest.raises(CollectiveError, match="out of step"):
                served.module(x)
        dist.barrier()
        self.reconnect()

    def reconnect(self):
        trt_collectives.disconnect()
        for served in self.served:
            served.can_run = served.is_native
        if self.random.random() < 0.8:
            self.be_late()
            trt_collectives.connect(*(served.module for served in self.served), timeout=TIMEOUT)
            for served in self.served:
                served.can_run = True


WEIGHTS = {
    Server.call: 700,
    Server.late_call: 60,
    Server.refused_call: 120,
    Server.load: 50,
    Server.delete: 30,
    Server.reconnect: 30,
    Server.compile: 7,
    Server.call_refused_on_one_rank: 3,
}


@needs_double
@pytest.mark.ranks(2)
def test_two_thousand_steps():
    server = Server()
    server.compile()
    steps = server.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS)
    for step in steps:
        step(server)
    assert set(steps) == set(WEIGHTS)
    assert server.outcomes["right"] > STEPS / 2 and server.outcomes["raised"] > 0
