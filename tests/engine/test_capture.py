"""Models in the forms that users bring, through Torch-TensorRT's own entry points."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as with_autograd
import torch.nn.functional as F
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import trt_collectives
from tests.support import models
from tests.support.compiler import device, profile
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    assert_like_eager,
    assert_same,
    data,
    lower_export,
    rank,
    reduce_scatter,
)

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def torch_compile(plugin):
    trt_collectives.enable(**plugin.options)
    yield lambda function: torch.compile(Program(function), backend="tensorrt", dynamic=False)
    torch.compiler.reset()


def in_a_loop(x):
    def step(count, x):
        return count + 1, all_reduce(x)

    return torch.while_loop(lambda count, _: count < 2, step, (torch.zeros((), dtype=torch.int64), x))[1]


BODIES = {
    "while_loop": in_a_loop,
    "cond": lambda x: torch.cond(x.abs().sum() > 0, lambda x: all_reduce(x), lambda x: all_reduce(x, "max"), (x,)),
    "map": lambda x: map_rows(lambda row: all_reduce(row), x),
    "scan": lambda x: scan(lambda total, row: (total + all_reduce(row), row * 2), x[0] * 0, x)[0],
}


def ignored_by_rank_1(body, then):
    def forward(x):
        result = body(x * 2)
        return then(x + 1) if rank() else then(x + 1) + result

    return forward


@pytest.mark.parametrize("then", [all_reduce, torch.sin], ids=["before another", "alone"])
@pytest.mark.parametrize("name", BODIES)
def test_a_body_whose_result_one_rank_ignores(plugin, name, then):
    model = Program(ignored_by_rank_1(BODIES[name], then))
    plugin.check(model, data(2, 4), engines=None, in_pytorch=2 if name == "cond" else 1)


def test_a_loop_whose_result_one_rank_ignores_by_other_ways_in(plugin, torch_compile):
    model = Program(ignored_by_rank_1(in_a_loop, all_reduce))
    assert_like_eager(torch_compile(model.function), model, data(2, 4))
    exported = plugin.compile(torch.export.export(model, (data(2, 4),)), [data(2, 4)], engines=None, in_pytorch=1)
    assert_like_eager(exported, model, data(2, 4))


def returns_the_old_value(x):
    old = x.clone()
    dist.all_reduce(x)
    return old


def returns_it_across_a_graph_break(x):
    old = x.clone()
    dist.all_reduce(x, async_op=True).wait()
    return old


def overwrites_without_reading(x):
    old = x.clone().view(2, 2)
    dist.all_gather_single(x, torch.full((2,), rank() + 1.0))
    return old


def assigns_data(x):
    y = x.clone()
    y.data = all_reduce(y)
    return y


CLONES = [returns_the_old_value, returns_it_across_a_graph_break, overwrites_without_reading]


@pytest.mark.parametrize("function", [*CLONES, assigns_data])
def test_a_clone_stays_a_copy_under_torch_compile(torch_compile, function):
    assert_like_eager(torch_compile(function), function, data(4))


def test_a_clone_stays_a_copy_under_compile(plugin):
    plugin.check(Program(overwrites_without_reading), data(4), engines=None)


def test_torch_compile_refuses_to_rebind_an_input(torch_compile):
    def forward(x):
        x.data = all_reduce(x)
        return x + 1

    with pytest.raises(RuntimeError, match=r"CaptureError: the assignment to .data at .*test_capture.py:\d+"):
        torch_compile(forward)(data(4))


class Keeper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.pieces, self.scale = torch.zeros(8), [torch.zeros(4), torch.zeros(4)], data(8)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, *, shift):
        before = self.whole * self.scale
        dist.all_gather_single(self.whole, x)
        dist.all_gather(self.pieces, x * 2)
        self.total += all_reduce(x)
        return {"now": self.whole + before, "pieces": torch.cat(self.pieces), "total": self.total + shift}


@pytest.mark.parametrize("compiles", [False, True], ids=["lower", "compile"])
def test_tensors_that_a_module_keeps(plugin, compiles):
    model, eager, shift = Keeper(), Keeper(), {"shift": data(4, seed=9)}
    if compiles:
        module = plugin.compile(model, [data(4)], settings={"kwarg_inputs": shift})
    else:
        module = trt_collectives.lower(trt_collectives.export(model, (data(4),), shift))
    assert list(model.state_dict()) == ["total"]
    for seed in range(2):
        assert_same(module(data(4, seed=seed), **shift), eager(data(4, seed=seed), **shift))
        assert_same([model.whole, model.pieces, model.total], [eager.whole, eager.pieces, eager.total])


def test_a_module_that_writes_to_its_tensors_still_checks_its_inputs(plugin):
    class Branching(Keeper):
        def forward(self, x):
            self.total += all_reduce(x.sum(0))
            return x + self.total if x.shape[0] > 1 else x

    compiled = plugin.compile(Branching(), [profile((1, 4), (3, 4), (6, 4))])
    with pytest.raises(trt_collectives.CollectiveError, match="only that branch"):
        compiled(data(1, 4))


def test_a_clone_of_a_clone_of_an_input(plugin):
    plugin.check(Program(lambda x: (x.clone().clone(), all_reduce(x))), data(4))


def test_a_dict_and_a_list_among_the_inputs(plugin):
    model = Program(lambda batch, more: all_reduce(batch["x"] * batch["scale"]) + more[0] * more[1])
    inputs = [{"x": profile((2, 4), (3, 4), (6, 4)), "scale": data(4)}, [data(4, seed=1), data(4, seed=2)]]
    compiled = plugin.compile(model, inputs)
    inputs[0]["x"] = data(5, 4)
    assert_same(compiled(*inputs), model(*inputs))


def test_distributed_data_parallel(plugin):
    model = DistributedDataParallel(Program(lambda x, y, w: all_reduce(x @ w) + y, data(4, 4)).requires_grad_())
    compiled = plugin.compile(model, [profile((2, 4), (3, 4), (6, 4)), data(4)])
    plugin.compare(compiled, model, data(5, 4), data(4), orders=1)


@pytest.mark.parametrize("is_training", [False, True])
def test_distributed_data_parallel_with_buffers_that_it_has_yet_to_share(plugin, is_training):
    ours, eager = (DistributedDataParallel(torch.nn.BatchNorm1d(4)).train(is_training) for _ in range(2))
    for model in (ours, eager):
        model.module.running_mean.copy_(data(4))
    outer = torch.nn.Sequential(ours)
    module = lower_export(outer, data(3, 4)) if is_training else plugin.compile(outer, [data(3, 4)])
    assert_same(module(data(3, 4)), eager(data(3, 4)))
    assert not is_training or ours.module.running_mean.allclose(eager.module.running_mean)


def test_dtensor_models_that_torch_exports_itself(plugin):
    trt_collectives.enable(**plugin.options)
    mesh = models.mesh(device().type)
    for model, x in (
        (models.tensor_parallel(models.Block(), mesh), data(2, 12, of_rank=0)),
        (models.vocabulary_parallel(mesh), torch.arange(23)[None]),
        (Program(lambda x: DTensor.from_local(x, mesh, [Partial()]).full_tensor() + 1), data(4)),
    ):
        plugin.compare(plugin.compile(torch.export.export(model, (x,)), [x]), model, x, orders=1)


def through_a_method(x):
    dist.group.WORLD.allreduce([y := x * 2]).wait()
    return y


def asynchronously(x):
    dist.all_reduce(y := x * 2, async_op=True).wait()
    dist.broadcast(y, 1)
    return y


def through_autograd(x):
    return with_autograd.all_reduce(x, group=dist.group.WORLD) + 1


def on_a_helper_thread(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dist.all_reduce, y := x * 2)
    return y + 1


@pytest.mark.parametrize("function", [through_a_method, asynchronously, through_autograd])
def test_other_spellings_by_other_ways_in(plugin, torch_compile, function):
    program = torch.export.export(Program(function), (data(4),))
    assert_like_eager(plugin.compile(program, [data(4)]), function, data(4))
    if function is not through_a_method:
        assert_like_eager(torch_compile(function), function, data(4))


def test_torch_compile_itself_refuses_the_methods_of_a_group(torch_compile):
    with pytest.raises(RuntimeError, match="Member 'allreduce' is not registered"):
        torch_compile(through_a_method)(data(4))


def test_a_helper_thread_by_other_ways_in(torch_compile):
    with pytest.raises(trt_collectives.CaptureError, match="runs on the thread"):
        torch.export.export(Program(on_a_helper_thread), (data(4),))
    assert_like_eager(torch_compile(on_a_helper_thread), on_a_helper_thread, data(4))


@pytest.mark.parametrize("exports", [False, True], ids=["torch.compile", "torch.export"])
@pytest.mark.parametrize("wraps", [False, True], ids=["alone", "in DistributedDataParallel"])
def test_kept_tensors_by_other_ways_in(plugin, torch_compile, exports, wraps):
    model, eager, shift = Keeper(), Keeper(), {"shift": data(4, seed=9)}
    model.unused = torch.nn.Parameter(data(1))
    outer = DistributedDataParallel(model, broadcast_buffers=False) if wraps else model
    if exports:
        program = torch.export.export(outer, (data(4),), shift)
        module = plugin.compile(program, [data(4)], settings={"kwarg_inputs": shift})
    else:
        module = torch.compile(outer, backend="tensorrt", dynamic=False)
    for seed in range(2):
        assert_same(module(data(4, seed=seed), **shift), eager(data(4, seed=seed), **shift))
        assert_same([model.whole, model.pieces, model.total], [eager.whole, eager.pieces, eager.total])


@pytest.mark.parametrize(
    "norm", [lambda x, w: F.rms_norm(x, (8,), w[0]), lambda x, w: F.linear(F.layer_norm(x, (8,)), w).softmax(1)]
)
def test_one_row_for_each_rank(plugin, norm):
    model = Program(lambda x, w: all_gather(norm(reduce_scatter(x), w)), data(8, 8))
    compiled = plugin.compile(model, [profile((2, 8), (4, 8), (8, 8))])
    for rows in (2, 8):
        plugin.compare(compiled, model, data(rows, 8), orders=1)
