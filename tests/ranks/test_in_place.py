"""In-place and asynchronous torch.distributed calls: through make_fx and the pass, and through export."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.programs import (
    assert_like_eager,
    assert_same,
    clones,
    data,
    group_of,
    lower_export,
    op_names,
    rank,
    size,
    trace,
)


def pieces_like(x):
    return [torch.empty_like(x) for _ in range(size())]


def reduces(x):
    dist.all_reduce(x, dist.ReduceOp.MAX)
    return x.sin()


def reduces_twice(x):
    dist.all_reduce(x)
    dist.all_reduce(x)
    return x + 1


def writes_through_an_alias(x):
    y = x * 2
    v = y.view(-1)
    dist.all_reduce(v)
    v.add_(100)
    return y


def keeps_strides(x):
    y = (x * 1).t()
    dist.all_reduce(y)
    return y.t().view(-1)


def broadcasts_in_a_permuted_group(x):
    y = x * 2
    dist.broadcast(x, src=0, group=group_of(*reversed(range(size()))))
    dist.broadcast(y, group_src=0, group=group_of(*reversed(range(size()))))
    return y


def gathers(x):
    pieces, whole = pieces_like(x), x.new_empty(size() * 12, 2)
    dist.all_gather(pieces, x)
    dist.all_gather_single(whole, x)
    return torch.cat(pieces, 1), pieces[0], whole


def scatters(x):
    first, second = x.new_empty(12 // size(), 2), x.new_empty(12 // size(), 2)
    dist.reduce_scatter(first, list(x.chunk(size())))
    dist.reduce_scatter_single(second, x, dist.ReduceOp.MIN)
    return first, second


def exchanges(x):
    send, recv = [(rank() + peer) % 3 for peer in range(size())], [(peer + rank()) % 3 for peer in range(size())]
    even, uneven = torch.empty_like(x), x.new_empty(sum(recv), 2)
    dist.all_to_all_single(even, x)
    dist.all_to_all_single(uneven, x[: sum(send)], recv, send)
    return even, uneven


def exchanges_lists(x):
    received = pieces_like(x)
    dist.all_to_all(received, [x + peer for peer in range(size())])
    return received


def coalesces(x):
    y, z = x * 2, x[0] * 3
    dist.all_reduce_coalesced([y, z])
    by_rank = [[torch.empty_like(y), torch.empty_like(z)] for _ in range(size())]
    dist.all_gather_coalesced(by_rank, [y + rank(), z - rank()])
    return by_rank


def waits_later(x):
    y, z = x * 2, x * 3
    handles = [dist.all_reduce(y, async_op=True), dist.broadcast(z, 1, async_op=True), dist.barrier(async_op=True)]
    beside = x.cos()
    for handle in handles[:: 1 if rank() else -1]:
        handle.wait()
    dist.barrier()
    return y + beside + z


def uses_the_coalescing_manager(x):
    wholes, parts = [x.new_empty(size() * 12, 2) for _ in range(2)], [x.new_empty(12 // size(), 2) for _ in range(2)]
    with dist._coalescing_manager():
        for whole, scale in zip(wholes, (1, 2), strict=True):
            dist.all_gather_single(whole, x * scale)
    with dist._coalescing_manager():
        for part, scale in zip(parts, (1, 2), strict=True):
            dist.reduce_scatter_single(part, x * scale)
    return wholes, parts


PROGRAMS = [
    reduces,
    reduces_twice,
    writes_through_an_alias,
    keeps_strides,
    broadcasts_in_a_permuted_group,
    gathers,
    scatters,
    exchanges,
    exchanges_lists,
    coalesces,
    waits_later,
    uses_the_coalescing_manager,
]


def both_ways(function, *inputs):
    group_of(*reversed(range(size())))
    # The coalesced ops have no fake kernels.
    mode = "real" if function in (coalesces, uses_the_coalescing_manager) else "fake"
    return trt_collectives.lower(trace(function, *inputs, mode=mode)), lower_export(function, *inputs)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
@pytest.mark.quick
def test_like_eager(function):
    x = data(12, 2)
    traced, exported = both_ways(function, x)
    file = io.BytesIO()
    torch.export.save(torch.export.export(traced, tuple(clones([x]))), file)
    for module in (traced, exported, copy.deepcopy(traced), torch.export.load(file).module()):
        assert not [op for op in op_names(module) if "c10d" in op]
        assert not [name for name in vars(module) if "torchbind" in name]
        assert_like_eager(module, function, x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("function", [writes_through_an_alias, gathers, exchanges_lists, waits_later])
@pytest.mark.stock_export
def test_with_dynamic_shapes(function):
    def resized(x):
        pieces = pieces_like(x)
        dist.all_gather(pieces, x)
        return torch.cat(pieces, 1) if function is gathers else function(x)

    shapes = ({0: torch.export.Dim("rows", min=2, max=32)},)
    for module in (
        lower_export(resized, data(12, 2), dynamic_shapes=shapes),
        trt_collectives.lower(trace(resized, data(12, 2), mode="symbolic")),
    ):
        assert_like_eager(module, resized, data(7, 2))


@pytest.mark.ranks(2)
def test_a_trace_on_real_tensors():
    assert_like_eager(trt_collectives.lower(trace(gathers, data(12, 2), mode="real")), gathers, data(12, 2))


@pytest.mark.ranks(3)
def test_forms_that_gloo_cannot_run_eagerly():
    """Stacked, 0-d and uneven."""

    def forward(x):
        stacked, scalars = x.new_empty(size(), 4), pieces_like(x[0])
        uneven, mine = [x.new_empty(peer + 1) for peer in range(size())], x.new_empty(rank() + 1)
        received = [x.new_empty(rank() + 1) for _ in range(size())]
        dist.all_gather_single(stacked, x)
        dist.all_gather(scalars, x[0])
        dist.all_gather(uneven, x[: rank() + 1])
        dist.reduce_scatter(mine, [x[: peer + 1] for peer in range(size())])
        dist.all_to_all(received, [x[: peer + 1] for peer in range(size())])
        return stacked, scalars, uneven, mine, received

    everyone = torch.stack([data(4, of_rank=peer) for peer in range(size())])
    own = everyone[:, : rank() + 1]
    expected = everyone, list(everyone[:, 0]), [row[: i + 1] for i, row in enumerate(everyone)], own.sum(0), list(own)
    for module in both_ways(forward, data(4)):
        assert_same(module(data(4)), expected)
