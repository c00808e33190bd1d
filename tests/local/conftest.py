import pytest

from tests.support.programs import fake_world
from trt_collectives.compiler import activation
from trt_collectives.integrations import tensorrt


@pytest.fixture
def world():
    """Rank 0 of a fake process group of four, which traces and compiles but moves no data."""
    with fake_world(4):
        yield


@pytest.fixture(autouse=True)
def offline_builds_skip_with_full_tensorrt(monkeypatch):
    """So that a test written on a machine without a GPU cannot forget to."""

    def driverless(*arguments, stock=activation.driverless):
        if not tensorrt.is_rtx():
            pytest.skip("offline builds need TensorRT-RTX")
        return stock(*arguments)

    monkeypatch.setattr(activation, "driverless", driverless)
