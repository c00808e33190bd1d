"""Models with LoRA, from peft."""

import pytest
import torch

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import require_plugins
from tests.support.programs import rank

pytestmark = [pytest.mark.ranks(2), pytest.mark.slow]


@pytest.fixture(autouse=True)
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def sharded_with_lora(tmp_path, dtype):
    import peft

    base = causal_lms.with_random_vectors(causal_lms.tiny(attention_bias=True, initializer_range=0.1)).to(dtype)
    sharded = causal_lms.loaded_in_shards(base, tmp_path / "base")
    whole = with_lora(base)
    return whole, peft.PeftModel.from_pretrained(sharded, causal_lms.shared_folder(tmp_path, whole.save_pretrained))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.05)], ids=str)
def test_a_layer_and_its_adapter_share_an_all_reduce_and_its_epilogue(tmp_path, dtype, tolerance):
    whole, sharded = sharded_with_lora(tmp_path, dtype)
    model = causal_lms.compiled(sharded, max_batch=1)
    assert causal_lms.epilogues_of(model) == ["bias+residual+rms_norm", "residual+rms_norm"]
    torch.testing.assert_close(model(**prompts(6)).logits, whole(**prompts(6)).logits, rtol=0, atol=tolerance)
    assert_generates_alike(model, whole, prompts(6), tolerance=tolerance, max_new_tokens=2)


def test_an_adapter_that_differs_between_ranks_keeps_its_own_all_reduce(tmp_path):
    _, sharded = sharded_with_lora(tmp_path, torch.float32)
    sharded.base_model.model.model.layers[0].mlp.down_proj.lora_B.default.weight.data *= 1 + rank()
    model = causal_lms.compiled(sharded, max_batch=1)
    torch.testing.assert_close(model(**prompts(6)).logits, sharded(**prompts(6)).logits, rtol=0, atol=2e-4)


def test_unsharded_lora_on_one_rank_and_dora_on_the_other():
    whole = with_lora(causal_lms.tiny(), use_dora=rank() == 1)
    assert_generates_alike(causal_lms.compiled(whole, max_batch=1), whole, prompts(5))


def test_an_adapter_of_the_prompt_is_refused():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(trt_collectives.CaptureError, match="its adapter adds to the prompt"):
        causal_lms.compiled(peft.get_peft_model(causal_lms.tiny(), config))
