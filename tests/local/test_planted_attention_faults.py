"""Shows that the attention kernel's tests, and its self-test, can fail.

All faults are planted in one copy of the source, each behind a switch, so that a test compiles it only once.
"""

import re
import shutil
import sys

import pytest

from tests.support.launch import CPP_BUILD, ROOT, run

pytestmark = pytest.mark.slow

WRONG = "expected is_right"
# Of a load that no value shows.
POISONED = "use-after-poison"
OPTIONS, WIDTHS, STEPS = "takes_every_option", "takes_each_width", "rescales"

# The file, the right expression, the faulty one, the test that must catch it, and what that says.
FAULTS = {
    "a window too wide": ("share.cuh", "past_len - call.window + 1", "past_len - call.window", OPTIONS, POISONED),
    "chunks that ignore padding": (
        "share.cuh",
        "(past_len - first) % call.chunk",
        "past_len % call.chunk",
        OPTIONS,
        f"{WRONG}|{POISONED}",
    ),
    "the new position read": ("share.cuh", "lesser(start_of(share.split + 1), past_len)", "past_len + 1", STEPS, WRONG),
    "a tile between splits": ("share.cuh", "lesser(split, tiles % share.splits)", "0", "merges", WRONG),
    "any slot": ("share.cuh", "slot < call.slots", "true", "stays_inside", f"{WRONG}|AddressSanitizer"),
    "hidden keys loaded": (
        "tensor_cores.cuh",
        "seen_ >> position & 1",
        "(seen_ >> position & 1) || (cache == share_.keys && first_ + position < share_.end)",
        OPTIONS,
        POISONED,
    ),
    "another head's decay": ("tensor_cores.cuh", "decays[i % 2]", "decays[0]", STEPS, WRONG),
    "no barrier between merges": ("tensor_cores.cuh", "eight > 0 || first > 0", "false", WIDTHS, WRONG),
    "no decay": ("cuda_cores.cuh", "exp2f(softmax.peak - peak)", "1.0f", STEPS, WRONG),
    "a counter that is not reset": (
        "results.cuh",
        "arrive(share.counter, share.splits)",
        "fetch_add(share.counter, 1) + 1 == static_cast<uint32_t>(share.splits)",
        "merges",
        WRONG,
    ),
    "the last split counted again": ("results.cuh", "first + i < share.splits", "true", "merges", WRONG),
    "a rotation the other way": ("new_token.cuh", "straight - across", "straight + across", OPTIONS, WRONG),
    "a scaled sink": ("new_token.cuh", "sink[0] * kLog2E", "sink[0] * call.product_scale", OPTIONS, WRONG),
    "no write": ("new_token.cuh", "share.first_head == share.kv_head * call.plan.group", "false", OPTIONS, WRONG),
}

# One small layer in fp16 shows these.
SEEN_BY_THE_SELF_TEST = [
    "a window too wide",
    "chunks that ignore padding",
    "another head's decay",
    "a counter that is not reset",
    "the last split counted again",
    "a rotation the other way",
    "a scaled sink",
    "no write",
]
SWITCH = """
#include <cstdlib>
extern "C" {
int planted_fault = std::atoi(std::getenv("PLANTED_FAULT"));
}
"""
SELF_TEST = """
import ctypes, sys, torch
from tests.support import fake_gpu
from trt_collectives import CollectiveError
from trt_collectives.runtime import attention_check

# Loaded before the C++ module, the faulty kernel takes the place of the fake's.
faulty = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
fields = dict(cache=0, slots=1, max_length=4096, heads=2, kv_heads=1, head_dim=8, v_head_dim=8, rotary_dim=8)
fields |= dict(has_sinks=1, scale=0.1, softcap=0.0, norm="none")
with fake_gpu.as_the_device():
    for index in sys.argv[2:]:
        ctypes.c_int.in_dll(faulty, "planted_fault").value = int(index)
        attention_check._check.cache_clear()
        try:
            for limits in (dict(window=128, chunk=0), dict(window=0, chunk=128)):
                line = attention_check.check(fields | limits, torch.float16, torch.device("cpu"))
        except CollectiveError as error:
            line = error
        print("outcome:", line)
"""
NO_FAULT = -1


def build(folder, compile_flags, link_flags):
    sources = shutil.copytree(ROOT / "csrc" / "kernels" / "attention", folder / "kernels" / "attention")
    for index, (name, right, faulty, *_) in enumerate(FAULTS.values()):
        source = (sources / name).read_text()
        assert source.count(right) == 1, right
        (sources / name).write_text(source.replace(right, f"(planted_fault == {index} ? ({faulty}) : ({right}))"))
    (sources / "attention.cu").write_text(SWITCH + (sources / "attention.cu").read_text())
    compile_flags = [f"-I{folder}", f"@{CPP_BUILD}/planted_fault_compile.txt", *compile_flags]
    for command in (
        ["c++", *compile_flags, "-c", "-x", "c++", sources / "attention.cu", "-o", folder / "kernel.o"],
        ["c++", folder / "kernel.o", *link_flags, "-o", folder / "built"],
    ):
        assert (built := run(command)).returncode == 0, built.stdout
    return folder / "built"


def test_the_kernels_tests_catch_each_fault(tmp_path):
    # The faulty object comes first, so the linker leaves the right one in its archive.
    program = build(tmp_path, ["-fsanitize=address"], [f"@{CPP_BUILD}/planted_fault_link.txt"])

    def outcome(index, test):
        settings = {"PLANTED_FAULT": str(index), "ASAN_OPTIONS": "symbolize=0"}
        return run([program, tmp_path, f"kernel_attention_{test}"], env=settings)

    assert (result := outcome(NO_FAULT, OPTIONS)).returncode == 0, result.stdout
    for index, (fault, (*_, test, symptom)) in enumerate(FAULTS.items()):
        result = outcome(index, test)
        assert result.returncode != 0 and re.search(symptom, result.stdout), (fault, result.stdout[:2000])


def test_the_self_test_catches_faults_and_names_the_option(tmp_path):
    fake = CPP_BUILD / "fake"
    library = build(tmp_path, ["-fPIC"], ["-shared", fake / "libtrt_collectives.so", f"-Wl,-rpath,{fake}"])
    indices = [NO_FAULT, *map(list(FAULTS).index, SEEN_BY_THE_SELF_TEST)]
    result = run([sys.executable, "-c", SELF_TEST, library, *indices], env={"PLANTED_FAULT": str(NO_FAULT)})
    assert result.returncode == 0, result.stdout
    right, *wrong = re.findall("outcome: (.*)", result.stdout)
    assert "matches PyTorch" in right
    for fault, line in zip(SEEN_BY_THE_SELF_TEST, wrong, strict=True):
        assert re.search(r"are wrong.*enable\(attention_kernel=False\)", line), fault
