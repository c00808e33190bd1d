"""A graph of operators as JSON's types, and back. Unlike a pickle, it can name nothing but operators."""

import math
import operator
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.integrations.torch.graphs import OpOverload, schema_of

_ARITHMETIC = "getitem add sub mul floordiv truediv mod pow neg pos lshift rshift and_ or_ eq ne lt le gt ge"
# What a trace calls besides operators.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "sym_sqrt": torch.sym_sqrt,
    **{f"sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "int", "max", "min", "not", "ite", "sum")},
}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


def to_plain(graph: fx.Graph) -> list[dict[str, Any]]:
    """The targets of ``get_attr`` and ``call_module`` are left to the caller."""
    return [
        {
            "name": node.name,
            "op": node.op,
            "target": _name_of_function(node) if node.op == "call_function" else node.target,
            "args": _plain(node.args),
            "kwargs": {name: _plain(value) for name, value in node.kwargs.items()},
        }
        for node in graph.nodes
    ]


def from_plain(nodes: list[dict[str, Any]], device: torch.device) -> fx.Graph:
    """``device`` takes the place of any GPU that the graph names."""
    graph, made = fx.Graph(), dict[str, fx.Node]()
    for node in nodes:
        # Names become Python source.
        words = [word for word in node["target"].split(".") if not word.isdigit()]
        if not all(name.isidentifier() for name in (node["name"], *node["kwargs"], *words)):
            raise ValueError(f"the graph has a node with a name that is none: {node}")
        if not _stays_in_the_graph(node["op"], node["target"]):
            raise ValueError(f"the graph has a node that reaches into Python's objects: {node}")
        made[node["name"]] = graph.create_node(
            node["op"],
            function_named(node["target"]) if node["op"] == "call_function" else node["target"],
            tuple(_value(node["args"], made, device)),
            {name: _value(value, made, device) for name, value in node["kwargs"].items()},
            node["name"],
        )
    return graph


def is_plain_path(path: str) -> bool:
    """Whether a dotted name can lead only to what a module was given, and is harmless in quotes."""
    # Python reads a name in this form.
    words = unicodedata.normalize("NFKC", path).split(".")
    is_pythons = hasattr(fx.GraphModule, words[0]) or any(word.startswith("__") for word in words)
    return not is_pythons and path.isprintable() and not set(path) & set("\"'\\")


def _stays_in_the_graph(op: str, target: str) -> bool:
    if op == "call_module":
        # A longer path could lead to any method of an engine.
        return is_plain_path(target) and "." not in target
    return is_plain_path(target) if op == "get_attr" else op in ("placeholder", "call_function", "output")


def _name_of_function(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    for name, function in _FUNCTIONS.items():
        if node.target is function:
            return name
    raise ValueError(f"{node.target} at {queries.source_line(node)} runs outside the engines, and cannot be saved")


def function_named(name: str) -> Callable[..., Any]:
    """An operator, as in ``aten.add.Tensor``, or arithmetic on sizes."""
    try:
        function: Callable[..., Any] = _FUNCTIONS.get(name) or operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise ValueError(f"the graph calls {name}; import the library that defines that operator first") from None
    if name not in _FUNCTIONS and not isinstance(function, OpOverload):
        raise ValueError(f"the graph calls {name}, which is no operator")
    if isinstance(function, OpOverload) and any(each.name == "filename" for each in schema_of(function).arguments):
        raise ValueError(f"the graph calls {name}, which opens a file")
    return function


def _plain(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str | None):
        return value
    raise ValueError(f"an op outside the engines has the argument {value!r}, which cannot be saved")


def _value(plain: Any, nodes: Mapping[str, fx.Node], device: torch.device) -> Any:
    match plain:
        case list():
            return [_value(each, nodes, device) for each in plain]
        case {"node": name}:
            return nodes[name]
        case {"device": kind}:
            return device if kind == device.type else torch.device(kind)
        case {"torch": name} if isinstance(getattr(torch, name), _ENUMS):
            return getattr(torch, name)
        case {"float": text}:
            return float(text)
    return plain
