"""What ``torch.compile`` knows of a graph, and how to hide a function from it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import fx
from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: Function) -> Function:
    """Like ``torch.compiler.disable``, but it does not import Dynamo until it is called."""
    return cast(Function, _disable_dynamo(function))


def writes_to_its_inputs(dynamo_graph: fx.Graph) -> bool:
    """Dynamo has run the graph on fake tensors, which count their writes."""
    examples = (node.meta.get("example_value") for node in dynamo_graph.find_nodes(op="placeholder"))
    return any(isinstance(each, torch.Tensor) and not each.is_inference() and each._version for each in examples)
