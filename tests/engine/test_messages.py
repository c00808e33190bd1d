"""Sends, receives and collectives with a root, inside engines."""

import copy

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu, messages
from tests.support.compiler import Compiler, delayed, needs_fake_gpu, profile
from tests.support.messages import wait_for
from tests.support.programs import Program, all_reduce, assert_same, data, group_of, rank, size
from trt_collectives import CollectiveError
from trt_collectives.passes.schedule import overlap

ROWS = ((1, 3), (4, 3), (6, 3))


def named(function):
    return function.__name__


@pytest.mark.ranks(3)
@pytest.mark.parametrize("function", messages.PROGRAMS, ids=named)
def test_one_engine_is_like_eager(plugin, function):
    plugin.check(Program(function), data(4, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "function",
    [
        messages.chain,
        messages.batched_ring,
        messages.reduces,
        messages.gathers_and_scatters,
        messages.into_parts_of_a_buffer,
        messages.permuted,
    ],
    ids=named,
)
@pytest.mark.parametrize("overlaps", [False, True], ids=["whole", "overlapped"])
@pytest.mark.stock_export
def test_dynamic_shapes(function, overlaps, monkeypatch):
    monkeypatch.setattr(overlap, "_is_worthwhile", lambda *_: True)
    compiler = Compiler(backend="plugin", overlap=overlaps, expected_of_each=lambda each: each.overlapped == overlaps)
    with delayed("side"):
        compiled = compiler.compile(Program(function), [profile(*ROWS)])
        for rows in (1, 6):
            compiler.compare(compiled, Program(function), data(rows, 3), orders=2)


@pytest.mark.ranks(2)
@pytest.mark.stock_export
def test_a_receive_into_the_last_of_any_number_of_rows(plugin):
    compiled = plugin.compile(Program(messages.halo), [profile((2, 3), (4, 3), (6, 3))])
    for rows in (2, 6):
        plugin.compare(compiled, Program(messages.halo), data(rows, 3), orders=1)


@pytest.mark.ranks(2)
def test_float8_is_exchanged_in_pytorch(plugin):
    def forward(x):
        [buffer], works = messages.shifted(x.to(torch.float8_e4m3fn))
        wait_for(works)
        return buffer.float() * 2

    plugin.check(Program(forward), data(4, 3), engines=None, in_pytorch=1)


@pytest.mark.ranks(3)
def test_a_module_that_connects_again_follows_its_peers_to_another_p2p_communicator():
    def lowered(function):
        trt_collectives.connect(module := trt_collectives.lower(trt_collectives.export(function, (data(4, 3),))))
        return module

    if rank() < 2:
        first = lowered(Program(lambda x: dist.recv(x, 0) if rank() else dist.send(x * 2, 1)))
    if rank() == 0:
        trt_collectives.connect(first)
    module = lowered(Program(messages.chain)) if rank() else first
    assert_same(module(data(4, 3)), messages.chain(data(4, 3)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("function", [messages.batched_ring, messages.reduces], ids=named)
def test_the_native_emitter_leaves_them_to_pytorch(function, caplog):
    calls = 1 + (function is messages.reduces)
    Compiler(backend="native").check(Program(function), data(4, 3), engines=None, in_pytorch=calls)
    assert "stays in PyTorch" in caplog.text and "TensorRT has no layer for" in caplog.text


@pytest.mark.ranks(2)
def test_an_engine_exchanges_with_a_peer_in_pytorch(plugin):
    settings = {"torch_executed_ops": {"torch.ops.trt_collectives.exchange.default"}} if rank() else {}
    plugin.check(Program(messages.of_many_types), data(4, 3), engines=None, in_pytorch=rank(), settings=settings)


def swap_with(peer):
    def forward(x):
        other = torch.empty_like(x)
        wait_for(dist.batch_isend_irecv([dist.P2POp(dist.isend, x * 2, peer), dist.P2POp(dist.irecv, other, peer)]))
        return other + x

    return Program(forward)


@pytest.mark.ranks(3)
def test_ranks_that_take_no_part_do_not_wait_and_each_module_keeps_its_peers(plugin):
    ring = plugin.compile(Program(messages.batched_ring), [data(4, 3)], timeout=30)
    if rank() != 1:
        pair = plugin.check(swap_with(2 - rank()), data(4), timeout=30)
    plugin.compare(ring, Program(messages.batched_ring), data(4, 3), orders=1)
    if rank() != 1:
        plugin.compare(copy.deepcopy(pair) if rank() else pair, swap_with(2 - rank()), data(4), orders=1)


@pytest.mark.ranks(2)
@pytest.mark.stock_export
def test_a_saved_module_runs_on_other_ranks(plugin, tmp_path):
    import torch_tensorrt

    compiled = plugin.compile(Program(messages.chain), [data(4, 3)])
    torch.save(compiled, tmp_path / "model.pt")
    trt_collectives.disconnect()
    plugin.compare(torch.load(tmp_path / "model.pt", weights_only=False), Program(messages.chain), data(4, 3), orders=1)

    torch_tensorrt.save(
        plugin.compile(swap_with(1 - rank()), [data(4)]), path := str(tmp_path / "model.pt2"), retrace=False
    )
    trt_collectives.disconnect()
    loaded = torch_tensorrt.load(path).module()
    with pytest.raises(CollectiveError, match="was compiled for position"):
        trt_collectives.connect(loaded, groups={(0, 1): group_of(1, 0)})
    plugin.compare(loaded, swap_with(1 - rank()), data(4), orders=1)


@pytest.mark.ranks(2)
def test_a_refused_call_leaves_the_ranks_in_step(plugin):
    model = Program(lambda x: all_reduce(messages.halo(x)))
    compiled = plugin.check(model, data(4, 3))
    with pytest.raises(CollectiveError, match="the module needs"):
        compiled(data(5, 3))
    plugin.compare(compiled, model, data(4, 3), orders=1)


@pytest.mark.ranks(2)
def test_a_cuda_graph_replays_an_exchange(plugin):
    model = swap_with(1 - rank())
    with plugin.captured(plugin.compile(model, [data(4)]), data(4)) as replay:
        for seed in (1, 2):
            assert_same(replay(data(4, seed=seed)), model(data(4, seed=seed)))


@needs_fake_gpu
@pytest.mark.ranks(3)
def test_a_gather_and_a_scatter_move_only_their_pieces(plugin):
    compiled, x = plugin.compile(Program(messages.gathers_and_scatters), [data(4, 3)]), data(4, 3)
    before = fake_gpu.get("bytes_sent")
    compiled(x)
    assert fake_gpu.get("bytes_sent") - before == x.nbytes * (size() - 1 if rank() == 1 else 1)
