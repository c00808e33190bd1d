"""Adds nodes to a graph, with their metadata."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries, shapes
from trt_collectives.graph.sites import Site, result_index
from trt_collectives.integrations.torch.dispatch import FakeTensor, FakeTensorMode
from trt_collectives.integrations.torch.graphs import OpOverload, tensor_metadata
from trt_collectives.integrations.torch.sizes import without_guards
from trt_collectives.ops import library
from trt_collectives.ops.kinds import Collective, Size

aten = torch.ops.aten
# The metadata that records a node's provenance, not its value.
_INHERITED = ("stack_trace", "custom", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node")


class Editor:
    """Inserts before one node. New nodes inherit the source line and annotations of ``origin``."""

    def __init__(self, before: fx.Node, origin: fx.Node | None = None) -> None:
        self._before = before
        self._origin = origin or before

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node | Size:
        """A node for the call; or its result, for arithmetic on plain numbers."""
        if not isinstance(op, OpOverload) and not _nodes_in(args):
            return op(*args)
        return self.add(op, args, kwargs, _evaluate(op, args, kwargs))

    def add(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], value: Any) -> fx.Node:
        graph = self._before.graph
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        inherit(node, self._origin)
        set_value(node, value)
        return node

    def site(self, call: Collective, inputs: Sequence[fx.Node], extras: Sequence[fx.Node] = ()) -> Site:
        op, args = library.pack(call, inputs, extras=extras)
        return Site.of(self.call(op, *args))

    def collective(self, call: Collective, inputs: Sequence[fx.Node]) -> list[fx.Node]:
        node = self.site(call, inputs).node
        return [self.call(operator.getitem, node, index) for index in range(len(call.answered(len(inputs))))]

    def repeat(self, node: fx.Node, on: fx.Node) -> fx.Node:
        """The node's op and arguments, with another first argument."""
        assert callable(node.target)
        _, *rest = queries.named_arguments(node).values()
        return self.call(node.target, on, *rest)

    def shape(self, tensor: fx.Node) -> list[Size]:
        """Numbers for the static sizes, and nodes for the others."""
        return [self.size(tensor, dim) for dim in range(tensor.meta["val"].dim())]

    def size(self, tensor: fx.Node, dim: int) -> Size:
        size = tensor.meta["val"].shape[dim]
        return size if isinstance(size, int) else self.add(aten.sym_size.int, (tensor, dim), {}, size)

    def source_line(self) -> str:
        return queries.source_line(self._origin)

    def reshape(self, tensor: fx.Node, sizes: Sequence[Size]) -> fx.Node:
        """A contiguous tensor with these sizes. The caller vouches for the count, so nothing is guarded."""
        if not shapes.is_contiguous(tensor):
            tensor = self.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        if shapes.same_shape(tensor.meta["val"].shape, sizes):
            return tensor
        value = _evaluate(aten.new_empty.default, (tensor, list(sizes)), {})
        # Not a view: the caller may pass an input with other strides than the example had.
        return self.add(aten.reshape.default, (tensor, list(sizes)), {}, value)


def inherit(node: fx.Node, origin: fx.Node) -> None:
    node.meta.update({key: origin.meta[key] for key in _INHERITED if key in origin.meta})


def set_value(node: fx.Node, value: Any) -> None:
    node.meta.pop("tensor_meta", None)
    node.meta.pop("val", None)
    if value is not None:
        node.meta["val"] = value
    if isinstance(value, FakeTensor):
        with without_guards(value.fake_mode):
            node.meta["tensor_meta"] = tensor_metadata(value, include_contiguity=False)


def refresh(node: fx.Node) -> None:
    """Recomputes a node's metadata, and its getitems', after a change of its arguments."""
    assert callable(node.target)
    set_value(node, _evaluate(node.target, node.args, node.kwargs))
    for user in node.users:
        if user.target is operator.getitem:
            refresh(user)


def output(node: fx.Node, index: int) -> fx.Node:
    """The one getitem for an output of the node, made if need be."""
    existing = sorted(user for user in node.users if user.target is operator.getitem and result_index(user) == index)
    if not existing:
        return Editor(node.next, node).call(operator.getitem, node, index)
    for duplicate in existing[1:]:
        replace(duplicate, existing[0])
    return existing[0]


def results(site: Site) -> list[fx.Node]:
    return [output(site.node, index) for index in range(site.result_count)]


def replace(old: fx.Node, new: fx.Node) -> None:
    """Sends the users of ``old`` to ``new``, and erases it along with what only it used."""
    old.replace_all_uses_with(new)
    erase(old, keep=new)


def erase(node: fx.Node, keep: fx.Node | None = None) -> None:
    """Erases a node, even an impure one, with its unused getitems and what only it used."""
    for user in list(node.users):
        node.graph.erase_node(user)
    sources = [source for source in node.all_input_nodes if source is not keep]
    node.graph.erase_node(node)
    queries.erase_if_unused(sources)


def _nodes_in(arguments: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.node.map_arg(arguments, nodes.append)
    return nodes


def _evaluate(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The op's result on fake tensors; None if the graph lacks the metadata."""
    values = {node: node.meta.get("val") for node in _nodes_in((args, kwargs))}
    if any(value is None for value in values.values()):
        return None
    if not isinstance(op, OpOverload):
        return op(*fx.node.map_arg(args, values.__getitem__))

    modes = [value.fake_mode for value in values.values() if isinstance(value, FakeTensor)]
    mode = max(modes, key=lambda mode: mode.shape_env is not None) if modes else FakeTensorMode()

    def in_mode(node: fx.Node) -> Any:
        # A trace on real tensors gives each node a mode of its own.
        value = values[node]
        if isinstance(value, torch.Tensor) and getattr(value, "fake_mode", None) is not mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        return value

    with without_guards(mode), torch.no_grad():
        return op(*fx.node.map_arg(args, in_mode), **fx.node.map_arg(kwargs, in_mode))
