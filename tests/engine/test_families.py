"""Every causal LM that transformers gives a plan for tensor parallelism does what the manual's table says."""

import functools
import os
import re

import pytest
import torch
import transformers

import trt_collectives
from tests.support import causal_lms, families
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import device, require_plugins
from tests.support.launch import ROOT
from trt_collectives.compiler.stepping import with_own_engines
from trt_collectives.llm import weights
from trt_collectives.llm.model import CompiledCausalLM
from trt_collectives.llm.parts import Parts
from trt_collectives.llm.programs import Trace
from trt_collectives.llm.step import adapted, step_and_layout

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]

LIMITS = {"max_batch": 2, "max_length": 12}
ROWS = re.findall(r"^\| (?:Eager's tokens|Refused: (.*?)) \| (`.*)", (ROOT / "docs" / "models.md").read_text(), re.M)
CAUSES = {family: cause for cause, names in ROWS for family in re.findall(r"`(\w+)`", names)}
WORKING = [family for family, cause in CAUSES.items() if not cause]


@pytest.fixture(autouse=True)
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)


def test_the_table_has_every_family():
    assert sorted(CAUSES) == sorted(families.with_a_plan())


@pytest.mark.parametrize("family", WORKING)
def test_its_shards_give_the_whole_models_logits(family, tmp_path):
    whole, input_ids = families.tiny(family), prompts(7, 7)["input_ids"]
    shard = causal_lms.eager_shard(causal_lms.shared_folder(tmp_path, functools.partial(families.save, family)))
    torch.testing.assert_close(shard(input_ids).logits, whole(input_ids).logits, rtol=0, atol=2e-4)
    assert causal_lms.shard_bytes(shard) < causal_lms.shard_bytes(whole)


def traced(model):
    """Prefill's graph serves for decode too."""
    with adapted(model, LIMITS["max_length"]):
        trace = Trace(*step_and_layout(model, *LIMITS.values()), device(), lambda *_: True)
    step = with_own_engines(trace.module)
    shared = weights.gather(trace.weights, model, device())
    return CompiledCausalLM(Parts(step, step, shared, trace.layout, model.config, model.generation_config), device())


@pytest.mark.alone
@pytest.mark.parametrize("family", WORKING)
def test_it_gives_eagers_tokens(family):
    whole = families.tiny(family)
    if "TRT_COLLECTIVES_BUILD_FAMILIES" in os.environ:
        report = trt_collectives.explain(model := causal_lms.compiled(whole, **LIMITS))
        assert (report.engines, report.in_pytorch) == (2, {})
    else:
        model = traced(whole)
    assert_generates_alike(model, whole, prompts(7, 2), max_new_tokens=3)


@pytest.mark.parametrize("family", [family for family in CAUSES if family not in WORKING])
def test_it_is_refused_with_the_cause(family, tmp_path):
    """Other kinds of state are refused by the config alone, before any weight is downloaded."""
    if re.match("linear|sparse", CAUSES[family]):
        config = transformers.AutoConfig.for_model(family, **families.AS_PUBLISHED.get(family, {}))
        source = causal_lms.shared_folder(tmp_path, config.save_pretrained)
    else:
        source = families.tiny(family)
    with pytest.raises(trt_collectives.CaptureError, match=CAUSES[family]):
        causal_lms.compiled(source, **LIMITS)
