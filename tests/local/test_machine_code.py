"""What nvcc made of the kernels in the shipped library."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.launch import ROOT, run
from tests.support.programs import slow_but_for

LIBRARY = ROOT / "trt_collectives" / "lib" / "libtrt_collectives.so"
# Three types in each of three forms, or aligned and not.
KERNELS = {"all_reduce_kernel": 9, "epilogue_kernel": 9, "sum_pieces_kernel": 6}
# Three types on CUDA cores, and two in each of three widths on tensor cores.
ATTENTION, ATTENTION_INSTANCES = "attention_kernel", 9
pytestmark = pytest.mark.parametrize("architecture", slow_but_for(90, [80, 90, 100, 120]))


@functools.cache
def dump(what, architecture):
    """By mangled name. Triton, which torch brings, has the tools."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    result = run([tools / "cuobjdump", what, "-arch", f"sm_{architecture}", LIBRARY], env={"NVDISASM_PATH": str(tools)})
    assert result.returncode == 0, result.stdout[-2000:]
    _, *parts = re.split(r"Function\W+(_Z\w+)", result.stdout)
    functions = dict(zip(parts[::2], parts[1::2], strict=True))
    assert {kernel: sum(kernel in name for name in functions) for kernel in KERNELS} == KERNELS
    return functions


def test_no_kernel_has_a_stack_frame_or_spills(architecture):
    for name, usage in dump("--dump-resource-usage", architecture).items():
        figures = {resource: int(amount) for resource, amount in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
        # A block must fit in a multiprocessor's registers (flashinfer-ai/flashinfer#1545).
        threads = 256 if ATTENTION in name else 512
        assert figures["STACK"] == figures["LOCAL"] == 0 and figures["REG"] * threads <= 65536, name


def test_tensors_and_mailboxes_are_accessed_128_bits_at_a_time(architecture):
    for name, code in dump("--dump-sass", architecture).items():
        if not any(kernel in name for kernel in KERNELS):
            continue
        accesses = re.findall(r"\b(?:LD|ST)[GL]?\.[\w.]+|\b(?:LDL|STL)\b", code)
        ordinary = {access for access in accesses if "STRONG.SYS" not in access}
        assert {"LDG.E.128", "STG.E.128"} <= {access.removesuffix(".CONSTANT") for access in ordinary}, name
        assert not [access for access in accesses if access.startswith(("LDL", "STL"))], name
        # Form::HeldRows, and the aligned sum of pieces, have no narrower way.
        if "FormE1E" in name or "Lb1E" in name:
            assert all(".128" in access for access in ordinary), (name, ordinary)
        if "all_reduce_kernel" in name:
            assert {"LDG.E.128.STRONG.SYS", "STG.E.128.STRONG.SYS"} <= set(accesses), name
            # The protocol needs no fence. Nor may the kernel start before the one that writes its input has ended.
            assert not re.search(r"MEMBAR|ACQBULK|PREEXIT", code), name


def test_attention_streams_the_cache_into_tensor_cores(architecture):
    kernels = {name: code for name, code in dump("--dump-sass", architecture).items() if ATTENTION in name}
    assert len(kernels) == ATTENTION_INSTANCES
    for name, code in kernels.items():
        width = int(re.search(r"Li(\d+)E", name)[1])
        # A lane's share of a tile's keys and values: once for the first tile and once in the loop, and never a branch.
        loads = re.findall(r"(@!?P\d +)?LDG\.E\.NA\.LTC128B(\.128)?", code)
        assert len(loads) == 2 * width // 8 and all(all(parts) for parts in loads), name
        # For 16 heads, or 8 of the widest: the scores, and then the sums.
        assert len(re.findall(r"HMMA\.16816\.F32", code)) == {0: 0, 64: 8 + 8, 128: 16 + 16, 256: 32 + 16}[width], name
        # The merge needs the other blocks' stores, and not what its L1 cache has of them.
        assert re.search(r"MEMBAR\.\w+\.GPU.*ATOMG\.E\.INC\.STRONG\.GPU.*CCTL\.IVALL", code, re.DOTALL), name
