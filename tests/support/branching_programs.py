"""Seeded random programs that branch on a dynamic size, and return more than plain tensors; or alias by it."""

import random

import torch
import torch.distributed as dist

from tests.support.programs import Program, all_gather, all_reduce
from trt_collectives.integrations.torch.tensors import shares_storage

TESTS = [
    lambda rows: rows > 1,
    lambda rows: rows == 1,
    lambda rows: rows != 3,
    lambda rows: rows % 2 == 0,
    lambda rows: rows % 3,
    lambda rows: (rows + 1) // 2 != 2,
]
STEPS = [all_reduce, lambda x: all_reduce(x.sin(), "max"), lambda x: x * 2, lambda x: x.cos() + x]
RETURNS = [
    lambda x: x,
    lambda x: None,
    lambda x: 7,
    lambda x: x.clone(),
    lambda x: x.sum() * 2,
    lambda x: all_reduce(x.amax()),
    lambda x: all_gather(x),
    lambda x: x[1:] + 1,
]


def branching_program(seed):
    """Returns the model, for inputs of shape [rows, 2], and a function that gives the way that it takes for rows."""
    draw = random.Random(seed)
    branches = [(test, *draw.sample(STEPS, 2)) for test in draw.sample(TESTS, 2)]
    returns = draw.choices(RETURNS, k=5)

    def forward(x):
        rows, x = x.shape[0], all_reduce(x + 1)
        for test, one, other in branches:
            x = one(x) if test(rows) else other(x)
        return {"last": x, "others": [wrap(x) for wrap in returns]}

    return Program(forward), lambda rows: [bool(test(rows)) for test, *_ in branches]


# Each copies at some sizes of a tensor [rows, 2, columns], and at others gives its own memory.
UNCERTAIN_COPIES = [
    lambda x: x.transpose(0, 1).contiguous(),
    lambda x: x.mT.reshape(x.shape[0], -1),
    lambda x: x[:, 0].flatten(),
    lambda x: x[..., 0].contiguous(),
    lambda x: x.permute(2, 0, 1).ravel(),
    lambda x: x[None].contiguous(memory_format=torch.channels_last),
    lambda x: torch.reshape(x.transpose(0, 2), (-1, x.shape[0])),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1).contiguous(),
]
WRITES = [lambda x: x.mul_(3), lambda x: x.data.add_(1), dist.all_reduce, lambda x: torch.neg(x, out=x)]


def aliasing_program(seed):
    """Returns the model, and a function that says whether a write reaches the other tensor with an input."""
    draw = random.Random(seed)
    copied, write = UNCERTAIN_COPIES[seed % len(UNCERTAIN_COPIES)], draw.choice(WRITES)
    written, reads_other = draw.randrange(2), draw.random() < 0.8

    def forward(x):
        pair = [y := all_reduce(x) * 2, copied(y)]
        write(pair[written])
        return pair[written] * 1, (pair[1 - written] if reads_other else x) * 1

    return Program(forward), lambda x: reads_other and shares_storage(copied(x), x)
