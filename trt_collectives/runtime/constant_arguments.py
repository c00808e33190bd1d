"""Compares a call's constants with those that were traced, as wholes.

The module's own check sees only the leaves that its trace had, and so would miss that a list has grown.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.errors import CollectiveError
from trt_collectives.graph.shapes import tensor_of
from trt_collectives.integrations.torch.graphs import arguments_from_leaves
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops.input_checks import CHECK_CONSTANT, refuse_constant


class ConstantArguments:
    def __init__(self, graph: fx.Graph) -> None:
        traced = {node.args[0]: node.args[1] for node in graph.find_nodes(op="call_function", target=CHECK_CONSTANT)}
        leaves = [traced.get(node, node) for node in graph.find_nodes(op="placeholder")]
        arguments = [(index, *each) for index, each in enumerate(arguments_from_leaves(graph, leaves).items())]
        self._constants = [x for x in arguments if not any(isinstance(leaf, fx.Node) for leaf in tree_leaves(x[2]))]
        tensors = {name: tensor_of(value) for _, name, value in arguments}
        self._scalars = {name: x for name, x in tensors.items() if x is not None and x.dim() == 0}

    def checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The keywords, with a tensor for each number of which ``compile`` made one."""
        for position, name, traced in self._constants:
            if not _is_same(given := args[position] if position < len(args) else kwargs.get(name, traced), traced):
                refuse_constant(given, traced, name)
        for name, traced in self._scalars.items():
            if isinstance(number := kwargs.get(name), int | float):
                if isinstance(number, float) and not traced.is_floating_point():
                    raise CollectiveError(f"the module needs {name} to be a whole number, but it is {number}")
                kwargs = {**kwargs, name: torch.full((), number, dtype=traced.dtype, device=traced.device.type)}
        return kwargs


def _is_same(given: Any, traced: Any) -> bool:
    if isinstance(traced, list | tuple):
        return isinstance(given, list | tuple) and len(given) == len(traced) and all(map(_is_same, given, traced))
    if isinstance(traced, dict):
        is_alike = isinstance(given, Mapping) and given.keys() == traced.keys()
        return is_alike and all(_is_same(given[key], each) for key, each in traced.items())
    # A NaN differs from itself.
    return not isinstance(given, torch.Tensor) and (bool(given == traced) or repr(given) == repr(traced))
