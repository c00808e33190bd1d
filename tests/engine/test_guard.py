"""The guard around each call: on every way into a module, after refusals, and under Torch-TensorRT's own habits."""

import copy
import io
from gc import collect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu, models
from tests.support.compiler import STRATEGIES, Compiler, needs_fake_gpu, profile
from tests.support.programs import Program, all_gather, all_reduce, assert_same, data, group_of, rank
from trt_collectives import CollectiveError, ScheduleMismatch
from trt_collectives.compiler import modules
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)
either_emitter = pytest.mark.parametrize("emitter", ["plugin", "native"])
ROWS = ((1, 3), (4, 3), (8, 3))


def doubled(group=None):
    return Program(lambda x: all_reduce(x * 2, group=group) + 1)


def saved(compiled, folder, example):
    import torch_tensorrt

    torch_tensorrt.save(compiled, path := str(folder / "model.pt2"), arg_inputs=[example], retrace=False)
    return lambda: torch_tensorrt.load(path).module()


def pickled(compiled):
    torch.save(compiled, file := io.BytesIO())
    return lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS_BACK = {
    "load": saved,
    "torch.load": lambda compiled, *_: pickled(compiled),
    "deepcopy": lambda compiled, *_: lambda: copy.deepcopy(compiled),
}


@pytest.mark.parametrize("way", WAYS_BACK)
@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "plugin", "symmetric": True}], ids=str)
@pytest.mark.stock_export
def test_a_module_that_comes_back_connects_at_its_first_call(way, options, tmp_path):
    compiler, x = Compiler(**options), data(4)
    come_back = WAYS_BACK[way](compiler.compile(doubled(), [x]), tmp_path, x)
    trt_collectives.disconnect()
    assert_same(come_back()(x), doubled()(x))
    assert_same(come_back().forward(x), doubled()(x))


@needs_fake_gpu
@pytest.mark.parametrize("way", ["compile", *WAYS_BACK])
@pytest.mark.stock_export
def test_a_failure_is_an_exception_through_forward_too(plugin, way, tmp_path):
    module = plugin.compile(doubled(), [data(4)])
    module = module if way == "compile" else WAYS_BACK[way](module, tmp_path, data(4))()
    with fake_gpu.failing("ncclAllReduce"), pytest.raises(CollectiveError, match="ncclAllReduce failed"):
        module.forward(data(4))


def test_one_rank_may_copy_a_connected_module_alone(plugin):
    compiled = plugin.compile(doubled(), [data(4)], timeout=20)
    plugin.compare(copy.deepcopy(compiled) if rank() else compiled, doubled(), data(4), orders=1)


@pytest.mark.stock_export
def test_the_first_call_verifies(plugin, tmp_path):
    both = [plugin.compile(doubled(), [data(4)]) for _ in range(2)]
    load = saved(both[rank()], tmp_path, data(4))
    trt_collectives.disconnect()
    with pytest.raises(ScheduleMismatch, match="compilation"):
        load()(data(4))


@needs_fake_gpu
@pytest.mark.quick
def test_an_engine_that_tensorrt_refuses_to_run(plugin):
    from tests.support.trt_runtime import ExecutionContext

    compiled = plugin.compile(doubled(), [data(4)])
    with (
        mock.patch.object(ExecutionContext, "execute_async_v3", lambda *_: False),
        pytest.raises(CollectiveError, match="TensorRT refused to run an engine"),
    ):
        compiled(data(4))
    plugin.compare(compiled, doubled(), data(4), orders=1)


@either_emitter
@pytest.mark.quick
def test_after_all_ranks_refuse_a_call_the_next_one_works(emitter):
    compiled = Compiler(backend=emitter).compile(doubled(), [profile(*ROWS)])
    for _ in range(2):
        # For different reasons, and one of them before the graph begins.
        with pytest.raises((CollectiveError, TypeError)):
            compiled(data(9, 3)) if rank() else compiled()
    assert_same(compiled(data(2, 3)), doubled()(data(2, 3)))
    with mock.patch("trt_collectives.distributed.refusals.Refusals.settle") as settle:
        assert_same(compiled(data(2, 3)), doubled()(data(2, 3)))
    assert not settle.called


@either_emitter
def test_a_rank_that_refused_alone_runs_nothing_more(emitter):
    compiler = Compiler(backend=emitter)
    compiled, other = (compiler.compile(doubled(), [profile(*ROWS)]) for _ in range(2))
    trt_collectives.connect(compiled, timeout=1)
    if rank() == 0:
        with pytest.raises(CollectiveError, match="beyond the shapes"):
            compiled(data(9, 3))
        for module in (other, compiled):
            with pytest.raises(CollectiveError, match=r"out of step: .* rank 1 did not within 1 s"):
                module(data(2, 3))
    dist.barrier()
    if rank() == 1:
        with pytest.raises(CollectiveError, match="beyond the shapes"):
            compiled(data(9, 3))
        with pytest.raises(CollectiveError, match="rank 0 had stopped waiting"):
            compiled(data(2, 3))
    trt_collectives.disconnect()
    trt_collectives.connect(compiled)
    compiler.compare(compiled, doubled(), data(2, 3), orders=1)


def test_ranks_that_refused_different_calls_both_raise(plugin):
    """On a GPU a call returns once it is launched, so a rank can run ahead of the one that its peer refused."""
    one, two = (plugin.compile(Program(f), [data(4)]) for f in (all_reduce, lambda x: all_gather(all_reduce(x))))
    with pytest.raises(CollectiveError, match="the module needs"):
        (two if rank() else one)(data(5))
    with pytest.raises(CollectiveError, match=f"rank {1 - rank()} refused another one"):
        one(data(4))


@pytest.mark.stock_export
def test_a_refusal_by_a_hook_counts(plugin, tmp_path):
    loaded = saved(plugin.compile(doubled(), [data(4)], timeout=20), tmp_path, data(4))()
    with pytest.raises((ValueError, RuntimeError), match=r"Expected input|tree spec"):
        loaded(data(5)) if rank() else loaded(data(4), data(4))
    assert_same(loaded(data(4)), doubled()(data(4)))


@pytest.mark.parametrize("refusing", [(0,), (0, 1)], ids=["one", "both"])
@pytest.mark.stock_export
def test_a_refusal_before_the_first_connection_counts(plugin, tmp_path, refusing):
    loaded = saved(plugin.compile(doubled(), [data(4)], timeout=20), tmp_path, data(4))()
    trt_collectives.disconnect()
    if rank() in refusing:
        with pytest.raises((ValueError, RuntimeError), match="Expected input"):
            loaded(data(5))
    if len(refusing) == 1:
        for _ in range(2):
            with pytest.raises(CollectiveError, match=r"out of step: .* rank 0 refused a call and rank 1 did not"):
                loaded(data(4))
        trt_collectives.disconnect()
        trt_collectives.connect(loaded)
    assert_same(loaded(data(4)), doubled()(data(4)))


@pytest.mark.stock_export
def test_a_recompile_that_fails_is_a_refused_call(plugin):
    trt_collectives.enable(**plugin.options)
    model = Program(lambda x: all_reduce(x.view(2, 2) * 2))
    compiled = torch.compile(model, backend="tensorrt", dynamic=False)
    try:
        for refusing in ((0, 1), (0,)):
            assert_same(compiled(data(4)), model(data(4)))
            if rank() in refusing:
                with pytest.raises(RuntimeError, match="invalid for input of size 5"):
                    compiled(data(5))
        trt_collectives.connect(dist.group.WORLD, timeout=1)
        if rank() == 0:
            with pytest.raises(CollectiveError, match="out of step"):
                compiled(data(4))
    finally:
        torch.compiler.reset()


@pytest.mark.ranks(4)
def test_torch_tensorrts_choice_of_a_group_is_honoured_or_refused(plugin):
    from torch_tensorrt.distributed import distributed_context, set_distributed_mode

    row, column = [group_of(0, 1), group_of(2, 3)][rank() // 2], [group_of(0, 2), group_of(1, 3)][rank() % 2]
    model, x = doubled(row), data(4)
    compiled = plugin.compile(model, [x])
    for group in (row, dist.group.WORLD):
        with distributed_context(group, compiled):
            assert_same(compiled(x), model(x))
    with distributed_context(column), pytest.raises(CollectiveError, match=r"distributed_context chose .*connect\("):
        compiled(x)
    assert_same(compiled(x), model(x))
    set_distributed_mode(column, compiled)
    with pytest.raises(CollectiveError, match="set_distributed_mode chose the group"):
        compiled(x)
    set_distributed_mode(row, compiled)
    assert_same(compiled(x), model(x))


@either_emitter
@pytest.mark.stock_export
def test_a_rank_at_the_recompile_limit_stays_in_its_engines(emitter):
    compiler = Compiler(backend=emitter)
    trt_collectives.enable(**compiler.options | {"timeout": 60})
    model = Program(lambda x: all_reduce(x.sum(0) * 2))
    compiled = torch.compile(model, backend="tensorrt", dynamic=False)
    try:
        with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
            for rows in (2, 3 if rank() else 2):
                before = cpp.launches_in((0, 1))
                assert_same(compiled(data(rows, 3)), model(data(rows, 3)))
                assert cpp.launches_in((0, 1)) - before == (emitter == "plugin")
    finally:
        torch.compiler.reset()


@needs_fake_gpu
def test_a_compiled_module_that_is_dropped_gives_its_buffers_back(plugin):
    counts = []
    for _ in range(4):
        plugin.check(doubled(), data(4), symmetric=True)
        collect()
        counts.append(fake_gpu.get("live_objects"))
    assert counts[1] == counts[3], counts


@pytest.mark.slow
@needs_fake_gpu
def test_a_hundred_modules_come_and_go_with_no_growth():
    program = trt_collectives.export(models.weight_sharded(), (x := data(32, 48),))
    lowered = [trt_collectives.lower(program, **STRATEGIES[name]) for name in ("overlap", "symmetric")]
    expected, counts, kept = models.weight_sharded()(x), [], []
    for index in range(100):
        trt_collectives.connect(module := copy.deepcopy(lowered[index % 2]))
        assert_same(module(x), expected)
        # One rank lets go of each module later than the other.
        kept = [*kept[-2:], module] if rank() else []
        if index % 10 == 9:
            collect()
        if index % 10 == 1:
            counts.append(fake_gpu.get("live_objects"))
    assert max(counts[5:]) <= max(counts[1:5]), counts


def test_state_on_another_gpu_is_refused_until_it_has_moved():
    model = Program(lambda x, total: all_reduce(x) + total, data(4))
    lowered = trt_collectives.lower(trt_collectives.export(model, [data(4)]))
    trt_collectives.connect(lowered)
    with (
        mock.patch("trt_collectives.integrations.device.is_on_another_gpu", return_value=True),
        pytest.raises(CollectiveError, match="not this rank's GPU; pass a loaded program through"),
    ):
        lowered(data(4))
    assert_same(lowered(data(4)), model(data(4)))


def test_a_whole_module_is_captured_only_for_shapes_that_it_has_just_run(plugin):
    """Torch-TensorRT's own wrapper needs a GPU, so its ``forward`` is a mock."""
    wrapper, capturing = mock.Mock(), mock.Mock()
    compiled = plugin.compile(Program(lambda x: all_reduce(x)), [profile(*ROWS)])
    modules.capture_whole_module(mock.Mock(), wrapper, compiled)
    wrapper.compiled_module, counts = compiled, []
    for rows in (4, 4, 2, 4, 4):
        modules.capture_only_a_repeat(capturing, wrapper, data(rows, 3))
        counts.append(capturing.call_count)
    assert counts == [0, 1, 1, 1, 2]
