"""One job saves a lowered program, and a larger one, whose groups were made in another order, runs it."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fixtures
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    group_of,
    rank,
    reduce_scatter,
)
from trt_collectives import CollectiveError


def forward(x, weight):
    gathered = all_gather(weight, group_of(1, 0))
    square = x.expand(64, 64).contiguous()
    beside = (square @ square).sum() * 0
    return all_reduce(x, "max"), gathered + beside, reduce_scatter(x[:2]), all_to_all(x[:2]), broadcast(x[:1], 1)


def save(folder):
    group_of(1, 0)
    x = torch.ones(64)
    program = trt_collectives.export(Program(forward, torch.tensor([10.0 + rank()])), (x,))
    lowered = trt_collectives.lower(program, overlap=True, symmetric=True)
    assert ".start(" in lowered.code
    saved = torch.export.export(lowered, (x,))
    for node in saved.graph.nodes:
        # The fixtures were made this way, and must hold no path.
        node.meta.pop("stack_trace", None)
    torch.export.save(saved, folder / f"program_v1_rank{rank()}.pt2")


def load(folder):
    uneven = group_of(0, 1, 2)
    backward, forward = [group_of(3, 2), group_of(1, 0)][rank() < 2], [group_of(2, 3), group_of(0, 1)][rank() < 2]
    groups = {(0, 1): forward, (1, 0): backward} if rank() >= 2 else None
    low, position = rank() // 2 * 2, rank() % 2

    def opened(source, saved_rank):
        return torch.export.load(source / f"program_v1_rank{saved_rank}.pt2").module()

    module = opened(folder, position)
    if rank() < 3:
        with pytest.raises(CollectiveError, match=r"for the 2 ranks \(0, 1\) cannot run on a group of 3"):
            trt_collectives.connect(module, groups={(0, 1): uneven})
    if rank() >= 2:
        with pytest.raises(CollectiveError, match=r"compiled for ranks .*, but this is rank [23] of 4"):
            trt_collectives.connect(module)
    with pytest.raises(CollectiveError, match="load the file that was saved for position"):
        trt_collectives.connect(opened(folder, 0), groups=groups)

    for source in (folder, fixtures.FOLDER):
        module = opened(source, position)
        trt_collectives.connect(module, groups=groups)
        trt_collectives.verify(module)
        results = [result.tolist() for result in module(torch.full((64,), float(rank())))]
        assert results == [[low + 1] * 64, [11, 10], [2 * low + 1], [low, low + 1], [low + 1]]


if __name__ == "__main__":
    trt_collectives.init_distributed("gloo")
    torch.set_grad_enabled(False)
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.destroy_process_group()
