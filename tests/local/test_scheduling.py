"""What the overlap, copy-engine and symmetric passes choose."""

import logging

import pytest
import torch
import torch.nn.functional as F

import trt_collectives
from tests.support import models
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    data,
    fake_world,
    group_of,
    reduce_scatter,
    run_passes,
    trace,
)
from trt_collectives.graph.sites import sites
from trt_collectives.passes.context import Target
from trt_collectives.passes.table import WITHOUT_ENGINE

pytestmark = pytest.mark.quick

MIB = 1 << 20


def big(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def scheduled(function, *inputs, mode="fake", target=None, **options):
    module = trace(function, *inputs, mode=mode)
    outcomes = run_passes(module, *WITHOUT_ENGINE, target=target, **options)
    return [site.call for site in sites(module.graph)], outcomes


def beside_compute(collective):
    return lambda x, y: (collective(x), torch.ops.aten.linear(y, y))


SHARD, SQUARE = big(4 * MIB), big(8192, 8192)


def test_weights_are_prefetched_within_the_budget(world):
    program = trt_collectives.export(models.weight_sharded(layers=8, width=1024), (data(64, 1024),))
    staged = 5 * MIB
    for budget, most in ((1024 * MIB, 4), (2 * staged, 2), (staged, 1), (staged - 1, 0)):
        calls = [site.call for site in sites(trt_collectives.lower(program, overlap=True, prefetch_bytes=budget).graph)]
        in_flight, peak = set(), 0
        for call in calls:
            if call.phase == "start":
                assert call.slot not in in_flight and call.staging_bytes == staged
                in_flight.add(call.slot)
            in_flight -= {call.slot} if call.phase == "wait" else set()
            peak = max(peak, len(in_flight))
        assert peak == most and calls[0].phase == "whole"


def test_the_order_of_collectives_does_not_change(world):
    def forward(x, y):
        late = all_reduce(y @ y)
        return all_gather(x) @ late, y @ y.t()

    calls, _ = scheduled(forward, big(64, 512), big(512, 512), overlap=True)
    assert [(c.kind.name, c.phase) for c in calls if c.phase != "wait"] == [
        ("all_reduce", "start"),
        ("all_gather", "start"),
    ]


def test_with_nothing_to_hide_behind_the_fused_op_stays(world):
    calls, outcomes = scheduled(lambda x: all_reduce(x @ x) @ x, SQUARE, overlap=True)
    assert [call.phase for call in calls] == ["whole"]
    assert outcomes["overlap"].skipped == {"there is no compute to hide it behind": 1}


def test_what_the_next_collective_needs_is_computed_first(world):
    def forward(x):
        projections = [x @ (x + index) for index in range(3)]
        return list(map(all_to_all, projections))

    calls, _ = scheduled(forward, SQUARE, overlap=True)
    assert [call.phase for call in calls if call.phase != "wait"] == ["start", "start", "whole"]


def test_random_numbers_are_drawn_in_their_order(world):
    def forward(x):
        return torch.rand_like(all_reduce(x)), torch.rand_like(x) @ x, x @ x

    lowered = trt_collectives.lower(trace(forward, data(64, 64)), overlap=True)
    assert "all_reduce.start" in lowered.code
    results = [torch.manual_seed(0) and function(data(64, 64))[1] for function in (lowered, forward)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("function", "inputs", "skipped"),
    [
        (beside_compute(all_gather), (SHARD, SQUARE), None),
        (beside_compute(reduce_scatter), (big(16 * MIB), SQUARE), None),
        (beside_compute(all_to_all), (big(16 * MIB), SQUARE), None),
        (
            beside_compute(lambda x: all_to_all(x, *[[MIB, 5 * MIB] + [5 * MIB] * 2] * 2)),
            (big(16 * MIB), SQUARE),
            "its splits are uneven",
        ),
        (beside_compute(all_gather), (big(4 * MIB - 1), SQUARE), "it can be smaller"),
        (beside_compute(reduce_scatter), (SHARD, SQUARE), "it can be smaller"),
        (beside_compute(lambda x: reduce_scatter(x, "max")), (big(16 * MIB), SQUARE), "only sums and averages"),
        (beside_compute(reduce_scatter), (big(16 * MIB, dtype=torch.int32), SQUARE), "only sums and averages"),
        (lambda x, y: (all_gather(x), y @ y), (SHARD, big(1, 1)), "too little compute"),
        (lambda x, y: (all_gather(x), all_reduce(y, group=group_of(0, 1)), y @ y), (SHARD, SQUARE), "another group's"),
        (lambda x, y: (all_gather(x[:8], group_of(0, 1, 2)), all_gather(x), y @ y), (SHARD, SQUARE), "another group's"),
    ],
)
def test_the_conditions_for_the_copy_engines(world, function, inputs, skipped, caplog):
    with caplog.at_level(logging.INFO, "trt_collectives"):
        calls, outcomes = scheduled(function, *inputs, copy_engine=True)
    assert any(call.strategy == "copy_engine" for call in calls) == (skipped is None)
    [line] = {record.message for record in caplog.records if record.message.startswith(str(outcomes["copy_engine"]))}
    assert ("1 switched to the copy engines" if skipped is None else f"1 skipped ({skipped}") in line


def test_the_threshold_and_the_overlap_check_are_options(world):
    options = {"copy_engine_min_bytes": 1024, "copy_engine_needs_overlap": False}
    [call], _ = scheduled(all_gather, big(256), copy_engine=True, **options)
    assert (call.strategy, call.phase) == ("copy_engine", "whole")
    [call], _ = scheduled(all_gather, big(256), copy_engine=True, target=Target(has_windows=lambda _: False), **options)
    assert call.strategy == "direct"


@pytest.mark.parametrize(("version", "strategy"), [((2, 30, 7), "direct"), ((2, 31, 2), "copy_engine")])
def test_two_ranks_avoid_the_nccl_that_hangs(version, strategy):
    with fake_world(2):
        calls, _ = scheduled(
            beside_compute(all_gather), SHARD, SQUARE, copy_engine=True, target=Target(nccl_version=version)
        )
    assert calls[0].strategy == strategy


@pytest.mark.parametrize(
    ("bounds", "strategy", "rows"),
    [
        ({"min": 1024, "max": 2048}, "copy_engine", 2048),
        ({"min": 2, "max": 2048}, "direct", 2048),
        ({"min": 1024}, "direct", 0),
    ],
)
def test_a_symbolic_size_is_judged_by_its_bounds(world, bounds, strategy, rows):
    model = Program(lambda x, y: (all_gather(x), F.linear(y, y)))
    shapes = ({0: torch.export.Dim("rows", **bounds)}, None)
    program = trt_collectives.export(model, (big(1500, 4096), SQUARE), dynamic_shapes=shapes)
    call = sites(trt_collectives.lower(program, copy_engine=True).graph)[0].call
    assert (call.strategy, call.staging_bytes) == (strategy, 5 * rows * 4096 * 4)


@pytest.mark.parametrize(
    ("function", "x", "strategy"),
    [
        (all_reduce, big(MIB // 2, dtype=torch.bfloat16), "symmetric"),
        (all_reduce, big(MIB // 2 + 1, dtype=torch.bfloat16), "direct"),
        (lambda x: all_reduce(x, "max"), big(8), "direct"),
        (all_reduce, big(8, dtype=torch.float64), "direct"),
        (all_gather, big(8), "direct"),
    ],
)
def test_small_sums_go_through_a_window(world, function, x, strategy):
    assert [call.strategy for call in scheduled(function, x, symmetric=True)[0]] == [strategy]
    assert [call.strategy for call in scheduled(function, x)[0]] == ["direct"]


@pytest.mark.parametrize("collective", [all_reduce, reduce_scatter])
def test_a_bucket_gets_no_window(world, collective):
    module = trace(lambda x: all_reduce(collective(x) * collective(x + 1)), big(8))
    bucket, single = trt_collectives.explain(module, backend="plugin", symmetric=True).collectives
    assert (len(bucket.shapes), bucket.strategy, bucket.slot, single.strategy) == (2, "direct", -1, "symmetric")
    assert "several tensors, and NCCL gives no symmetric kernels" in bucket.strategy_reason
