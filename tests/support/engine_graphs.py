"""Torch-TensorRT's mode in which each engine captures and replays a CUDA graph of its own."""

import contextlib

from tests.support.compiler import HAS_GPU, engines_of


@contextlib.contextmanager
def engine_graphs(*modules):
    """At the end it destroys the graphs of these modules."""
    from torch_tensorrt.runtime import set_cudagraphs_mode

    with contextlib.ExitStack() as stack:
        if not HAS_GPU:
            from tests.support.stand_ins import with_graphs_as_under_full_tensorrt

            stack.enter_context(with_graphs_as_under_full_tensorrt())
        for engine in (engine for module in modules for engine in engines_of(module)):
            stack.callback(engine.engine.reset_captured_graph)
        stack.callback(set_cudagraphs_mode, False)
        set_cudagraphs_mode(True)
        yield
