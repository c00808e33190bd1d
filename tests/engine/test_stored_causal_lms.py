"""Causal LMs that earlier releases saved still generate eager's tokens. See tests/fixtures/README.md."""

import base64
import pickletools
import shutil

import pytest

import trt_collectives
from tests.fixtures import models_v2 as models
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import needs_fake_gpu, require_plugins
from tests.support.fixtures import FOLDER
from tests.support.programs import rank
from tests.support.spoiled_files import flip_a_bit, pickle_that_creates, rewrite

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


@pytest.mark.parametrize("message", ["is damaged", "could run code"])
def test_a_file_that_is_spoiled_on_one_rank_raises_on_all_and_runs_nothing(tmp_path, message):
    file = shutil.copytree(FOLDER / "causal_lm_native_v2", tmp_path / "model") / "rank1.pt2"
    if message == "is damaged":
        flip_a_bit(file, "opaque_obj_0")
    else:
        rewrite(file, "opaque_obj_0", lambda _: pickle_that_creates(tmp_path / "ran"))
    trt_collectives.enable(timeout=120)
    with pytest.raises(ValueError if rank() else trt_collectives.CollectiveError, match=message):
        trt_collectives.load_causal_lm(file.parent)
    assert not (tmp_path / "ran").exists()


def test_no_pickle_but_the_engine_s_own_is_opened(tmp_path):
    def with_other_settings(content):
        settings = [x for op, x, _ in pickletools.genops(content) if op.name == "BINUNICODE" and x.startswith("gA")]
        assert len(settings) == 1
        hostile = base64.b64encode(pickle_that_creates(tmp_path / "ran").ljust(len(base64.b64decode(settings[0]))))
        return content.replace(settings[0].encode(), hostile)

    file = shutil.copytree(FOLDER / "causal_lm_native_v2", tmp_path / "model") / f"rank{rank()}.pt2"
    rewrite(file, "opaque_obj_0", with_other_settings)
    rewrite(file, "sample_inputs/model.pt", lambda _: pickle_that_creates(tmp_path / "ran"))
    trt_collectives.enable(timeout=120)
    assert_generates_alike(trt_collectives.load_causal_lm(file.parent), models.causal_lm(), prompts(3))
    assert not (tmp_path / "ran").exists()


def test_native_layers_for_one_row():
    model = loaded("native")
    assert [c.placement for c in trt_collectives.explain(model).collectives] == ["native"] * 2
    assert_generates_alike(model, models.causal_lm(), prompts(7))


def test_a_step_that_runs_partly_in_pytorch(tmp_path):
    model = loaded("partly_in_pytorch")
    assert "aten::embedding" in trt_collectives.explain(model).in_pytorch
    assert_generates_alike(model, models.causal_lm(), prompts(5, 2))
    model.save(tmp_path)
    assert_generates_alike(trt_collectives.load_causal_lm(tmp_path), models.causal_lm(), prompts(5, 2))
