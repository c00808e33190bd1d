"""Questions about the nodes of a graph."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx

from trt_collectives.integrations.torch.graphs import OpOverload, calling_convention, qualified_name, schema_of

aten = torch.ops.aten

# Views that keep the elements in their order.
RESHAPES = frozenset(
    {
        aten.view.default,
        aten._unsafe_view.default,
        aten.reshape.default,
        aten._reshape_copy.default,
        aten.view_copy.default,
        aten.flatten.using_ints,
        aten.unflatten.int,
        aten.squeeze.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.unsqueeze.default,
        aten.alias.default,
    }
)
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARY_FOLDERS = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))


def name_of(node: fx.Node) -> str:
    """Such as ``aten::add``; empty if the node calls no operator."""
    return qualified_name(node.target) if isinstance(node.target, OpOverload) else ""


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator call by name, whether positional, keyword or default."""
    # The module matters only to a call_module node.
    normalized = node.normalized_arguments(cast(Any, None), normalize_to_only_use_kwargs=True)
    assert normalized is not None, f"the arguments of {node.format_node()} do not fit its schema"
    return normalized.kwargs


def operand(node: fx.Node) -> fx.Node:
    """The tensor that a view, a copy or a getitem is taken from."""
    return node.all_input_nodes[0]


def is_view(node: fx.Node) -> bool:
    """Whether the node may share memory with its operand."""
    if node.target is operator.getitem:
        return is_view(operand(node))
    return node.target in RESHAPES or (isinstance(node.target, OpOverload) and node.target.is_view)


def view_root(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = operand(node)
    return node


def is_returned(node: fx.Node) -> bool:
    """Whether the caller receives the node or a view of it."""
    return any(user.op == "output" or (is_view(user) and is_returned(user)) for user in node.users)


def write_backs(graph: fx.Graph) -> list[fx.Node]:
    """The copies into inputs and buffers with which a functional graph ends."""
    copies = []
    node = graph.output_node().prev
    while node.target is aten.copy_.default and operand(node).op in ("placeholder", "get_attr"):
        copies.append(node)
        node = node.prev
    return copies[::-1]


def may_write(node: fx.Node) -> bool:
    """Whether the node may change a tensor or the grad mode. What cannot be inspected may."""
    if node.op == "call_module":
        return node.target != "_guards_fn"
    if node.op != "call_function":
        return node.op == "call_method"
    if isinstance(node.target, OpOverload):
        return schema_of(node.target).is_mutable or node.target.namespace == "c10d"
    if subgraphs(node):
        return not all(
            is_functional(subgraph.graph) and not write_backs(subgraph.graph) for subgraph in subgraphs(node)
        )
    name = getattr(node.target, "__name__", "")
    if getattr(node.target, "__module__", None) in ("_operator", "math", "builtins"):
        return name in ("setitem", "delitem") or (name.startswith("i") and hasattr(operator, f"__{name[1:]}__"))
    return not name.startswith("sym_")


def is_functional(graph: fx.Graph) -> bool:
    """Whether data edges are the only dependencies, apart from the write-backs at the end."""
    at_end = set(write_backs(graph))
    return not any(may_write(node) for node in graph.nodes if node not in at_end)


def attribute(node: fx.Node) -> Any:
    """What a ``get_attr`` node reads."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def subgraphs(node: fx.Node) -> list[fx.GraphModule]:
    """The bodies of a higher-order op, such as the branches of ``torch.cond``."""
    if node.op != "call_function" or isinstance(node.target, OpOverload):
        return []
    attributes = [attribute(source) for source in node.all_input_nodes if source.op == "get_attr"]
    return [value for value in attributes if isinstance(value, fx.GraphModule)]


def called_graphs(node: fx.Node) -> list[fx.GraphModule]:
    """The bodies of a higher-order op, or the child that a ``call_module`` node runs if that is a graph."""
    called = [attribute(node)] if node.op == "call_module" else subgraphs(node)
    return [body for body in called if isinstance(body, fx.GraphModule)]


def graph_modules(module: torch.nn.Module) -> list[fx.GraphModule]:
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def all_nodes(module: torch.nn.Module) -> Iterator[fx.Node]:
    for child in graph_modules(module):
        yield from child.graph.nodes


def copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """A module with graphs of its own, that shares the weights."""
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(module.graph, {}))
    output.meta = dict(module.graph.output_node().meta)
    graph.set_codegen(calling_convention(module.graph))
    copied = fx.GraphModule(module, graph)
    copied.meta = dict(module.meta)
    for name, child in list(copied.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copied, name, copy_module(child))
    return copied


def ancestors(nodes: Iterable[fx.Node], within: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The nodes and what they are computed from, up to but excluding any node that is not ``within``."""
    pending, found = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in found and within(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def erase_if_unused(nodes: Iterable[fx.Node]) -> None:
    """Erases those of the nodes that are pure and unused, and then what only they used."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node in erased or node.users or node.is_impure() or may_write(node) or subgraphs(node):
            continue
        pending += node.all_input_nodes
        node.graph.erase_node(node)
        erased.add(node)


def outputs(graph: fx.Graph) -> list[Any]:
    [returned] = graph.output_node().args
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def set_outputs(graph: fx.Graph, values: Iterable[Any]) -> None:
    graph.output_node().args = (tuple(values),)


def is_users_file(path: str) -> bool:
    return not path.startswith((*_LIBRARY_FOLDERS, "<"))


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that made the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if is_users_file(frame[0])]
    return ":".join((own or frames)[-1]) if frames else f"graph node {node.name}"


def reshapes_above(node: fx.Node) -> list[fx.Node]:
    """The chain of reshapes that ends in the node, first to last."""
    chain = []
    while node.target in RESHAPES:
        chain.append(node)
        node = operand(node)
    return chain[::-1]
