"""Export on torch as it is, which most tests patch for speed."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.support import models
from tests.support.fast_export import assert_export_is_stock, fast_export
from tests.support.programs import Program, all_reduce, data, kinds, lower_export


def in_place(x):
    dist.all_reduce(x)
    return x.sin()


def test_the_check_notices_the_patches():
    with pytest.raises(AssertionError):
        assert_export_is_stock()


@pytest.mark.stock_export
@pytest.mark.parametrize(
    ("make_model", "dynamic_shapes"),
    [
        (models.megatron, None),
        (lambda: Program(lambda x: all_reduce(x.softmax(1))), [{1: torch.export.Dim("length", max=9)}]),
        (lambda: models.tensor_parallel(models.Block(), models.mesh()), None),
        (lambda: Program(in_place), None),
    ],
    ids=["static", "dynamic", "DTensor", "in-place"],
)
def test_the_patches_change_no_graph(world, make_model, dynamic_shapes):
    model, graphs = make_model(), []
    for patches in (contextlib.nullcontext, fast_export):
        with patches():
            lowered = lower_export(model, data(2, 3, 12), dynamic_shapes=dynamic_shapes)
        assert "all_reduce" in kinds(lowered)
        graphs.append(lowered.code)
    assert graphs[0] == graphs[1]
