"""Seeded random programs that branch on a dynamic size, and return more than plain tensors."""

import random

from tests.support.programs import Program, all_gather, all_reduce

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
