"""The fast paths: each forced, with one rank delayed, and between graph replays."""

import contextlib
import functools
import io
import logging

import pytest
import torch
import torch.nn.functional as F

import trt_collectives
from tests.support import fake_gpu, models
from tests.support.compiler import HAS_GPU, STRATEGIES, delayed, engines_of, needs_fake_gpu, profile
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    assert_same,
    data,
    grid,
    rank,
    reduce_scatter,
    size,
)
from tests.support.routes import counting_routes, require_planned_windows, require_symmetric_memory, taking
from trt_collectives.schedule import schedule_of

WIDTH = 48
NEED_WINDOWS = ("symmetric", "copy_engine")


def every_path():
    """Gathers to prefetch, scatters and sums with compute beside them, and a sum with none."""

    def forward(x, *shards):
        for shard in shards:
            h = F.linear(x, all_gather(shard))
            pending = reduce_scatter(h.t(), "avg"), all_reduce(h.half()).float(), all_to_all(h.t())
            beside = (h @ h.t() @ h).tanh()
            x = (beside + all_gather(pending[0]).t() + pending[1] + pending[2].t()).tanh()
        return all_reduce(x)

    return Program(forward, *(data(WIDTH // size(), WIDTH, seed=i) / WIDTH for i in range(2)))


def batch(rows=32, seed=0):
    return data(rows, WIDTH, seed=seed)


def used(compiled):
    collectives = trt_collectives.explain(compiled).collectives
    return {c.strategy for c in collectives} | {"overlap" for c in collectives if c.overlapped}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.quick
def test_each_strategy_with_a_delayed_rank_and_with_graph_replays(plugin, strategy):
    if strategy in NEED_WINDOWS:
        require_symmetric_memory()
    model = every_path()
    compiled = plugin.compile(model, [batch()], **STRATEGIES[strategy])
    is_nccl_mended = HAS_GPU and torch.cuda.nccl.version() >= (2, 31, 2)
    avoids_nccls_hang = strategy == "copy_engine" and size() == 2 and not is_nccl_mended
    assert (strategy in used(compiled)) != avoids_nccls_hang
    require_planned_windows(compiled)
    if not HAS_GPU:
        before = fake_gpu.get("window_collectives"), fake_gpu.get("copy_engine_collectives")

    for seed, stream in enumerate(("side", "main")):
        with delayed(stream):
            assert_close(compiled(batch(seed=seed)), model(batch(seed=seed)))
    with plugin.captured(compiled, batch()) as replay, delayed("side"):
        for seed in (2, 4):
            assert_close(replay(batch(seed=seed)), model(batch(seed=seed)))
            assert_close(compiled(batch(seed=seed + 1)), model(batch(seed=seed + 1)))

    if not HAS_GPU:
        copies = strategy == "copy_engine" and not avoids_nccls_hang
        assert (fake_gpu.get("window_collectives") > before[0]) == (copies or strategy == "symmetric")
        assert (fake_gpu.get("copy_engine_collectives") > before[1]) == copies


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_edges_hold_the_compute_between_start_and_wait(plugin):
    compiled = plugin.check(models.weight_sharded(layers=6), batch(), **STRATEGIES["overlap"])
    [engine] = [module.executor for module in engines_of(compiled)]

    # Whether TensorRT runs plugins as early or as late as it can.
    for pick in (min, max):
        engine.reorder(lambda ready, pick=pick: pick(ready, key=lambda x: x.kind == "PLUGIN_V3"))
        in_flight, beside = 0, []
        for step in engine.order:
            in_flight += {"start": 1, "wait": -1}.get(step.phase, 0)
            beside += [in_flight] if step.kind == "MATRIX_MULTIPLY" else []
        assert beside == [4, 4, 3, 2, 1, 0]


@pytest.mark.ranks(2)
def test_both_halves_stay_in_one_engine(plugin):
    def forward(x, first, second, third):
        x = F.linear(F.linear(x, all_gather(first)), all_gather(second))
        return F.linear((x.abs() + 1).lgamma(), all_gather(third))

    model = Program(forward, *models.weight_sharded(layers=3).weights)
    assert "overlap" in used(plugin.check(model, batch(), engines=2, **STRATEGIES["overlap"]))


@pytest.mark.ranks(4)
def test_overlap_keeps_one_order_across_groups(plugin):
    row, column = grid()

    def forward(x):
        pending = all_reduce(x, group=row)
        return (x @ x.t()) @ all_reduce(x @ x.t() @ x, group=column) + all_gather(pending, column)[:32]

    with delayed("side"):
        assert "overlap" in used(plugin.check(Program(forward), batch() / 8, **STRATEGIES["overlap"]))


ROUTE_BY_ROWS = {1: "window", 4: "window", 5: "nccl", 64: "nccl"}


def with_a_size_rule(plugin):
    model, shapes = Program(lambda x: all_reduce(x * 2)), profile((1, 64), (4, 64), (64, 64))
    return model, plugin.compile(model, [shapes], symmetric=True, symmetric_max_bytes=1024)


@pytest.mark.ranks(2)
def test_the_size_rule_applies_to_each_call(plugin):
    model, compiled = with_a_size_rule(plugin)
    for rows, route in ROUTE_BY_ROWS.items():
        with taking(**{route: 1}):
            plugin.compare(compiled, model, data(rows, 64), orders=1)


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_nccl_gets_a_window_only_where_the_size_rule_chose_one(plugin):
    _, compiled = with_a_size_rule(plugin)
    for rows, route in ROUTE_BY_ROWS.items():
        before = fake_gpu.get("window_collectives")
        compiled(data(rows, 64))
        assert fake_gpu.get("window_collectives") - before == (route == "window")


@pytest.mark.ranks(3)
def test_all_to_alls_take_the_copy_engines_alone_or_in_a_bucket(plugin):
    require_symmetric_memory()
    model = Program(lambda x: all_to_all(all_to_all(x) * all_to_all(x.sin())))
    compiled = plugin.check(model, data(6, 5), **STRATEGIES["copy_engine"] | {"bucket_bytes": None})
    chosen = [(len(each.shapes), each.strategy) for each in trt_collectives.explain(compiled).collectives]
    assert chosen == [(2, "copy_engine"), (1, "copy_engine")]
    with taking(window=2):
        compiled(data(6, 5))


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_two_ranks_use_the_copy_engines_once_nccl_is_mended(plugin):
    with fake_gpu.settings(nccl_version=23102):
        compiled = plugin.check(models.weight_sharded(), batch(), **STRATEGIES["copy_engine"])
    assert "copy_engine" in used(compiled)

    # The same engine, in a job with the older NCCL.
    trt_collectives.disconnect()
    trt_collectives.connect(compiled)
    plugin.compare(compiled, models.weight_sharded(), batch())


@needs_fake_gpu
@pytest.mark.ranks(3)
@pytest.mark.parametrize("fault", ["unsupported", "allocation", "two hosts", "wrong sum"])
def test_all_ranks_fall_back_together_and_say_so_once(plugin, caplog, fault):
    model = every_path()
    compiled = plugin.compile(model, [batch()], **STRATEGIES["copy_engine"], symmetric=True)
    trt_collectives.disconnect()
    faults = {
        "unsupported": fake_gpu.settings(no_windows=1),
        "allocation": fake_gpu.failing("ncclMemAlloc", skip=1),
        "two hosts": fake_gpu.settings(ranks_per_host=1),
        "wrong sum": fake_gpu.failing("wrong_sum"),
    }
    with faults[fault] if rank() == 1 else contextlib.nullcontext(), caplog.at_level(logging.WARNING):
        trt_collectives.connect(compiled)
        trt_collectives.connect(compiled)

    before = fake_gpu.get("window_collectives")
    with counting_routes() as taken:
        assert_close(compiled(batch()), model(batch()))
    assert fake_gpu.get("window_collectives") == before and set(taken) == {"nccl"}
    assert caplog.text.count("falls back to plain NCCL") == 1
    assert "Group [0, 1, 2] falls back to plain NCCL" in str(trt_collectives.explain(compiled))


@needs_fake_gpu
@pytest.mark.ranks(3)
@pytest.mark.parametrize("setting", ["no_windows", "ranks_per_host"])
def test_a_group_without_symmetric_memory_is_not_switched(plugin, setting):
    with fake_gpu.settings(**{setting: 1}):
        compiled = plugin.check(models.weight_sharded(), batch(), **STRATEGIES["copy_engine"])
    assert used(compiled) == {"direct", "overlap"}


@pytest.mark.ranks(3)
def test_a_rewrite_is_taken_only_if_every_rank_proposes_it(plugin):
    def forward(x):
        a, b, c, d = (all_reduce(x * scale) for scale in (1, 2, 3, 4))
        return a + b, (c + d if rank() else c - d), all_gather(x)

    options = STRATEGIES["copy_engine"] | {"copy_engine_min_bytes": 0 if rank() else 1 << 30}
    compiled = plugin.check(Program(forward), batch(), **options)
    assert [c.kind for c in trt_collectives.explain(compiled).collectives] == ["all_reduce"] * 3 + ["all_gather"]
    assert "copy_engine" not in used(compiled)


@pytest.mark.ranks(2)
def test_a_bucket_is_one_layer_and_a_parallel_block_one_collective(plugin):
    compiled = plugin.check(Program(lambda x: [all_reduce(x[i:]) for i in range(5)]), data(6))
    assert [len(c.shapes) for c in trt_collectives.explain(compiled).collectives] == [5]
    compiled = plugin.check(models.parallel_block(layers=2), batch())
    assert [len(c.shapes) for c in trt_collectives.explain(compiled).collectives] == [1, 1]


@functools.cache
def saved_lowered_program(strategy):
    lowered = trt_collectives.lower(trt_collectives.export(every_path(), (batch(),)), **STRATEGIES[strategy])
    torch.export.save(torch.export.export(lowered, (batch(),)), file := io.BytesIO())
    return file.getvalue()


def loaded_and_connected(strategy):
    trt_collectives.connect(loaded := torch.export.load(io.BytesIO(saved_lowered_program(strategy))).module())
    return loaded


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_saved_lowered_program_gets_its_buffers_from_connect(strategy):
    """The eager bodies run on the core too, with no TensorRT."""
    if strategy in NEED_WINDOWS:
        require_symmetric_memory()
    expected, loaded = every_path()(batch()), loaded_and_connected(strategy)
    collectives = schedule_of(loaded).collectives
    assert any(each.overlapped if strategy == "overlap" else each.strategy == strategy for each in collectives)
    with counting_routes() as taken:
        assert_close(loaded(batch()), expected)
    assert taken["nccl"] > 0 and (taken["window"] > 0) == (strategy in NEED_WINDOWS)


@needs_fake_gpu
@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_strategy_of_a_saved_lowered_program_reaches_cuda_and_nccl(strategy):
    counters = {"direct": "ncclAllReduce", "overlap": "cudaStreamWaitEvent", "symmetric": "window_collectives"}
    loaded, counter = loaded_and_connected(strategy), counters.get(strategy, "copy_engine_collectives")
    before = fake_gpu.get(counter)
    loaded(batch())
    assert fake_gpu.get(counter) > before


@pytest.mark.ranks(2)
def test_two_models_do_not_share_buffers(plugin):
    first, second = models.weight_sharded(layers=3), models.weight_sharded(layers=2, width=96)
    compiled = plugin.compile(first, [batch()], **STRATEGIES["overlap"])
    with plugin.captured(compiled, batch()) as replay:
        other = plugin.check(second, data(32, 96), **STRATEGIES["overlap"])
        trt_collectives.connect(compiled, other)
        assert_same(replay(batch(seed=1)), first(batch(seed=1)))
        plugin.compare(other, second, data(32, 96))
