"""What ``init_distributed`` makes of a host's GPUs."""

import sys

import pytest

from tests.support.launch import mpirun_command, run


@pytest.mark.slow
def test_each_layout_of_gpus_suits_nccl_and_transformers():
    result = run(mpirun_command(2, sys.executable, "-m", "tests.scenarios.gpu_layouts"))
    assert result.returncode == 0 and result.stdout.count("5 layouts are right") == 2, result.stdout[-4000:]
