"""The examples, the manual's samples and the benchmarks' GPU paths all run."""

import functools
import os
import re
import sys

import diffusers
import numpy as np
import pytest
import torch
from packaging.version import Version
from PIL import Image

from tests.support import causal_lms, pipelines
from tests.support.compiler import HAS_GPU, needs_fake_gpu, require_plugins, require_room_for
from tests.support.launch import CPP_BUILD, ROOT, mpirun_command, run
from trt_collectives.cli.demo import _without_import_warnings, small_llama
from trt_collectives.cli.main import main
from trt_collectives.integrations import tensorrt

AGREES = "with the unsharded model"


def output_of(command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


@functools.cache
def output_of_the_demo():
    return output_of(mpirun_command(2, sys.executable, "-m", "trt_collectives", "demo"))


@pytest.mark.slow
def test_the_demo():
    output = output_of_the_demo()
    # Each engine also sums the embedding and gathers the logits.
    held = r"12 collectives inside, 2 with rms_norm, 8 with residual\+rms_norm"
    assert len(re.findall(rf"rank \d: 2 engines of .* of weights, {held}; .*: ok", output)) == 2, output
    assert ("from the engines" if HAS_GPU else "from the lowered graph over gloo") in output


@pytest.mark.slow
@needs_fake_gpu
def test_the_demo_prints_only_its_own_lines():
    """On a GPU, NCCL and TensorRT may add theirs."""
    known = r"\[ *[\d.]+ s\] |rank \d: |$|> What is|b['\"]"
    assert not [line for line in output_of_the_demo().splitlines() if not re.match(known, line)]


def answer_of(model, tokenizer, prompt, tokens):
    input_ids = tokenizer(f"Q {prompt} A", return_tensors="pt")["input_ids"]
    new = model.generate(input_ids, max_new_tokens=tokens)[0, input_ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.slow
def test_the_demo_answers_with_another_family_that_has_fewer_kv_heads_than_ranks(tmp_path):
    model = causal_lms.tiny("gemma3_text", num_key_value_heads=1, sliding_window=4)
    tokenizer, prompt = causal_lms.save_checkpoint(model, tmp_path), """-it's "$HOME" $(x) 'y'"""
    make = ["make", "-o", "build", "demo", f"CHECKPOINT={tmp_path}", f"PROMPT={prompt}", "TOKENS=5"]
    output = output_of(make)
    assert output.count(": ok") == 2
    assert f"> {prompt}\n{answer_of(model, tokenizer, prompt, 5)}\n" in output


@pytest.mark.slow
def test_the_example_of_generation_compiles_once_and_streams_on_one_rank(tmp_path):
    require_plugins()
    tokenizer = causal_lms.save_checkpoint(model := causal_lms.tiny(), tmp_path)
    example = ["-m", "tests.scenarios.example", "examples/generate.py", tmp_path, tmp_path / "compiled", "Hello"]
    output = output_of(mpirun_command(2, sys.executable, *example))
    assert output.count(answer_of(model, tokenizer, "Hello", 64).strip()) == 2


@pytest.mark.slow
def test_the_example_of_serving_goes_on_after_a_refusal(tmp_path):
    require_plugins()
    tokenizer = causal_lms.save_checkpoint(model := causal_lms.tiny(), tmp_path)
    (tmp_path / "lines").write_text(f"{'a' * 1000}\nHello\n\n")
    example = ["-m", "tests.scenarios.example", "--once", "examples/serve.py", tmp_path]
    with (tmp_path / "lines").open() as lines:
        output = output_of(mpirun_command(2, sys.executable, *example), stdin=lines)
    assert output.count("refused: the request is for") == 1
    assert output.count(answer_of(model, tokenizer, "Hello", 64).strip()) == 1


@pytest.mark.slow
def test_the_example_of_a_picture_compiles_once_and_writes_the_unsharded_one(tmp_path):
    require_plugins()
    pipeline, _ = pipelines.tiny(pipelines.flux)
    pipeline.save_pretrained(tmp_path)
    example = ["-m", "tests.scenarios.example", "examples/picture.py", tmp_path, tmp_path / "compiled", "a cat"]
    output_of(mpirun_command(2, sys.executable, *example, tmp_path / "cat.png", "--side=6", "--steps=2"))
    whole = diffusers.DiffusionPipeline.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).to(pipeline.device)
    [expected] = pipelines.picture(whole, {"prompt": "a cat", "height": 6, "width": 6, "num_inference_steps": 2})
    # In bf16, of 255.
    assert np.abs(np.asarray(Image.open(tmp_path / "cat.png"), int) - np.asarray(expected, int)).max() <= 8


def test_the_demo_shows_what_an_import_wrote_if_it_fails(capfd):
    with pytest.raises(ImportError), _without_import_warnings():
        os.write(2, b"the cause")
        raise ImportError
    assert capfd.readouterr().err == "the cause"


def test_full_tensorrt_with_too_old_a_driver_gets_a_hint(monkeypatch, capsys):
    monkeypatch.setattr(tensorrt, "installed_version", {"torch-tensorrt": Version("2.14.0")}.get)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo"]) == 2 and "install a driver for CUDA 13" in capsys.readouterr().err
    assert main(["doctor"]) == 1 and "install a driver for CUDA 13" in capsys.readouterr().out


def test_what_users_copy_disconnects_before_it_destroys_the_process_group():
    """Native engines hold torch's communicator, which must outlive them."""
    files = [*ROOT.glob("examples/*.py"), *ROOT.glob("trt_collectives/cli/*.py")]
    endings = {file.name: re.findall(r"(\S+)\s+dist\.destroy_process_group", file.read_text()) for file in files}
    assert sum(map(len, endings.values())) >= 5
    assert not [name for name, calls in endings.items() if not all(call.endswith("disconnect()") for call in calls)]


def test_a_megatron_block_under_torchrun():
    torchrun = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    assert AGREES in output_of([*torchrun, "--local-addr=127.0.0.1", "examples/megatron_block.py"])


@pytest.mark.slow
def test_a_hugging_face_plan(tmp_path):
    small_llama(2, layers=1).save_pretrained(tmp_path)
    assert AGREES in output_of(mpirun_command(2, sys.executable, "examples/hugging_face_plan.py", tmp_path))


@pytest.mark.slow
def test_a_two_dimensional_mesh():
    require_room_for(4)
    output = output_of(mpirun_command(4, sys.executable, "examples/mesh_2d.py"))
    assert AGREES in output and "2 collective(s) on 2 group(s)" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "call"),
    [("pipeline", "exchange from 0"), ("ring_attention", "exchange to 0"), ("experts", "all_to_all")],
)
def test_the_other_kinds_of_parallelism(example, call):
    output = output_of(mpirun_command(2, sys.executable, f"examples/{example}.py"))
    assert AGREES in output and call in output


def samples(language, *pages):
    return [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)]


def python_samples():
    """Those that build offline come last, so that no other comes to need them, and only where they can run."""
    code = samples("python", "README.md", "docs/usage.md", "docs/state.md", "docs/generation.md", "docs/diffusion.md")
    offline = [sample for sample in code if "offline(" in sample]
    can_build_offline = tensorrt.is_rtx() and not HAS_GPU
    return [sample for sample in code if sample not in offline] + (offline if can_build_offline else [])


def test_with_full_tensorrt_only_the_offline_build_is_left_out_of_the_samples(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_rtx", lambda: False)
    code = "".join(python_samples())
    assert "offline(" not in code and "trt_collectives.lower(" in code


@pytest.mark.slow
def test_the_python_samples(tmp_path):
    require_plugins()
    code = python_samples()
    assert len(code) >= 4
    (tmp_path / "samples.py").write_text("\n".join(code))
    output_of(mpirun_command(2, sys.executable, "-m", "tests.scenarios.manual", tmp_path / "samples.py"))


def test_the_cpp_sample_compiles(tmp_path):
    require_plugins()
    import nvidia

    [code] = samples("cpp", "docs/cpp.md")
    (tmp_path / "server.cpp").write_text(code)
    folders = [ROOT / "trt_collectives" / "include", *(f"{path}/cu13/include" for path in nvidia.__path__)]
    folders += [f"{root}/include"] if (root := os.environ.get("TENSORRT_ROOT")) else ROOT.glob("build/tensorrt-*")
    headers = [f"-isystem{folder}" for folder in folders]
    output_of(["c++", "-std=c++17", "-Wall", "-Werror", "-fsyntax-only", *headers, tmp_path / "server.cpp"])


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, `make bench` runs them in full")
def test_the_gpu_benchmarks_run_on_the_fakes():
    require_plugins()
    output = output_of(mpirun_command(2, sys.executable, "-m", "benchmarks.gpu"))
    assert output.count("eager ran | stock ran | native ran") == 4 and " us" not in output
    assert output_of([CPP_BUILD / "kernel_benchmark_on_fake"]).count("ran on the fake") == 9


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, `make bench` runs it in full")
def test_the_gpu_benchmark_of_generation_runs_on_the_fakes():
    require_plugins()
    output = output_of([sys.executable, "-m", "benchmarks.generation_gpu", "--only", "ours", "eager", "vllm"])
    assert output.count("ran; the first 4 tokens are eager's") == 2 and "tokens/s" not in output


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, `make bench` runs it in full")
def test_the_gpu_benchmark_of_diffusion_runs_on_the_fakes():
    require_plugins()
    output = output_of([sys.executable, "-m", "benchmarks.diffusion_gpu", "--only", "ours", "eager"])
    assert output.count("ran; its result is the unsharded one") == 2 and " ms" not in output


def test_enqueue_does_not_allocate():
    require_plugins()
    output = output_of([CPP_BUILD / "enqueue_benchmark"])
    assert output.count(" 0 allocations") == 8 and re.search(r"fused, with .* 1 launches, 0 copies", output)
