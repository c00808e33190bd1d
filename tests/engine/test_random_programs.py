"""Seeded random programs, compiled and compared with eager PyTorch."""

import itertools
import os
import zlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import trt_collectives
from tests.support.branching_programs import UNCERTAIN_COPIES, aliasing_program, branching_program
from tests.support.compiler import HAS_GPU, Compiler, engines_of, profile
from tests.support.programs import assert_same, clones, data, lower_export, size, slow_but_for
from tests.support.random_models import HAZARDS, RandomModel, random_batch
from tests.support.random_programs import random_program
from tests.support.reshaping_programs import reshaping_input, reshaping_program
from tests.support.stateful_programs import StatefulModel, random_inputs

SEEDS = int(os.environ.get("TRT_COLLECTIVES_TEST_SEEDS", 0))


@pytest.fixture
def own_seed(request):
    """Another program for each number of ranks, emitter and fast path, at no further cost."""
    return zlib.crc32(f"{request.node.name} on {size()}".encode())


@pytest.mark.parametrize("seed", range(SEEDS or 3))
def test_writes_aliases_and_ranks_that_compute_differently(compiler, seed, own_seed):
    is_plugin = compiler.emitter == "plugin"
    model, inputs = random_program(own_seed, in_place=seed % 3 > 0, diverge=seed % 3 != 1, with_messages=is_plugin)
    compiler.check(model, *inputs)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_native_engines_with_messages_between_them(seed, own_seed):
    import torch_tensorrt

    native = Compiler(backend="native")
    model, inputs = random_program(own_seed, in_place=True, diverge=True, steps=20)
    trt_collectives.enable(**native.options)
    compiled = torch_tensorrt.compile(model, ir="dynamo", inputs=clones(inputs), disable_tf32=True)
    # A longer run has some programs that draw no message.
    assert SEEDS or any(each.placement != "native" for each in trt_collectives.explain(compiled).collectives)
    native.compare(compiled, model, *inputs)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_changing_shapes_and_dtypes_with_a_dynamic_size(compiler, seed, own_seed):
    # Every other program takes rows for each rank, which it may scatter.
    unit = size() if own_seed % 2 else 1
    model, inputs = reshaping_program(own_seed, unit), [reshaping_input(rows * unit) for rows in (1, 3, 5)]
    compiled = compiler.compile(model, [profile(*(x.shape for x in inputs))])
    for x in inputs:
        compiler.compare(compiled, model, x, orders=1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", range(SEEDS or 3))
def test_models_in_the_forms_that_users_bring(plugin, seed):
    import torch_tensorrt

    model, eager = (RandomModel(seed + 100 * size()) for _ in range(2))
    trt_collectives.enable(**plugin.options)
    wrapped = DistributedDataParallel(model, broadcast_buffers=False) if seed % 2 else model
    compiled = torch_tensorrt.compile(wrapped, ir="dynamo", inputs=[random_batch(0)], disable_tf32=True)
    for call in range(2):
        ours, theirs = random_batch(call), random_batch(call)
        assert_same(compiled(ours), eager(theirs))
        assert_same([ours, model.whole, model.total], [theirs, eager.whole, eager.total])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(SEEDS or len(HAZARDS)))
def test_what_a_graph_cannot_hold_is_refused_wherever_it_stands(seed):
    with pytest.raises(trt_collectives.CaptureError):
        trt_collectives.export(RandomModel(seed, HAZARDS[seed % len(HAZARDS)]), (random_batch(0),))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(SEEDS or 4))
@pytest.mark.stock_export
def test_a_call_is_refused_exactly_if_it_would_branch_another_way(plugin, seed):
    model, way_for = branching_program(seed)
    lowered = lower_export(model, data(6, 2), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    compiled = plugin.compile(model, [profile((1, 2), (6, 2), (12, 2))], engines=None)
    for rows in range(1, 13):
        if way_for(rows) == way_for(6):
            plugin.compare(compiled, model, data(rows, 2), orders=1)
            assert_same(lowered(data(rows, 2)), model(data(rows, 2)))
            continue
        for module in (compiled, lowered):
            with pytest.raises(trt_collectives.CollectiveError, match="only that branch of"):
                module(data(rows, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", slow_but_for(0, range(SEEDS or len(UNCERTAIN_COPIES))))
def test_a_call_is_refused_exactly_if_a_write_would_reach_what_was_traced_as_a_copy(plugin, seed):
    model, is_reached = aliasing_program(seed)
    compiled = plugin.compile(model, [profile((1, 2, 1), (3, 2, 4), (5, 2, 5))], engines=None)
    for x in (data(rows, 2, columns) for rows, columns in itertools.product((1, 2, 3), repeat=2)):
        if is_reached(x):
            with pytest.raises(trt_collectives.CollectiveError, match=r"at \S*branching_programs.py:\d+ was traced as"):
                compiled(x)
        else:
            plugin.compare(compiled, model, x, orders=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", range(SEEDS or 7))
@pytest.mark.parametrize("how", ["compile", "lower", "torch.compile"])
def test_models_with_state(plugin, how, seed, own_seed):
    model, eager, settings = StatefulModel(own_seed), StatefulModel(own_seed), {"min_block_size": 1}
    if how == "compile":
        compiled = plugin.compile(model, list(random_inputs(0)), engines=None, settings=settings)
    elif how == "lower":
        compiled = trt_collectives.lower(trt_collectives.export(model, random_inputs(0)))
    else:
        trt_collectives.enable(**plugin.options)
        torch.compiler.reset()
        compiled = torch.compile(model, backend="tensorrt", options=settings | {"pass_through_build_failures": True})
    ours, theirs = [], []
    for call in range(3):
        for engine in [] if HAS_GPU else engines_of(compiled):
            engine.executor.shuffle(call)
        inputs, expected_inputs = random_inputs(call), random_inputs(call)
        actual, expected = compiled(*inputs), eager(*expected_inputs)
        assert_same([actual, inputs, model.state()], [expected, expected_inputs, eager.state()])
        # Neither a later call nor a write to an input may change what was returned as a copy.
        for written in (*inputs, *expected_inputs):
            written.zero_()
        ours.append([actual["values"], actual["whole"]]), theirs.append([expected["values"], expected["whole"]])
        if call == 1:
            ours.append(model.reset(call)), theirs.append(eager.reset(call))
        assert_same(ours, theirs)
