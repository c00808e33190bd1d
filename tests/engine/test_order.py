"""The same collectives, in the same order, on every rank and on every call."""

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.compiler import HAS_GPU, Compiler, engines_of
from tests.support.programs import Program, all_gather, all_reduce, broadcast, data, grid, group_of, rank, size


@pytest.mark.quick
def test_independent_collectives_of_one_size(compiler):
    model = Program(lambda x: [all_reduce(x * scale) for scale in range(1, 7)])
    compiler.check(model, data(4), bucket_bytes=0)


@pytest.mark.ranks(2)
def test_identical_collectives_are_not_merged(compiler):
    def forward(x):
        # Only rank 0 could merge them.
        return all_reduce(x), all_reduce(x if rank() == 0 else x + 1)

    compiler.check(Program(forward), data(4), bucket_bytes=0)


@pytest.mark.ranks(2, 3)
def test_a_result_that_only_one_rank_uses(compiler):
    def forward(x):
        first, second, last = all_reduce(x), all_gather(x), broadcast(x * 2, 1)
        return (first + last, second) if rank() == 0 else (x + 1,)

    compiler.check(Program(forward), data(4))


@pytest.mark.ranks(2, 3)
def test_a_gathered_weight_stays_sharded(compiler):
    model = Program(lambda x, shard: x @ all_gather(shard), data(64, 1024))
    compiled = compiler.check(model, data(2, 64 * size()))
    [engine], shard = engines_of(compiled), model.weights[0]
    if HAS_GPU:
        assert len(engine.serialized_engine) < size() * shard.nbytes
    else:
        assert (
            max(step.function().numel() for step in engine.executor.steps if step.kind == "CONSTANT") == shard.numel()
        )


@pytest.mark.ranks(2)
def test_a_gathered_weight_is_gathered_on_every_call(plugin):
    compiled = plugin.check(Program(lambda x, shard: x + all_gather(shard), data(2)), data(4))
    trt_collectives.disconnect()
    with pytest.raises(trt_collectives.CollectiveError, match="not connected"):
        compiled(data(4))


@pytest.mark.ranks(2, 3)
def test_an_unsupported_op_between_two_collectives(compiler):
    def forward(x):
        # Left alone, the partitioner would run the second all-reduce first, and only where lgamma comes before.
        first = all_reduce(x.lgamma() if rank() == 0 else x + 1)
        return all_reduce(x * 2), all_gather(first.lgamma())

    compiler.check(Program(forward), data(4).abs() + 1, engines=2, bucket_bytes=0)


@pytest.mark.ranks(2)
def test_collectives_in_control_flow_keep_their_place(plugin):
    def forward(x, y):
        before = all_reduce(x + 1)
        inside = torch.cond(y.sum() > 0, lambda x: all_reduce(x * 2), lambda x: all_reduce(x * 3), (x,))
        return before, inside + 1, all_reduce(x - 1)

    compiled = plugin.compile(Program(forward), [data(4), torch.ones(1)], engines=None, in_pytorch=2)
    for sign, scale in ((1, 2), (-1, 3)):
        expected = all_reduce(data(4) + 1), all_reduce(data(4) * scale) + 1, all_reduce(data(4) - 1)
        torch.testing.assert_close(compiled(data(4), torch.full((1,), float(sign))), expected)


@pytest.mark.ranks(4)
def test_both_axes_of_a_mesh_in_one_engine(plugin):
    row, column = grid()
    model = Program(
        lambda x: (all_reduce(x, group=row), all_gather(x, column), all_reduce(all_gather(x, row), group=column))
    )
    compiled = plugin.check(model, data(3))
    assert compiled(torch.full((3,), rank() + 1.0))[0].tolist() == [3.0 if rank() < 2 else 7.0] * 3


def test_a_group_in_permuted_order(plugin):
    group = group_of(*reversed(range(size())))
    compiled = plugin.check(Program(lambda x: (all_gather(x, group), broadcast(x, 0, group))), data(1))
    gathered, sent = compiled(torch.tensor([float(rank())]))
    assert gathered.tolist() == list(reversed(range(size()))) and sent.item() == size() - 1


@pytest.mark.ranks(3, 4)
def test_a_subgroup_compiles_while_the_others_are_idle(plugin):
    group = group_of(1, 2)
    if rank() in (1, 2):
        plugin.check(Program(lambda x: all_reduce(x, group=group) + 1), data(4))


@pytest.mark.ranks(4)
def test_the_native_emitter_leaves_a_subgroup_to_pytorch():
    row, _ = grid()
    model = Program(lambda x: all_reduce(all_reduce(x + 1, group=row) * 2))
    Compiler(backend="native").check(model, data(4), engines=2, in_pytorch=1)


@pytest.mark.ranks(2)
def test_a_group_of_one_is_the_identity(compiler):
    own = [group_of(peer) for peer in range(size())][rank()]
    model = Program(lambda x: all_gather(all_reduce(x, "avg", own), own) * 2)
    # No collective is left, so nothing else would put so small a graph into an engine.
    compiled = compiler.check(model, data(4), settings={"min_block_size": 1})
    assert not trt_collectives.explain(compiled).collectives


@pytest.mark.ranks(2)
@pytest.mark.quick
def test_writes_reach_the_callers_tensors(compiler):
    def forward(x, y):
        dist.all_reduce(x)
        dist.all_reduce(x)
        dist.broadcast(y[1:], 1)
        dist.barrier()
        return x, y.sin()

    compiled = compiler.check(Program(forward), data(4), data(3, seed=1))
    x = data(4)
    assert compiled(x, data(3))[0] is x
