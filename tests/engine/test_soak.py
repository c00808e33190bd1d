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
from tests.support.compiler import STRATEGIES, Compiler, needs_fake_gpu, profile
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
# What can come of a valid call. The last two of the successes are those of a module that was left disconnected.
SUCCESSES = ["is connected", "connects itself", "binds again", "finds its group open"]
REFUSALS = {"lacks its group": "the group is not connected", "lacks its buffers": "is not reserved"}


@dataclass
class Served:
    module: torch.nn.Module
    model: Program
    is_native: bool
    has_buffers: bool
    # A copy that has neither been called nor been passed to connect.
    will_connect_itself: bool = False
    # Since the last disconnect.
    is_connected: bool = False


class Server:
    """All ranks draw the same numbers."""

    def __init__(self):
        self.random, self.served, self.outcomes = random.Random(0), [], Counter()
        # Whether any module of plugins has connected since the last disconnect. All of them share one group.
        self.is_group_open = False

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

    def note_connected(self, *connected):
        for served in connected:
            served.will_connect_itself, served.is_connected = False, True
            self.is_group_open |= not served.is_native

    def note_call(self, served):
        """Returns what must come of it, if its input is valid."""
        if served.will_connect_itself:
            self.note_connected(served)
            return "connects itself"
        if served.is_connected:
            return "is connected"
        if served.is_native:
            return "binds again"
        if not self.is_group_open:
            return "lacks its group"
        return "lacks its buffers" if served.has_buffers else "finds its group open"

    def compile(self):
        model, options = Program(self.random.choice(FORWARDS)), self.random.choice(OPTIONS)
        shapes = profile((size(), 8), (2 * size(), 8), (4 * size(), 8))
        self.be_late()
        compiled = Compiler(**options, timeout=TIMEOUT).compile(model, [shapes])
        has_buffers = any(each.strategy != "direct" for each in trt_collectives.explain(compiled).collectives)
        self.add(served := Served(compiled, model, options["backend"] == "native", has_buffers))
        self.note_connected(served)

    def load(self):
        old = self.pick()
        if self.random.random() < 0.5:
            module = copy.deepcopy(old.module)
        else:
            torch.save(old.module, file := io.BytesIO())
            module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        self.add(Served(module, old.model, old.is_native, old.has_buffers, will_connect_itself=True))

    def delete(self):
        if len(self.served) > 1:
            del self.served[self.random.randrange(len(self.served))]

    def call(self):
        served, x = self.pick(), self.input()
        run = served.module.forward if self.random.random() < 0.2 else served.module
        self.outcomes[outcome := self.note_call(served)] += 1
        if outcome in REFUSALS:
            with pytest.raises(CollectiveError, match=REFUSALS[outcome]):
                run(x)
        else:
            assert_same(run(x), served.model(x))

    def late_call(self):
        self.be_late()
        self.call()

    def refused_call(self):
        self.note_call(served := self.pick())
        self.be_late()
        with pytest.raises(CollectiveError, match="the module needs"):
            served.module(data(5 * size(), 8 + rank()))

    def call_refused_on_one_rank(self):
        """The peers make no call: on a GPU theirs would return, and on the fake it would wait."""
        served, x = self.pick(), self.input()
        trt_collectives.connect(served.module, timeout=TIMEOUT)
        dist.barrier()
        trt_collectives.connect(served.module, timeout=1)
        self.note_connected(served)
        if rank() == self.random.randrange(size()):
            with pytest.raises(CollectiveError, match="the module needs"):
                served.module(x[:, :1])
            with pytest.raises(CollectiveError, match="out of step"):
                served.module(x)
        dist.barrier()
        self.reconnect()

    def reconnect(self):
        trt_collectives.disconnect()
        self.is_group_open = False
        for served in self.served:
            served.is_connected = False
        if self.random.random() < 0.6:
            self.be_late()
            trt_collectives.connect(*(served.module for served in self.served), timeout=TIMEOUT)
            self.note_connected(*self.served)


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


@pytest.mark.slow
@needs_fake_gpu
@pytest.mark.ranks(2)
def test_two_thousand_steps():
    server = Server()
    server.compile()
    steps = server.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS)
    for step in steps:
        step(server)
    assert set(steps) == set(WEIGHTS)
    succeeded, refused = ([server.outcomes[outcome] for outcome in side] for side in (SUCCESSES, REFUSALS))
    assert sum(succeeded) > STEPS / 2 and sum(refused) > STEPS / 20, server.outcomes
    assert min(succeeded + refused) >= 10, server.outcomes
