"""Compiles and runs models with real engines where there is a GPU, and with the network executor elsewhere."""

import contextlib
import copy
import os

import pytest
import torch

import trt_collectives
from tests.support import fake_gpu
from tests.support.programs import assert_same, clones, rank
from trt_collectives.graph.queries import all_nodes
from trt_collectives.graph.sites import is_site
from trt_collectives.runtime.core import plugin_headers_version

HAS_GPU = torch.cuda.is_available()
needs_fake_gpu = pytest.mark.skipif(HAS_GPU, reason="only the fake can provoke or observe this")

# Options that force each fast path on small tensors.
STRATEGIES = {
    "direct": {},
    "overlap": {"overlap": True, "bucket_bytes": 0},
    "symmetric": {"symmetric": True},
    "copy_engine": {
        "copy_engine": True,
        "copy_engine_min_bytes": 0,
        "copy_engine_needs_overlap": False,
        "bucket_bytes": 0,
    },
}


def require_plugins():
    if plugin_headers_version() is None:
        reason = "the plugins were not built, because TensorRT's headers (NvInfer.h) were not found"
        assert os.environ.get("TRT_COLLECTIVES_REQUIRE_PLUGINS") != "1", reason
        pytest.skip(reason)


def require_room_for(ranks):
    """NCCL can hang when more than two ranks share a GPU."""
    if HAS_GPU and ranks > 2 * torch.cuda.device_count():
        pytest.skip(f"{ranks} ranks need a GPU for every two of them")


@contextlib.contextmanager
def running_engines():
    with contextlib.ExitStack() as stack:
        if not HAS_GPU:
            from tests.support.stand_ins import executing

            stack.enter_context(executing())
            stack.enter_context(fake_gpu.as_the_device())
        stack.callback(trt_collectives.disconnect)
        stack.callback(trt_collectives.disable)
        yield


def device():
    return torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


def on_the_device():
    """Makes it the default. On a CPU that would only slow every op that is traced."""
    return torch.device(device()) if HAS_GPU else contextlib.nullcontext()


def delayed(stream):
    return contextlib.nullcontext() if HAS_GPU else fake_gpu.settings(**{f"{stream}_delay_us": 2000 * (rank() == 1)})


def profile(*shapes, dtype=torch.float32):
    """An input with the given least, best and greatest shapes."""
    import torch_tensorrt

    return torch_tensorrt.Input(**dict(zip(("min_shape", "opt_shape", "max_shape"), shapes, strict=True)), dtype=dtype)


def engines_of(module):
    return [child for child in module.children() if hasattr(child, "serialized_engine") or hasattr(child, "plan")]


class Compiler:
    def __init__(self, *, expected_of_each=lambda collective: True, **options):
        if options.get("backend") != "native":
            require_plugins()
        self.options = {"timeout": 120, **options}
        self.emitter = options.get("backend", "plugin")
        self.expected_of_each = expected_of_each

    def compile(self, model, inputs, *, engines=1, in_pytorch=0, settings=None, **options):
        """Also asserts the number of engines, and that all but ``in_pytorch`` collectives are inside them."""
        import torch_tensorrt

        trt_collectives.enable(**self.options | options)
        compiled = torch_tensorrt.compile(model, ir="dynamo", inputs=inputs, disable_tf32=True, **settings or {})
        assert engines is None or len(engines_of(compiled)) == engines, trt_collectives.explain(compiled).in_pytorch
        assert sum(map(is_site, all_nodes(compiled))) == in_pytorch
        collectives = trt_collectives.explain(compiled).collectives
        inside = [collective for collective in collectives if collective.placement == self.emitter]
        assert len(inside) == len(collectives) - in_pytorch
        assert not [collective for collective in inside if not self.expected_of_each(collective)]
        if not HAS_GPU:
            kind = "PLUGIN_V3" if self.emitter == "plugin" else "DIST_COLLECTIVE"
            layers = sum(step.kind == kind for engine in engines_of(compiled) for step in engine.executor.steps)
            assert layers >= len(inside)
        return compiled

    def check(self, model, *inputs, **arguments):
        """Compiles for the inputs, and compares with eager PyTorch."""
        compiled = self.compile(model, clones(inputs), **arguments)
        self.compare(compiled, model, *inputs)
        return compiled

    def compare(self, compiled, model, *inputs, orders=3):
        expected_inputs = clones(inputs)
        expected = model(*expected_inputs)
        for seed in range(orders):
            for engine in [] if HAS_GPU else engines_of(compiled):
                engine.executor.shuffle(seed)
            actual_inputs = clones(inputs)
            assert_same(compiled(*actual_inputs), expected)
            assert_same(actual_inputs, expected_inputs)

    @contextlib.contextmanager
    def captured(self, compiled, x):
        """Yields a function that replays a CUDA graph of the module on new values."""
        x = x.clone()
        compiled(x)
        graph = torch.cuda.CUDAGraph() if HAS_GPU else fake_gpu.Graph()
        with torch.cuda.graph(graph) if HAS_GPU else graph:
            result = compiled(x)

        def replay(values):
            x.copy_(values)
            graph.replay()
            return copy.deepcopy(result)

        try:
            yield replay
        finally:
            graph.reset()

    def rebuild_context(self, compiled):
        for engine in engines_of(compiled):
            engine.enable_profiling()
            engine.disable_profiling()
