"""Engines under Torch-TensorRT's runtimes: none is refused unnoticed, and none replays a graph of another call."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.engine.test_guard import WAYS_BACK
from tests.support import fake_gpu
from tests.support.compiler import Compiler, engines_of, needs_fake_gpu
from tests.support.engine_graphs import engine_graphs
from tests.support.programs import Program, all_reduce, assert_same, data
from trt_collectives import CollectiveError
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)
either_emitter = pytest.mark.parametrize("emitter", ["plugin", "native"])
SMALL_BLOCKS = {"min_block_size": 1}


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 8, 4))
        self.register_buffer("at", torch.zeros(1, dtype=torch.int64))

    def forward(self, new):
        keys = trt_collectives.write_cache(self.keys, new, self.at)
        self.at += 1
        return keys.sum(2)


def refusing(nth=0):
    """TensorRT refuses that run, counted from 0, and no other."""
    from tests.support.trt_runtime import ExecutionContext

    runs, stock = iter(range(100)), ExecutionContext.execute_async_v3
    return mock.patch.object(ExecutionContext, "execute_async_v3", lambda *args: next(runs) != nth and stock(*args))


@either_emitter
def test_a_float_that_the_host_reads_has_eagers_effect(emitter):
    def forward(x):
        number = x.sum().item()
        return all_reduce(x) * number, all_reduce(x.half() * (number / 3)), all_reduce(x.sum() + number)

    compiler = Compiler(backend=emitter)
    compiled = compiler.compile(Program(forward), [data(4)], engines=None)
    for x in (torch.ones(4), data(4, seed=1)):
        compiler.compare(compiled, forward, x, orders=1)


@either_emitter
def test_a_shape_outside_the_active_profile_is_refused(emitter):
    import torch_tensorrt

    names, model = ("min_shape", "opt_shape", "max_shape"), Program(lambda x: all_reduce(x * 2))
    profiles = [dict(zip(names, [(rows, 3) for rows in each], strict=True)) for each in ((2, 2, 3), (4, 6, 8))]
    compiled = Compiler(backend=emitter).compile(model, [torch_tensorrt.Input(profiles=profiles)])
    assert_same(compiled(data(2, 3)), model(data(2, 3)))
    # The C++ runtime has its own words for it.
    with pytest.raises(RuntimeError, match=r"TensorRT refused|input shape|cannot be inferred"):
        compiled(data(6, 3))
    with torch_tensorrt.runtime.optimization_profile(compiled, 1):
        assert_same(compiled(data(6, 3)), model(data(6, 3)))


@needs_fake_gpu
@either_emitter
def test_each_engine_of_a_split_graph_is_checked(emitter):
    model = Program(lambda x: all_reduce((x * 2).sin() + 1).sin() * 3)
    settings = {"torch_executed_ops": {torch.ops.aten.sin.default}}
    compiled = Compiler(backend=emitter).check(model, data(4), engines=3, settings=settings)
    trt_collectives.disable()
    for nth in range(3):
        with refusing(nth), pytest.raises(CollectiveError, match="TensorRT refused to run an engine"):
            compiled(data(4))
        assert_same(compiled(data(4)), model(data(4)))


@needs_fake_gpu
@pytest.mark.parametrize("way", ["compile", *WAYS_BACK])
@pytest.mark.stock_export
def test_a_module_with_only_state_is_checked_and_keeps_it(plugin, way, tmp_path):
    eager, new = Decoder(), data(1, 2, 1, 4)
    module = plugin.compile(Decoder(), [new], settings=SMALL_BLOCKS)
    module = module if way == "compile" else WAYS_BACK[way](module, tmp_path, new)()
    for _ in range(2):
        with refusing(), pytest.raises(CollectiveError, match="TensorRT refused to run an engine"):
            module.forward(new)
        assert_same(module(new), eager(new))


def test_an_engines_own_graph_follows_the_cache_that_is_passed(plugin):
    def forward(cache, new):
        cache[:, :, 2:3] = all_reduce(new)
        return cache.sum(2)

    def make_caches():
        return [data(1, 2, 8, 4), data(1, 2, 8, 4, seed=1), data(1, 2, 4, 8).mT]

    ours, theirs = make_caches(), make_caches()
    compiled = plugin.compile(Program(forward), [data(1, 2, 8, 4), data(1, 2, 1, 4)])
    assert trt_collectives.explain(compiled).state[0].is_aliased
    with engine_graphs(compiled):
        for call, index in enumerate([0, 0, 0, 1, 0, 1, 1, 1, 2, 2, 2, 0]):
            new = data(1, 2, 1, 4, seed=call)
            assert_same(compiled(ours[index], new), forward(theirs[index], new))
            assert_same(ours, theirs)


def test_a_copy_that_shares_an_engines_graph_writes_to_its_own_cache(plugin):
    compiled = plugin.compile(Decoder(), [data(1, 2, 1, 4)], settings=SMALL_BLOCKS)
    ours, theirs = [compiled, copy.deepcopy(compiled)], [Decoder(), Decoder()]
    with engine_graphs(*ours):
        for call, index in enumerate([0, 0, 0, 1, 1, 0, 1]):
            new = data(1, 2, 1, 4, seed=call)
            assert_same(ours[index](new), theirs[index](new))


@contextlib.contextmanager
def refusing_only_in_the_log():
    """As under the C++ runtime, where the call runs to its end."""
    stop = cpp.stop_listening_to_engine_log
    with (
        mock.patch.object(upstream, "wrap_contexts", lambda *_: False),
        mock.patch.object(upstream, "log_errors_in_cpp"),
        mock.patch.object(
            cpp,
            "stop_listening_to_engine_log",
            lambda: stop() or "TensorRT refused to run an engine",
        ),
    ):
        yield


@needs_fake_gpu
@pytest.mark.parametrize("how", ["returned", "logged"])
def test_a_refused_capture_is_not_replayed_and_a_good_one_is(plugin, how):
    model = Program(lambda x: all_reduce(x * 2))
    compiled = plugin.compile(model, [data(4)])
    with engine_graphs(compiled):
        compiled(data(4))
        refusal = refusing() if how == "returned" else refusing_only_in_the_log()
        with refusal, pytest.raises(CollectiveError, match="TensorRT refused to run an engine"):
            compiled(data(4))
        before = fake_gpu.get("ncclAllReduce")
        for seed in range(5):
            assert_same(compiled(data(4, seed=seed)), model(data(4, seed=seed)))
        # A first run and a capture.
        assert fake_gpu.get("ncclAllReduce") - before == 2 and engines_of(compiled)[0].engine.cudagraph
