"""Seeded random programs of collectives, views, pointwise ops, in-place writes and aliases.

Every rank issues the same collectives; with ``diverge``, ranks use their results differently.
"""

import random

import torch
import torch.distributed as dist

from tests.support import messages
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    data,
    rank,
    reduce_scatter,
    size,
)

COLUMNS = 12


def _in_place(collective):
    def step(x, _):
        if not x.is_contiguous():
            x = x.contiguous()
        collective(x)
        return x

    return step


def _gather_list(x, _):
    pieces = [torch.empty(x.shape, device=x.device) for _ in range(size())]
    dist.all_gather(pieces, x.contiguous(), async_op=True).wait()
    return torch.cat(pieces, 1)[:, -COLUMNS:]


def _round_the_ring(x, y):
    (first, second), works = messages.shifted(x, y)
    product = x @ y
    messages.wait_for(works)
    return first - second + product.tanh()


def _through_a_root(x, _):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.reduce(total, 1, dist.ReduceOp.MAX)
    return messages.gathers_and_scatters(total if rank() == 1 else x.contiguous()) / 6


def _scatter_on_columns(x, _):
    shard = reduce_scatter(torch.cat(x.chunk(size(), 1)))
    return torch.cat(all_gather(shard).chunk(size()), 1)


# Each takes two square matrices and gives one.
FUNCTIONAL = [
    lambda x, _: all_reduce(x) / size(),
    lambda x, _: all_reduce(x, "max"),
    lambda x, _: all_reduce(x.reshape(3, -1).unsqueeze(0)).view(COLUMNS, COLUMNS) / size(),
    lambda x, y: (all_reduce(x) + y + all_reduce(y)) / size(),
    lambda x, _: all_gather(x)[-COLUMNS:],
    lambda x, _: all_gather(reduce_scatter(x, "avg")),
    lambda x, _: all_to_all(x),
    lambda x, _: broadcast(x.contiguous(), size() - 1),
    _scatter_on_columns,
    lambda x, _: x.t(),
    lambda x, _: x.sin(),
    lambda x, y: x + y,
    lambda x, y: (x @ y).tanh(),
]
MESSAGES = [_round_the_ring, _through_a_root, lambda x, _: messages.halo(x)]
IN_PLACE = [
    _in_place(dist.all_reduce),
    _in_place(lambda x: dist.all_reduce(x.view(-1)[12:36], dist.ReduceOp.MIN, async_op=True).wait()),
    _in_place(lambda x: dist.broadcast(x, 1)),
    _gather_list,
    *MESSAGES,
    lambda x, _: x.mul_(0.5),
    lambda x, _: x.t().add_(1),
]


def random_program(seed, *, in_place=False, diverge=False, with_messages=True, steps=10):
    """Returns the module and its inputs."""
    choices = [step for step in FUNCTIONAL + IN_PLACE * in_place if with_messages or step not in MESSAGES]

    def forward(x, y):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank() if diverge else 0}")
        values = [x, y]
        for _ in range(steps):
            step = shared.choice(choices)
            values.append(step(own.choice(values), own.choice(values)))
        return tuple(value * 2 for value in own.sample(values[2:], 3))

    return Program(forward), [data(COLUMNS, COLUMNS, seed=2 * seed + i) for i in range(2)]
