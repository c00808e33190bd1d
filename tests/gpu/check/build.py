"""Builds tests/cpp for this machine."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.gpu.check import ROOT
from tests.gpu.check.findings import Outcome
from tests.gpu.check.runner import Job

ARCHITECTURE_WITHOUT_A_GPU = 90
BUILD_SECONDS = 360
# pip puts cmake and ninja beside its Python.
TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
FILES = {
    "gpu_tests": "gpu_tests",
    "timing_shim": "libtiming_shim.so",
    "kernel_benchmark": "kernel_benchmark",
    "sanitized_tests": "sanitized_tests",
    "timing_shim_on_fake": "libtiming_shim_on_fake.so",
}


@dataclass
class Programs:
    """Each is None unless this run has built it, since an older file would say nothing about these sources."""

    tests: Path | None = None
    shim: Path | None = None
    benchmark: Path | None = None
    nvcc: Path | None = None


def build(runner, machine, folder):
    # With no headers in it, so that the build is the same whether or not TensorRT is installed.
    no_tensorrt = {"TENSORRT_ROOT": str(folder / "no-tensorrt"), "TRT_COLLECTIVES_REQUIRE_PLUGINS": "0", "PATH": TOOLS}
    architectures = sorted({gpu["architecture"] for gpu in machine.gpus}) or [ARCHITECTURE_WITHOUT_A_GPU]
    is_new = not (folder / "CMakeCache.txt").exists()
    configure = [
        *("cmake", "-S", ROOT / "tests" / "cpp", "-B", folder),
        *(["-GNinja"] if is_new and shutil.which("ninja", path=TOOLS) else []),
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_COMPILE_WARNING_AS_ERROR=OFF",
        # With some linkers, the path in a program outranks LD_LIBRARY_PATH.
        f"-DCMAKE_BUILD_RPATH={';'.join(machine.library_folders)}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DTRT_COLLECTIVES_ARCHITECTURES={';'.join(map(str, architectures))}",
    ]
    result, output = runner.run(Job("configure", configure, 60, [no_tensorrt]))
    if result.outcome != Outcome.PASSED:
        return Programs()
    nvcc = Path(re.search(r"-- nvcc: (.*)", output)[1])
    if version := re.search(r"\bV(\d[\d.]*)", runner.ask([nvcc, "--version"])):
        machine.nvcc = version[1]

    on_gpu = build_targets(runner, folder, ["gpu_tests", "timing_shim", "kernel_benchmark"], no_tensorrt)
    if on_gpu[0]:
        compare_libraries(runner, machine, on_gpu[0])
    if machine.gpus:
        return Programs(*on_gpu, nvcc)
    targets, of_make_test = ["sanitized_tests", "timing_shim_on_fake"], ROOT / "build" / "tests"
    if (of_make_test / "CMakeCache.txt").exists():
        return Programs(*build_targets(runner, of_make_test, targets, {"PATH": TOOLS}))
    return Programs(*build_targets(runner, folder, targets, no_tensorrt))


def build_targets(runner, folder, targets, environment):
    command = ["cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)), "--target", *targets]
    result, _ = runner.run(Job(f"build {', '.join(targets)}", command, BUILD_SECONDS, [environment]))
    if result.outcome == Outcome.PASSED:
        return [folder / FILES[target] for target in targets]
    if result.outcome == Outcome.FAILED and len(targets) > 1:
        return [build_targets(runner, folder, [target], environment)[0] for target in targets]
    return [None] * len(targets)


def compare_libraries(runner, machine, program):
    name = "the programs load torch's NCCL and CUDA runtime"
    loaded = dict(re.findall(r"(libnccl|libcudart)\.so\S* => (.*) \(0x", runner.ask(["ldd", program])))
    if len(machine.libraries) < 2 or not loaded:
        runner.note(name, Outcome.SKIPPED, "this torch does not load both as shared libraries, or ldd failed")
    elif others := [path for stem, path in loaded.items() if not Path(path).samefile(machine.libraries[stem])]:
        # Without a GPU the programs do not run, so nothing falls back.
        runner.note(name, Outcome.FALLBACK if machine.gpus else Outcome.SKIPPED, f"they load {' and '.join(others)}")
    else:
        runner.note(name, Outcome.PASSED)
