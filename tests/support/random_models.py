"""Seeded random models in the forms that users bring: every spelling of a collective, loops, state and a dict.

Every rank issues the same collectives, and uses their results in its own way.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_autograd
from torch.distributed.tensor import DTensor, Partial

from tests.support import models
from tests.support.programs import all_reduce, data, group_of, rank, size
from tests.support.random_programs import COLUMNS, FUNCTIONAL, IN_PLACE


def _own(x):
    return x.clone(memory_format=torch.contiguous_format)


def _method(model, x):
    dist.group.WORLD.allreduce([y := _own(x)]).wait()
    return y / size()


def _method_with_an_output(model, x):
    model.twin.alltoall_base(y := x.new_empty(x.shape), x.contiguous(), [], []).wait()
    return y


def _into_an_attribute(model, x):
    before = model.whole[:COLUMNS] + x
    dist.all_gather_single(model.whole, x.contiguous())
    return before


def _into_a_buffer(model, x):
    dist.all_reduce(model.total.add_(x), dist.ReduceOp.MAX)
    return model.total * 1


def _old_value(model, x):
    old = x.clone()
    if x.is_contiguous():
        dist.all_reduce(x)
    else:
        dist.all_reduce(_own(x))
    return old


def _through_data(model, x):
    dist.all_reduce((y := _own(x)).data, dist.ReduceOp.MIN)
    return y


def _loop(model, x):
    def step(count, x):
        return count + 1, all_reduce(x, "max")

    return torch.while_loop(lambda count, _: count < 2, step, (torch.zeros((), dtype=torch.int64), _own(x)))[1]


def _cancelling(dtype):
    def step(model, x):
        # Whole numbers, so that only the order of the additions can lose anything.
        large, small = torch.full_like(x, 2.0**30, dtype=dtype), (x > 0).to(dtype)
        return ((large + -large) + all_reduce(small) + all_reduce(small * 2)).float()

    return step


# Each takes the model and a square matrix, and gives such a matrix.
SPELLINGS = [
    _method,
    _method_with_an_output,
    _into_an_attribute,
    _into_a_buffer,
    _old_value,
    _through_data,
    _loop,
    _cancelling(torch.bfloat16),
    _cancelling(torch.float32),
    lambda model, x: all_reduce(x, "min", model.twin) + 0,
    lambda model, x: with_autograd.all_reduce(x, group=dist.group.WORLD) / size(),
    lambda model, x: with_autograd.all_gather(x.contiguous(), dist.group.WORLD)[-1],
    lambda model, x: DTensor.from_local(x, model.mesh, [Partial("max")]).full_tensor() + 0,
]


def _twins_in_this_ranks_order(model, x):
    pairs = [(_own(x), dist.group.WORLD), (_own(x) * 10, model.twin)]
    for work in [dist.all_reduce(y, group=group, async_op=True) for y, group in pairs[:: -1 if rank() else 1]]:
        work.wait()
    return pairs[0][0]


def _on_a_helper_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dist.all_reduce, y := _own(x))
    return y


def _rebinds_data(model, x):
    y = _own(x)
    y.data = all_reduce(y)
    return y


def _exchanges_an_object(model, x):
    dist.all_gather_object(ranks := [None] * size(), rank())
    return x * ranks[-1]


def _counts_in_python(model, x):
    model.notes["calls"][0] += 1
    return x * model.notes["calls"][0]


def _keeps_each_value(model, x):
    model.notes["values"].append(x)
    return sum(model.notes["values"])


def _is_special_at_first(model, x):
    return model.total.add_(2 if model.notes.pop("first", False) else 1) * x


# What a graph cannot hold.
HAZARDS = [_twins_in_this_ranks_order, _on_a_helper_thread, _rebinds_data, _exchanges_an_object]
HAZARDS += [_counts_in_python, _keeps_each_value, _is_special_at_first]


class RandomModel(torch.nn.Module):
    """Consecutive seeds take the spellings in turn, so that a few seeds have them all."""

    SPELLINGS_IN_EACH = 5

    def __init__(self, seed, hazard=None):
        super().__init__()
        self.seed, self.twin, self.mesh = seed, group_of(*range(size())), models.mesh(torch.get_default_device().type)
        self.weight = torch.nn.Parameter(data(COLUMNS, COLUMNS, of_rank=0))
        self.whole = torch.zeros(size() * COLUMNS, COLUMNS)
        self.register_buffer("total", torch.zeros(COLUMNS, COLUMNS))
        self.notes = {"calls": [0], "values": [], "first": True}
        first, shared = seed * self.SPELLINGS_IN_EACH, random.Random(seed)
        self.steps = [SPELLINGS[(first + i) % len(SPELLINGS)] for i in range(self.SPELLINGS_IN_EACH)]
        self.steps += [*shared.sample(FUNCTIONAL + IN_PLACE, 4), *([hazard] if hazard else [])]
        shared.shuffle(self.steps)

    def forward(self, batch):
        own, values = random.Random(f"{self.seed} {rank()}"), [batch["x"], batch["y"][0], batch["x"] @ self.weight]
        for step in self.steps:
            x, y = own.choice(values), own.choice(values)
            values.append(step(x, y) if step in FUNCTIONAL + IN_PLACE else step(self, x))
        return {str(index): value * 2 for index, value in enumerate(own.sample(values[3:], 4))}


def random_batch(seed):
    return {"x": data(COLUMNS, COLUMNS, seed=2 * seed), "y": [data(COLUMNS, COLUMNS, seed=2 * seed + 1)]}
