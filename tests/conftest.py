import os
from unittest import mock

import pytest
import torch

# Before anything there is imported, which is why the imports below are inside functions.
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    from tests.support import fake_gpu
    from tests.support.launch import PROGRESS_VARIABLE
    from tests.support.lockstep import Lockstep
    from tests.support.startup import sitecustomize  # noqa: F401

    if PROGRESS_VARIABLE not in os.environ:
        return
    if not torch.cuda.is_available():
        fake_gpu.load()
    config.pluginmanager.register(Lockstep())


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    from tests.support.fast_export import with_room_for_frames

    with mock.patch.object(pyfuncitem, "_obj", with_room_for_frames(pyfuncitem.obj)):
        return (yield)


@pytest.fixture(autouse=True)
def speed(request):
    from tests.support.fast_export import assert_export_is_stock, fast_export

    if request.node.get_closest_marker("stock_export"):
        assert_export_is_stock()
        yield
    else:
        with fast_export():
            yield


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
