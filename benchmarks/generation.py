"""What a decoded token costs on the host. It runs on the fakes."""

import logging
import time
from unittest import mock

import torch
import torch.distributed as dist

import trt_collectives
from benchmarks.timing import say
from tests.support import causal_lms, cuda_graphs, fake_gpu
from tests.support.causal_lms import prompts
from tests.support.compiler import running_engines
from tests.support.trt_runtime import ExecutionContext
from trt_collectives.compiler import stepping

LAYERS = (2, 16)
# Tokens of two requests, whose difference is decode alone.
FEW, MANY = 4, 204
ROUNDS = 15


def without_graphs():
    return mock.patch.object(stepping, "why_no_cuda_graph", lambda: "the benchmark has turned it off")


def generate(model, tokens):
    return model.generate(**prompts(8), max_new_tokens=tokens)


def microseconds_for_a_token(model):
    def seconds(tokens):
        began = time.thread_time()
        generate(model, tokens)
        return time.thread_time() - began

    few, many = (min(seconds(tokens) for _ in range(ROUNDS)) for tokens in (FEW, MANY))
    return (many - few) / (MANY - FEW) * 1e6


def host_times(layers):
    """Eager's model is so narrow that its time is the host's. Ours launches an engine or a graph that does nothing."""
    whole = causal_lms.tiny(num_hidden_layers=layers)
    whole.set_attn_implementation("sdpa")
    model = causal_lms.compiled(whole, max_batch=1, max_length=256)
    # So that the outputs hold something, and the executor has found their shapes.
    generate(model, FEW)

    def do_nothing(context, _stream):
        for name in context._engine.outputs:
            if context._dtype(name) == torch.bool:
                context._bound(name, ()).fill_(True)
        return True

    with (
        mock.patch.object(ExecutionContext, "execute_async_v3", do_nothing),
        mock.patch.object(cuda_graphs.CUDAGraph, "replay", lambda _: None),
    ):
        replayed = microseconds_for_a_token(model)
        model.runner.free()
        with without_graphs():
            bound = microseconds_for_a_token(model)
    return replayed, bound, microseconds_for_a_token(whole)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    fake_gpu.load()
    trt_collectives.init_distributed()
    with running_engines(), torch.no_grad():
        trt_collectives.enable(backend="plugin")
        for count in LAYERS:
            say(
                "{} layers: {:.0f} µs replayed, {:.0f} µs without a graph, {:.0f} µs eager".format(
                    count, *host_times(count)
                )
            )
    dist.destroy_process_group()
