"""What ``compile_causal_lm`` builds and refuses, and what it says meanwhile."""

import json
import re
import types
import zipfile

import pytest
import torch
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.programs import fake_world, slow_but_for
from trt_collectives import CaptureError
from trt_collectives.compiler import stepping
from trt_collectives.formats.versions import CAUSAL_LM_FORMAT
from trt_collectives.integrations.patching import Symbol
from trt_collectives.llm import entry
from trt_collectives.llm.layout import Layout, profile_for
from trt_collectives.serving import progress

LIMITS = {"max_batch": 2, "max_length": 20}


@pytest.mark.parametrize("max_batch", slow_but_for(4, [1, 4]))
def test_the_plans_hold_no_weights_and_no_cache_is_allocated(max_batch, monkeypatch, capsys):
    """The build also tells of its progress."""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.02)
    sizes = {"vocab_size": 32768, "hidden_size": 512, "intermediate_size": 16384, "head_dim": 128}
    with fake_world(2), trt_collectives.offline() as build:
        original = causal_lms.sharded(causal_lms.tiny(**sizes, tie_word_embeddings=True).bfloat16())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            model = trt_collectives.compile_causal_lm(original, max_batch=max_batch, max_length=1 << 20)
    # The largest is that of gate and up together. A cache has 256 MiB for each row, and the embedding 32 MiB.
    assert max(event.nbytes() for event in profile.profiler.kineto_results.events()) == 16 << 20
    # A plan has about 2 MB of kernels for each profile. Each matrix but those of attention has 8 MB or more.
    # Without plugins, decode also has a table of the positions, in int64.
    profiles = len(model.layout.prefill_profiles), len(model.layout.decode_profiles)
    limits = 4e6 * profiles[0], (4e6 + (8 << 20)) * profiles[1]
    assert all(len(engine.plan) < limit for engine, limit in zip(build.engines, limits, strict=True))
    assert 0.99 < sum(x.nbytes for x in model.weights.values()) / causal_lms.shard_bytes(original) < 1
    stages = dict.fromkeys(re.findall(r"s\] compiling LlamaForCausalLM: (\w+)", capsys.readouterr().err))
    assert list(stages) == ["tracing", "lowering", "converting", "building", "done"]
    with pytest.raises(RuntimeError, match="offline"):
        model.generate(**causal_lms.prompts(2), max_new_tokens=1)


def test_truncate_double_moves_no_example_of_a_weight_or_a_cache_to_the_device():
    """There each would become dense."""
    with trt_collectives.offline(), stepping.building():
        import torch_tensorrt

        def devices(*dtypes):
            specs = [torch_tensorrt.Input((64, 64), dtype=dtype) for dtype in dtypes]
            return {
                x.device.type
                for x in Symbol("torch_tensorrt.dynamo.conversion.truncate_double:get_torch_inputs").get()(
                    specs, torch.device("meta")
                )
            }

        assert (devices(torch.float16, torch.int64), devices(torch.float16, torch.float64)) == ({"cpu"}, {"meta"})


@pytest.mark.parametrize(
    ("max_batch", "max_length"), [(1, 2), (1, 9999), (2, 700), (16, 100), (16, 9999), (5000, 9999)]
)
def test_a_call_of_prefill_is_bounded_in_tokens_of_the_whole_batch_and_still_large(max_batch, max_length):
    profiles = Layout.of([], torch.ones(1), max_batch, max_length).prefill_profiles
    assert len(profiles) <= 7
    for batch in range(1, max_batch + 1):
        rows, tokens = profiles[profile_for(batch, profiles)]
        assert batch <= rows and rows * tokens <= max(2048, 2 * rows)
        assert tokens == max_length or batch * tokens >= 400


def test_limits_whose_cache_cannot_fit_are_refused_before_tracing(monkeypatch):
    monkeypatch.delattr(entry, "Trace")
    # A position takes 128 bytes, and 2 of the 80 GiB are left for activations.
    with (
        trt_collectives.offline(),
        pytest.raises(ValueError, match=rf"takes 128,000,000,000 bytes .* below {(78 << 30) // 128:,}"),
    ):
        trt_collectives.compile_causal_lm(causal_lms.tiny(), max_batch=1000, max_length=1_000_000)


@torch.library.custom_op("tests::kernel_from_the_hub", mutates_args=())
def kernel_from_the_hub(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the kernel ran")


def give_kernels_from_the_hub(model):
    """As the package kernels leaves them: methods of the instances."""
    layers = [each for module in model.modules() for each in (module, *getattr(module, "_kernel_funcs", {}).values())]
    layers = [each for each in layers if hasattr(each, "kernel_layer_name")]
    assert {each.kernel_layer_name for each in layers} == {"RMSNorm", "SiLU", "rotary_pos_emb"}
    for layer in layers:
        layer.forward = types.MethodType(lambda _, x, *others, **named: kernel_from_the_hub(x), layer)
    return layers


def test_a_sharded_model_with_kernels_from_the_hub_is_exported_without_them():
    with fake_world(2):
        give_kernels_from_the_hub(model := causal_lms.sharded(causal_lms.tiny(use_cache=False)))
        code = trt_collectives.export(model, (torch.ones(1, 3, dtype=torch.int64),)).graph_module.code
    assert "aten.silu" in code and "kernel_from_the_hub" not in code


@pytest.mark.slow
def test_a_model_with_kernels_from_the_hub_is_traced_without_them_and_keeps_them(tmp_path):
    """The model also saves and compiles again."""
    with torch.inference_mode():
        model = causal_lms.tiny()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    layers = give_kernels_from_the_hub(model)
    kernels = [layer.forward for layer in layers]
    first, second = (entry.lower_causal_lm(model, **LIMITS) for _ in range(2))
    assert [layer.forward for layer in layers] == kernels
    assert [x.data_ptr() for x in first.weights.values()] == [x.data_ptr() for x in second.weights.values()]

    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), expected, rtol=0, atol=0)
    causal_lms.assert_generates_alike(first, reloaded, causal_lms.prompts(5, 2))


@pytest.mark.parametrize(
    ("most", "message"),
    [(4, "branches on a size:.*5 <= "), (1, r"needs input_ids.shape\[1\] > 1, .*test_generation.py")],
)
def test_a_branch_on_a_size_that_the_engines_would_not_take_is_refused(most, message):
    """torch notices the first, and takes the second as given."""
    model = causal_lms.tiny()
    model.model.norm.register_forward_hook(lambda _module, _args, y: y * 2 if y.shape[1] > most else y)
    with pytest.raises(CaptureError, match=f"(?s){message}"):
        entry.lower_causal_lm(model, **LIMITS)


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


def with_a_bias_in_attention():
    attention = (model := causal_lms.tiny()).model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"bias": torch.ones(1)}), with_kwargs=True
    )
    return model


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ["a/name"], TypeError, "expected a checkpoint's name, or a Hugging Face causal LM .* not list"),
        (lambda: causal_lms.tiny().model, TypeError, "not LlamaModel"),
        (t5, CaptureError, "it has an encoder"),
        (lambda: causal_lms.tiny("mamba"), CaptureError, "other state than keys and values"),
        (with_a_bias_in_attention, CaptureError, "takes the tensor bias"),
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

    refused(FileNotFoundError, "no saved model in .*rank0, and the folder has no other rank")
    (tmp_path / "rank1.pt2").touch()
    refused(FileNotFoundError, "no saved model in .*rank0, and the folder has rank1.pt2")
    (tmp_path / "rank0.pt2").write_text("half a file")
    refused(ValueError, "is damaged")
    write("another.json", {})
    refused(ValueError, "was not saved from compile_causal_lm")
    write("trt_collectives_causal_lm.json", {"format": CAUSAL_LM_FORMAT + 1})
    refused(ValueError, "upgrade")
