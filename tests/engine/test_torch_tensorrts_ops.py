"""Graphs that already hold Torch-TensorRT's own collective ops. Their eager bodies are the oracle."""

import pytest
import torch

import trt_collectives
from tests.support.compiler import profile
from tests.support.programs import Program, assert_like_eager, data, group_of, kinds, name, op_names, rank, size
from trt_collectives import CaptureError

pytestmark = pytest.mark.ranks(2)
ops = torch.ops.tensorrt


@pytest.fixture(autouse=True)
def defined(plugin):
    trt_collectives.enable(**plugin.options)


def every_op(x):
    gathered = ops.fused_nccl_gather(x * 3, 1, name())
    return (
        ops.fused_nccl_all_reduce(x * 2, "max", name()),
        ops.fused_nccl_all_gather(x, size(), name()),
        ops.fused_nccl_reduce_scatter(x, "sum", size(), name()),
        ops.fused_nccl_all_to_all(x, None, None, name()),
        ops.fused_nccl_scatter(x, 1, name()) + 1,
        # Only the root's is defined, so the other rank leaves its own unused.
        gathered + 1 if rank() == 1 else x + 1,
    )


def test_every_op_in_a_model(compiler):
    compiled = compiler.compile(Program(every_op), [data(4, 3)], bucket_bytes=0)
    assert len(trt_collectives.explain(compiled).collectives) == 6
    compiler.compare(compiled, every_op, data(4, 3))


def test_every_op_with_a_dynamic_size(plugin):
    model = Program(lambda x: every_op(torch.cat([x, x * 2])))
    compiled = plugin.compile(model, [profile((2, 3), (3, 3), (6, 3))])
    plugin.compare(compiled, model, data(5, 3), orders=1)


def test_every_op_by_other_ways_in(plugin):
    model, x = Program(every_op), data(4, 3)
    program = torch.export.export(model, (x,))
    lowered = trt_collectives.lower(program, bucket_bytes=0)
    assert len(kinds(lowered)) == 6 and not [op for op in op_names(lowered) if "fused_nccl" in op]
    assert_like_eager(lowered, model, x)
    assert_like_eager(plugin.compile(program, [x]), model, x)
    assert_like_eager(torch.compile(model, backend="tensorrt", dynamic=False), model, x)
    torch.compiler.reset()


def test_groups_and_splits_are_kept(plugin):
    def forward(x):
        splits = [1, 3] if rank() else [3, 1]
        return (
            ops.fused_nccl_all_gather(x, 2, name(backwards)),
            ops.fused_nccl_all_reduce(x, "sum", name(alone)),
            ops.fused_nccl_all_to_all(x, splits, splits, name()),
        )

    backwards, alone = group_of(1, 0), [group_of(0), group_of(1)][rank()]
    plugin.check(Program(forward), data(4, 3))


def test_shapes_that_torch_tensorrt_traces_wrongly_are_refused():
    alone = [group_of(0), group_of(1)][rank()]
    for function, problem in (
        (lambda x: ops.fused_nccl_all_to_all(x, [1, 1], [1, 3], name()), "receives 2 rows, but was traced as if .* 4"),
        (lambda x: ops.fused_nccl_scatter(x, 0, name(alone)), "traced for 2 ranks, but its group has 1"),
    ):
        with pytest.raises(CaptureError, match=rf"fused_nccl_\w+ at \S+\.py:\d+: .*{problem}"):
            trt_collectives.export(Program(function), (data(4),))
