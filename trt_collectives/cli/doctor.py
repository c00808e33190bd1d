"""Check this installation, and give the hint for each problem."""

import argparse
import contextlib
import ctypes
import importlib
import os
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trt_collectives.compiler import availability
from trt_collectives.compiler.driverless import pretending_a_gpu
from trt_collectives.compiler.exporting import export
from trt_collectives.compiler.lowering import lower
from trt_collectives.distributed.launch import init_distributed, is_launched
from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device, patches, tensorrt
from trt_collectives.ops import library
from trt_collectives.ops.attention import DecodeAttention
from trt_collectives.ops.emitters import NATIVE, PLUGIN
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_REDUCE, Collective
from trt_collectives.report import self_check
from trt_collectives.runtime import attention_check, core
from trt_collectives.runtime.connecting import connect
from trt_collectives.runtime.connection import disconnect
from trt_collectives.schedule import schedule_of

_TIMEOUT_SECONDS = 60
_INDENT: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "  ", "break_long_words": False}
# A layer as most large models have it. compile_causal_lm checks the model's own.
_USUAL_ATTENTION = DecodeAttention(
    cache=0, slots=1, max_length=1, heads=8, kv_heads=2, head_dim=128, v_head_dim=128, scale=128**-0.5, rotary_dim=128
)


class Finding(NamedTuple):
    subject: str
    state: str
    hint: str = ""
    # Whether nothing can be compiled or run until it is fixed.
    is_fatal: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "On GPUs it runs our kernels' self-tests. Those of the all-reduce need mpirun or torchrun."


def run(arguments: argparse.Namespace) -> int:
    # In this order, since a launched rank has its own GPU only once it has joined its peers.
    findings = [*_versions(), *_emitters(), *_patches(), *_with_peers(), _attention_kernel()]
    is_healthy = not any(finding.is_fatal for finding in findings)
    if os.environ.get("RANK", "0") == "0" or not is_healthy or findings[-1].hint:
        for finding in findings:
            lines = [*finding.state.splitlines(), *([f"-> {finding.hint}"] if finding.hint else [])]
            print(f"{finding.subject:<15} " + f"\n{'':<15} ".join(lines))
    return 0 if is_healthy else 1


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _versions() -> Iterator[Finding]:
    yield Finding("torch", torch.__version__)

    version, flavour = tensorrt.torch_tensorrt_version(), " (RTX)" if tensorrt.is_rtx() else ""
    if version is None:
        yield Finding("Torch-TensorRT", "not installed", availability.INSTALL_HINT, is_fatal=True)
    else:
        yield Finding("Torch-TensorRT", f"{version}{flavour}")
    trt = tensorrt.bindings()
    yield Finding("TensorRT", f"{trt.__version__}{flavour}" if trt else "not installed")

    try:
        yield Finding("NCCL", _dotted(core.nccl_version()))
    except CollectiveError as error:
        yield Finding("NCCL", "unknown", str(error), is_fatal=True)
    yield _driver()
    if version is not None and (reason := availability.why_cannot_compile()) is not None:
        yield Finding("builder", "cannot run", reason, is_fatal=True)


def _driver() -> Finding:
    hint = "to run engines, use a GPU whose driver supports CUDA 13; offline() and lower() work without one"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Finding("driver", "none", hint)
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Finding(
        "driver", f"CUDA {version.value // 1000}.{version.value % 1000 // 10}, {count} GPU(s)", "" if count else hint
    )


def _emitters() -> Iterator[Finding]:
    try:
        headers = core.plugin_headers_version()
    except CollectiveError:
        headers = None
    reason = availability.why_unavailable(PLUGIN)
    if headers is None:
        yield Finding("plugins", "not built", availability.REBUILD_HINT)
    else:
        match = "usable with the loaded TensorRT" if reason is None else "not usable here"
        yield Finding("plugins", f"built for TensorRT {_dotted(headers)}; {match}", reason or "")

    why_not_native = availability.why_unavailable(NATIVE)
    if reason is None or why_not_native is None:
        yield Finding("emitter", f"auto picks {'plugin' if reason is None else 'native'}")
    else:
        yield Finding("emitter", "none is available", why_not_native, is_fatal=True)


def _patches() -> Iterator[Finding]:
    lines = []
    for scope in patches.SCOPES:
        lines.append(f"{scope.duration}:")
        for patch in scope.patches:
            lines += [*textwrap.wrap(", ".join(map(str, patch.targets)), 100, **_INDENT), f"      {patch.reason}"]
    yield Finding("patches", "\n".join(lines))
    if availability.why_cannot_compile() is None:
        with contextlib.nullcontext() if torch.cuda.is_available() else pretending_a_gpu((8, 0)):
            importlib.import_module("torch_tensorrt")
        missing, changed = availability.differences_upstream()
        problems = [*(f"{name} is gone" for name in missing), *changed]
        hint = availability.VERSION_HINT if problems else ""
        yield Finding("their targets", "\n".join(problems) or "all are as expected", hint, is_fatal=bool(missing))


def _attention_kernel() -> Finding:
    if not device.is_available():
        return Finding("attention", "not tried; it needs a GPU")
    own_device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    try:
        return Finding("attention", attention_check.check(vars(_USUAL_ATTENTION), torch.bfloat16, own_device))
    except CollectiveError as error:
        return Finding("attention", f"failed: {error.__cause__}", "call enable(attention_kernel=False)")


def _with_peers() -> Iterator[Finding]:
    if not is_launched():
        yield Finding("all-reduce", "not tried; run this command under mpirun or torchrun")
        return
    try:
        yield _all_reduce(own_device := init_distributed(timeout=_TIMEOUT_SECONDS))
        if device.is_available():
            yield _fused_kernel(own_device)
        disconnect()
        dist.destroy_process_group()
    except (RuntimeError, TimeoutError) as error:
        hint = "run again with NCCL_DEBUG=INFO; in a container, allow shared memory with --ipc=host"
        yield Finding("all-reduce", f"failed: {error}", hint, is_fatal=True)


def _all_reduce(own_device: torch.device) -> Finding:
    world, size = dist.group.WORLD, dist.get_world_size()
    assert world is not None
    connect(world, timeout=_TIMEOUT_SECONDS)
    ones = torch.full((8,), dist.get_rank() + 1.0, device=own_device)
    op, arguments = library.pack(Collective(ALL_REDUCE, Group.of(world), "sum"), [ones])
    where = f"on {size} ranks, through {'our NCCL communicator' if device.is_available() else 'gloo on the CPU'}"
    if (op(*arguments)[0] == size * (size + 1) / 2).all():
        return Finding("all-reduce", f"right {where}")
    return Finding("all-reduce", f"WRONG {where}", "check the interconnect with nccl-tests", is_fatal=True)


class _SumAndResidual(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        total = x * 2
        dist.all_reduce(total)
        return total + x


def _fused_kernel(own_device: torch.device) -> Finding:
    """Connects a module as any other is, which runs the self-test."""
    module = lower(export(_SumAndResidual(), (torch.ones(2, 8, device=own_device),)), fused_all_reduce=True)
    try:
        connect(module, timeout=_TIMEOUT_SECONDS)
    except CollectiveError as error:
        return Finding("fused kernel", f"failed: {error}", "leave fused_all_reduce off")
    for test in self_check.self_tests_of(module):
        hint = "sums take NCCL, which is right but may be slower" if test.fallback else ""
        return Finding("fused kernel", "\n".join(self_check.describe(test)), hint)
    reasons = [collective.strategy_reason for collective in schedule_of(module).collectives]
    return Finding("fused kernel", f"not tried; {', '.join(reasons) or 'there is nothing to sum'}")
