"""Mends the steps of ``refit_module_weights`` that come before and after its lowering."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trt_collectives.compiler import modes
from trt_collectives.compiler.modules import communicates, written_by
from trt_collectives.distributed import origins
from trt_collectives.graph import queries
from trt_collectives.graph.state import compiled_state
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.torch.graphs import recompile_now
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.ordering import FINISH
from trt_collectives.runtime.engine_guard import guard_of
from trt_collectives.schedule import Schedule, compiled_schedule


def refit(stock: Callable[..., fx.GraphModule], /, *args: Any, **kwargs: Any) -> fx.GraphModule:
    """The result's manifest names the refit, so that its file is told from a peer's with older weights."""
    with modes.Refit.entered(kwargs):
        module = stock(*args, **kwargs)
    for finish in module.graph.find_nodes(op="call_function", target=FINISH):
        if manifest := queries.named_arguments(finish)["manifest"]:
            marked = origins.after_refit(Schedule.from_manifest(manifest))
            finish.args, finish.kwargs = (queries.operand(finish), marked.to_manifest()), {}
    if (schedule := compiled_schedule(module)) is not None:
        recompile_now(module)
        guard_of(module, schedule).schedule = schedule
    return module


def copy_module_for_refit(_: object) -> object:
    """Stands in for the module ``copy``."""
    return types.SimpleNamespace(deepcopy=_copy_to_refit)


def _copy_to_refit(original: Any) -> Any:
    copied = copy.deepcopy(original)
    if communicates(copied) or written_by(copied):
        upstream.unshare_engines(copied)
    return copied


def verify_output(
    stock: Callable[..., bool], new_module: fx.GraphModule, refitted_module: Any, arg_inputs: Any, kwarg_inputs: Any
) -> bool:
    """``new_module`` is lowered: it takes flat inputs, and returns its effects after the model's tensors."""
    state = compiled_state(refitted_module.graph)
    if not communicates(new_module) and not state:
        return stock(new_module, refitted_module, arg_inputs, kwarg_inputs)
    given = (arg_inputs, kwarg_inputs)
    has_state = len(tree_leaves(given)) != len(new_module.graph.find_nodes(op="placeholder"))
    schedule = compiled_schedule(refitted_module) or Schedule([])
    if has_state or any(each.is_aliased for each in state) or schedule.needs_buffers:
        raise ValueError(
            "verify_output cannot be used with a model that writes to its buffers or to a cache, or with overlap or "
            "windows. Refit without it, and compare the outputs on all ranks together"
        )
    args, kwargs = copy.deepcopy(given)
    expected = new_module(*tree_leaves(given))
    results = [each for each in tree_leaves(refitted_module(*args, **kwargs)) if torch.is_tensor(each)]
    pairs = zip(map(_as_real, results), map(_as_real, expected), strict=False)
    return all(upstream.OUTPUTS_ARE_EQUAL.get()(*pair) for pair in pairs)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
