"""Lowered programs with epilogues, against eager PyTorch."""

import os

import pytest
import torch

import trt_collectives
from tests.support import epilogues
from tests.support.epilogues import WIDTH, assert_rounds_like
from tests.support.programs import assert_like_eager, data, lower_export, size
from trt_collectives.graph.sites import sites

FUSED = {"fused_all_reduce": True, "bucket_bytes": 0}
SEEDS = int(os.environ.get("TRT_COLLECTIVES_TEST_SEEDS", 0))


def names(module):
    return [site.call.epilogue.name for site in sites(module.graph)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", epilogues.FLOAT_DTYPES, ids=str)
def test_each_block_rounds_where_eager_rounds(dtype):
    model, inputs = epilogues.every_block(dtype)
    lowered = lower_export(model, *inputs, **FUSED)
    assert all(names(lowered))
    assert_rounds_like(lowered(*inputs), model(*inputs))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", range(SEEDS or 3))
@pytest.mark.quick
def test_random_epilogues_that_differ_between_ranks(seed):
    model, inputs = epilogues.random_epilogues(100 * size() + seed)
    lowered = lower_export(model, *inputs, **FUSED)
    assert_like_eager(lowered, model, *inputs)
    assert_like_eager(trt_collectives.lower(lowered), model, *inputs)


@pytest.mark.ranks(2)
def test_it_is_saved_loaded_and_lowered_again_with_a_dynamic_size(tmp_path):
    model, x = epilogues.stack(), data(2, 5, WIDTH)
    dynamic = {"dynamic_shapes": [{1: torch.export.Dim("tokens", max=16)}]}
    lowered = lower_export(model, x, **dynamic, **FUSED)
    torch.export.save(torch.export.export(lowered, (x,), **dynamic), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")

    again, plain = trt_collectives.lower(loaded, **FUSED), trt_collectives.lower(loaded)
    assert names(loaded.module()) == names(again) == ["residual+rms_norm"] * 2 and names(plain) == ["", ""]
    for module in (loaded.module(), again, plain):
        assert_like_eager(module, model, data(2, 7, WIDTH))
