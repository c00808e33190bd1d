"""Each kind of model, and each way of sharding it, through ``compile_causal_lm``."""

import weakref
from gc import collect

import pytest
import torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import engines_of, require_plugins

pytestmark = pytest.mark.ranks(2)

WINDOW_THEN_FULL = {
    "num_hidden_layers": 2,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [4.0] * 4}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "phi3": {"hidden_size": 32, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20},
    "gemma2": WINDOW_THEN_FULL | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOW_THEN_FULL | {"query_pre_attn_scalar": 4},
}


@pytest.fixture(autouse=True)
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", fused_all_reduce=True, timeout=120)


def assert_one_engine_in_place(model):
    report, [engine] = trt_collectives.explain(model), engines_of(model.step)
    assert report.in_pytorch == {} and len(engine.aliased_io) == len(model.runner.caches)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_eagers_tokens(family):
    """Both the prompts and the new tokens outrun the windows."""
    whole = causal_lms.tiny(family, **FAMILIES[family])
    model = causal_lms.compiled(causal_lms.sharded(whole))
    assert_one_engine_in_place(model)
    assert trt_collectives.explain(model).collectives
    assert_generates_alike(model, whole, prompts(7, 2, 5), max_new_tokens=8)


def test_transformers_own_plan_in_bfloat16(tmp_path):
    whole = causal_lms.tiny(initializer_range=0.1).bfloat16()
    folders = [tmp_path]
    if dist.get_rank() == 0:
        whole.save_pretrained(tmp_path)
    dist.broadcast_object_list(folders)
    plan = transformers.DistributedConfig(tp_size=2, tp_plan="auto")
    sharded = transformers.AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=plan)
    model = causal_lms.compiled(sharded, max_batch=1)
    assert_one_engine_in_place(model)
    assert [(cache.dtype, cache.shape[1]) for cache in model.runner.caches] == [(torch.bfloat16, 1)] * 2
    assert_generates_alike(model, sharded, prompts(6), tolerance=0.03)


def test_a_model_that_is_not_sharded_needs_no_peer_and_is_left_as_it_was():
    if dist.get_rank() == 0:
        whole = causal_lms.tiny("gpt2", max_position_embeddings=20).train()
        model = causal_lms.compiled(whole)
        assert whole.training and whole.config._attn_implementation == "eager"
        assert_one_engine_in_place(model)
        assert_generates_alike(model, whole.eval(), prompts(14, 3))


def test_tensorrts_own_collective_layers():
    trt_collectives.enable(backend="native", timeout=120)
    whole = causal_lms.tiny()
    model = causal_lms.compiled(causal_lms.sharded(whole))
    assert {each.placement for each in trt_collectives.explain(model).collectives} == {"native"}
    assert_generates_alike(model, whole, prompts(5, 2))


def test_a_setting_that_splits_the_engine():
    whole = causal_lms.tiny()
    model = causal_lms.compiled(causal_lms.sharded(whole), torch_executed_ops={torch.ops.aten.sigmoid.default})
    assert len(engines_of(model.step)) > 1
    assert_generates_alike(model, whole, prompts(5, 2))


def test_models_that_are_dropped_free_their_weights_and_caches():
    model = causal_lms.compiled(original := causal_lms.sharded(whole := causal_lms.tiny()))
    assert_generates_alike(model, whole, prompts(5, 2))
    weight = weakref.ref(original.lm_head.weight)
    del original
    collect()
    assert weight() is None
    parts = [weakref.ref(each) for each in (model, model.runner, model.step, *model.runner.caches)]
    del model
    collect()
    assert [part() for part in parts] == [None] * len(parts)
