"""Seeded random programs whose tensors change shape and dtype, and have one dynamic size.

Values stay small whole numbers, so that every dtype and every order of summing gives the same result.
"""

import random

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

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

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
MAX_DIMENSIONS, MAX_ELEMENTS = 5, 2000
# Each takes distinct floats and drops their last dimension. A converter may give it another dtype than torch does.
RETYPING = {
    "argmax": (torch.int64, lambda x: x.argmax(-1)),
    "argmin": (torch.int64, lambda x: x.argmin(-1)),
    "topk": (torch.int64, lambda x: x.topk(2).indices[..., 1]),
    "sort": (torch.int64, lambda x: x.sort().indices[..., 0]),
    "max": (torch.int64, lambda x: x.max(-1).indices),
    "sum of bools": (torch.int64, lambda x: (x > 0).sum(-1)),
    "sum of int32": (torch.int64, lambda x: x.int().sum(-1)),
    "comparison": (torch.bool, lambda x: x[..., 0] > x[..., 1]),
    "any": (torch.bool, lambda x: (x > 0).any(-1)),
    "half by a scalar": (torch.float16, lambda x: x[..., 0].round().half() * x.amax().round()),
    "int32 by a scalar": (torch.int32, lambda x: x[..., 0].int() * (x > 0).sum()),
}
# For a tensor whose first dimension the ranks divide.
KINDS = [lambda x: all_reduce(x, "max"), lambda x: reduce_scatter(x, "max"), all_gather, all_to_all, broadcast]


def reshaping_input(rows):
    return (data(rows, 2 * size(), 3) * 3).round().clamp(-8, 8)


def retyped_on_one_rank(x, name, chosen):
    """The others cast to the same dtype, as a rank does that only receives."""
    dtype, function = RETYPING[name]
    x = x + torch.arange(x.shape[-1], device=x.device) / 8
    return function(x) if rank() == chosen else x[..., 0].round().to(dtype)


def _step(draw, sizes, scatterable):
    """Draws a function of one tensor, or None if the draw does not suit its sizes. A dynamic size is None.

    ``scatterable`` lists the dynamic dimensions that the ranks always divide.
    """

    def draw_dim(is_suitable):
        suitable = [dim for dim, extent in enumerate(sizes) if extent is not None and is_suitable(extent)]
        return draw.choice(suitable) if suitable else None

    dims = len(sizes)
    any_dim, static, divisible = draw.randrange(dims), draw_dim(bool), draw_dim(lambda extent: extent % size() == 0)
    reduction, root, dtype = draw.choice(["sum", "max", "min"]), draw.randrange(size()), draw.choice(DTYPES)
    order, pair, world = draw.sample(range(dims), dims), draw.randrange(max(dims - 1, 1)), dist.group.WORLD

    def bounded(x):
        return x.clamp(-8, 8)

    def scatter(x):
        return bounded(collectives.reduce_scatter_single(x.contiguous(), reduction, divisible, world))

    def sequence_parallel(x):
        shard = collectives.reduce_scatter_single(x.contiguous(), reduction, scatterable[0], world)
        return collectives.all_gather_single(bounded(shard - shard.amax(-1, keepdim=True)), scatterable[0], world)

    def cancelling(x):
        large = x * (2**9 if x.dtype.itemsize == 2 else 2**26)
        return bounded((large + large * -1) + all_reduce(x) + all_reduce(x + 1))

    steps = [
        *[(bool(scatterable), sequence_parallel)] * 3,
        (True, cancelling),
        (True, lambda x: bounded(all_reduce(x, reduction))),
        (True, lambda x: bounded(all_reduce(x) + all_reduce(x + 1))),
        (True, lambda x: broadcast(x.contiguous(), root)),
        (True, lambda x: collectives.all_gather_single(x.contiguous(), any_dim, world)),
        (divisible is not None, scatter),
        (divisible is not None, lambda x: all_to_all(x.movedim(divisible, 0))),
        (True, lambda x: x.permute(order)),
        (dims > 1, lambda x: x.flatten(pair, pair + 1)),
        (dims < MAX_DIMENSIONS, lambda x: x.unsqueeze(any_dim)),
        (dims < MAX_DIMENSIONS and divisible is not None, lambda x: x.unflatten(divisible, (size(), -1))),
        (static is not None, lambda x: x.movedim(static, 0)[::2]),
        (True, lambda x: x.amax(any_dim, keepdim=True)),
        (True, lambda x: x.to(dtype)),
        (True, lambda x: bounded(x * 2 - 1)),
    ]
    is_suitable, function = draw.choice(steps)
    return function if is_suitable else None


def reshaping_program(seed, unit=1, steps=10):
    """A module for ``reshaping_input`` with a multiple of ``unit`` rows. All ranks must plan it together."""
    generator, plan = random.Random(seed), []
    # A size is dynamic if it differs between these two runs.
    runs = [(reshaping_input(2 * unit), reshaping_input(3 * unit))]
    while len(plan) < steps:
        # Mostly a recent value, so that chains form.
        source = max(generator.randrange(len(runs)) for _ in range(3))
        sizes = [a if a == b else None for a, b in zip(*(x.shape for x in runs[source]), strict=True)]
        rows = [dim for dim, extent in enumerate(runs[source][0].shape) if sizes[dim] is None and extent == 2 * unit]
        if function := _step(generator, sizes, rows if unit == size() else []):
            # Adding 0 waits for a collective's result.
            results = tuple(function(x) + 0 for x in runs[source])
            if results[1].numel() <= MAX_ELEMENTS:
                plan.append((function, source))
                runs.append(results)

    retyped = [
        (generator.choice(KINDS), name, generator.randrange(size())) for name in generator.sample([*RETYPING], 2)
    ]

    def forward(x):
        values = [x]
        for function, source in plan:
            values.append(function(values[source]))
        sent = [kind(retyped_on_one_rank(x.transpose(0, 1), *how).contiguous()) for kind, *how in retyped]
        return all_reduce(x), *(value + 1 for value in values[-4:]), *sent

    return Program(forward)
