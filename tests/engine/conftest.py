import pytest
import torch

from tests.support.compiler import STRATEGIES, Compiler, delayed, device, require_room_for, running_engines
from tests.support.programs import size


@pytest.fixture(autouse=True)
def engines():
    require_room_for(size())
    with running_engines(), torch.device(device()):
        yield


FORCED = {"overlap": STRATEGIES["overlap"], "windows": STRATEGIES["copy_engine"] | STRATEGIES["symmetric"]}


# Three ranks, because two avoid the copy engines.
@pytest.fixture(params=["plugin", "native", *(pytest.param(name, marks=pytest.mark.ranks(3)) for name in FORCED)])
def compiler(request):
    """Each emitter in turn, and then the plugins with fast paths forced and one rank's side stream delayed."""
    if request.param not in FORCED:
        yield Compiler(backend=request.param)
        return
    with delayed("side"):
        yield Compiler(backend="plugin", **FORCED[request.param])


@pytest.fixture
def plugin():
    return Compiler(backend="plugin")
