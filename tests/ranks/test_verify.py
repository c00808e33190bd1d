"""Ranks that disagree."""

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    data,
    grid,
    group_of,
    rank,
    size,
    trace,
)
from trt_collectives import CollectiveError, ScheduleMismatch
from trt_collectives.schedule import schedule_of


def lowered(function):
    return trt_collectives.lower(trace(Program(function), data(12)), bucket_bytes=0)


@pytest.mark.parametrize(
    ("odd_one", "difference"),
    [
        (lambda x: (all_gather(x), broadcast(x)), "collective 0, in kind"),
        (lambda x: (broadcast(x), all_reduce(x)), "collective 0, in kind"),
        (lambda x: all_reduce(x), "collective 1, in the number of collectives"),
        (lambda x: (all_reduce(x, "max"), broadcast(x)), "in reduction"),
        (lambda x: (all_reduce(x), broadcast(x, 1)), "collective 1, in root"),
        (lambda x: (all_reduce(x.int()), broadcast(x)), "in dtype"),
        (lambda x: (all_reduce(x[1:]), broadcast(x)), "in size: 12 against.* 11"),
    ],
)
@pytest.mark.quick
def test_every_member_sees_the_first_difference(odd_one, difference):
    module = lowered(odd_one if rank() == size() - 1 else lambda x: (all_reduce(x), broadcast(x)))
    with pytest.raises(ScheduleMismatch, match=difference) as caught:
        trt_collectives.verify(module)
    assert all(f"rank {peer}: " in str(caught.value) for peer in range(size()))
    assert "programs.py:" in str(caught.value)


def test_legitimate_differences_pass_and_splits_must_pair_up():
    send, recv = [rank() % 2 + peer for peer in range(size())], [peer % 2 + rank() for peer in range(size())]
    trt_collectives.verify(
        lowered(lambda x: (all_to_all(x[: sum(send)], recv, send), all_reduce(x.view(rank() + 1, -1).sin())))
    )
    recv[0] += rank() == 1
    with pytest.raises(ScheduleMismatch, match="rank 0 sends 1 elements to rank 1, which expects 2"):
        trt_collectives.verify(lowered(lambda x: all_to_all(x[: sum(send)], recv, send)))


@pytest.mark.ranks(2)
def test_two_groups_in_opposite_orders():
    groups = [dist.group.WORLD, group_of(1, 0)][:: 1 if rank() else -1]
    with pytest.raises(ScheduleMismatch, match="different orders"):
        trt_collectives.verify(lowered(lambda x: [all_reduce(x, group=group) for group in groups]))


@pytest.mark.ranks(4)
def test_a_cycle_of_waits_through_four_groups():
    trt_collectives.verify(lowered(lambda x: [all_reduce(x, group=group) for group in grid()]))
    groups = grid()[:: 1 if rank() in (0, 3) else -1]
    with pytest.raises(ScheduleMismatch, match="different orders"):
        trt_collectives.verify(lowered(lambda x: [all_reduce(x, group=group) for group in groups]))


@pytest.mark.ranks(4)
def test_a_mismatch_in_one_group_stops_its_neighbours_too():
    row, column = grid()
    with pytest.raises(ScheduleMismatch, match=r"group \[0, 1\]"):
        trt_collectives.verify(
            lowered(lambda x: all_reduce(all_reduce(x, "min" if rank() == 0 else "sum", row), group=column))
        )
    trt_collectives.verify(lowered(lambda x: all_reduce(all_reduce(x, group=row), group=column)))


@pytest.mark.ranks(3)
def test_a_group_that_one_member_never_uses():
    pair = group_of(1, 2)
    with pytest.raises(ScheduleMismatch, match="number of collectives: 1, 0"):
        trt_collectives.verify(
            lowered(lambda x: (all_reduce(x), all_reduce(x, group=pair) if rank() == 1 else x)), timeout=60
        )
    trt_collectives.verify(lowered(lambda x: (all_reduce(x), all_reduce(x, group=pair) if rank() else x)), timeout=60)


@pytest.mark.ranks(3)
def test_a_rank_that_never_arrives_is_named():
    module = lowered(all_reduce)
    if rank() != 1:
        with pytest.raises(TimeoutError, match=r"rank 1 of group \[0, 1, 2\] did not arrive at verify within 1 s"):
            trt_collectives.verify(module, timeout=1)
    # Holds rank 1 back. A barrier would tell the others that it has left the call out.
    dist.all_reduce(torch.zeros(1))
    if rank() == 1:
        with pytest.raises(TimeoutError, match="rank 1 of group"):
            trt_collectives.verify(module)
    trt_collectives.verify(module)


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.ranks(2, 3)
def test_a_call_that_one_rank_left_out_does_not_break_the_next(absent):
    module = lowered(all_reduce)
    if rank() != absent:
        with pytest.raises(TimeoutError, match=f"rank {absent}[0-9, ]* of group"):
            trt_collectives.verify(module, timeout=0.2)
    dist.barrier()
    for _ in range(2):
        trt_collectives.verify(module, timeout=60)


@pytest.mark.ranks(3)
def test_messages_between_some_ranks_do_not_put_them_out_of_step():
    module, token = lowered(all_reduce), torch.ones(1)
    if rank() < 2:
        (dist.recv if rank() else dist.send)(token, 1 - rank())
    if rank() != 2:
        with pytest.raises(TimeoutError, match="rank 2 of group"):
            trt_collectives.verify(module, timeout=1)
    dist.barrier()
    trt_collectives.verify(module, timeout=60)


@pytest.mark.ranks(2)
def test_ranks_in_different_calls_are_told_so():
    module = lowered(all_reduce)
    with pytest.raises(CollectiveError, match="rank 0 is in verify, rank 1 is in connect"):
        (trt_collectives.connect if rank() else trt_collectives.verify)(module, timeout=60)
    trt_collectives.verify(module, timeout=60)


@pytest.mark.ranks(2)
def test_shapes_inside_a_bucket_are_compared():
    def bucket(*shapes):
        inputs = [data(*shape) for shape in shapes]
        traced = trace(Program(lambda x, y: (all_reduce(x), all_reduce(y))), *inputs)
        module = trt_collectives.lower(traced, bucket_bytes=1 << 20)
        assert len(schedule_of(module).collectives) == 1
        return module

    with pytest.raises(ScheduleMismatch, match=r"in shape: \[2, 3\] against \[3, 2\]"):
        trt_collectives.verify(bucket([4], [3, 2] if rank() else [2, 3]))
    with pytest.raises(ScheduleMismatch, match="in size: 2 against 3"):
        trt_collectives.verify(bucket([2 + rank()], [3 - rank()]))
    trt_collectives.verify(bucket([4], [6] if rank() else [2, 3]))


@pytest.mark.ranks(2)
def test_connect_verifies():
    with pytest.raises(ScheduleMismatch, match="reduction: sum against max"):
        trt_collectives.connect(lowered(lambda x: all_reduce(x, "max" if rank() else "sum")))
