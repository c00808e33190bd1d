"""Faults that end a process, and ends that must be clean. Each rank runs ``python -m ... SCENARIO``."""

import contextlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, Compiler, engines_of, running_engines
from tests.support.engine_graphs import engine_graphs
from tests.support.programs import Program, all_gather, all_reduce, data, rank
from trt_collectives.ops.groups import Group
from trt_collectives.runtime.peers import Peers
from trt_collectives.runtime.replay import Replay

MODEL = Program(lambda x: all_gather(all_reduce(x * 2)))


def lowered(timeout):
    module = trt_collectives.lower(trt_collectives.export(MODEL, (data(4),)))
    trt_collectives.connect(module)
    module(data(4)).cpu()
    trt_collectives.connect(module, timeout=timeout)
    return module


def killed():
    # Far longer than the test waits, so that only NCCL's error can end the survivor.
    module = lowered(timeout=3600)
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    print("returned", module(data(4)).cpu())


def stalled():
    module = lowered(timeout=3)
    if rank() == 1:
        time.sleep(60)
    print("returned", module(data(4)).cpu())


def stall_at_the_fourth_call(compiled, call):
    for _ in range(3):
        torch.testing.assert_close(call(data(4)), MODEL(data(4)))
    trt_collectives.connect(compiled, timeout=1)
    if rank() == 1:
        time.sleep(60)
    print("returned", call(data(4)).cpu())


def stalled_in_a_replay():
    compiled, x = Compiler().compile(MODEL, [data(4)]), data(4)
    replay = Replay(x.device)
    stall_at_the_fourth_call(compiled, lambda _: replay("one key", lambda: compiled(x)))


def stalled_in_an_engines_graph():
    compiled = Compiler().compile(MODEL, [data(4)])
    with engine_graphs(compiled):
        stall_at_the_fourth_call(compiled, compiled)


def stalled_in_a_native_layer():
    compiled = Compiler(backend="native").compile(MODEL, [data(4)])
    stall_at_the_fourth_call(compiled, compiled)


def stalled_in_a_vote_beside_native_layers():
    compiled, peers = Compiler(backend="native").compile(MODEL, [data(4)]), Peers([Group((0, 1), rank())])
    stall_at_the_fourth_call(compiled, lambda x: [peers.all_reduce_max(x), compiled(x)][1])


def stalled_in_a_users_graph_of_native_layers():
    compiler = Compiler(backend="native")
    compiled = compiler.compile(MODEL, [data(4)])
    with compiler.captured(compiled, data(4)) as replay:
        stall_at_the_fourth_call(compiled, replay)


def unchecked():
    """An engine that is called around its module's guard."""
    compiled = Compiler().compile(MODEL, [data(4)], connect=False)
    print("returned", engines_of(compiled)[0](data(4)))


class TwoLines(torch.nn.Module):
    def forward(self, x):
        summed = all_reduce(x)
        return all_gather(summed)


def profiled():
    Compiler().compile(TwoLines(), [data(4)])(data(4))
    module = trt_collectives.lower(trt_collectives.export(TwoLines(), (data(4),)))
    trt_collectives.connect(module)
    module(data(4))


def exits_with_a_graph_alive():
    compiler = Compiler()
    captured = compiler.captured(compiler.compile(MODEL, [data(4)], symmetric=True), data(4))
    torch.testing.assert_close(captured.__enter__()(data(4)), MODEL(data(4)))
    dist.destroy_process_group()
    print("finished")
    return captured


if __name__ == "__main__":
    if not HAS_GPU:
        fake_gpu.load()
    torch.set_default_device(trt_collectives.init_distributed())
    torch.set_grad_enabled(False)
    # Never closed: no scenario may rely on a disconnect.
    stack = contextlib.ExitStack()
    needs_engines = sys.argv[1] not in ("killed", "stalled")
    if needs_engines or not HAS_GPU:
        stack.enter_context(running_engines() if needs_engines else fake_gpu.as_the_device())
    trt_collectives.disconnect = lambda: None
    kept_alive = globals()[sys.argv[1]]()
