"""Runs an example that needs GPUs, on the fakes if there are none. Twice, so that it loads what it saved."""

import runpy
import sys
from unittest import mock

import torch.distributed as dist

from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, running_engines

if not HAS_GPU:
    fake_gpu.load()
runs_once = sys.argv[1] == "--once"
del sys.argv[: 1 + runs_once]
with running_engines():
    if runs_once:
        runpy.run_path(sys.argv[0])
        sys.exit()
    with mock.patch.object(dist, "destroy_process_group"):
        runpy.run_path(sys.argv[0])
    refusal = mock.Mock(side_effect=AssertionError("the second run must load"))
    with mock.patch.multiple("trt_collectives", compile_causal_lm=refusal, compile_diffusion=refusal):
        runpy.run_path(sys.argv[0])
