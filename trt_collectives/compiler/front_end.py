"""Mends the way from a model to its graph, in torch and in Torch-TensorRT, while the package is enabled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram

from trt_collectives.capture import data_parallel, dtensor, log_sum_exp, model_state
from trt_collectives.compiler import accuracy, autocast, edges, exporting
from trt_collectives.graph import queries
from trt_collectives.graph.state import writes_state
from trt_collectives.graph.stock import keeping_unused_collectives
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.dynamo import writes_to_its_inputs
from trt_collectives.integrations.torch.export import around_export
from trt_collectives.integrations.torch.tensors import tree_map

aten = torch.ops.aten
_CONTAINERS = (dict, list, tuple)


def install(stack: contextlib.ExitStack) -> None:
    """Closing the stack restores stock behaviour."""
    decompose = functools.wraps(stock := ExportedProgram.run_decompositions)(
        lambda *args, **kwargs: exporting.decompose(stock, *args, **kwargs)
    )
    # Also in a graph without collectives, since torch.compile leaves an asynchronous one between two graphs.
    without_clone = upstream.OPS_THAT_BACKEND_DROPS.get() - {aten.clone.default}
    for patch in (
        keeping_unused_collectives(),
        around_export(exporting.export_plainly),
        mock.patch.object(ExportedProgram, "run_decompositions", decompose),
        upstream.EXAMPLE_INPUTS.wrapped(_example_inputs),
        upstream.DYNAMIC_SHAPES_OF_ARGS.wrapped(_dynamic_shapes_of_args),
        upstream.DYNAMIC_SHAPES_OF_INPUT.wrapped(_dynamic_shapes_of_input),
        upstream.OPS_THAT_BACKEND_DROPS.replaced(without_clone),
        upstream.BACKEND.wrapped(_backend),
        upstream.BACKENDS_AUTOGRAD.wrapped(_keeping_writes),
        upstream.CLONE_INPUTS.wrapped(_clone_inputs),
        upstream.PRE_LOWERING.wrapped(autocast.pre_lower),
        upstream.REFIT_PRE_LOWERING.wrapped(autocast.pre_lower),
        upstream.OFFLOAD.wrapped(_offload),
        upstream.HAS_CONVERTER.wrapped(edges.has_converter),
    ):
        stack.enter_context(patch)


def _example_inputs(stock: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT's own takes no dict or list among positional inputs."""
    if isinstance(inputs, dict) or not any(isinstance(each, _CONTAINERS) for each in inputs):
        return stock(inputs, *args, **kwargs)
    return tree_map(lambda leaf: leaf if leaf is None else stock([leaf], *args, **kwargs)[0], inputs)


def _dynamic_shapes_of_input(stock: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(value, _CONTAINERS):
        return stock(value, *args, **kwargs)
    return tree_map(lambda leaf: leaf if leaf is None else stock(leaf, *args, **kwargs), value)


def _dynamic_shapes_of_args(stock: Callable[..., Any], model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """They are keyed by the names in the signature of forward, which must be the one that export will see."""
    with data_parallel.unwrapped(model):
        return stock(model, *args, **kwargs)


def _offload(stock: Callable[[fx.GraphModule], None], module: fx.GraphModule) -> None:
    with dtensor.following_shards(module):
        stock(module)
    torch.cuda.empty_cache()


def _backend(stock: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if writes_to_its_inputs(module.graph):
        # Its other way of tracing sends the writes to clones.
        kwargs = {"options": {**kwargs.get("options", kwargs), "use_distributed_mode_trace": True}}
    try:
        with log_sum_exp.spelled_out(module), accuracy.noting_choices(kwargs.get("options", kwargs)):
            return stock(module, *args, **kwargs)
    except AssertionError as error:
        if not (assignments := _assignments_to_data(module)):
            raise
        raise model_state.refusal_of_assignment_to_data(queries.source_line(assignments[0])) from error


def _assignments_to_data(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.target is aten.shallow_copy_data_]


def _keeping_writes(stock: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The graph then ends with its writes, as an exported one does, and an engine can make them in place."""

    def trace(module: fx.GraphModule, inputs: Any) -> Any:
        return stock(**options, keep_inference_input_mutations=not _assignments_to_data(module))(module, inputs)

    return trace


def _clone_inputs(stock: Callable[..., fx.GraphModule], module: fx.GraphModule, settings: Any) -> fx.GraphModule:
    """The writes would go to the clones."""
    return module if writes_state(module) else stock(module, settings)
