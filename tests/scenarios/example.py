"""Runs an example that needs GPUs, on the fakes if there are none. Twice, since a plan loads only in its process."""

import runpy
import sys
from unittest import mock

import torch.distributed as dist

from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, running_engines

if not HAS_GPU:
    fake_gpu.load()
del sys.argv[0]
with running_engines():
    with mock.patch.object(dist, "destroy_process_group"):
        runpy.run_path(sys.argv[0])
    with mock.patch("trt_collectives.compile_causal_lm", side_effect=AssertionError("the second run must load")):
        runpy.run_path(sys.argv[0])
