"""Mistakes and faults that end in an exception, with the process alive."""

import concurrent.futures
import contextlib
import copy
import threading
from gc import collect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu, models
from tests.support.compiler import HAS_GPU, STRATEGIES, Compiler, engines_of, needs_fake_gpu
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    assert_same,
    data,
    group_of,
    rank,
    reduce_scatter,
    size,
)
from trt_collectives import CollectiveError, ScheduleMismatch
from trt_collectives.integrations.torch.distributed import default_store
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)


def doubled():
    return Program(lambda x: all_reduce(x * 2) + 1)


@pytest.mark.quick
def test_before_connect_and_after_disconnect(plugin):
    compiled = plugin.compile(doubled(), [data(4)], connect=False)
    for _ in range(2):
        with pytest.raises(CollectiveError, match=r"all_reduce #0 on group \[0, 1\]: the group is not connected"):
            compiled(data(4))
        trt_collectives.connect(compiled)
        plugin.compare(compiled, doubled(), data(4))
        trt_collectives.disconnect()


def test_the_build_does_not_communicate(plugin):
    """Rank 0 builds alone on a connected group, so a collective from the builder would pair with the next one."""
    trt_collectives.connect(dist.group.WORLD, timeout=20)
    if rank() == 0:
        plugin.compile(Program(lambda x: all_gather((x @ x).relu()).sin()), [data(8, 8)], verify=False, connect=False)
    plugin.check(doubled(), data(4))


@pytest.mark.skipif(not HAS_GPU, reason="Torch-TensorRT's CUDA graphs need a GPU")
def test_a_first_collective_under_capture(plugin):
    import torch_tensorrt

    compiled = plugin.compile(doubled(), [data(4)])
    # The guard would make the first call without a graph.
    at_once = mock.patch("trt_collectives.runtime.engine_calls._without_graphs", contextlib.nullcontext)
    with at_once, torch_tensorrt.runtime.enable_cudagraphs(compiled) as captured:
        plugin.compare(captured, doubled(), data(4))
    for engine in engines_of(compiled):
        engine.engine.reset_captured_graph()
    trt_collectives.disconnect()


@needs_fake_gpu
def test_a_failure_under_capture_leaves_no_graph_to_replay(plugin):
    compiled = plugin.check(doubled(), data(4))
    trt_collectives.disconnect()
    with pytest.raises(AssertionError, match="CUDA error 901"), fake_gpu.Graph(), pytest.raises(CollectiveError):
        compiled(data(4))


def test_engines_keep_running_after_disable_and_a_new_context(plugin):
    fresh = dist.new_group([1, 0], sort_ranks=False)
    compiled = plugin.compile(Program(lambda x: all_gather(x * 2, fresh)), [data(1)])
    trt_collectives.disable()
    for _ in range(2):
        assert compiled(torch.tensor([rank() + 1.0])).tolist() == [4.0, 2.0]
        plugin.rebuild_context(compiled)


def test_a_second_thread_is_refused(plugin):
    compiled = plugin.compile(doubled(), [data(4)])
    inside, may_go_on = threading.Event(), threading.Event()
    x, current = data(4), torch.cuda.current_device() if HAS_GPU else None

    def first_thread():
        if HAS_GPU:
            torch.cuda.set_device(current)
        return compiled(x)

    with (
        engines_of(compiled)[0].register_forward_pre_hook(lambda *_: inside.set() or (may_go_on.wait(60) and None)),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(first_thread)
        assert inside.wait(60)
        with pytest.raises(CollectiveError, match="another thread"):
            compiled(x)
        may_go_on.set()
        assert_same(running.result(), doubled()(x))
    plugin.compare(compiled, doubled(), x)


@needs_fake_gpu
def test_the_wrong_current_device(plugin):
    compiled = plugin.compile(doubled(), [data(4)])
    fake_gpu.load().cudaSetDevice(1)
    with pytest.raises(CollectiveError, match="the current device is 1, but this process connected on device 0"):
        compiled(data(4))
    fake_gpu.load().cudaSetDevice(0)
    plugin.compare(compiled, doubled(), data(4))


@needs_fake_gpu
@pytest.mark.parametrize("strategy", ["overlap", "copy_engine"])
def test_no_injected_error_yields_unwritten_outputs(plugin, strategy, capfd):
    def forward(x, *shards):
        scattered = reduce_scatter(x)
        return models.weight_sharded().function(x, *shards), scattered

    model, x = Program(forward, *models.weight_sharded(layers=2).weights), data(32, 48)
    functions = [
        "cudaGetDevice",
        "cudaStreamGetCaptureInfo",
        "cudaMemcpyAsync",
        "cudaEventRecord",
        "cudaStreamWaitEvent",
    ]
    functions += [
        "ncclAllGather",
        *(["ncclReduceScatter"] if strategy == "overlap" else ["ncclAlltoAll", "cudaLaunchKernel"]),
    ]
    with fake_gpu.settings(nccl_version=23102):
        compiled = plugin.compile(model, [x], **STRATEGIES[strategy])
        for function in functions:
            before = fake_gpu.get(function)
            plugin.compare(compiled, model, x, orders=1)
            calls = fake_gpu.get(function) - before
            assert calls > 0, function
            for skip in range(calls):
                with fake_gpu.failing(function, skip), pytest.raises(CollectiveError, match=f"{function} failed"):
                    compiled(x)
                assert f"{function} failed" in capfd.readouterr().err
                # Work that both ranks did launch must end before either aborts it.
                fake_gpu.load().cudaDeviceSynchronize()
                dist.barrier()
                trt_collectives.disconnect()
                trt_collectives.connect(compiled)


@needs_fake_gpu
def test_a_communicator_stays_broken_until_it_is_made_again(plugin):
    compiled = plugin.compile(doubled(), [data(4)])
    with fake_gpu.failing("ncclAllReduce"), pytest.raises(CollectiveError, match="ncclAllReduce failed"):
        compiled(data(4))
    with pytest.raises(CollectiveError, match="disconnect and connect again"):
        compiled(data(4))


@needs_fake_gpu
def test_calls_in_progress_are_awaited(plugin):
    with fake_gpu.settings(in_progress_polls=3):
        plugin.check(models.weight_sharded(), data(32, 48), **STRATEGIES["overlap"])


@needs_fake_gpu
def test_a_failure_to_connect_on_one_rank_reaches_the_other(plugin):
    compiled = plugin.compile(models.weight_sharded(), [data(32, 48)], connect=False, **STRATEGIES["overlap"])
    for function in ("ncclGetUniqueId", "cudaMalloc"):
        fault = fake_gpu.failing(function) if rank() == 0 else contextlib.nullcontext()
        with fault, pytest.raises(CollectiveError, match=f"{function} failed"):
            trt_collectives.connect(compiled)
    trt_collectives.connect(compiled)
    plugin.compare(compiled, models.weight_sharded(), data(32, 48))


def test_disconnect_refuses_while_a_graph_is_alive(plugin):
    compiled = plugin.compile(doubled(), [data(4)])
    with plugin.captured(compiled, data(4)) as replay:
        with pytest.raises(CollectiveError, match="still hold collectives"):
            trt_collectives.disconnect()
        assert_same(replay(data(4, seed=1)), doubled()(data(4, seed=1)))


@pytest.mark.slow
@needs_fake_gpu
def test_nothing_leaks():
    lowered = trt_collectives.lower(trt_collectives.export(doubled(), (data(4),)), symmetric=True)
    x, counts = data(4), []
    # A causal LM of an earlier test holds a CUDA graph for as long as it lives.
    collect()
    for round_ in range(100):
        trt_collectives.connect(lowered)
        for _ in range(10_000 if round_ == 1 else 1):
            lowered(x)
        trt_collectives.disconnect()
        counts.append((fake_gpu.get("live_objects"), len(lowered._forward_hooks)))
        if round_ in (1, 99):
            dist.barrier()
            counts[-1] += (default_store().num_keys(),)
            dist.barrier()
    assert counts[0] == counts[98] == (0, 1) and counts[1] == counts[99]


def test_a_copy_of_a_module_gets_buffers_of_its_own():
    model, x = models.weight_sharded(), data(32, 48)
    lowered = trt_collectives.lower(trt_collectives.export(model, (x,)), **STRATEGIES["overlap"])
    trt_collectives.connect(lowered)
    copied = copy.deepcopy(lowered)
    with pytest.raises(CollectiveError, match="is not reserved; pass the module to"):
        copied(x)
    trt_collectives.connect(copied)
    assert_same(copied(x), model(x))


@pytest.mark.quick
def test_compile_verifies_before_it_builds(plugin):
    with pytest.raises(ScheduleMismatch, match="reduction: sum against max"):
        plugin.compile(Program(lambda x: all_reduce(x, "max" if rank() else "sum")), [data(4)])
    with pytest.raises(ScheduleMismatch, match="differ in emitter: rank 0 has plugin, rank 1 has native"):
        Compiler(backend="native" if rank() else "plugin").compile(doubled(), [data(4)])
    with pytest.raises(ScheduleMismatch, match="differ in the option symmetric"):
        plugin.compile(doubled(), [data(4)], symmetric=bool(rank()))


def test_an_op_that_one_rank_keeps_out_stays_out_on_both(plugin):
    settings = {"torch_executed_ops": {torch.ops.trt_collectives.all_reduce.default} if rank() else set()}
    plugin.check(doubled(), data(4), engines=2, in_pytorch=1, settings=settings)


def test_verify_compares_the_placement_and_strategy_of_compiled_modules(plugin):
    for options, settings, difference in (
        ({"symmetric": bool(rank())}, {}, "strategy: direct against symmetric"),
        (
            {},
            {"torch_executed_ops": {"torch.ops.trt_collectives.all_reduce.default"} if rank() else set()},
            "placement",
        ),
    ):
        outside = len(settings.get("torch_executed_ops", ()))
        local = {"verify": False, "connect": False, "engines": None, "in_pytorch": outside}
        compiled = plugin.compile(doubled(), [data(4)], settings=settings, **local, **options)
        with pytest.raises(ScheduleMismatch, match=difference):
            trt_collectives.verify(compiled)


def test_refit_lowers_alone_and_as_the_group_agreed(plugin):
    def forward(x, weight):
        a, b, c, d = (all_reduce(x @ weight * scale) for scale in (1, 2, 3, 4))
        return a + b, (c + d if rank() == 0 else c - d)

    model, x = Program(forward, data(4, 4)), data(2, 4)
    compiled = plugin.compile(model, [x], settings={"immutable_weights": False}, bucket_bytes=0)
    # Only rank 0 gets new weights.
    if rank() == 0:
        import torch_tensorrt

        model = Program(forward, data(4, 4, seed=1))
        compiled = torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(model, (x,)))
    assert len(engines_of(compiled)) == 1 and len(trt_collectives.explain(compiled).collectives) == 3
    trt_collectives.connect(compiled)
    plugin.compare(compiled, model, x, orders=1)


@pytest.mark.ranks(4)
def test_one_set_of_engines_serves_every_replica(plugin):
    """Ranks 2 and 3 compile as if they were ranks 0 and 1, as if they had loaded those ranks' files."""
    from trt_collectives.ops import library
    from trt_collectives.ops.groups import Group
    from trt_collectives.ops.kinds import ALL_GATHER, Collective

    def forward(x):
        op, arguments = library.pack(Collective(ALL_GATHER, Group((0, 1), rank() % 2)), [x * 2])
        return op(*arguments)[0]

    replica = [group_of(0, 1), group_of(2, 3)][rank() // 2]
    compiled = plugin.compile(Program(forward), [data(1)], verify=False, connect=False)
    trt_collectives.connect(compiled, groups={(0, 1): replica})
    trt_collectives.verify(compiled)
    assert compiled(torch.tensor([float(rank())])).tolist() == ([0, 2] if rank() < 2 else [4, 6])


def test_plugin_fields_of_format_1_still_run(plugin):
    if HAS_GPU:
        pytest.skip("stored fields reach a plugin without an engine only through the test driver")
    import plugin_driver

    from tests.support.collective_layers import buffers
    from tests.support.fixtures import stored_fields

    x, token = torch.full((2, 3), rank() + 1.0), torch.empty(1)
    expected = {
        "all_reduce": [[3.0] * 3] * 2,
        "all_gather": [[2.0] * 3] * 2 + [[1.0] * 3] * 2,
        "reduce_scatter": [[1.5] * 3],
        "all_to_all": [[[1.0] * 3, [2.0] * 3, [2.0] * 3], [[1.0] * 3]][rank()],
        "broadcast": [[2.0] * 3] * 2,
    }
    trt_collectives.connect(group_of(1, 0), dist.group.WORLD)
    reservation = cpp.new_reservation()
    cpp.allocate_slot(reservation, 0, 1024, None)
    cpp.begin_call(reservation)
    for kind, phase, fields in stored_fields(rank()):
        result = torch.empty_like(torch.tensor(expected[kind]))
        outputs = [token] if phase == "start" else [result, token]
        assert plugin_driver.Context(fields).enqueue(buffers([x, token]), buffers(outputs), 0) == 0
        fake_gpu.synchronize()
        assert phase == "start" or result.tolist() == expected[kind]
    assert cpp.end_call() is None and size() == 2
