"""What a decoded token costs besides its arithmetic: bytes written, and time on the host. It runs on the doubles."""

import contextlib
import logging
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import trt_collectives
from benchmarks.timing import say
from tests.support import causal_lms, cuda_graphs, gpu_double
from tests.support.causal_lms import prompts
from tests.support.compiler import engines_of, running_engines
from tests.support.trt_runtime import ExecutionContext
from trt_collectives.engine import stepping

LENGTHS, LAYERS = (256, 2560), (2, 16)
# Tokens of two requests, whose difference is decode alone.
FEW, MANY = 4, 204
ROUNDS = 15


class BytesWritten(TorchDispatchMode):
    """By torch's ops, and by the engine's layers: all of their results, as if TensorRT fused none."""

    def __init__(self):
        super().__init__()
        self.outside = self.in_network = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.name():
            # An engine's result at an input's address is a cache, whose new positions the network counts.
            aliased = {x.data_ptr() for x in args[0]} if op.name() == "tensorrt::execute_engine" else set()
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.outside += sum(x.nbytes for x in tensors if x.data_ptr() not in aliased)
        return result

    @contextlib.contextmanager
    def watching(self, model):
        def counted(step):
            def run(*arguments, stock=step.function):
                result = stock(*arguments)
                self.in_network += (arguments[1] if step.kind == "KV_CACHE_UPDATE" else result).nbytes
                return result

            return mock.patch.object(step, "function", run)

        def execute(*arguments, stock=ExecutionContext.execute_async_v3):
            with _disable_current_modes():
                return stock(*arguments)

        [engine] = engines_of(model.step)
        with contextlib.ExitStack() as stack:
            for step in engine.executor.steps:
                if step.kind not in ("CONSTANT", "PLUGIN_V3"):
                    stack.enter_context(counted(step))
            stack.enter_context(mock.patch.object(ExecutionContext, "execute_async_v3", execute))
            yield stack.enter_context(self)


def without_graphs():
    return mock.patch.object(stepping, "obstacle_to_capture", lambda: "the benchmark has turned it off")


def generate(model, tokens):
    return model.generate(**prompts(8), max_new_tokens=tokens)


def bytes_for_a_token(max_length):
    """Of the fifth, in the network and outside it. The outer graph runs, as it does when it is captured."""
    whole = causal_lms.tiny(num_hidden_layers=2)
    model, totals = causal_lms.compiled(causal_lms.sharded(whole), max_batch=1, max_length=max_length), []
    with without_graphs():
        # The executor finds the shapes of outputs by a run of its own, once.
        generate(model, 5)
        for tokens in (4, 5):
            with BytesWritten().watching(model) as written:
                generate(model, tokens)
            totals.append((written.in_network, written.outside))
    return [after - before for before, after in zip(*totals, strict=True)]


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
        for name, tensor in context._engine.outputs.items():
            if tensor.dtype.name == "BOOL":
                context._bound(name, ()).fill_(True)
        return True

    with (
        mock.patch.object(ExecutionContext, "execute_async_v3", do_nothing),
        mock.patch.object(cuda_graphs.CUDAGraph, "replay", lambda _: None),
    ):
        replayed = microseconds_for_a_token(model)
        with without_graphs():
            bound = microseconds_for_a_token(model)
    return replayed, bound, microseconds_for_a_token(whole)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    gpu_double.load()
    trt_collectives.init_distributed()
    with running_engines(), torch.no_grad():
        trt_collectives.enable(backend="plugin", fused_all_reduce=True)
        for length in LENGTHS:
            say("max_length {}: {:,} bytes in the network, {:,} outside".format(length, *bytes_for_a_token(length)))
        for count in LAYERS if dist.get_rank() == 0 else ():
            say(
                "{} layers: {:.0f} µs replayed, {:.0f} µs without a graph, {:.0f} µs eager".format(
                    count, *host_times(count)
                )
            )
    dist.destroy_process_group()
