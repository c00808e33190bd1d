"""Causal LMs that earlier releases saved still generate eager's tokens. See tests/fixtures/README.md."""

import pytest

import trt_collectives
from tests.fixtures import models_v2 as models
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import needs_fake_gpu, require_plugins
from tests.support.fixtures import FOLDER

pytestmark = [needs_fake_gpu, pytest.mark.ranks(2)]


def loaded(name):
    require_plugins()
    trt_collectives.enable(timeout=120)
    return trt_collectives.load_causal_lm(FOLDER / f"causal_lm_{name}_v2")


def test_one_engine_with_the_fused_all_reduce():
    model, whole = loaded("fused"), models.causal_lm()
    report = trt_collectives.explain(model)
    assert (report.engines, report.in_pytorch) == (1, {})
    assert [(c.placement, c.strategy) for c in report.collectives] == [("plugin", "fused")] * 2
    for lengths in ((14, 2, 5), (1,)):
        assert_generates_alike(model, whole, prompts(*lengths))
    with pytest.raises(ValueError, match="max_batch=3"):
        model.generate(**prompts(2, 2, 2, 2), max_new_tokens=1)
    with pytest.raises(ValueError, match="max_length=20"):
        model.generate(**prompts(25), max_new_tokens=1)


def test_native_layers_for_one_row():
    model = loaded("native")
    assert [c.placement for c in trt_collectives.explain(model).collectives] == ["native"] * 2
    assert_generates_alike(model, models.causal_lm(), prompts(7))


def test_a_step_that_runs_partly_in_pytorch():
    model = loaded("partly_in_pytorch")
    assert "aten::embedding" in trt_collectives.explain(model).in_pytorch
    assert_generates_alike(model, models.causal_lm(), prompts(5, 2))
