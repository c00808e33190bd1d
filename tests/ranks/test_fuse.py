"""Fusing, and the eager bodies, against eager PyTorch over gloo."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    all_to_all,
    assert_like_eager,
    assert_same,
    broadcast,
    data,
    functional,
    grid,
    group_of,
    kinds,
    lower_export,
    name,
    op_names,
    rank,
    reduce_ranks,
    reduce_scatter,
    size,
    trace,
    wait,
)
from tests.support.random_programs import random_program
from trt_collectives.ops.kinds import REDUCTIONS


def saved_and_loaded(module, *inputs, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, **options), file)
    return torch.export.load(file).module()


def check(function, *inputs, **options):
    lowered = trt_collectives.lower(trace(function, *inputs), **options)
    assert not [op for op in op_names(lowered) if "c10d" in op]
    assert_like_eager(lowered, function, *inputs)
    return lowered


def every_kind(x):
    return all_reduce(x, "max"), all_gather(x), reduce_scatter(x), all_to_all(x), broadcast(x, size() - 1)


def test_every_kind_survives_save_and_load_with_symbolic_shapes():
    shapes = ({0: size() * torch.export.Dim("pieces", min=2, max=8), 1: torch.export.Dim("columns", max=9)},)
    lowered = lower_export(every_kind, data(2 * size(), 3), dynamic_shapes=shapes)
    loaded = saved_and_loaded(lowered, data(2 * size(), 3), dynamic_shapes=shapes)
    assert kinds(loaded) == ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
    for module in (lowered, loaded, trt_collectives.lower(loaded)):
        assert_like_eager(module, every_kind, data(5 * size(), 7))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.int64, torch.bool], ids=str)
def test_reductions_that_gloo_lacks_too(dtype):
    reductions = [op for op in REDUCTIONS if (dtype, op) != (torch.bool, "avg")]
    inputs = [(data(12, of_rank=peer) * 3).round().to(dtype) for peer in range(size())]
    lowered = trt_collectives.lower(
        trace(lambda x: [f(x, op) for op in reductions for f in (all_reduce, reduce_scatter)], inputs[0])
    )
    expected = [
        x for op in reductions for x in (reduce_ranks(op, inputs), reduce_ranks(op, inputs).chunk(size())[rank()])
    ]
    torch.testing.assert_close(lowered(inputs[rank()]), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.int16, torch.complex64], ids=str)
def test_any_dtype_moves_and_scalars_gather(dtype):
    x = torch.tensor(float(rank())).to(dtype)
    gathered, sent, empty = trt_collectives.lower(
        trace(lambda x: (all_gather(x), broadcast(x, 1), all_gather(x[None][:0])), x)
    )(x)
    assert gathered.dtype == dtype and empty.shape == (0,)
    assert gathered.tolist() == list(range(size())) and sent.item() == 1


@pytest.mark.quick
def test_coalesced_forms():
    def forward(x, y):
        results = functional.all_reduce_coalesced([x, y], "sum", name())
        results += functional.all_gather_into_tensor_coalesced([x, y], size(), name())
        results += functional.reduce_scatter_tensor_coalesced([x, y], "min", size(), name())
        return [wait(result) for result in results]

    assert len(kinds(check(forward, data(12, 2), data(12)))) == 3


def test_uneven_zero_and_data_dependent_splits():
    send, recv = [rank() * (peer + 1) for peer in range(size())], [peer * (rank() + 1) for peer in range(size())]
    check(lambda x: all_to_all(x, recv, send), data(sum(send), 2))

    def routed(x, counts):
        return all_to_all(x, all_to_all(counts).tolist(), counts.tolist())

    x, counts = data(2 * size(), 2), torch.full((size(),), 2)
    lowered = lower_export(routed, x, counts)
    counts[0], counts[1] = 4 - rank() % 2, rank() % 2
    assert_like_eager(lowered, routed, x, counts)


def test_keywords_out_forms_views_and_several_waits():
    def forward(x):
        pending = functional.all_reduce(input=x, reduce_op="sum", group_name=name())
        flat, rows = pending.view(-1), pending.shape[0]
        gathered, scattered, y, z = x.new_empty(size() * 12, 2), x.new_empty(12 // size(), 2), x * 2, x * 3
        wait(functional.all_gather_into_tensor_out(x, size(), name(), out=gathered))
        wait(functional.reduce_scatter_tensor_out(x, "sum", size(), name(), out=scattered))
        wait(functional.all_reduce_(y, "max", name()))
        wait(functional.broadcast_(z, 1, name()))
        return wait(flat) * rows, wait(wait(pending)), gathered, scattered, y, z

    check(forward, data(12, 2), copy_engine=True, copy_engine_min_bytes=0, copy_engine_needs_overlap=False)
    assert_like_eager(trt_collectives.lower(trace(forward, data(12, 2), mode="symbolic")), forward, data(12, 2))


def test_a_graph_without_metadata_and_with_keyword_arguments():
    graph = torch.fx.Graph()
    arguments = {"input": graph.placeholder("x"), "group_name": name(), "group_size": size()}
    pending = graph.call_function(functional.all_gather_into_tensor.default, kwargs=arguments)
    graph.output(graph.call_function(wait.default, kwargs={"tensor": pending}))
    lowered = trt_collectives.lower(torch.fx.GraphModule({}, graph), overlap=True, symmetric=True)
    assert kinds(lowered) == ["all_gather"]
    assert_like_eager(lowered, all_gather, data(3))


@pytest.mark.quick
def test_ranks_may_wait_in_opposite_orders():
    def forward(x, y):
        pending = [functional.all_gather_into_tensor(value, size(), name()) for value in (x, y)]
        for result in pending[:: 1 if rank() else -1]:
            wait(result)
        return pending

    check(forward, data(3), data(3, seed=1), bucket_bytes=0)


def test_every_rank_runs_a_collective_that_only_one_uses():
    def forward(x):
        result = all_reduce(x)
        return (result if rank() == 0 else x + 1), all_gather(x)

    loaded = saved_and_loaded(lower_export(forward, data(3)), data(3))
    assert kinds(loaded) == ["all_reduce", "all_gather"]
    assert_like_eager(loaded, forward, data(3))


def test_a_weight_stays_sharded():
    model = Program(lambda x, shard: x @ all_gather(shard), data(2, 3))
    lowered = lower_export(model, data(1, 2 * size()))
    assert [tuple(weight.shape) for weight in lowered.parameters()] == [(2, 3)]
    model.weights[0].mul_(2)
    assert_like_eager(lowered, model, data(1, 2 * size()))


@pytest.mark.ranks(4)
def test_subgroups():
    row, _ = grid()
    x = torch.tensor([rank() + 1.0])
    assert check(lambda x: all_reduce(x, group=row), x)(x).item() == (3 if rank() < 2 else 7)


def test_a_permuted_group():
    group, x = group_of(*reversed(range(size()))), torch.tensor([float(rank())])
    assert check(lambda x: all_gather(x, group), x)(x).tolist() == list(reversed(range(size())))


@pytest.mark.ranks(2)
def test_inside_cond():
    def forward(x, flag):
        return torch.cond(flag, lambda x: all_reduce(x), lambda x: all_reduce(x, "max") * 2, (x,)), all_gather(x)

    lowered = lower_export(forward, data(3), torch.tensor(True))
    assert not [op for op in op_names(lowered) if "c10d" in op]
    for module in (lowered, trt_collectives.lower(lowered)):
        assert_same(module(data(3), torch.tensor(True))[0], all_reduce(data(3)))
        assert_same(module(data(3), torch.tensor(False))[0], all_reduce(data(3), "max") * 2)


@pytest.mark.ranks(2)
def test_lower_leaves_its_argument_alone_and_keeps_the_signature():
    class Keywords(torch.nn.Module):
        def forward(self, x, *, scale):
            dist.all_reduce(x)
            return {"y": x * scale}

    for program in (torch.export.export(Keywords(), (data(3),), {"scale": data(1)}), trace(every_kind, data(4))):
        before = copy.copy(str(program.graph))
        lowered = trt_collectives.lower(program)
        assert str(program.graph) == before and "_c10d_functional" in before
        if isinstance(program, torch.export.ExportedProgram):
            assert_same(lowered(data(3), scale=data(1)), Keywords()(data(3), scale=data(1)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick
def test_random_programs(seed):
    model, inputs = random_program(100 * size() + seed, in_place=seed % 2 == 1, steps=14)
    options = {"overlap": seed % 3 == 0, "merge_reductions": True, "bucket_bytes": 1 << 20}
    assert_like_eager(lower_export(model, *inputs, **options), model, *inputs)
    assert_like_eager(trt_collectives.lower(trace(model.function, *inputs), **options), model, *inputs)
