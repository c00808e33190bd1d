"""Collectives that a model calls as methods of a group, or through torch.distributed.nn."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_autograd

from tests.support.programs import assert_like_eager, data, group_of, lower_export, op_names, rank, size

pytestmark = pytest.mark.ranks(2)


def pieces_like(x):
    return [torch.empty_like(x) for _ in range(size())]


def methods_in_place(x):
    group, options = group_of(1, 0), dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MIN
    a, b, c, d, e, f = (x * scale for scale in range(1, 7))
    group.allreduce([a]).wait()
    group.allreduce(b, op=dist.ReduceOp.MAX).wait()
    group.allreduce([c], options).wait()
    group.allreduce_coalesced([d, e]).wait()
    group.broadcast(f, 0).wait()
    group.broadcast([x]).wait()
    group.barrier().wait()
    return a, b, c, d, e, f


def methods_with_outputs(x):
    group, pieces, whole, received = group_of(1, 0), pieces_like(x), x.new_empty(size() * 4, 2), torch.empty_like(x)
    first, second, uneven = x.new_empty(2, 2), x.new_empty(2, 2), x.new_empty(6 if rank() else 2, 2)
    group.allgather([pieces], [x]).wait()
    group._allgather_base(whole, x).wait()
    group.reduce_scatter(first, list(x.chunk(2))).wait()
    group.reduce_scatter_single(second, x, dist.ReduceScatterOptions()).wait()
    group.alltoall_base(received, x, [], []).wait()
    group.all_to_all_single(uneven, x, [len(uneven) // 2] * 2, [3, 1]).wait()
    return pieces, whole, first, second, received, uneven


def autograd_functions(x):
    group = dist.group.WORLD
    return (
        with_autograd.all_reduce(x, dist.ReduceOp.MAX, group),
        with_autograd.broadcast(x, 1, group),
        with_autograd.all_gather(x, group),
        with_autograd.reduce_scatter(x.new_empty(2, 2), x.chunk(2), group=group),
        with_autograd.all_to_all(pieces_like(x), [x, x * 2], group),
        with_autograd.all_to_all_single(torch.empty_like(x), x, group=group),
    )


def writes_through_data(x):
    y = x * 2
    dist.all_reduce(y.data)
    y.data += x
    return y


@pytest.mark.parametrize("function", [methods_in_place, methods_with_outputs, autograd_functions, writes_through_data])
def test_like_eager(function):
    group_of(1, 0)
    lowered = lower_export(function, data(4, 2))
    assert not [op for op in op_names(lowered) if "c10d" in op]
    assert_like_eager(lowered, function, data(4, 2))
