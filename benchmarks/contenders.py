"""Runs each contender as a job of its own, which has the GPUs to itself and whose failure ends no other."""

import json
import os
import subprocess
import sys

import torch.distributed as dist

from tests.support.compiler import HAS_GPU
from tests.support.launch import ROOT, mpirun_command


def run_job(module, name, ranks, folder, *more):
    """What the job passed to ``end_job``, or "failed". With None for ``ranks`` it starts its own."""
    result = folder / f"{name}.json"
    command = [sys.executable, "-m", module, *sys.argv[1:], *more, f"--contender={name}", f"--result={result}"]
    command = command if ranks is None else mpirun_command(ranks, *command)
    job = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if not result.exists():
        print(f"---- the last words of {name}\n{job.stdout[-3000:]}", flush=True)
        return "failed"
    return json.loads(result.read_text())


def end_job(path, result):
    if dist.get_rank() == 0:
        path.write_text(json.dumps(result))
    dist.barrier()
    if HAS_GPU:
        # NCCL would wait for the CUDA graphs that some contenders keep. mpirun ends the job; the result is written.
        os._exit(0)
    dist.destroy_process_group()
