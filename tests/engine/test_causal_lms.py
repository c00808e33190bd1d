"""Each kind of model, and each way of sharding it, through ``compile_causal_lm``."""

import re
import weakref
from gc import collect

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import engines_of, needs_fake_gpu, require_plugins
from tests.support.programs import slow_but_for
from trt_collectives.runtime import attention

pytestmark = pytest.mark.ranks(2)

WINDOW_THEN_FULL = {
    "num_hidden_layers": 2,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 2.5],
    "long_factor": [4.0] * 2,
    "partial_rotary_factor": 0.5,
}
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "phi3": {"hidden_size": 32, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20},
    "gemma2": WINDOW_THEN_FULL | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": WINDOW_THEN_FULL | {"query_pre_attn_scalar": 4},
    # Its norm is over all heads, so the kernel takes only RoPE.
    "olmo2": {},
    # Its RoPE turns neighbours, and not halves.
    "cohere": {},
}
# The norm and the width of RoPE that the kernel takes in.
PROLOGUES = dict.fromkeys(FAMILIES, ("none", 8)) | dict.fromkeys(("qwen3", "gemma3_text"), ("rms_norm", 8))
PROLOGUES |= {"phi3": ("none", 4), "cohere": ("none", 0)}


@pytest.fixture(autouse=True)
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)


def assert_whole_and_in_place(model):
    report = trt_collectives.explain(model)
    assert (report.engines, report.in_pytorch) == (2, {})
    assert [state.is_aliased for state in report.state][: len(model.layout.caches)] == [True] * len(model.layout.caches)
    assert len(model.layout.kernel_calls) == len(model.layout.caches) // 2 and not model.layout.masked_caches


@pytest.mark.parametrize("family", slow_but_for("qwen3", FAMILIES))
def test_a_family_gives_eagers_tokens(family):
    """Both the prompts and the new tokens outrun the windows."""
    whole = causal_lms.with_random_vectors(causal_lms.tiny(family, **FAMILIES[family]))
    model = causal_lms.compiled(causal_lms.sharded(whole))
    assert_whole_and_in_place(model)
    assert trt_collectives.explain(model).collectives
    last = model.layout.kernel_calls[-1]
    assert (last.norm.partition(" ")[0], last.rotary_dim) == PROLOGUES[family]
    assert_generates_alike(model, whole, prompts(7, 2, 5), max_new_tokens=8)


@pytest.mark.slow
def test_transformers_own_plan_in_bfloat16(tmp_path):
    whole = causal_lms.tiny(initializer_range=0.1).bfloat16()
    folders = [tmp_path]
    if dist.get_rank() == 0:
        whole.save_pretrained(tmp_path)
    dist.broadcast_object_list(folders)
    plan = transformers.DistributedConfig(tp_size=2, tp_plan="auto")
    sharded = transformers.AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=plan)
    model = causal_lms.compiled(sharded, max_batch=1)
    assert_whole_and_in_place(model)
    assert_generates_alike(model, sharded, prompts(6), tolerance=0.03)
    assert [(cache.dtype, cache.shape[1]) for cache in model.runner.cache.tensors] == [(torch.bfloat16, 1)] * 2


@pytest.mark.slow
def test_a_model_that_is_not_sharded_needs_no_peer_and_is_left_as_it_was():
    if dist.get_rank() == 0:
        whole = causal_lms.tiny("gpt2", max_position_embeddings=20).train()
        model = causal_lms.compiled(whole)
        assert whole.training and whole.config._attn_implementation == "eager"
        assert_whole_and_in_place(model)
        assert_generates_alike(model, whole.eval(), prompts(14, 3))


UNSHARDED = {
    "sinks": ("gpt_oss", WINDOW_THEN_FULL | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "chunks of 4": (
        "llama4_text",
        {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 48, "no_rope_layers": [0]}
        | {"layer_types": ["chunked_attention"]},
    ),
}


@pytest.mark.slow
def test_sinks_on_one_rank_and_chunks_on_the_other():
    feature, (family, changes) = list(UNSHARDED.items())[dist.get_rank()]
    whole = causal_lms.with_random_vectors(causal_lms.tiny(family, **changes))
    model = causal_lms.compiled(whole)
    assert feature in str(trt_collectives.explain(model)) and not model.layout.masked_caches
    assert_generates_alike(model, whole, prompts(7, 2, 5), max_new_tokens=8)


@pytest.mark.slow
def test_a_rule_or_a_cache_that_the_kernel_does_not_know_is_left_to_tensorrt(monkeypatch):
    """In the first layer alone. On rank 0 a mask hides each third key, and on rank 1 the keys are changed."""
    whole = causal_lms.tiny("qwen2", use_sliding_window=True, **WINDOW_THEN_FULL)
    if dist.get_rank() == 0:
        rule = transformers.masking_utils.and_masks(lambda _b, _h, q, k: (k <= q) & ((k % 3 > 0) | (k == q)))
        monkeypatch.setattr(transformers.masking_utils, "sliding_window_causal_mask_function", lambda _: rule)
        whole.config.sliding_window = 20
    else:

        class Doubling:
            def __init__(self, cache):
                self._cache = cache

            def update(self, *args, **kwargs):
                keys, values = self._cache.update(*args, **kwargs)
                return keys * 2, values

        def wrap_cache(_module, args, kwargs):
            [name] = kwargs.keys() & {"cache", "past_key_values"}
            return args, kwargs | {name: Doubling(kwargs[name])}

        whole.model.layers[0].self_attn.register_forward_pre_hook(wrap_cache, with_kwargs=True)
    model = causal_lms.compiled(whole)
    assert ([call.cache for call in model.layout.kernel_calls], model.layout.masked_caches) == ([1], [0, 1])
    assert ("its mask is not a causal one", "changes its keys")[dist.get_rank()] in str(trt_collectives.explain(model))
    assert_generates_alike(model, whole, prompts(7, 2, 5), max_new_tokens=8)


@pytest.mark.slow
def test_float16_far_into_a_long_cache_with_the_kernel_on_one_rank_and_without_on_the_other():
    """TensorRT's kernel for one query in float16 is reported to ignore its mask from about 1,088 positions."""
    trt_collectives.enable(backend="plugin", attention_kernel=dist.get_rank() == 0)
    whole = causal_lms.tiny(initializer_range=0.15, head_dim=64).half()
    model = causal_lms.compiled(whole, max_batch=2, max_length=1200)
    assert bool(model.layout.kernel_calls) == (dist.get_rank() == 0)
    assert_generates_alike(model, whole, prompts(1150, 3), tolerance=0.02, max_new_tokens=3)


@pytest.mark.slow
def test_a_model_that_was_made_in_inference_mode_compiles_in_it_on_one_rank_and_outside_on_the_other():
    with torch.inference_mode():
        whole = causal_lms.with_random_vectors(causal_lms.tiny())
    with torch.inference_mode(dist.get_rank() == 0):
        model = causal_lms.compiled(whole)
    assert all(parameter.requires_grad for parameter in whole.parameters())
    assert_generates_alike(model, whole, prompts(5, 2))


def test_tensorrts_own_collective_layers_and_attention():
    trt_collectives.enable(backend="native", timeout=120)
    whole = causal_lms.tiny()
    model = causal_lms.compiled(causal_lms.sharded(whole))
    report = trt_collectives.explain(model)
    assert {each.placement for each in report.collectives} == {"native"}
    assert "reads all of max_length however little is filled: 1,280 bytes for each row" in str(report)
    for lengths in ((5, 2), (1,), (3, 3, 4)):
        assert_generates_alike(model, whole, prompts(*lengths))
    # Its contexts hold torch's communicator.
    trt_collectives.disconnect()
    trt_collectives.connect(model)
    assert_generates_alike(model, whole, prompts(5, 2))


@pytest.mark.slow
def test_a_setting_that_splits_the_engines_is_warned_of_and_saved(caplog, tmp_path):
    trt_collectives.enable(backend="plugin", fused_all_reduce=False, timeout=120)
    whole = causal_lms.tiny()
    model = causal_lms.compiled(causal_lms.sharded(whole), torch_executed_ops={torch.ops.aten.sigmoid.default})
    assert len(engines_of(model.prefill)) == len(engines_of(model.decode)) == 2
    for stage in ("prefill", "decode"):
        assert re.search(rf"{stage} is split into 2 engine.* aten::sigmoid at .*activations.py:\d+", caplog.text)
    assert {each.strategy for each in trt_collectives.explain(model).collectives} == {"direct"}
    # Each has the batch. No transposed weight is handed on.
    engines = engines_of(model.decode)
    handed_on = [tuple(each.cuda_engine.get_tensor_shape(name)) for each in engines for name in each.bindings.outputs]
    assert handed_on and [shape for shape in handed_on if len(shape) > 1 and -1 not in shape] == []
    model.save(tmp_path)
    for each in (model, trt_collectives.load_causal_lm(tmp_path)):
        assert_generates_alike(each, whole, prompts(5, 2))
        assert_generates_alike(each, whole, prompts(6))


@pytest.mark.slow
@needs_fake_gpu
def test_a_kernel_that_is_wrong_on_one_gpu_raises_on_all_ranks_and_names_the_option(monkeypatch):
    if dist.get_rank() == 1:
        monkeypatch.setattr(
            attention, "launch", lambda *args, stock=attention.launch, **fields: stock(*args, **fields) + 1
        )
    # Checks are remembered, and no other test has this width.
    with pytest.raises(trt_collectives.CollectiveError, match="attention_kernel=False"):
        causal_lms.compiled(causal_lms.sharded(causal_lms.tiny(head_dim=12)))


@pytest.mark.slow
def test_the_original_shares_its_matrices_and_models_that_are_dropped_free_their_memory():
    whole = causal_lms.tiny(tie_word_embeddings=True)
    model = causal_lms.compiled(original := causal_lms.sharded(whole))
    assert model.runner.cache is None
    matrices = [causal_lms.local(x) for x in original.parameters() if x.dim() == 2]
    assert {x.untyped_storage().data_ptr() for x in matrices} == {x.data_ptr() for x in model.weights.values()}
    assert sum(x.nbytes for x in matrices) == sum(x.nbytes for x in model.weights.values())
    assert_generates_alike(original, whole, prompts(5, 2))
    weight = weakref.ref(original.lm_head.weight)
    del original, matrices
    collect()
    assert weight() is None
    assert_generates_alike(model, whole, prompts(5, 2))
    memory = [StorageWeakRef(x.untyped_storage()) for x in (*model.runner.cache.tensors, *model.weights.values())]
    modules = list(map(weakref.ref, (model, model.prefill, model.decode)))
    del model
    # At once, with no collection of cycles.
    assert [each.expired() for each in memory] == [True] * len(memory)
    collect()
    assert [module() for module in modules] == [None] * 3
