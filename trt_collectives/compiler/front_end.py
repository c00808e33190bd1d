"""Mends the way from a model to its graph, in Torch-TensorRT."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from trt_collectives.capture import data_parallel, dtensor, model_state
from trt_collectives.compiler import modes
from trt_collectives.graph import queries
from trt_collectives.graph.state import writes_state
from trt_collectives.integrations.torch.tensors import tree_map

aten = torch.ops.aten
_CONTAINERS = (dict, list, tuple)


def example_inputs(stock: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(inputs, dict) or not any(isinstance(each, _CONTAINERS) for each in inputs):
        return stock(inputs, *args, **kwargs)
    return tree_map(lambda leaf: leaf if leaf is None else stock([leaf], *args, **kwargs)[0], inputs)


def dynamic_shapes_of_input(stock: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(value, _CONTAINERS):
        return stock(value, *args, **kwargs)
    return tree_map(lambda leaf: leaf if leaf is None else stock(leaf, *args, **kwargs), value)


def dynamic_shapes_of_args(stock: Callable[..., Any], model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """They are keyed by the names in the signature of forward, which must be the one that export will see."""
    with data_parallel.unwrapped(model):
        return stock(model, *args, **kwargs)


def offload(stock: Callable[[fx.GraphModule], None], module: fx.GraphModule) -> None:
    with dtensor.following_shards(module):
        stock(module)
    torch.cuda.empty_cache()


@contextlib.contextmanager
def refusing_assignments_to_data(module: fx.GraphModule) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if not (assignments := _assignments_to_data(module)):
            raise
        raise model_state.refusal_of_assignment_to_data(queries.source_line(assignments[0])) from error


def _assignments_to_data(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target is aten.shallow_copy_data_]


def trace_keeping_writes(stock: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The graph then ends with its writes, as an exported one does, and an engine can make them in place."""
    # A backward graph is compiled at its first use, after the backend has returned.
    options["bw_compiler"] = modes.TorchCompile.entered(modes.current.get().given_settings)(options["fw_compiler"])

    def trace(module: fx.GraphModule, inputs: Any) -> Any:
        return stock(**options, keep_inference_input_mutations=not _assignments_to_data(module))(module, inputs)

    return trace


def keeping_clones(dropped: frozenset[object]) -> frozenset[object]:
    """Also in a graph without collectives, since torch.compile leaves an asynchronous one between two graphs."""
    return dropped - {aten.clone.default}


def clone_inputs(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, settings: Any) -> fx.GraphModule:
    return module if writes_state(module) else stock(module, settings)
