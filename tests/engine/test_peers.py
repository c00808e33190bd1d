"""Ranks that fail, lag or hold the wrong files while their peers compile or connect."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.programs import Program, all_reduce, data, group_of, rank
from tests.support.routes import taking
from trt_collectives import CollectiveError, ScheduleMismatch
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import Symbol

TRACE = Symbol("torch_tensorrt._compile:dynamo_trace")
MODEL = Program(lambda x: all_reduce(x * 2) + 1)


def broken(*_, **__):
    raise OSError("the disk is full")


@contextlib.contextmanager
def below_our_hooks(name, wrapper, *, on_rank):
    trt_collectives.disable()
    with name.wrapped(wrapper) if rank() == on_rank else contextlib.nullcontext():
        try:
            yield
        finally:
            trt_collectives.disable()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("step", "failing"),
    [
        (TRACE, 0),
        (patches.PRE_LOWER, 1),
        (patches.LOWER, 0),
        (patches.BUILD_MODULE, 1),
    ],
    ids=["capture", "before lowering", "lowering", "build"],
)
def test_all_ranks_raise_the_error_of_one(plugin, step, failing):
    expected = OSError if rank() == failing else CollectiveError
    with below_our_hooks(step, broken, on_rank=failing), pytest.raises(expected, match="the disk is full"):
        plugin.compile(MODEL, [data(4)])
    plugin.check(MODEL, data(4))


@pytest.mark.ranks(2)
def test_a_failure_after_the_build_reaches_the_peer(plugin):
    def then_broken(stock, *args, **kwargs):
        broken(stock(*args, **kwargs))

    with (
        below_our_hooks(Symbol("torch_tensorrt._compile:dynamo_compile"), then_broken, on_rank=0),
        pytest.raises(CollectiveError if rank() else OSError, match="the disk is full"),
    ):
        plugin.compile(MODEL, [data(4)])


@pytest.mark.ranks(2)
def test_a_model_that_one_rank_cannot_capture(plugin):
    if rank() == 1:
        with pytest.raises(trt_collectives.CaptureError):
            plugin.compile(Program(lambda x: dist.recv(x)), [data(4)])
    else:
        with pytest.raises(CollectiveError, match=r"rank 1 of group \[0, 1\] failed in compile: CaptureError: .*recv"):
            plugin.compile(MODEL, [data(4)])
    plugin.check(MODEL, data(4))


@pytest.mark.ranks(2)
def test_a_compile_that_one_rank_left_out(plugin):
    if rank() == 0:
        with pytest.raises(TimeoutError, match=r"rank 1 of group \[0, 1\] did not arrive at compile"):
            plugin.compile(MODEL, [data(4)], timeout=0.1)
    dist.barrier()
    plugin.check(MODEL, data(4))


@pytest.mark.ranks(2)
def test_a_build_that_outlasts_the_timeout(plugin):
    def slow(stock, *args, **kwargs):
        time.sleep(5)
        return stock(*args, **kwargs)

    # Loads what a first compile needs, which takes longer on some ranks.
    plugin.compile(MODEL, [data(4)])
    with below_our_hooks(patches.BUILD_MODULE, slow, on_rank=1):
        compiled = plugin.compile(MODEL, [data(4)], timeout=2)
    assert compiled(torch.ones(4)).tolist() == [5.0] * 4


@pytest.mark.ranks(2)
def test_connect_refuses_modules_of_different_compilations(plugin):
    modules = [plugin.compile(MODEL, [data(4)], connect=False) for _ in range(2)]
    with pytest.raises(ScheduleMismatch, match="give each rank its file from one and the same compile"):
        trt_collectives.connect(modules[rank()])
    with pytest.raises(ScheduleMismatch, match="one and the same compile"):
        trt_collectives.connect(modules[rank()], modules[1 - rank()])

    alone = plugin.compile(MODEL, [data(4)], verify=False, connect=False)
    trt_collectives.connect(module := alone if rank() else modules[0])
    plugin.compare(module, MODEL, data(4))


@pytest.mark.ranks(2)
def test_ranks_that_connect_without_verifying_still_mark_their_compilation(plugin):
    modules = [plugin.compile(MODEL, [data(4)], verify=False) for _ in range(2)]
    with pytest.raises(ScheduleMismatch, match="one and the same compile"):
        trt_collectives.connect(modules[rank()])
    trt_collectives.connect(modules[0])


@pytest.mark.ranks(2)
def test_without_verify_ranks_whose_graphs_differ_make_the_same_calls(plugin):
    def forward(x):
        first = all_reduce(x)
        return first, all_reduce(2 * x + (first if rank() == 0 else 0))

    plugin.check(Program(forward), data(4), verify=False)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_without_verify_a_fused_kernel_that_one_rank_chose_falls_back(plugin):
    options = {"fused_all_reduce": True, "fused_all_reduce_max_bytes": 1024 if rank() else 8}
    compiled = plugin.compile(MODEL, [data(4)], verify=False, **options)
    with taking(nccl=1):
        plugin.compare(compiled, MODEL, data(4), orders=1)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_without_verify_no_rank_casts_for_the_wire(plugin):
    """Rank 0 alone could put this into its engine, where uint8 may only be at the edges."""

    def model(seed):
        def forward(x, y, weight):
            total = all_reduce(x)
            return total.float() if rank() else total, y * weight

        return Program(forward, data(4, seed=seed))

    import torch_tensorrt

    inputs = [torch.arange(4, dtype=torch.uint8) + rank(), data(4)]
    local = {"verify": False, "engines": None, "in_pytorch": 1, "settings": {"immutable_weights": False}}
    compiled = plugin.check(model(0), *inputs, **local)
    refitted = torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(model(1), tuple(inputs)))
    plugin.compare(refitted, model(1), *inputs, orders=1)


@pytest.mark.ranks(3)
def test_ranks_connect_different_sets_of_modules(plugin):
    groups = [group_of(0, 1), group_of(0, 2)]
    own = [group for group, peer in zip(groups, (1, 2), strict=True) if rank() in (0, peer)]
    models = [Program(lambda x, group=group: all_reduce(x * 2, group=group)) for group in own]
    modules = [plugin.compile(model, [data(4)], connect=False) for model in models]
    trt_collectives.connect(*modules)
    for module, model in zip(modules, models, strict=True):
        plugin.compare(module, model, data(4))


@pytest.mark.ranks(3)
def test_a_pipeline_compiles_after_a_failure_in_capture(plugin):
    def stage(x):
        x = x * 2
        if rank() > 0:
            dist.recv(x, rank() - 1)
        if rank() < 2:
            dist.send(x + 1, rank() + 1)
        return x

    with below_our_hooks(TRACE, broken, on_rank=0), pytest.raises((OSError, CollectiveError), match="the disk is full"):
        plugin.compile(Program(stage), [data(4)])
    plugin.check(Program(stage), data(4))
