"""The fused all-reduce through the real plugin, and the kernel's own source."""

import contextlib
import copy
import logging
import os

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import epilogues, fake_gpu
from tests.support.compiler import HAS_GPU, Compiler, delayed, device, engines_of, needs_fake_gpu, profile
from tests.support.dtensor_plans import shard
from tests.support.epilogues import WIDTH, assert_rounds_like
from tests.support.models import Logits
from tests.support.programs import Program, all_reduce, assert_same, data, grid, lower_export, rank, size
from tests.support.routes import launching, require_symmetric_memory, taking
from trt_collectives.cli.demo import small_llama

FUSED = {"fused_all_reduce": True, "fused_all_reduce_rule": "fixed", "bucket_bytes": 0}
SEEDS = int(os.environ.get("TRT_COLLECTIVES_TEST_SEEDS", 0))


@pytest.fixture
def fused():
    with contextlib.nullcontext() if HAS_GPU else fake_gpu.settings(kernel_jitter=1):
        yield Compiler(backend="plugin", **FUSED)


def epilogues_of(compiled):
    return [collective.epilogue for collective in trt_collectives.explain(compiled).collectives]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", epilogues.FLOAT_DTYPES, ids=str)
def test_each_block_rounds_where_eager_rounds(fused, dtype):
    model, inputs = epilogues.every_block(dtype)
    compiled = fused.compile(model, inputs)
    assert epilogues_of(compiled) == [name for _, name in epilogues.BLOCKS.values()]
    with taking(one_shot=len(epilogues.BLOCKS)):
        assert_rounds_like(compiled(*inputs), model(*inputs))


@pytest.mark.ranks(2)
def test_the_native_emitter_builds_the_epilogue_from_layers():
    compiler = Compiler(backend="native", **FUSED)
    model, inputs = epilogues.every_block(torch.float16)
    assert_rounds_like(compiler.compile(model, inputs)(*inputs), model(*inputs))
    compiled = compiler.compile(epilogues.stack(), [profile((2, 1, WIDTH), (2, 3, WIDTH), (2, 9, WIDTH))])
    assert epilogues_of(compiled) == ["residual+rms_norm"] * 2
    compiler.compare(compiled, epilogues.stack(), data(2, 7, WIDTH))


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_llama_takes_each_route_by_its_length(fused):
    whole = Logits(small_llama(size(), layers=2))
    sharded = copy.deepcopy(whole)
    shard(sharded.model, device())
    lengths = profile((1, 1), (1, 4), (1, 12), dtype=torch.int64)
    compiled = fused.compile(sharded, [lengths], fused_all_reduce_max_bytes=9 * 4 * whole.model.config.hidden_size)
    assert epilogues_of(compiled) == ["residual+rms_norm"] * 4
    for length, route in ((1, "one_shot"), (9, "two_shot"), (10, "nccl"), (6, "one_shot"), (7, "two_shot")):
        with taking(**{route: 4}):
            fused.compare(compiled, whole, torch.arange(length)[None] * 7, orders=1)


@pytest.mark.ranks(3, 4)
def test_all_ranks_get_the_same_bits_between_graph_replays(fused):
    model = epilogues.stack(layers=3, width=21, dtype=torch.bfloat16)

    def batch(seed):
        return data(5, 21, of_rank=0, seed=seed).bfloat16()

    compiled = fused.compile(model, [batch(0)])
    with fused.captured(compiled, batch(0)) as replay, delayed("main"):
        for seed in (1, 2, 3):
            with taking(one_shot=3):
                result = compiled(batch(seed))
            everyone = [None] * size()
            dist.all_gather_object(everyone, result.cpu())
            assert all(torch.equal(other, result.cpu()) for other in everyone)
            # Eager's sum rounds after each rank.
            torch.testing.assert_close(result, model(batch(seed)), rtol=0.03, atol=0.03)
            assert torch.equal(replay(batch(seed)), result) and torch.equal(replay(batch(seed)), result)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", range(SEEDS or 1))
@pytest.mark.quick
def test_random_epilogues_that_differ_between_ranks(fused, seed):
    model, inputs = epilogues.random_epilogues(1000 * size() + seed)
    compiled = fused.compile(model, inputs, merge_reductions=False)
    with taking(one_shot=4):
        fused.compare(compiled, model, *inputs, orders=1)


@pytest.mark.ranks(4)
def test_two_groups_beside_other_strategies(fused):
    require_symmetric_memory()
    row, column = grid()

    def forward(x):
        hidden = all_reduce(all_reduce(x, group=row) + x, "max")
        return epilogues.llama(all_reduce(hidden, group=column) + x, x[0]), all_reduce(hidden.repeat(9, 1)) + x[1]

    options = {"symmetric": True, "fused_all_reduce_max_bytes": 1024}
    compiled = fused.compile(Program(forward), [data(4, WIDTH)], **options)
    assert all(epilogues_of(compiled)[2:])
    assert trt_collectives.explain(compiled).collectives[-1].strategy == "symmetric"
    with taking(one_shot=2 * 3, window=3, nccl=3):
        fused.compare(compiled, forward, data(4, WIDTH), orders=3)


@needs_fake_gpu
@pytest.mark.ranks(2)
@pytest.mark.quick
def test_a_call_is_one_launch_for_each_sum_no_copy_and_one_event(fused):
    compiled = fused.compile(epilogues.stack(layers=3), [data(2, WIDTH)])
    expected = {"cudaLaunchKernel": 3, "cudaMemcpyAsync": 0, "ncclAllReduce": 0, "cudaEventRecord": 1}
    before = {function: fake_gpu.get(function) for function in expected}
    fused.compare(compiled, epilogues.stack(layers=3), data(2, WIDTH), orders=1)
    assert {function: fake_gpu.get(function) - before[function] for function in expected} == expected
    kinds = {step.kind for step in engines_of(compiled)[0].executor.steps}
    assert not kinds & {"REDUCE", "UNARY", "ELEMENTWISE", "NORMALIZATION"}


@needs_fake_gpu
@pytest.mark.ranks(3)
def test_all_ranks_fall_back_together_to_nccl_and_the_same_epilogue(fused, caplog):
    model, x = epilogues.stack(), data(3, WIDTH)
    compiled = fused.compile(model, [x])
    faults = [
        fake_gpu.settings(no_windows=rank() == 1),
        fake_gpu.settings(no_windows=1, nccl_version=22809),
        fake_gpu.settings(ranks_per_host=1),
        fake_gpu.failing("ncclMemAlloc", skip=0 if rank() == 2 else -1),
    ]
    for fault in faults:
        trt_collectives.disconnect()
        caplog.clear()
        with fault, caplog.at_level(logging.WARNING):
            trt_collectives.connect(compiled)
        assert caplog.text.count("falls back to plain NCCL") == 1
        with taking(nccl=2):
            fused.compare(compiled, model, x, orders=1)


@pytest.mark.ranks(2)
def test_the_eager_body_uses_the_kernel():
    model, inputs = epilogues.every_block(torch.bfloat16)
    lowered = lower_export(model, *inputs, **FUSED)
    trt_collectives.enable(**FUSED)
    trt_collectives.connect(lowered)
    # Strides other than the example's.
    inputs = [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs]
    with taking(one_shot=len(epilogues.BLOCKS)):
        assert_rounds_like(lowered(*inputs), model(*inputs))


@pytest.mark.ranks(2)
def test_torch_compile_gets_the_epilogue_but_not_the_kernel(fused):
    """One rank may compile alone there, so peers cannot agree on the kernel."""
    model, x = epilogues.stack(), data(3, WIDTH)
    trt_collectives.enable(**fused.options)
    compiled = torch.compile(model, backend="tensorrt", dynamic=False)
    try:
        compiled(x)
        with taking(nccl=2), launching("epilogue_kernel", 2):
            assert_same(compiled(x), model(x))
    finally:
        torch.compiler.reset()


@pytest.mark.ranks(2)
def test_ranks_must_agree_on_the_option_and_keep_torch_executed_ops_out(fused):
    model, x = epilogues.stack(layers=1), data(3, WIDTH)
    with pytest.raises(trt_collectives.ScheduleMismatch, match="differ in the option fused_all_reduce"):
        fused.compile(model, [x], fused_all_reduce=bool(rank()))
    compiled = fused.check(model, x, engines=2, settings={"torch_executed_ops": {"torch.ops.aten.mean.dim"}})
    [collective] = trt_collectives.explain(compiled).collectives
    assert collective.epilogue == "residual" and "keep the rms_norm that follows out" in collective.epilogue_reason
