"""The collectives of a graph."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.meta import IN_PYTORCH, PLACEMENT
from trt_collectives.graph.shapes import element_bounds, same_size, tensor_of
from trt_collectives.ops import library
from trt_collectives.ops.kinds import ALL_ROWS, EXCHANGE, Collective, Size


@dataclasses.dataclass(eq=False)
class Site:
    """A node that calls one of the opaque ops, as it was when this object was made or updated."""

    node: fx.Node
    call: Collective
    # The tensors that travel.
    inputs: list[fx.Node]
    after: list[fx.Node]
    # The tensors that only the epilogue reads.
    extras: list[fx.Node]

    @staticmethod
    def of(node: fx.Node) -> Site:
        arguments = list(queries.named_arguments(node).values()) if node.kwargs else node.args
        return Site(node, *library.unpack(node.target, arguments))

    def update(
        self,
        *,
        inputs: list[fx.Node] | None = None,
        after: list[fx.Node] | None = None,
        extras: list[fx.Node] | None = None,
        **fields: Any,
    ) -> None:
        current = Site.of(self.node)
        self.call = dataclasses.replace(current.call, **fields)
        self.inputs = current.inputs if inputs is None else inputs
        self.after = current.after if after is None else after
        self.extras = current.extras if extras is None else extras
        self.node.target, self.node.args = library.pack(self.call, self.inputs, self.after, self.extras)
        self.node.kwargs = {}

    @property
    def placement(self) -> str:
        return str(self.node.meta.get(PLACEMENT, IN_PYTORCH))

    @property
    def result_count(self) -> int:
        return len(self.call.result_sources(len(self.inputs)))

    def tensors(self) -> list[torch.Tensor] | None:
        """The inputs as traced, if they all were."""
        tensors = [tensor for tensor in map(tensor_of, self.inputs) if tensor is not None]
        return tensors if len(tensors) == len(self.inputs) else None

    def byte_bounds(self) -> tuple[int, int | None]:
        """The least and greatest size of the inputs together. None means unbounded."""
        tensors = self.tensors()
        if tensors is None:
            return 0, None
        bounds = [element_bounds([*tensor.shape, tensor.dtype.itemsize]) for tensor in tensors]
        uppers = [upper for _, upper in bounds if upper is not None]
        return sum(lower for lower, _ in bounds), sum(uppers) if len(uppers) == len(bounds) else None

    def has_even_splits(self) -> bool:
        """Whether this rank's splits are even. Its peers' may still be uneven."""
        splits = [*self.call.send_splits, *self.call.recv_splits]
        return all(same_size(split, splits[0]) for split in splits)

    def call_in_engine(self) -> Collective | None:
        """The call with no symbolic split; None if there is no such form."""
        if self.has_even_splits():
            return dataclasses.replace(self.call, send_splits=(), recv_splits=())
        send, recv = map(self._without_symbols, (self.call.send_splits, self.call.recv_splits))
        return None if None in (send, recv) else dataclasses.replace(self.call, send_splits=send, recv_splits=recv)

    def _without_symbols(self, splits: Sequence[Size]) -> Any:
        """As in a permutation, one peer may have as many rows as the input, and the others none."""
        if all(isinstance(split, int) for split in splits):
            return tuple(splits)
        [first, *others] = [split for split in splits if not same_size(split, 0)] or [0]
        if others or not all(same_size(first, tensor.shape[0]) for tensor in self.tensors() or ()):
            return None
        return tuple(ALL_ROWS if split is first else 0 for split in splits)


def is_site(node: fx.Node) -> bool:
    return library.is_collective(node.target)


def is_result(node: fx.Node) -> bool:
    return node.target is operator.getitem and is_site(queries.operand(node))


def result_index(node: fx.Node) -> int:
    index = node.args[1]
    assert isinstance(index, int)
    return index


def sites(graph: fx.Graph) -> list[Site]:
    return [Site.of(node) for node in graph.nodes if is_site(node)]


def issued(graph: fx.Graph) -> list[Site]:
    """Each collective once, in the order of issue."""
    return [site for site in sites(graph) if site.call.phase != "wait"]


def holds_collectives(node: fx.Node) -> bool:
    """Whether the node is a higher-order op with a collective in its body."""
    return any(is_site(inner) for body in queries.subgraphs(node) for inner in queries.all_nodes(body))


def turns(graph: fx.Graph) -> dict[fx.Node, int]:
    """Each collective's index in its group, the same on all members. An exchange (batched send/recv) has none."""
    seen: Counter[object] = Counter()
    indices = {}
    for site in (site for site in issued(graph) if site.call.kind is not EXCHANGE):
        indices[site.node] = seen[site.call.group.ranks]
        seen[site.call.group.ranks] += 1
    return indices


def waits_by_start(graph: fx.Graph) -> dict[fx.Node, Site]:
    started, waits = {}, {}
    for site in sites(graph):
        if site.call.phase == "start":
            started[site.call.slot] = site.node
        elif site.call.phase == "wait":
            waits[started.pop(site.call.slot)] = site
    return waits
