"""Time to the first token and tokens a second, beside transformers, torch.compile, stock Torch-TensorRT and vLLM.

Each contender is a job of its own, so that it has the GPUs to itself and its failure ends no other. Without a GPU each
runs once, small, on the fakes, and no figures are printed: they would mean nothing.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import trt_collectives
from benchmarks import contenders
from tests.support import causal_lms, fake_gpu
from tests.support.compiler import HAS_GPU, running_engines

PYTORCH_PATHS = ("eager", "torch.compile", "stock")
CONTENDERS = ("ours", *PYTORCH_PATHS, "vllm")
TARGET = 1.25
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
WARM_UPS, ROUNDS = (3, 5) if HAS_GPU else (0, 1)


def prompt_of(batch, arguments):
    vocabulary = transformers.AutoConfig.from_pretrained(arguments.checkpoint).get_text_config().vocab_size
    return torch.randint(vocabulary, (batch, arguments.prompt), generator=torch.Generator().manual_seed(0))


def measure(generate, arguments):
    """``generate(prompt, count)`` returns the new tokens as lists, and so has waited for the GPU."""

    def timed(prompt, count):
        began = time.perf_counter()
        tokens = generate(prompt, count)
        assert {len(row) for row in tokens} == {count}
        return time.perf_counter() - began, tokens

    results = []
    for batch in arguments.batches:
        prompt = prompt_of(batch, arguments)
        # The longest first, so that a static cache keeps its size.
        runs = [[timed(prompt, count) for count in (arguments.tokens, 1)] for _ in range(WARM_UPS + ROUNDS)][WARM_UPS:]
        whole, first = (statistics.median(run[index][0] for run in runs) for index in (0, 1))
        rate = batch * (arguments.tokens - 1) / (whole - first)
        results.append({"first": first, "rate": rate, "tokens": runs[0][0][1][0]})
    return results


@contextlib.contextmanager
def prepared(model, arguments):
    """Yields the contender's ``generate``."""
    if arguments.contender == "eager":
        yield model.generate
    elif arguments.contender == "ours":
        with running_engines():
            trt_collectives.enable()
            limits = {"max_batch": max(arguments.batches), "max_length": arguments.prompt + arguments.tokens}
            yield trt_collectives.compile_causal_lm(model, **limits).generate
    elif arguments.contender == "torch.compile":
        # transformers' default is Inductor with CUDA graphs.
        config = transformers.CompileConfig() if HAS_GPU else transformers.CompileConfig(backend="aot_eager", mode=None)
        yield with_static_cache(model, config)
    else:
        with running_engines():
            import torch_tensorrt

            from trt_collectives.integrations import torch_tensorrt as upstream

            upstream.create_torchs_communicator()
            torch_tensorrt.runtime.set_cudagraphs_mode(HAS_GPU)
            # The only route by which stock takes DTensor models.
            options = {"min_block_size": 1, "pass_through_build_failures": True}
            config = transformers.CompileConfig(backend="tensorrt", mode=None, dynamic=False, options=options)
            yield with_static_cache(model, config)


def with_static_cache(model, config):
    """transformers compiles decode, and leaves prefill eager."""
    config._compile_all_devices = True
    return functools.partial(model.generate, cache_implementation="static", compile_config=config)


def run_rank(arguments):
    if not HAS_GPU:
        fake_gpu.load()
    device = trt_collectives.init_distributed()
    plan = transformers.DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.checkpoint, dtype=DTYPE, distributed_config=plan
    )
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)

    with prepared(model.eval(), arguments) as stock:

        def generate(prompt, count):
            ids = prompt.to(device)
            return stock(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)[:, ids.shape[1] :].tolist()

        results = measure(generate, arguments)
    contenders.end_job(arguments.result, results)


def run_vllm(arguments):
    import vllm

    # With cached prefixes it would skip the prefill of a prompt that repeats.
    model = vllm.LLM(
        arguments.checkpoint,
        dtype="bfloat16",
        tensor_parallel_size=arguments.ranks,
        max_model_len=arguments.prompt + arguments.tokens,
        enable_prefix_caching=False,
    )

    def generate(prompt, count):
        settings = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        outputs = model.generate([{"prompt_token_ids": row} for row in prompt.tolist()], settings, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    arguments.result.write_text(json.dumps(measure(generate, arguments)))


def run_job(name, arguments, folder):
    """The results for each batch, or why there are none."""
    if name == "vllm" and not (HAS_GPU and importlib.util.find_spec("vllm")):
        return "not installed" if HAS_GPU else "needs a GPU"
    ranks = None if name == "vllm" else arguments.ranks
    return contenders.run_job(__spec__.name, name, ranks, folder, f"--checkpoint={arguments.checkpoint}")


def report(batch, results):
    """Rounding lets greedy tokens part ways in the end, but a contender that parts at once is probably wrong."""
    print(f"\nbatch {batch}")
    measured = {name: result for name, result in results.items() if not isinstance(result, str)}
    for name, result in results.items():
        line = result
        if name in measured:
            line = (
                f"{result['first'] * 1e3:8.1f} ms to the first token, {result['rate']:8.1f} tokens/s"
                if HAS_GPU
                else "ran"
            )
        if name in measured and "eager" in measured:
            pairs = zip(result["tokens"], measured["eager"]["tokens"], strict=True)
            same = next((index for index, (a, b) in enumerate(pairs) if a != b), len(result["tokens"]))
            line += f"; the first {same} tokens are eager's"
        print(f"  {name:<14}{line}")
    if HAS_GPU and "ours" in measured:
        ours = measured["ours"]
        for label, names, target in (("the best PyTorch path", PYTORCH_PATHS, TARGET), ("vLLM", ["vllm"], 1)):
            if (rivals := [measured[name] for name in names if name in measured]) and (label != "vLLM" or batch == 1):
                first = min(each["first"] for each in rivals) / ours["first"]
                rate = ours["rate"] / max(each["rate"] for each in rivals)
                print(f"  beside {label}: {first:.2f} times as soon, {rate:.2f} times the rate; the target is {target}")


def compare(arguments):
    print(
        f"{arguments.ranks} ranks on {torch.cuda.get_device_name()}" if HAS_GPU else "no GPU: a smoke test on the fakes"
    )
    with tempfile.TemporaryDirectory() as folder:
        if arguments.checkpoint is None:
            causal_lms.tiny().save_pretrained(folder)
            arguments.checkpoint = folder
        results = {name: run_job(name, arguments, Path(folder)) for name in arguments.only}
    for index, batch in enumerate(arguments.batches):
        report(batch, {name: each if isinstance(each, str) else each[index] for name, each in results.items()})
    return int(results.get("ours") == "failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="Qwen/Qwen3-8B" if HAS_GPU else None)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--prompt", type=int, default=512 if HAS_GPU else 4, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=256 if HAS_GPU else 4)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16] if HAS_GPU else [1])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit({None: compare, "vllm": run_vllm}.get(arguments.contender, run_rank)(arguments))
