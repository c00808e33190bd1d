import os

import pytest
import torch

from tests.support.launch import PROGRESS_VARIABLE

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    if PROGRESS_VARIABLE not in os.environ:
        return
    from tests.support import gpu_double
    from tests.support.lockstep import Lockstep

    if not torch.cuda.is_available():
        gpu_double.load()
    config.pluginmanager.register(Lockstep())


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
