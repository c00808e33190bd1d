"""The rewrites that change which collectives run, against eager PyTorch."""

import pytest
import torch
import torch.distributed._functional_collectives as collectives
from torch.utils._pytree import tree_leaves

import trt_collectives
from tests.support import models
from tests.support.programs import (
    all_gather,
    all_reduce,
    all_to_all,
    assert_like_eager,
    broadcast,
    data,
    group_of,
    kinds,
    lower_export,
    op_names,
    rank,
    reduce_scatter,
    size,
    trace,
)
from trt_collectives.graph.sites import sites


def check(function, x, **options):
    lowered = trt_collectives.lower(trace(function, x), **options)
    assert_like_eager(lowered, function, x)
    return lowered


def reused(x):
    a = all_reduce(x)
    return a + all_reduce(x * 2), a


def shard_reused(x):
    shard = reduce_scatter(x)
    return all_gather(shard), shard


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("function", "remaining"),
    [
        (lambda x: all_reduce(x) + all_reduce(x.sin()), 1),
        (lambda x: x + (all_reduce(x) + x[0]) + (x.cos() + all_reduce(x * 2)) + all_reduce(x * 3), 1),
        (lambda x: all_reduce(x.view(-1)).view(12, 2) + all_reduce(x.sin()[None])[0:].squeeze(0), 2),
        (lambda x: all_reduce(x.view(-1)).view(12, 2) + all_reduce(x.sin()[None]).squeeze(0), 1),
        (lambda x: all_reduce(all_reduce(x) + all_reduce(x * 2)) + all_reduce(x * 3), 2),
        (lambda x: (all_reduce(x) + all_reduce(x * 2)).half() + all_reduce(x.half()), 2),
        (lambda x: (all_reduce(x) + x.t().contiguous().t() + all_reduce(x * 2)).view(-1), 1),
        (lambda x: all_gather(reduce_scatter(x, "max")), 1),
        (lambda x: all_gather(reduce_scatter(x)) + all_reduce(x * 2), 1),
        (lambda x: all_reduce(x, "max") + all_reduce(x * 2, "max"), 2),
        (lambda x: torch.add(all_reduce(x), all_reduce(x * 2), alpha=2), 2),
        (lambda x: all_reduce(x) + all_reduce(x[0]), 2),
        (lambda x: all_reduce(x) + all_reduce(x.double()), 2),
        (reused, 2),
        (shard_reused, 2),
    ],
)
def test_merge_reductions(function, remaining):
    x = data(12, 2)
    merged, unmerged = (
        trt_collectives.lower(trace(function, x), bucket_bytes=0, **options)
        for options in ({"merge_reductions": True}, {})
    )
    assert len(kinds(merged)) == remaining and len(kinds(unmerged)) >= 2
    for lowered in (merged, unmerged):
        given = x.clone()
        for actual, expected in zip(tree_leaves(lowered(given)), tree_leaves(function(x)), strict=True):
            # Only the order of a sum may differ, which costs a few roundings at the size of its terms.
            bound = 4 * torch.finfo(expected.dtype).eps * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=bound)
        assert given.equal(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 512), (torch.float16, 40000), (torch.float32, 2**30)])
def test_a_merge_keeps_local_sums_and_half_precision_exact(dtype, large):
    def local_terms_cancel(x):
        return (x * large + x * -large) + all_reduce(x / 2) + all_reduce(x / 2)

    def bracketed_between(x):
        return all_reduce(x / 2) + (x * large + x * -large) + all_reduce(x / 2)

    def ranks_cancel(x):
        return all_reduce(x * (large if rank() else -large)) + all_reduce(x / 2)

    def would_overflow(x):
        return all_reduce(x * (large if rank() else -large)) + all_reduce(x * (large if rank() else -large))

    x, is_half = torch.ones(4, dtype=dtype), dtype.itemsize == 2
    for function in (local_terms_cancel, bracketed_between, *[ranks_cancel, would_overflow] * is_half):
        lowered = trt_collectives.lower(trace(function, x), merge_reductions=True, bucket_bytes=1 << 20)
        assert lowered(x).equal(function(x)), function.__name__
        assert [len(site.inputs) for site in sites(lowered.graph)] == [2 if is_half else 1]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("collective", [all_reduce, all_gather, reduce_scatter, broadcast])
@pytest.mark.quick
def test_buckets(collective):
    def forward(x):
        return [collective(x[:, :columns].contiguous()).relu() * x.sum() for columns in (1, 0, 3, 2, 3)]

    for limit, lengths in ((1 << 20, [5]), (12 * 4 * 4, [3, 1, 1]), (0, [1] * 5)):
        lowered = check(forward, data(12, 3), bucket_bytes=limit)
        assert [len(site.inputs) for site in sites(lowered.graph)] == lengths


@pytest.mark.ranks(2)
def test_what_must_not_share_a_bucket():
    backward = group_of(1, 0)

    def forward(x):
        dependent = all_reduce(all_reduce(x).sin())
        other_reduction, other_dtype = all_reduce(x, "max"), all_reduce(x.double(), "max")
        other_kind, other_group = all_gather(x), all_gather(x, backward)
        roots, uneven = [broadcast(x, 0), broadcast(x, 1)], [[3, 1], [1, 3]][rank()]
        not_uniform = [all_to_all(x, uneven, uneven), all_to_all(x * 2, uneven, uneven)]
        return dependent, other_reduction, other_dtype, other_kind, other_group, roots, not_uniform

    assert len(kinds(check(forward, data(4), bucket_bytes=1 << 20))) == 10


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("shape", [(2, 3, 6, 9), (1, 3, 3, 3), (3, 3, 3, 3)], ids=str)
def test_collectives_on_any_dimension(dim, shape):
    def forward(x):
        scattered = collectives.reduce_scatter_single(x, "sum", dim, models.mesh())
        return collectives.all_gather_single(scattered * 2, dim, models.mesh()).view(-1)

    models.mesh()
    assert "aten::cat" not in op_names(check(forward, data(*shape)))


@pytest.mark.ranks(2, 3)
def test_overlap_in_plain_pytorch():
    model, x = models.weight_sharded(layers=7), data(32, 48)
    lowered = lower_export(model, x, overlap=True, bucket_bytes=0)
    assert [site.call.phase for site in sites(lowered.graph)].count("start") == 6
    assert_like_eager(lowered, model, x)
    again = trt_collectives.lower(lowered, bucket_bytes=0)
    assert {site.call.phase for site in sites(again.graph)} == {"whole"} and len(kinds(again)) == 7 > size()
    assert_like_eager(again, model, x)
