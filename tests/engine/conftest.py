import pytest
import torch

from tests.support.compiler import Compiler, device, running_engines


@pytest.fixture(autouse=True)
def engines():
    with running_engines(), torch.device(device()):
        yield


@pytest.fixture(params=["plugin", "native"])
def compiler(request):
    """Each emitter in turn."""
    return Compiler(backend=request.param)


@pytest.fixture
def plugin():
    return Compiler(backend="plugin")
