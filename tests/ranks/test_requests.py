"""The protocol of requests on more ranks than two, and on a mesh."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.programs import rank, size
from trt_collectives import CollectiveError
from trt_collectives.distributed.requests import FOLLOW, RELEASE
from trt_collectives.ops.groups import Group
from trt_collectives.runtime.peers import Peers

REQUESTS, STEPS = 40, 3
GROUPS = {3: [(0, 1, 2)], 4: [(0, 1), (2, 3), (0, 2), (1, 3)]}


def fail_if(condition):
    if condition:
        raise BrokenPipeError


def take_part(peers, purpose, number):
    """Each request has a seeded set of failures: before it opens, or at a step."""
    seeded = random.Random(number)
    failures = {(seeded.randrange(size()), seeded.randrange(-1, STEPS)) for _ in range(seeded.randrange(3))}
    time.sleep(random.Random(f"{number} {rank()}").choice([0, 0, 0.004]))
    try:
        with (request := peers.request(purpose)).held():
            request.attempt(fail_if, (rank(), -1) in failures)
            arrivals = request.open({"numbers": number}, {})
            assert sorted(entry.rank for entry in arrivals) == list(range(size()))
            for step in range(STEPS):
                request.attempt(fail_if, (rank(), step) in failures)
                if peers.all_reduce_max(torch.tensor([int(request.has_failed())], device="cpu")):
                    request.abandon()
    except (BrokenPipeError, CollectiveError) as error:
        assert failures and "BrokenPipeError" in repr(error) and request.is_abandoned
    else:
        assert not failures


@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=pytest.mark.ranks(ranks)) for ranks in GROUPS])
@pytest.mark.parametrize("last_follows", [False, True])
def test_all_ranks_end_each_request_alike(ranks, last_follows):
    for members in GROUPS[ranks]:
        dist.new_group(list(members))
    peers = Peers([Group(members, members.index(rank())) for members in GROUPS[ranks] if rank() in members])
    if last_follows and rank() == size() - 1:
        while (first := peers.team(FOLLOW).await_first()) is not None:
            take_part(peers, FOLLOW, first.terms["numbers"])
    else:
        for number in range(REQUESTS):
            take_part(peers, "generate", number)
        with (request := peers.request(RELEASE)).held():
            assert len(request.open({}, {})) == size()
    # The first rank's store ends with its peers object.
    dist.barrier()
