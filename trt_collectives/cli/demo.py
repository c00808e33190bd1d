"""Shard a Hugging Face Llama with DTensor, compile it, and compare it with the unsharded model."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

import trt_collectives
from trt_collectives.engine import availability
from trt_collectives.errors import UsageError
from trt_collectives.launch import is_launched
from trt_collectives.runtime.core import cpp
from trt_collectives.schedule import ScheduledCollective

TOKENS = 16
# As a share of the largest logit.
TOLERANCE = 1e-3
OPTIONS: dict[str, Any] = {"fused_all_reduce": True}


class Logits(torch.nn.Module):
    """A causal language model with one tensor in and one out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> Any:
        return self.model(input_ids, use_cache=False).logits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", help="a Llama on the Hugging Face hub or in a folder (default: small and random)"
    )
    parser.add_argument("--ranks", type=int, default=2, help="how many to start if no launcher has (default: 2)")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the demo needs transformers; install this package with the extra `demo`")
    if (obstacle := availability.obstacle_to_compiling()) is not None:
        raise UsageError(obstacle)
    if not is_launched():
        return _start_ranks(arguments)
    # After any other error the process just ends: freeing a communicator could wait for peers that wait for this rank.
    try:
        status = _run_rank(arguments.checkpoint, trt_collectives.init_distributed())
    except UsageError:
        _leave_job()
        raise
    _leave_job()
    return status


def _leave_job() -> None:
    trt_collectives.disconnect()
    dist.destroy_process_group()


def small_llama(ranks: int, layers: int = 2) -> Any:
    import transformers

    torch.manual_seed(0)
    heads = 2 * ranks
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=16 * heads,
        intermediate_size=32 * heads,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=ranks,
    )
    return transformers.LlamaForCausalLM(config).eval()


def shard(llama: Any, device: torch.device) -> None:
    """Tensor parallelism: two all-reduces in each layer."""
    ranks, config = dist.get_world_size(), llama.config
    if config.num_key_value_heads % ranks:
        raise UsageError(f"{ranks} ranks cannot share the model's {config.num_key_value_heads} key-value heads evenly")
    mesh = init_device_mesh(device.type, (ranks,))
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in llama.model.layers:
        # Every rank has loaded the same weights, so each just keeps its part.
        parallelize_module(layer, mesh, plan, src_data_rank=None)


def _start_ranks(arguments: argparse.Namespace) -> int:
    if arguments.ranks < 2:
        raise UsageError("--ranks must be 2 or more")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={arguments.ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    demo = ["-m", "trt_collectives", "demo", *(["--checkpoint", arguments.checkpoint] if arguments.checkpoint else [])]
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run([*launcher, *demo], env=defaults | dict(os.environ), check=False).returncode


def _load(checkpoint: str | None) -> Any:
    import transformers

    if checkpoint is None:
        return small_llama(dist.get_world_size())
    transformers.logging.disable_progress_bar()
    try:
        llama = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {checkpoint}: {error}") from error
    if llama.config.model_type != "llama":
        raise UsageError(f"{checkpoint} is a {llama.config.model_type} model, not a Llama")
    return llama


@torch.no_grad()
def _run_rank(checkpoint: str | None, device: torch.device) -> int:
    began, rank = time.monotonic(), dist.get_rank()

    def progress(message: str) -> None:
        if rank == 0:
            print(f"[{time.monotonic() - began:5.1f} s] {message}", flush=True)

    progress(f"loading {checkpoint or 'a small random Llama'} on {dist.get_world_size()} ranks")
    model = Logits(_load(checkpoint)).to(device)
    input_ids = torch.randint(model.model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    input_ids = input_ids.to(device)
    expected = model(input_ids)
    progress("sharding it with DTensor")
    shard(model.model, device)

    if device.type == "cuda":
        progress("compiling")
        with _without_import_warnings():
            importlib.import_module("torch_tensorrt")
        trt_collectives.enable(**OPTIONS)
        compiled = runnable = _compile(model, input_ids)
        checked = "from the engine"
    else:
        progress("no GPU: building the engines offline; they are not run")
        with contextlib.ExitStack() as stack:
            with _without_import_warnings():
                stack.enter_context(trt_collectives.offline(**OPTIONS))
            compiled = _compile(model, input_ids)
        progress("running the lowered graph over gloo instead")
        runnable = trt_collectives.lower(trt_collectives.export(model, (input_ids,)), **OPTIONS)
        checked = "from the lowered graph over gloo"

    difference = float((runnable(input_ids) - expected).abs().max())
    plans = [module.serialized_engine for module in compiled.children() if hasattr(module, "serialized_engine")]
    collectives = trt_collectives.explain(compiled).collectives
    inside = [collective for collective in collectives if collective.placement != "pytorch"]
    epilogues = Counter(collective.epilogue for collective in inside if collective.epilogue)
    held = [f"{len(inside)} collectives inside", *(f"{count} with {name}" for name, count in epilogues.items())]
    is_right = (
        len(plans) == 1 and len(inside) == len(collectives) and difference <= TOLERANCE * float(expected.abs().max())
    )
    line = (
        f"rank {rank}: {len(plans)} engine(s), {sum(map(len, plans)) / 1e6:.2f} MB, {', '.join(held)}; "
        f"largest logit difference {difference:.1e} ({checked}): {'ok' if is_right else 'FAILED'}"
    )
    progress(_what_sums(collectives))
    lines: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(lines, (line, is_right))
    progress("done\n" + "\n".join(line for line, _ in lines))
    return 0 if all(is_right for _, is_right in lines) else 1


@contextlib.contextmanager
def _without_import_warnings() -> Iterator[None]:
    """Importing Torch-TensorRT warns of its own use of torch and of optional packages. Some of that comes from C++."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)


def _what_sums(collectives: Sequence[ScheduledCollective]) -> str:
    """What a strategy promises is not what ran: the kernel falls back to NCCL without peer memory, or by size."""
    if fallbacks := [collective for collective in collectives if collective.strategy != "fused"]:
        return f"{len(fallbacks)} of the engine's sums have {fallbacks[0].strategy_reason}"
    return f"the fused kernel ran {sum(map(cpp.launches_on, ('one_shot', 'two_shot')))} of {len(collectives)} sums"


def _compile(model: torch.nn.Module, input_ids: torch.Tensor) -> Any:
    torch_tensorrt = importlib.import_module("torch_tensorrt")
    # TF32 would blur the comparison.
    return torch_tensorrt.compile(model, ir="dynamo", inputs=[input_ids], disable_tf32=True)
