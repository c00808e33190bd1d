"""What tracing must not do to a model or to its collectives."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F

import trt_collectives
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    assert_like_eager,
    assert_same,
    data,
    functional,
    kinds,
    lower_export,
    name,
    rank,
    trace,
)

pytestmark = pytest.mark.ranks(2)


def test_a_collective_on_a_constant_is_neither_run_nor_folded():
    def forward(x):
        longest = torch.tensor([x.shape[0] + rank()])
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        return x * longest.item() / all_reduce(torch.tensor(3.0))

    # One after the other, so that a collective during export would hang.
    for turn in (0, 1):
        if rank() == turn:
            lowered = lower_export(forward, data(4))
        dist.barrier()
    assert_same(lowered(data(4)), data(4) * 5 / 6)


@pytest.mark.stock_export
def test_collectives_that_nothing_waits_for_or_uses_are_kept():
    def forward(x, flag):
        functional.all_reduce(x, "sum", name())
        torch.cond(flag, lambda x: all_reduce(x), lambda x: all_reduce(x, "max"), (x,))
        return x * 2

    program = trt_collectives.export(Program(forward), (data(4), torch.tensor(True))).run_decompositions()
    assert len(trt_collectives.explain(program).collectives) == 3
    assert_same(trt_collectives.lower(program)(data(4), torch.tensor(False)), data(4) * 2)


def test_what_forward_caches_does_not_stay_in_the_model():
    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mask, self.tables = None, {}

        def forward(self, x):
            self.mask = torch.arange(4.0) if self.mask is None else self.mask
            return all_reduce(x * self.mask + self.tables.setdefault("ones", torch.ones(4)))

    model = Lazy()
    lowered = lower_export(model, data(4))
    assert model.mask is None and not model.tables
    assert_like_eager(lowered, model, data(4))


def test_a_global_cache_that_tracing_fills_is_an_error():
    mask = functools.cache(lambda: torch.arange(4.0))
    model = Program(lambda x: all_reduce(x * mask()))
    with pytest.raises(trt_collectives.CaptureError, match="run the model once"):
        lower_export(model, data(4))
    mask.cache_clear()
    model(data(4))
    assert_like_eager(lower_export(model, data(4)), model, data(4))


def test_strides_of_coalesced_results_and_of_inputs():
    def coalesced(x):
        return collectives.all_reduce_coalesced([x.t(), x * 2], "sum", dist.group.WORLD)[0].t().reshape(-1)

    def merged(x, y):
        return all_reduce(x).view(24) + all_reduce(y)

    assert_like_eager(lower_export(coalesced, data(4, 6)), coalesced, data(4, 6))
    lowered = lower_export(merged, data(4, 6), data(24), merge_reductions=True)
    assert kinds(lowered) == ["all_reduce"]
    assert_like_eager(lowered, merged, data(6, 4).t(), data(24))


def test_overlap_with_an_op_that_has_several_results():
    def forward(x, query):
        gathered, attended = all_gather(x), F.scaled_dot_product_attention(query, query, query)
        return all_reduce(gathered * 2), attended

    lowered = trt_collectives.lower(trace(forward, data(4), data(1, 2, 64, 16)), overlap=True)
    assert "all_gather.start" in lowered.code
    assert_like_eager(lowered, forward, data(4), data(1, 2, 64, 16))


@pytest.mark.stock_export
def test_numpy_splits_and_a_write_to_a_parameter():
    def forward(x, weight):
        dist.broadcast(weight, 0)
        dist.all_to_all_single(received := torch.empty_like(x), x, np.array([2, 2]), np.array([2, 2]))
        return received * weight

    model = Program(forward, data(4)).requires_grad_()
    lowered = lower_export(model, data(4))
    with torch.enable_grad():
        actual = lowered(data(4))
    assert torch.equal(model.weights[0], data(4, of_rank=0))
    assert_same(actual, model(data(4)))


def transposed(y):
    dist.all_reduce(z := y.t().contiguous())
    return y + z.t()


def copied_twice(y):
    z = y.view(-1, 3, 1).transpose(0, 1).flatten(0, 1).view(3, -1).t().contiguous()
    y += 1
    return z


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("step", [transposed, copied_twice])
def test_a_write_through_what_is_no_copy_at_one_row(step, mode):
    def forward(x):
        return step(x * 2)

    with mode():
        lowered = lower_export(forward, data(4, 3), dynamic_shapes=({0: torch.export.Dim("rows", min=1)},))
    assert_like_eager(lowered, forward, data(2, 3))
    with pytest.raises(trt_collectives.CollectiveError, match=r"test_tracing.py:\d+ was traced as a copy.*clone"):
        lowered(data(1, 3))
