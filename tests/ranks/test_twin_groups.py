"""Two process groups of the same ranks, which a program knows as one."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial

import trt_collectives
from tests.support import models
from tests.support.programs import (
    Program,
    all_reduce,
    assert_like_eager,
    data,
    group_of,
    lower_export,
    op_names,
    rank,
    trace,
)
from trt_collectives import CaptureError

pytestmark = pytest.mark.ranks(2)
REFUSAL = r"collective at .* starts while the one at .* same ranks \[0, 1\].* use one process group"


def in_this_ranks_order(x):
    pairs = [(x * 1, dist.group.WORLD), (x * 10, group_of(0, 1))]
    return [tensor for tensor, _ in pairs], pairs[:: -1 if rank() else 1]


def asynchronous(x):
    results, pairs = in_this_ranks_order(x)
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in pairs]:
        work.wait()
    return results


def methods(x):
    results, pairs = in_this_ranks_order(x)
    for work in [group.allreduce([tensor]) for tensor, group in pairs]:
        work.wait()
    return results


def functional(x):
    results = [collectives.all_reduce(tensor, "sum", group).view(-1) for tensor, group in in_this_ranks_order(x)[1]]
    return [result + 0 for result in results[:: -1 if rank() else 1]]


@pytest.mark.parametrize("function", [asynchronous, methods, functional])
def test_opposite_orders_are_refused(function):
    group_of(0, 1)
    assert [result.item() for result in function(torch.ones(1))] == [2, 20]
    with pytest.raises(CaptureError, match=r"at \S+\.py:\d+ starts while the one at \S+\.py:\d+ may be in flight"):
        lower_export(function, torch.ones(1))
    with pytest.raises(CaptureError, match=REFUSAL):
        trt_collectives.lower(trace(function, torch.ones(1)))


def test_a_collective_of_dtensor_counts_too():
    def forward(x):
        y = x * 2
        work = dist.all_reduce(y, group=twin, async_op=True)
        z = DTensor.from_local(x, mesh, [Partial()]).sin().to_local()
        work.wait()
        return y + z

    twin, mesh = group_of(0, 1), models.mesh()
    with pytest.raises(CaptureError, match=REFUSAL):
        lower_export(forward, data(4))


def test_one_after_the_other_they_work():
    def forward(x):
        a, b, c = x * 2, x * 3, x * 4
        awaited = collectives.wait_tensor(collectives.all_reduce(x, "max", twin))
        dist.all_reduce(a)
        dist.all_reduce(b, group=twin, async_op=True).wait()
        dist.all_reduce(c)
        return a, b, c, awaited, all_reduce(all_reduce(x, group=twin).sin())

    twin = group_of(0, 1)
    program = trt_collectives.export(Program(forward), (data(4),))
    assert "trt_collectives::token" not in op_names(program.graph_module)
    assert not [node for node in program.graph.nodes if "trt_collectives" in str(node.meta.get("custom"))]
    assert_like_eager(trt_collectives.lower(program), forward, data(4))


def test_dtensor_waits_for_a_result_that_is_never_used():
    def forward(x):
        DTensor.from_local(x, mesh, [Partial()]).full_tensor()
        return all_reduce(x, group=twin)

    twin, mesh = group_of(0, 1), models.mesh()
    assert_like_eager(lower_export(forward, data(4)), forward, data(4))
