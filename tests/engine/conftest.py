import pytest

from tests.support.compiler import (
    STRATEGIES,
    Compiler,
    delayed,
    on_the_device,
    require_room_for,
    running_engines,
)
from tests.support.programs import size
from tests.support.routes import require_planned_windows, require_symmetric_memory
from trt_collectives.passes.schedule import overlap


@pytest.fixture(autouse=True)
def engines():
    require_room_for(size())
    with running_engines(), on_the_device():
        yield


def uses_a_window_if_it_can(collective):
    sums_floats = collective.reduction == "sum" and "float" in collective.dtypes[0]
    # Several tensors share a window only on the copy engines, which take no all-reduce.
    fits_a_window = sums_floats and (len(collective.dtypes) == 1 or collective.kind == "reduce_scatter")
    can = collective.kind == "all_gather" or fits_a_window
    return collective.strategy != "direct" or not can


class WindowCheckingCompiler(Compiler):
    def compile(self, *args, **kwargs):
        require_planned_windows(compiled := super().compile(*args, **kwargs))
        return compiled


# The options, and what shows that they took effect.
FORCED = {
    "overlap": (STRATEGIES["overlap"], lambda collective: collective.overlapped),
    "windows": (STRATEGIES["copy_engine"] | STRATEGIES["symmetric"], uses_a_window_if_it_can),
}


# Three ranks, because two avoid the copy engines.
ON_FORCED_PATHS = [pytest.param(name, marks=[pytest.mark.ranks(3), pytest.mark.slow]) for name in FORCED]


@pytest.fixture(params=["plugin", "native", *ON_FORCED_PATHS])
def compiler(request, monkeypatch):
    """Each emitter in turn, and then the plugins with fast paths forced and one rank's side stream delayed."""
    if request.param not in FORCED:
        yield Compiler(backend=request.param)
        return
    if request.param == "overlap":
        # These models have too little compute to hide anything behind.
        monkeypatch.setattr(overlap, "_is_worthwhile", lambda *_: True)
    else:
        require_symmetric_memory()
    options, took_effect = FORCED[request.param]
    with delayed("side"):
        yield WindowCheckingCompiler(backend="plugin", expected_of_each=took_effect, **options)


@pytest.fixture
def plugin():
    return Compiler(backend="plugin")
