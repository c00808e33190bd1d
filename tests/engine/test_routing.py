"""Tokens that travel to experts on other ranks: with splits from the data, and with a fixed capacity."""

import inspect
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import trt_collectives
from tests.support.compiler import Compiler, profile
from tests.support.programs import Program, all_reduce, all_to_all, rank, size
from trt_collectives.errors import CaptureError, CollectiveError

pytestmark = pytest.mark.ranks(2)

WIDTH = 4


def tokens(count, *, to=None, seed=0):
    """A token's greatest value among its first few names its rank."""
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed * 10 + rank()), device="cpu")
    if to is not None:
        x[:, to] = 5 + x[:, to].abs()
    return x.to(torch.get_default_device())


class Layer(torch.nn.Module):
    """One expert on each rank."""

    def __init__(self, dispatch, seed=0):
        super().__init__()
        torch.manual_seed(seed * 10 + rank())
        self.up, self.down = torch.nn.Linear(WIDTH, 12), torch.nn.Linear(6, WIDTH)
        self.dispatch = dispatch
        self.requires_grad_(False)

    def expert(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def forward(self, x):
        weight, destination = x[:, : size()].softmax(-1).max(-1)
        return x + weight[:, None] * self.dispatch(x, destination, self.expert)


def in_place(x, destination, expert):
    order, counts = destination.argsort(), torch.bincount(destination, minlength=size())
    dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
    send, recv = counts.tolist(), incoming.tolist()
    dist.all_to_all_single(received := x.new_empty(sum(recv), WIDTH), x[order], recv, send)
    dist.all_to_all_single(returned := torch.empty_like(x), expert(received), send, recv)
    return returned[order.argsort()]


def functional(x, destination, expert):
    order, counts = destination.argsort(), F.one_hot(destination, size()).sum(0)
    send, recv = counts.tolist(), all_to_all(counts).tolist()
    returned = all_to_all(expert(all_to_all(x[order], recv, send)), send, recv)
    return torch.zeros_like(x).index_copy(0, order, returned)


def by_masks(x, destination, expert):
    """With a sum over the ranks' rows too, which no engine may take."""
    places = [(destination == peer).nonzero()[:, 0] for peer in range(size())]
    counts = torch.stack([(destination == peer).sum() for peer in range(size())])
    send, recv, order = [place.shape[0] for place in places], all_to_all(counts).tolist(), torch.cat(places)
    received = all_to_all(x[order], recv, send)
    returned = all_to_all(expert(received) + received.sum(0), send, recv)
    return torch.zeros_like(x).index_add(0, order, returned)


def with_capacity(x, destination, expert, capacity=3):
    """Tokens beyond the capacity are dropped: they go to a spare row."""
    chosen = F.one_hot(destination, size())
    place = (chosen.cumsum(0) * chosen).sum(-1) - 1
    row = torch.where(place < capacity, destination * capacity + place, size() * capacity)
    sent = x.new_zeros(size() * capacity + 1, WIDTH).index_put((row,), x)[:-1]
    return F.pad(all_to_all(expert(all_to_all(sent))), (0, 0, 0, 1))[row]


def assert_routes_alike(compiler, compiled, layer, count):
    for x in (tokens(count), tokens(count, to=0), tokens(count, to=1 - rank(), seed=1)):
        compiler.compare(compiled, layer, x, orders=1)


def products_in_pytorch(compiled):
    return {"aten::linear", "aten::addmm", "aten::mm"} & set(trt_collectives.explain(compiled).in_pytorch)


@pytest.mark.parametrize("emitter", ["plugin", "native"])
def test_splits_from_the_data_run_between_engines(emitter):
    """The ranks have unequal batches, and one call leaves a rank no rows."""
    compiler, layer, count = Compiler(backend=emitter), Layer(in_place), 3 + 8 * rank()
    compiled = compiler.compile(layer, [tokens(count)], engines=None, in_pytorch=2)
    assert_routes_alike(compiler, compiled, layer, count)
    assert not products_in_pytorch(compiled)
    assert "its splits come from the data" in str(trt_collectives.explain(compiled))


@pytest.mark.stock_export
def test_a_dynamic_batch_is_routed_after_saving(plugin, tmp_path):
    import torch_tensorrt

    layer, shapes = Layer(functional), profile((1, WIDTH), (4, WIDTH), (9, WIDTH))
    compiled = plugin.compile(layer, [shapes], engines=None, in_pytorch=2)
    assert not products_in_pytorch(compiled)
    assert_routes_alike(plugin, compiled, layer, 1 + rank())
    torch_tensorrt.save(compiled, str(tmp_path / "layer.pt2"), arg_inputs=[shapes])
    trt_collectives.connect(loaded := torch_tensorrt.load(str(tmp_path / "layer.pt2")).module())
    assert_routes_alike(plugin, loaded, layer, 9)


def test_routed_experts_are_refitted(plugin):
    import torch_tensorrt

    x, other = tokens(5), Layer(in_place, seed=1)
    compiled = plugin.compile(Layer(in_place), [x], engines=None, in_pytorch=2, settings={"immutable_weights": False})
    refitted = torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(other, (x,)))
    assert_routes_alike(plugin, refitted, other, 5)


def test_rows_that_have_no_bound_stay_in_pytorch(plugin):
    """Torch-TensorRT would build for 1 to 4096 of them."""
    layer = Layer(by_masks)
    compiled = plugin.compile(layer, [tokens(2100)], engines=None, in_pytorch=2)
    assert products_in_pytorch(compiled)
    assert_routes_alike(plugin, compiled, layer, 2100)


@pytest.mark.parametrize("emitter", ["plugin", "native"])
def test_a_fixed_capacity_stays_in_one_engine(emitter):
    compiler, layer = Compiler(backend=emitter), Layer(with_capacity)
    compiled = compiler.compile(layer, [profile((1, WIDTH), (4, WIDTH), (9, WIDTH))])
    assert trt_collectives.explain(compiled).in_pytorch == {}
    for count in (2, 9):
        assert_routes_alike(compiler, compiled, layer, count)


def test_a_count_beyond_minlength_is_refused():
    def counted(x):
        return all_reduce(torch.ones(sum(x.bincount(minlength=2).tolist())).sum())

    module = trt_collectives.export(Program(counted), (torch.tensor([0, 1, 1]),)).module()
    assert module(torch.tensor([0, 0, 0])) == 3 * size()
    with pytest.raises(CollectiveError, match=r"bincount at .*test_routing.py:\d+ .* minlength, 2, but got 4"):
        module(torch.tensor([0, 4, 1]))


def branches_first(x):
    return all_reduce(x if x.sum() > 0 else -x)


def loops_later(x):
    return sum(row for row in all_reduce(x)[x[:, 0] > 0])


class SumsAPrefix(torch.nn.Module):
    def forward(self, x):
        dist.all_reduce(prefix := x.new_ones(all_reduce((x > 0).sum(), "max").item()))
        return prefix.sum()


def test_a_sum_whose_size_comes_from_the_data_runs_between_engines(plugin, caplog):
    """The range that Torch-TensorRT would make up holds neither size."""
    compiled = plugin.check(SumsAPrefix(), tokens(3000), engines=None, in_pytorch=1)
    plugin.compare(compiled, SumsAPrefix(), -tokens(3000).abs(), orders=1)
    line = inspect.getsourcelines(SumsAPrefix.forward)[1] + 1
    assert re.search(rf"test_routing.py:{line}\b.*comes from the data; pad to a fixed size", caplog.text)


@pytest.mark.parametrize("function", [branches_first, loops_later])
def test_other_sizes_from_the_data_are_refused(plugin, function):
    line = inspect.getsourcelines(function)[1] + 1
    with pytest.raises(CaptureError, match=rf"test_routing.py:{line}\b.* Pad .*to a fixed"):
        plugin.compile(Program(function), [tokens(3)])
