"""A denoising step of Wan with Ulysses, beside eager diffusers, torch.compile and stock Torch-TensorRT.

The weights are random, so nothing is downloaded. Without a GPU each contender runs once, small, on the fakes, and no
figures are printed: they would mean nothing.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

import trt_collectives
from benchmarks import contenders
from benchmarks.timing import median_seconds
from tests.support import fake_gpu, pipelines
from tests.support.compiler import HAS_GPU, running_engines

CONTENDERS = ("ours", "eager", "torch.compile", "stock")
TARGET = 1.2
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
# Of the error's norm over the result's. bf16 alone gives about a hundredth.
TOLERANCE = 0.05 if HAS_GPU else 1e-4


def model_and_call(arguments):
    """Wan 14B at 81 frames of 480 x 832."""
    torch.manual_seed(0)
    if HAS_GPU:
        model, latents, text = diffusers.WanTransformer3DModel(num_layers=arguments.layers), (21, 60, 104), 512
    else:
        model, latents, text = pipelines.wan_transformer(num_attention_heads=2), (2, 4, 4), 4
    for name, weight in model.named_parameters():
        if not any(part in name for part in model._keep_in_fp32_modules):
            weight.data = weight.to(DTYPE)
    return model.eval(), {
        "hidden_states": torch.randn(1, model.config.in_channels, *latents, dtype=DTYPE),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, text, model.config.text_dim, dtype=DTYPE),
    }


@contextlib.contextmanager
def prepared(contender, model, call):
    """Yields the contender's transformer."""
    if contender == "ours":
        with running_engines():
            yield trt_collectives.compile_diffusion(pipelines.OneStep(model), [call]).transformer
        return
    # diffusers divides by the number of GPUs.
    with contextlib.nullcontext() if HAS_GPU else mock.patch.object(torch.accelerator, "device_count", lambda: 1):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=dist.get_world_size()))
    if contender == "stock":
        with running_engines():
            from trt_collectives.integrations import torch_tensorrt as upstream

            upstream.create_torchs_communicator()
            options = {"min_block_size": 1, "pass_through_build_failures": True, "truncate_double": True}
            yield torch.compile(model, backend="tensorrt", dynamic=False, options=options)
    else:
        yield model if contender == "eager" else torch.compile(model, backend="inductor" if HAS_GPU else "aot_eager")


@torch.no_grad()
def run_rank(arguments):
    if not HAS_GPU:
        fake_gpu.load()
    with torch.device(trt_collectives.init_distributed()):
        model, call = model_and_call(arguments)
    [expected] = model(**call, return_dict=False)
    with prepared(arguments.contender, model, call) as transformer:
        step = functools.partial(transformer, **call, return_dict=False)
        error = float((step()[0].float() - expected).norm() / expected.float().norm())
        seconds = median_seconds(step, calls=1, rounds=5) if HAS_GPU else None
    contenders.end_job(arguments.result, {"seconds": seconds, "error": error})


def compare(arguments):
    where = f"{arguments.ranks} ranks on {torch.cuda.get_device_name()}" if HAS_GPU else "no GPU: a run on the fakes"
    print(where, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        results = {x: contenders.run_job(__spec__.name, x, arguments.ranks, Path(folder)) for x in arguments.only}
    right = {name: each for name, each in results.items() if each != "failed" and each["error"] < TOLERANCE}
    for name, result in results.items():
        if name in right:
            time = f"{result['seconds'] * 1e3:8.1f} ms" if HAS_GPU else "ran"
            print(f"  {name:<14}{time}; its result is the unsharded one")
        else:
            print(f"  {name:<14}" + (result if result == "failed" else f"wrong by {result['error']:.1%}"))
    if HAS_GPU and {"ours", "torch.compile"} <= right.keys():
        ratio = right["torch.compile"]["seconds"] / right["ours"]["seconds"]
        print(f"  beside torch.compile: {ratio:.2f} times as fast; the target is {TARGET}")
    return int("ours" in results and "ours" not in right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=max(torch.cuda.device_count(), 2))
    parser.add_argument("--layers", type=int, default=10, help="of Wan 14B's 40")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit((run_rank if arguments.contender else compare)(arguments))
