"""Latency of each collective, and Llama prefill and decode, beside eager NCCL and stock Torch-TensorRT.

Without a GPU it runs once, small, on the fakes, and prints no figures: they would mean nothing.
"""

import argparse
import logging

import torch
import torch.distributed as dist
import transformers

import trt_collectives
from benchmarks.timing import median_seconds, say
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, STRATEGIES, running_engines
from tests.support.dtensor_plans import shard
from tests.support.programs import Program, all_gather, all_reduce, reduce_scatter, size
from trt_collectives.compiler import availability
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.ops.emitters import PLUGIN

DTYPE = torch.float16 if HAS_GPU else torch.float32
# Collectives in one call, so that the call's own cost is spread over them.
CHAIN = 8 if HAS_GPU else 2
OPTIONS = STRATEGIES | {"fused": {"fused_all_reduce": True}}


class Step(torch.nn.Module):
    """Runs new tokens against a given cache of keys and values; an empty one is a prefill."""

    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, input_ids, past=None):
        cache = None if past is None else transformers.DynamicCache([(keys, values) for keys, values in past])
        return self.llama(input_ids, past_key_values=cache, use_cache=past is not None, logits_to_keep=1).logits


def contenders(model, inputs, strategies):
    """Yields a name and a module for each way of running the model."""
    import torch_tensorrt

    yield "eager", model
    trt_collectives.disable()
    upstream.create_torchs_communicator()
    torch.compiler.reset()
    # The only route by which stock takes DTensor models.
    settings = {"min_block_size": 1, "pass_through_build_failures": True}
    yield "stock", torch.compile(model, backend="tensorrt", dynamic=False, options=settings)

    choices = {"native": {"backend": "native"}}
    if availability.why_unavailable(PLUGIN) is None:
        choices |= {name: OPTIONS[name] | {"symmetric_max_bytes": 1 << 30} for name in strategies}
    for name, options in choices.items():
        trt_collectives.enable(**options)
        compiled = torch_tensorrt.compile(model, ir="dynamo", inputs=inputs)
        collectives = trt_collectives.explain(compiled).collectives
        is_used = name in ("native", "direct") or any(
            name in (c.strategy, c.overlapped and "overlap") for c in collectives
        )
        yield name if is_used else f"{name} (not chosen)", compiled
        trt_collectives.disconnect()


def report(label, model, inputs, strategies, per_call=1):
    expected, cells = model(*inputs) + 0, []
    for name, module in contenders(model, inputs, strategies):
        torch.testing.assert_close(module(*inputs) + 0, expected, rtol=0.05, atol=0.05, msg=f"{name} is wrong")
        repeats = {"calls": 20} if HAS_GPU else {"calls": 1, "rounds": 1}
        # Adding 0 waits for a functional collective's result.
        seconds = median_seconds(lambda module=module: module(*inputs).view(-1)[:1] + 0, **repeats) / per_call
        cells.append(f"{name} {seconds * 1e6:.1f} us" if HAS_GPU else f"{name} ran")
    say(f"{label:<32}{' | '.join(cells)}")


def chained(step):
    def forward(x):
        for _ in range(CHAIN):
            x = step(x)
        return x

    return Program(forward)


def latencies(device):
    steps = {
        "all_reduce": (lambda x: all_reduce(x) / size(), ["direct", "symmetric", "fused"]),
        "scatter+gather": (lambda x: all_gather(reduce_scatter(x) / size()), ["direct", "symmetric", "copy_engine"]),
    }
    for kibibytes in [4**power for power in range(10)] if HAS_GPU else [1]:
        x = torch.ones(kibibytes * 1024 // DTYPE.itemsize // size() * size(), dtype=DTYPE, device=device)
        for name, (step, strategies) in steps.items():
            report(f"{name} {kibibytes} KiB", chained(step), [x], strategies, per_call=CHAIN)


def llama(device, layers):
    """The shape of Llama 3 8B, with random weights."""
    torch.manual_seed(0)
    heads, head_size, prompt = (32, 128, 2048) if HAS_GPU else (8, 8, 6)
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=heads * head_size,
        intermediate_size=heads * head_size * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )
    with torch.device(device):
        model = Step(transformers.LlamaForCausalLM(config).to(DTYPE).eval())
        input_ids = torch.randint(1024, (1, prompt))
        past = torch.randn(layers, 2, 1, 8 // size(), prompt, head_size, dtype=DTYPE)
    shard(model.llama, device)
    strategies = list(OPTIONS) if HAS_GPU else ["fused"]
    report(f"Llama prefill, {prompt} tokens", model, [input_ids], strategies)
    report(f"Llama decode after {prompt}", model, [input_ids[:, :1].clone(), past], strategies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8 if HAS_GPU else 1)
    logging.disable(logging.WARNING)
    if not HAS_GPU:
        fake_gpu.load()
    device = trt_collectives.init_distributed()
    say(f"{size()} ranks on {torch.cuda.get_device_name()}" if HAS_GPU else "no GPU: a smoke test on the fakes")
    with running_engines(), torch.no_grad():
        latencies(device)
        llama(device, parser.parse_args().layers)
    dist.destroy_process_group()
