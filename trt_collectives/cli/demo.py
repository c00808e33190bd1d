"""Compile a Hugging Face causal LM by its name, generate text, and compare with the unsharded model."""

import argparse
import contextlib
import functools
import importlib.util
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

import trt_collectives
from trt_collectives.compiler import availability
from trt_collectives.compiler.stepping import engines_in
from trt_collectives.distributed.launch import is_launched
from trt_collectives.errors import UsageError
from trt_collectives.llm.entry import lower_causal_lm
from trt_collectives.passes.strategies import Fused
from trt_collectives.runtime.core import cpp
from trt_collectives.schedule import ScheduledCollective

TOKENS = 16
PROMPT = "What is the capital of France?"
# As a fraction of the largest logit.
TOLERANCE = 1e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", help="a causal LM on the Hugging Face hub or in a folder (default: a small random Llama)"
    )
    parser.add_argument("--prompt", default=PROMPT, help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the most to generate (default: %(default)s)")
    parser.add_argument("--ranks", type=int, default=2, help="how many to start if no launcher has (default: 2)")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("the demo needs transformers; install this package with the extra `demo`")
    if (reason := availability.why_cannot_compile()) is not None:
        raise UsageError(reason)
    if arguments.tokens < 1 or not arguments.prompt:
        raise UsageError("--tokens must be 1 or more, and --prompt must not be empty")
    if not is_launched():
        return _start_ranks(arguments)
    # After any other error the process just ends: freeing a communicator could wait for peers that wait for this rank.
    try:
        device = trt_collectives.init_distributed()
        with checkpoint_or_default(arguments.checkpoint) as checkpoint:
            status = _run_rank(arguments, checkpoint, device)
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


def _start_ranks(arguments: argparse.Namespace) -> int:
    if arguments.ranks < 2:
        raise UsageError("--ranks must be 2 or more")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={arguments.ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    demo = ["-m", "trt_collectives", "demo", *(["--checkpoint", arguments.checkpoint] if arguments.checkpoint else [])]
    demo += [f"--prompt={arguments.prompt}", f"--tokens={arguments.tokens}"]
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run([*launcher, *demo], env=defaults | dict(os.environ), check=False).returncode


@contextlib.contextmanager
def checkpoint_or_default(checkpoint: str | None) -> Iterator[str]:
    """Each rank writes the same small Llama."""
    import transformers

    transformers.logging.disable_progress_bar()
    if checkpoint is not None:
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as folder:
        save(small_llama(dist.get_world_size()), folder)
        yield folder


def save(model: Any, folder: str) -> None:
    """``save_pretrained`` would write on the first rank alone."""
    import safetensors.torch

    model.config.to_json_file(f"{folder}/config.json")
    safetensors.torch.save_model(model, f"{folder}/model.safetensors")


def unsharded(checkpoint: str, device: torch.device) -> Any:
    """transformers' own model. It cannot run a quantized one without a GPU, or drops the scales, so then it is ours."""
    import transformers

    from trt_collectives.llm.checkpoint.collectives import Group
    from trt_collectives.llm.checkpoint.loading import load_shard
    from trt_collectives.llm.sources import quantization_of

    try:
        if quantization_of(transformers.AutoConfig.from_pretrained(checkpoint), checkpoint) is None:
            return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).to(device)
        return load_shard(checkpoint, Group(), torch.float32, device, None, max_length=2)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {checkpoint}: {error}") from error


def encode(checkpoint: str | None, prompt: str) -> tuple[torch.Tensor, Callable[[list[int]], str]]:
    """The prompt's tokens, and the way from tokens back to text."""
    import transformers

    if checkpoint is None:
        # The small Llama's 256 tokens stand for bytes.
        return torch.tensor([list(os.fsencode(prompt))]), lambda x: repr(bytes(x))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {checkpoint}: {error}") from error
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    if not encoded["input_ids"].numel():
        raise UsageError(f"the tokenizer of {checkpoint} makes no token of the prompt")
    return encoded["input_ids"], functools.partial(tokenizer.decode, skip_special_tokens=True)


def greedy(model: Any, input_ids: torch.Tensor, tokens: int) -> tuple[list[int], torch.Tensor]:
    """The new tokens, and the logits of each."""
    result = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, input_ids.shape[1] :].tolist(), torch.cat(result.logits)


@torch.no_grad()
def _run_rank(arguments: argparse.Namespace, checkpoint: str, device: torch.device) -> int:
    began, rank = time.monotonic(), dist.get_rank()

    def progress(message: str) -> None:
        if rank == 0:
            print(f"[{time.monotonic() - began:5.1f} s] {message}", flush=True)

    progress(f"loading {arguments.checkpoint or 'a small random Llama'} on {dist.get_world_size()} ranks")
    model = unsharded(checkpoint, device)
    input_ids, decode = encode(arguments.checkpoint, arguments.prompt)
    expected_tokens, expected = greedy(model, input_ids := input_ids.to(device), arguments.tokens)
    del model

    limits: dict[str, Any] = {
        "max_batch": 1,
        "max_length": input_ids.shape[1] + arguments.tokens,
        "dtype": torch.float32,
    }

    def build() -> Any:
        try:
            # TF32 would blur the comparison.
            return trt_collectives.compile_causal_lm(checkpoint, **limits, disable_tf32=True)
        except (ValueError, trt_collectives.CaptureError) as error:
            raise UsageError(str(error)) from error

    if device.type == "cuda":
        progress("compiling")
        with _without_import_warnings():
            importlib.import_module("torch_tensorrt")
        compiled = runnable = build()
        checked = "from the engines"
    else:
        progress("no GPU: building the engines offline; they are not run")
        with contextlib.ExitStack() as stack:
            with _without_import_warnings():
                stack.enter_context(trt_collectives.offline((8, 9)))
            compiled = build()
        progress("generating with the lowered graph over gloo instead")
        runnable = lower_causal_lm(checkpoint, **limits, fused_all_reduce=True)
        checked = "from the lowered graph over gloo"

    tokens, logits = greedy(runnable, input_ids, arguments.tokens)
    difference = float((logits - expected).abs().max()) if tokens == expected_tokens else math.inf
    plans = [engine.plan for engine in engines_in(compiled)]
    weights = sum(weight.nbytes for weight in compiled.weights.values())
    collectives = trt_collectives.explain(compiled).collectives
    inside = [collective for collective in collectives if collective.placement != "pytorch"]
    epilogues = Counter(collective.epilogue for collective in inside if collective.epilogue)
    held = [f"{len(inside)} collectives inside", *(f"{count} with {name}" for name, count in epilogues.items())]
    is_right = (
        len(plans) == 2 and len(inside) == len(collectives) and difference <= TOLERANCE * float(expected.abs().max())
    )
    line = (
        f"rank {rank}: {len(plans)} engines of {sum(map(len, plans)) / 1e6:.1f} MB that share "
        f"{weights / 1e6:.2f} MB of weights, {', '.join(held)}; "
        f"{len(tokens)} tokens, largest logit difference {difference:.1e} from the unsharded model "
        f"({checked}): {'ok' if is_right else 'FAILED'}"
    )
    progress(_all_reduce_summary(collectives))
    lines: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(lines, (line, is_right))
    progress("done\n" + "\n".join(line for line, _ in lines))
    if rank == 0:
        print(f"\n> {arguments.prompt}\n{decode(tokens)}", flush=True)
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


def _all_reduce_summary(collectives: Sequence[ScheduledCollective]) -> str:
    """Counts real launches, since the fused kernel falls back to NCCL without peer memory, or by size."""
    if fallbacks := [each for each in collectives if each.kind == "all_reduce" and each.strategy != Fused.name]:
        return f"{len(fallbacks)} of the engines' all-reduces have {fallbacks[0].strategy_reason}"
    return f"the fused kernel was launched {sum(map(cpp.launches_on, ('one_shot', 'two_shot')))} times, besides replays"
