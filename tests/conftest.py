import contextlib
import os

import pytest
import torch
from _pytest import runner

# Before anything there is imported, which is why the imports below are inside functions.
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    from tests.support import fake_gpu
    from tests.support.launch import PROGRESS_VARIABLE
    from tests.support.lockstep import Lockstep
    from tests.support.startup import sitecustomize  # noqa: F401

    # pytest would give this logger a handler, for which torch then prints every graph.
    torch._logging._internal.trace_log.addHandler = lambda _: None
    if PROGRESS_VARIABLE not in os.environ:
        return
    if not torch.cuda.is_available():
        fake_gpu.load()
    config.pluginmanager.register(Lockstep())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Around the fixtures too, which compile the models that several tests share."""
    from tests.support.fast_export import fast_export
    from trt_collectives.integrations.python import tuned_for_tracing

    with contextlib.nullcontext() if item.get_closest_marker("stock_export") else fast_export():
        return tuned_for_tracing(runner.pytest_runtest_protocol)(item=item, nextitem=nextitem)


@pytest.fixture(autouse=True)
def export_is_stock_if_marked(request):
    from tests.support.fast_export import assert_export_is_stock

    if request.node.get_closest_marker("stock_export"):
        assert_export_is_stock()


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
