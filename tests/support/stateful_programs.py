"""Seeded random models that read, write, replace and return their state. All ranks make the same choices."""

import itertools
import random

import torch

from tests.support.programs import all_reduce, data
from trt_collectives import write_cache

SHAPE, LENGTH = (2, 1, 2, 3), 6


def random_inputs(call):
    """The second is written to as a slot is, and the third as a cache is."""
    return data(*SHAPE, seed=call), data(*SHAPE, seed=call + 10), data(2, 1, LENGTH, 3, seed=call + 20)


class _Choices:
    """Made beforehand, since torch.compile does not trace a random generator."""

    def __init__(self, numbers):
        self.numbers = list(numbers)

    def choice(self, options):
        return options[self.numbers.pop() % len(options)]

    def pair(self, options):
        first = self.choice(range(len(options)))
        return options[first], self.choice(options[:first] + options[first + 1 :])


class StatefulModel(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.numbers = seed, tuple(random.Random(seed).choices(range(720), k=64))
        self.register_buffer("a", data(*SHAPE, seed=30))
        self.register_buffer("b", data(*SHAPE, seed=31))
        self.register_buffer("keys", data(2, 1, LENGTH, 3, seed=32))
        self.register_buffer("count", torch.tensor(0))
        self.plain = data(*SHAPE, seed=33)
        self.nested, self.table = [{"h": [data(*SHAPE, seed=34)]}], None

    def state(self):
        return [self.a, self.b, self.keys, self.count, self.plain, self.nested[0]["h"][0]]

    def reset(self, call):
        """Assigns to what forward has changed, as a user does between calls. Returns the old tensors."""
        old, first = self.state(), StatefulModel(self.seed).state()
        is_state = [not torch.equal(*pair) for pair in zip(old, first, strict=True)]
        for name in itertools.compress(["a", "b", "keys", "count", "plain"], is_state):
            setattr(self, name, torch.ones_like(getattr(self, name)))
        if is_state[-1]:
            self.nested = [{"h": [data(*SHAPE, seed=call)]}]
        return list(itertools.compress(old, is_state))

    def forward(self, x, slot, given):
        choose = _Choices(self.numbers)
        values, caches = [all_reduce(x) if self.seed % 3 else x.sin()], [self.keys, given]
        steps = [_write, _write, _read, _read, _assign, _count, _write_cache, _write_cache, _read_cache, _nested, _lazy]
        for step in [choose.choice(steps) for _ in range(8)]:
            made = step(self, choose, choose.choice(values), [self.a, self.b, self.plain, slot], choose.choice(caches))
            values += [] if made is None else [made]
        whole = [each.clone() for each in (*caches, self.count) if choose.choice([True, False, False])]
        return {"values": values[-3:], "whole": whole, "state": choose.choice([self.a, self.keys, given, slot, None])}


def _write(model, choose, value, slots, cache):
    target, other = choose.pair(slots)
    choose.choice(
        [
            lambda: target.copy_(value),
            lambda: target.copy_(other),
            lambda: target.add_(value),
            lambda: target.mul_(0.5),
            lambda: target[1:].copy_(value[:1]),
            lambda: target.copy_(target.roll(1, 3)),
        ]
    )()


def _read(model, choose, value, slots, cache):
    slot = choose.choice(slots)
    return choose.choice([slot.clone, slot.clone, lambda: (slot + value).tanh()])()


def _assign(model, choose, value, slots, cache):
    first, second = choose.pair(["a", "b", "plain"])
    old = getattr(model, first)
    if choose.choice([True, False]):
        setattr(model, first, getattr(model, second))
        setattr(model, second, old)
    else:
        setattr(model, first, old * 0.5 + value)


def _nested(model, choose, value, slots, cache):
    model.nested[0]["h"][0] = model.nested[0]["h"][0] * 0.5 + value
    return model.nested[0]["h"][0] + 1


def _lazy(model, choose, value, slots, cache):
    if model.table is None:
        model.table = torch.arange(3.0).cos()
    return value * model.table


def _count(model, choose, value, slots, cache):
    if choose.choice([True, False]):
        model.count += 1
    else:
        model.count = model.count + 1
    return value + model.count


def _write_cache(model, choose, value, slots, cache):
    start = model.count % (LENGTH - 1)
    choose.choice(
        [
            lambda: write_cache(cache, value, torch.stack([start, LENGTH - 2 - start])),
            lambda: cache.index_copy_(2, start + torch.arange(2), value),
            lambda: cache.index_copy_(2, start + 1 - torch.arange(2), value),
            lambda: cache.__setitem__((..., slice(1, 3), slice(None)), value),
            lambda: cache.__setitem__((..., slice(1, 5, 3), slice(None)), value),
            lambda: cache.__setitem__((slice(None), slice(None), start.view(1) - 2), value[:, :, :1]),
        ]
    )()


def _read_cache(model, choose, value, slots, cache):
    start = choose.choice(range(LENGTH - 1))
    return cache[:, :, start : start + 2].clone()
