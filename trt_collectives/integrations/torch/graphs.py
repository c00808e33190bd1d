"""FX graphs and the operators in them."""

import copy
import itertools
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


def arguments_from_leaves(graph: fx.Graph, leaves: list[Any]) -> dict[str, Any]:
    """The arguments of forward by name, from a value for each placeholder. None where the graph takes them flat.

    A node stands for one that is of another class than list, tuple or dict.
    """
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None or info.in_spec.num_leaves != len(leaves):
        return {}
    rest, arguments = iter(leaves), {}
    specs = [spec for kind in info.in_spec.children() for spec in kind.children()]
    for name, spec in zip(info.orig_args, specs, strict=False):
        own = list(itertools.islice(rest, spec.num_leaves))
        # A class of the user's may not take just any values.
        arguments[name] = spec.unflatten(own) if _has_only_builtins(spec) else graph.output_node()
    return arguments


def _has_only_builtins(spec: Any) -> bool:
    return spec.is_leaf() or (spec.type in (list, tuple, dict) and all(map(_has_only_builtins, spec.children())))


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
