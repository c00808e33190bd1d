"""Runs the benchmarks. docs/performance.md has the method of each."""

import argparse
import os
import subprocess
import sys

import torch

from tests.support.launch import CPP_BUILD, ENVIRONMENT, ROOT, mpirun_command

PYTHON = [sys.executable, "-m"]
GPU_RANKS = max(torch.cuda.device_count(), 2)
COMMANDS = {
    "counts": [*PYTHON, "benchmarks.counts"],
    "buckets": mpirun_command(2, *PYTHON, "benchmarks.buckets"),
    "compile_share": [*PYTHON, "benchmarks.compile_share"],
    "compile_scaling": [*PYTHON, "benchmarks.compile_scaling"],
    "scaling": [*PYTHON, "benchmarks.scaling"],
    "verify": [*PYTHON, "benchmarks.verify"],
    "call": [*PYTHON, "benchmarks.call"],
    "enqueue": [CPP_BUILD / "enqueue_benchmark"],
    "overlap": mpirun_command(2, *PYTHON, "benchmarks.overlap"),
    "ring": mpirun_command(4, *PYTHON, "benchmarks.overlap", "ring"),
    "experts": mpirun_command(2, *PYTHON, "benchmarks.experts"),
    "generation": mpirun_command(1, *PYTHON, "benchmarks.generation"),
    "plans": [*PYTHON, "benchmarks.plans"],
    "quantized": [*PYTHON, "benchmarks.quantized"],
    "by_name": [*PYTHON, "benchmarks.by_name"],
    "host_memory": [*PYTHON, "benchmarks.host_memory"],
    "generation_gpu": [*PYTHON, "benchmarks.generation_gpu"],
    "diffusion": [*PYTHON, "benchmarks.diffusion"],
    "diffusion_gpu": [*PYTHON, "benchmarks.diffusion_gpu"],
    "gpu": mpirun_command(GPU_RANKS, *PYTHON, "benchmarks.gpu"),
    "kernel": [CPP_BUILD / ("kernel_benchmark" if torch.cuda.is_available() else "kernel_benchmark_on_fake")],
}
OFFLINE = ("counts", "compile_share", "compile_scaling", "call", "overlap", "ring", "experts", "generation")
OFFLINE += ("plans", "quantized", "by_name", "host_memory", "diffusion")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(COMMANDS)}; all by default")
names = parser.parse_args().names or list(COMMANDS)
if unknown := set(names) - COMMANDS.keys():
    parser.error(f"there is no benchmark {unknown.pop()}")
for name in names:
    print(f"\n==== {name}", flush=True)
    if name in OFFLINE and torch.cuda.is_available():
        print("left out: it builds offline, with TensorRT-RTX")
    else:
        subprocess.run(COMMANDS[name], cwd=ROOT, env=os.environ | ENVIRONMENT, check=True)
