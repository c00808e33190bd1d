"""FX graphs and the operators in them."""

import copy
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.passes.shape_prop import _extract_tensor_metadata

tensor_metadata = _extract_tensor_metadata


def unwrap_script_object(value: Any) -> Any:
    return getattr(value, "real_obj", value)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def qualified_name(op: OpOverload) -> str:
    """Such as ``aten::add``, without the overload."""
    return op._schema.name


def calling_convention(graph: fx.Graph) -> fx.graph.CodeGen:
    return copy.copy(graph._codegen)


def recompile_now(module: fx.GraphModule) -> None:
    """Under ``torch.compile``, ``recompile`` alone leaves that to the first call, which then calls the module again."""
    module.recompile()
    _LazyGraphModule.force_recompile(module)


def is_erased(node: fx.Node) -> bool:
    return bool(node._erased)


def is_higher_order(op: object) -> bool:
    return isinstance(op, HigherOrderOperator)


def decompose_in_cpp(op: OpOverload, *args: Any) -> Any:
    """A composite op's built-in rule, whatever overrides it in Python."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
