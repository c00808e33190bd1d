"""What ``compile_causal_lm`` builds and refuses, and what it says meanwhile."""

import json
import re
import zipfile

import pytest
import torch
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.programs import fake_world
from trt_collectives import CaptureError
from trt_collectives.generation import entry, files, progress

LIMITS = {"max_batch": 2, "max_length": 20}


@pytest.mark.parametrize("max_batch", [1, 4])
def test_both_profiles_share_one_copy_of_this_ranks_weights(max_batch, monkeypatch, capsys):
    """Tied embeddings too. The build also tells of its progress."""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.02)
    # Each matrix but those of attention is over a tenth of the shard. A plan also holds about 2 MB for each profile.
    sizes = {"vocab_size": 32768, "hidden_size": 512, "intermediate_size": 16384, "head_dim": 128}
    with fake_world(2), trt_collectives.offline() as build:
        model = causal_lms.sharded(causal_lms.tiny(**sizes, tie_word_embeddings=True).bfloat16())
        trt_collectives.compile_causal_lm(model, max_batch=max_batch, max_length=4096)
    [engine] = build.engines
    assert 1 <= len(engine.plan) / causal_lms.shard_bytes(model) < 1.1
    stages = dict.fromkeys(re.findall(r"s\] compiling LlamaForCausalLM: (\w+)", capsys.readouterr().err))
    assert list(stages) == ["tracing", "lowering", "converting", "building", "done"]


def test_other_ranks_say_nothing_of_their_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.0)
    with fake_world(2, own_rank=1), progress.shown("a model"):
        causal_lms.tiny()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_batch": 0}, ValueError, "max_batch must be a whole number, 1 or more, not 0"),
        ({"max_length": 20.0}, ValueError, "max_length must be a whole number"),
        ({"max_length": 1}, ValueError, "2 or more"),
        ({"fused_all_reduce": True}, TypeError, "pass it to trt_collectives.enable"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        trt_collectives.compile_causal_lm(causal_lms.tiny(), **LIMITS | arguments)


def t5():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: "a/name", TypeError, "expected a Hugging Face causal LM, .* not str"),
        (lambda: causal_lms.tiny().model, TypeError, "not LlamaModel"),
        (t5, CaptureError, "it has an encoder"),
        (lambda: causal_lms.tiny("mamba"), CaptureError, "other state than keys and values"),
        (lambda: causal_lms.tiny("gpt_oss", num_local_experts=4), CaptureError, "takes the tensor s_aux"),
        (lambda: causal_lms.tiny().double(), CaptureError, "not 4-D of torch.float64"),
        (lambda: causal_lms.tiny("gpt2", max_position_embeddings=16), ValueError, "has only 16 positions"),
        (lambda: causal_lms.tiny(**DYNAMIC_ROPE), ValueError, "use max_length=16 or less"),
    ],
)
def test_models_that_would_give_other_tokens_are_refused(make, error, message):
    with trt_collectives.offline(), pytest.raises(error, match=message):
        trt_collectives.compile_causal_lm(make(), **LIMITS)


def test_without_transformers_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(entry.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match="the extra `transformers`"):
        trt_collectives.compile_causal_lm(torch.nn.Identity(), **LIMITS)


def test_a_model_as_loaded_is_told_both_ways_to_compile_and_the_second_works():
    model, input_ids = causal_lms.tiny(), torch.ones(1, 3, dtype=torch.int64)
    with trt_collectives.offline() as build:
        import torch_tensorrt

        with pytest.raises(CaptureError, match=r"DynamicCache.*compile_causal_lm.*config.use_cache = False"):
            torch_tensorrt.compile(model, ir="dynamo", inputs=[input_ids])
        model.config.use_cache = False
        torch_tensorrt.compile(model, ir="dynamo", inputs=[input_ids])
    assert len(build.engines) == 1


def test_files_that_cannot_be_loaded(tmp_path):
    def refused(error, message):
        with trt_collectives.offline(), pytest.raises(error, match=message):
            trt_collectives.load_causal_lm(tmp_path)

    def write(name, content):
        with zipfile.ZipFile(tmp_path / "rank0.pt2", "w") as archive:
            archive.writestr(f"rank0/extra/{name}", json.dumps(content))

    refused(FileNotFoundError, "the folder has no saved model")
    (tmp_path / "rank1.pt2").touch()
    refused(FileNotFoundError, r"there is no .*rank0.pt2, and the folder has rank1.pt2")
    (tmp_path / "rank0.pt2").write_text("half a file")
    refused(ValueError, "is damaged")
    write("another.json", {})
    refused(ValueError, "was not saved from compile_causal_lm")
    write("trt_collectives_causal_lm.json", {"format": files.FORMAT + 1})
    refused(ValueError, "upgrade")
