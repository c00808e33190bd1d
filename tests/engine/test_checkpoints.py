"""``compile_causal_lm`` from a checkpoint's name, on real ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import causal_lms, families
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import on_the_device, require_plugins, running_engines
from tests.support.programs import group_of, rank, size
from trt_collectives import CollectiveError

pytestmark = pytest.mark.ranks(2)

NORM = "residual+rms_norm"
# The ranks divide neither the heads nor the vocabulary, and q, k and v are one matrix, as are gate and up.
JOINED = {"num_attention_heads": 6, "num_key_value_heads": 3, "vocab_size": 65, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    with on_the_device():
        whole = causal_lms.with_random_vectors(causal_lms.tiny("phi3", **JOINED))
    write = functools.partial(causal_lms.save_checkpoint, whole)
    return whole, causal_lms.shared_folder(tmp_path_factory.mktemp("checkpoint"), write)


class TestOneModel:
    @pytest.fixture(scope="class", autouse=True)
    def engines(self):
        require_plugins()
        with running_engines(), on_the_device():
            trt_collectives.enable(backend="plugin", timeout=120)
            yield

    @pytest.fixture(scope="class")
    def model(self, engines, checkpoint):
        return causal_lms.compiled(str(checkpoint[1]), max_batch=3, max_length=100)

    def test_each_rank_has_its_heads_and_gives_the_unsharded_tokens(self, model, checkpoint):
        [call] = model.layout.kernel_calls
        assert (call.heads, call.kv_heads) == [(4, 2), (2, 1)][rank()]
        assert causal_lms.epilogues_of(model) == [NORM] * 2
        # The embedding and the head are one, and each matrix of the layer is an input.
        assert len(model.weights) == 5
        assert_generates_alike(model, checkpoint[0], prompts(7, 2, 5))

    def test_a_call_gives_the_logits_of_all_positions(self, model, checkpoint):
        """In two chunks, and with padding on either side."""
        request = prompts(100, 100, 97)
        request["attention_mask"][1, 90:] = 0
        is_token = request["attention_mask"].bool()
        labels = request["input_ids"].where(is_token & is_token.roll(1, 1), -100)
        actual, expected = (each(**request, labels=labels) for each in (model, checkpoint[0]))
        torch.testing.assert_close(actual.logits[is_token], expected.logits[is_token], rtol=0, atol=2e-4)
        torch.testing.assert_close(actual.loss, expected.loss)
        one = request["input_ids"][:1, :1]
        torch.testing.assert_close(model(one, return_dict=False)[0], checkpoint[0](one).logits, rtol=0, atol=2e-4)

    def test_a_call_that_one_rank_refuses_fails_on_all(self, model):
        with pytest.raises((ValueError, CollectiveError)[rank()], match="output_hidden_states is not supported"):
            model(**prompts(3), output_hidden_states=rank() == 0)
        with pytest.raises(ValueError, match="max_length=100"):
            model(**prompts(101))

    def test_followers_serve_calls_too(self, model, checkpoint):
        if rank() > 0:
            model.follow()
            return
        actual, expected = (each(**prompts(5, 5), logits_to_keep=2).logits for each in (model, checkpoint[0]))
        model.release()
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)

    def test_a_pipeline_takes_it_for_text_and_for_chat(self, model, checkpoint, caplog, monkeypatch):
        monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint[1])
        ours, theirs = (
            transformers.pipeline("text-generation", model=each, tokenizer=tokenizer) for each in (model, checkpoint[0])
        )
        for inputs in ("Hello", [{"role": "user", "content": "Hi"}], ["a", "Two prompts"]):
            arguments = {"max_new_tokens": 4, "do_sample": False, "batch_size": 2}
            assert ours(inputs, **arguments) == theirs(inputs, **arguments)
        assert "not supported" not in caplog.text

    def test_continuous_batching_and_token_types_are_refused(self, model):
        with pytest.raises(ValueError, match="generate_batch"):
            model.generate_batch([[1, 2]])
        with pytest.raises(ValueError, match="token_type_ids"):
            model.generate(**prompts(2), token_type_ids=torch.zeros(1, 2, dtype=torch.int64), max_new_tokens=1)


@pytest.fixture
def enabled(engines):
    require_plugins()
    trt_collectives.enable(backend="plugin", timeout=120)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 1), (6, 3), (6, 2), (5, 5)])
@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_any_numbers_of_heads_and_ranks(family, heads, kv_heads, tmp_path):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "intermediate_size": 50, "vocab_size": 67}
    whole = causal_lms.with_random_vectors(causal_lms.tiny(family, hidden_size=30, **sizes))
    write = functools.partial(whole.save_pretrained, max_shard_size="20KB")
    shard = causal_lms.eager_shard(causal_lms.shared_folder(tmp_path, write))
    input_ids = prompts(4, 4)["input_ids"]
    torch.testing.assert_close(shard(input_ids).logits, whole(input_ids).logits, rtol=0, atol=2e-4)
    dist.all_reduce(columns := torch.tensor(shard.model.layers[0].self_attn.o_proj.weight.shape[1]))
    assert columns == heads * 8


def test_the_text_of_a_model_that_transformers_knows_only_with_its_images(tmp_path):
    vision = {"model_type": "pixtral", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Mistral3Config(text_config=families.config_of("ministral3").to_dict(), vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    shard = causal_lms.eager_shard(causal_lms.shared_folder(tmp_path, whole.save_pretrained))
    torch.testing.assert_close(shard(**prompts(4)).logits, whole(**prompts(4)).logits, rtol=0, atol=2e-4)
    assert not [name for name, _ in shard.named_parameters() if "vision_tower" in name]


def test_a_file_that_one_rank_lacks_fails_all(enabled, checkpoint, tmp_path):
    with pytest.raises((CollectiveError, FileNotFoundError)[rank()], match=r"has no config\.json"):
        causal_lms.compiled(tmp_path if rank() else checkpoint[1])


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_group_that_shares_one_kv_head_in_another_dtype_saves_and_loads(enabled, tmp_path):
    whole = causal_lms.tiny(num_attention_heads=3, num_key_value_heads=1, initializer_range=0.1)
    folder, group = causal_lms.shared_folder(tmp_path, whole.save_pretrained), group_of(2, 0)
    if rank() == 1:
        with pytest.raises(ValueError, match="a process group that this rank is in"):
            causal_lms.compiled(folder, group=group)
        return
    causal_lms.compiled(folder, group=group, dtype="float16", max_batch=2).save(folder / "compiled")
    model = trt_collectives.load_causal_lm(folder / "compiled")
    assert model.layout.caches == [(1, 8, "float16")] * 2
    assert_generates_alike(model, whole, prompts(5, 2), tolerance=0.01)
    assert model(**prompts(3)).logits.dtype == torch.float16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "gpt_oss", "llama4", "granite", "gemma3"])
def test_todays_families_stay_in_the_engines_with_their_epilogues(enabled, family, tmp_path):
    whole = families.tiny(family)
    folder = causal_lms.shared_folder(tmp_path, functools.partial(families.save, family))
    model = causal_lms.compiled(folder, max_batch=2, max_length=12)
    report, layers = trt_collectives.explain(model), whole.config.get_text_config().num_hidden_layers
    assert (report.engines, report.in_pytorch, len(model.layout.kernel_calls)) == (2, {}, layers)
    # gpt-oss's plan leaves attention whole.
    epilogues = causal_lms.epilogues_of(model)
    assert len(epilogues) == layers * (1 if family == "gpt_oss" else 2)
    assert all(each.endswith(NORM) for each in epilogues), epilogues
    assert sum(x.nbytes for x in model.weights.values()) < 0.75 * causal_lms.shard_bytes(whole)

    request = prompts(7, 2)
    if family == "gemma3":
        request["token_type_ids"] = torch.zeros_like(request["input_ids"])
        with pytest.raises(ValueError, match="token_type_ids"):
            model.generate(**request | {"token_type_ids": request["attention_mask"]}, max_new_tokens=1)
    assert_generates_alike(model, whole, request, max_new_tokens=4)


def test_a_model_that_transformers_has_cut_into_stages_is_refused(tmp_path):
    folder = causal_lms.shared_folder(tmp_path, causal_lms.tiny(num_hidden_layers=2).save_pretrained)
    plan = transformers.DistributedConfig(pp_size=size())
    with pytest.raises(trt_collectives.CaptureError, match="pp_size"):
        causal_lms.compiled(transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan))
