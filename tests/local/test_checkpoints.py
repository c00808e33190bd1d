"""What is read from a checkpoint, and what is refused."""

import contextlib
import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
import transformers

import trt_collectives
from tests.support import causal_lms, quantized_checkpoints
from tests.support.compiler import require_plugins
from tests.support.launch import mpirun_command, run
from tests.support.programs import fake_world
from tests.support.quantized_checkpoints import EXPECTED, WITH_QUANTIZERS, folder_of
from trt_collectives import CaptureError
from trt_collectives.llm.checkpoint import lazy
from trt_collectives.llm.checkpoint.plan import heads_of
from trt_collectives.llm.checkpoint.schemes import Scheme
from trt_collectives.llm.checkpoint.weights import weights_in
from trt_collectives.llm.sources import model_from
from trt_collectives.ops.dtypes import FP8

LIMITS = {"max_batch": 1, "max_length": 20}


def compile_offline(source, ranks=2, capability=(8, 9), **arguments):
    with fake_world(ranks), trt_collectives.offline(capability):
        return trt_collectives.compile_causal_lm(source, **LIMITS | arguments)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    causal_lms.tiny().save_pretrained(tmp_path)
    return tmp_path


def test_each_query_head_is_on_one_rank_with_its_kv_head():
    for heads, kv_heads in [(9, 3), (28, 4), (32, 8), (7, 1), (5, 5)]:
        for ranks in range(1, heads + 1):
            shares = [heads_of(heads, kv_heads, ranks, position) for position in range(ranks)]
            assert [head for own, _ in shares for head in own] == list(range(heads))
            for own, own_kv in shares:
                local = [own_kv[index // (len(own) // len(own_kv))] for index in range(len(own))]
                assert own and local == [head // (heads // kv_heads) for head in own]


def test_views_of_stored_tensors_give_the_elements_that_torchs_would(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_ELEMENTS_IN_A_READ", 20)
    tensors = {"a": torch.randn(7, 9), "b": torch.randn(4, 9), "scale": torch.randn(3, 2)}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    stored = lazy.tensors_in(tmp_path / "file")
    joined = lazy.cat([stored["a"], stored["b"], stored["scale"].spread((5, 9), (2, 5))], 0)
    view = joined.narrow(1, 1, 7).transpose(0, 1).with_leading_dimension()
    spread = tensors["scale"].repeat_interleave(2, 0).repeat_interleave(5, 1)[:5, :9]
    whole = torch.cat([tensors["a"], tensors["b"], spread])[:, 1:8].T[None]
    for _ in range(30):
        indices = [torch.randperm(size)[: int(torch.randint(size, ())) + 1].sort().values for size in whole.shape]
        expected = whole[:, indices[1]][:, :, indices[2]].double()
        assert torch.equal(view.read(indices, torch.float64, torch.device("cpu")), expected)


def test_a_rank_reads_only_its_slices(folder, monkeypatch):
    read = []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda x, y, stock=torch.Tensor.copy_: (read.append(y), stock(x, y))[1])
    with fake_world(2):
        shard = causal_lms.eager_shard(folder)
    from_files = sum(x.nbytes for x in read if x.dim() == 2 and not x.is_meta)
    assert from_files == sum(x.nbytes for x in shard.parameters() if x.dim() == 2)
    assert from_files == sum(x.nbytes for x in causal_lms.tiny().parameters() if x.dim() == 2) // 2


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: (x / "model.safetensors").unlink(), FileNotFoundError, "has no model.safetensors"),
        (lambda x: (x / "model.safetensors").write_bytes(b"version https"), ValueError, "damaged or incomplete"),
        (lambda x: (x / "config.json").rename(x / "adapter_config.json"), ValueError, "pass the PeftModel"),
        (shutil.rmtree, FileNotFoundError, "neither a folder nor the name of a model"),
        (lambda x: edit_tensors(x, lambda t: t.pop("model.norm.weight")), ValueError, "no tensor for model.norm"),
        (lambda x: edit_config(x, intermediate_size=50), ValueError, r"gate_proj.weight has the shape \[48, 24\]"),
        (lambda x: edit_config(x, quantization_config={"quant_method": "awq"}), ValueError, "quant_method 'awq'"),
        (
            lambda x: (x / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}'),
            ValueError,
            "ModelOpt's NVFP4",
        ),
        (
            lambda x: edit_tensors(x, lambda t: t.update({"lm_head.pre_quant_scale": torch.ones(24)})),
            ValueError,
            "the tensor lm_head.pre_quant_scale",
        ),
        (
            lambda x: edit_tensors(x, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)})),
            ValueError,
            "torch.int8 in lm_head.weight",
        ),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_with_the_cause(folder, spoil, error, message):
    spoil(folder)
    with pytest.raises(error, match=message):
        compile_offline(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ranks": 5}, "over 5 ranks: model.layers.0.self_attn has only 4 attention heads"),
        ({"pp_size": 2}, "pp_size is not supported"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"dtype": "bf16"}, "dtype must be one of .* not 'bf16'"),
        ({"group": [0, 1]}, "group must be a process group"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        compile_offline(folder, **arguments)


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [("gpt2", {}, "no plan for its tensor parallelism"), ("mixtral", {"num_local_experts": 2}, "only 2 experts")],
)
def test_an_impossible_split_is_refused(tmp_path, family, sizes, message):
    causal_lms.tiny(family, **sizes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        compile_offline(tmp_path, ranks=3)


def test_an_unknown_scale_of_one_expert_is_refused(tmp_path):
    causal_lms.tiny("qwen3_moe", num_local_experts=2, num_experts_per_tok=1).save_pretrained(tmp_path)
    name = "model.layers.0.mlp.experts.1.up_proj.pre_quant_scale"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(24)}))
    with pytest.raises(ValueError, match=f"the tensor {name}"):
        compile_offline(tmp_path)


@pytest.mark.parametrize(("stored", "block"), [((3, 1, 8), (1, 0, 1)), ((3, 8, 1), (1, 1, 0)), ((3, 8), None)])
def test_the_scales_of_square_experts_are_not_guessed(tmp_path, stored, block):
    tensors = {"experts.up": torch.ones(3, 8, 8).to(FP8), "experts.up_weight_scale": torch.ones(stored)}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    with contextlib.nullcontext() if block else pytest.raises(ValueError, match="cannot tell how a scale"):
        assert weights_in(lazy.tensors_in(tmp_path / "file"), {"FP8": Scheme()})["experts.up"].block == block


def test_a_name_on_the_hub_is_read_at_one_commit(folder, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: asked.append(revision) or folder)
    model_from("some/model", None, None, torch.device("cpu"), max_length=2)
    assert asked == [None, folder.name, folder.name]


def test_a_loaded_model_takes_no_dtype():
    with pytest.raises(TypeError, match="for a checkpoint's name"):
        compile_offline(causal_lms.tiny(), dtype=torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("name", quantized_checkpoints.SUPPORTED)
def test_a_quantized_checkpoint_computes_what_its_tool_does(name):
    model = causal_lms.eager_shard(folder_of(name))
    logits = model(quantized_checkpoints.request()["input_ids"]).logits
    torch.testing.assert_close(logits, torch.load(folder_of(name) / EXPECTED)["logits"], rtol=0, atol=1e-5)
    held, stored = sum(x.nbytes for x in model.state_dict().values()), (folder_of(name) / "model.safetensors").stat()
    assert 0.95 < held / stored.st_size < 1.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "message"),
    [
        ("compressed-int8", (8, 9), "weights in INT8 by channel"),
        ("compressed-asymmetric", (8, 9), "asymmetric INT4"),
        ("modelopt-tensor", (8, 0), "compute capability 8.9 or more.* has 8.0"),
    ],
)
def test_another_format_or_too_old_a_gpu_is_refused(name, capability, message):
    with pytest.raises(ValueError, match=message):
        compile_offline(folder_of(name), capability=capability)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modelopt-tensor", "modelopt-older"])
def test_a_model_whose_scales_transformers_has_dropped_is_refused(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name))
    with pytest.raises(CaptureError, match="transformers has dropped its scales; pass the checkpoint's name"):
        compile_offline(model)


@pytest.mark.slow
def test_modules_that_modelopt_or_torchao_has_quantized():
    require_plugins()
    result = run(mpirun_command(2, sys.executable, "-m", "tests.scenarios.quantized_modules"), env=WITH_QUANTIZERS)
    assert result.returncode == 0 and result.stdout.count("is right") == 12, result.stdout[-4000:]
