"""The inputs and buffers that a graph writes to, and how each write is carried out."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.meta import BUFFER, COPY_REASON
from trt_collectives.graph.shapes import element_bounds, tensor_of
from trt_collectives.ops.attention import DECODE_ATTENTION
from trt_collectives.ops.cache import KEEP_STATE, WRITE_CACHE

_IN_PLACE = "it is a run of positions in a cache"
_NOT_EXAMINED = "the pass cache_writes did not run"


@dataclass(frozen=True)
class State:
    """A tensor that the model writes to. Saved programs hold it as JSON: only add fields, with defaults."""

    name: str
    # "input" or "buffer".
    kind: str
    # The size at the largest shape; None if that is unbounded.
    bytes: int | None
    # Whether an engine writes to the tensor itself. Otherwise each call copies a whole new value into it.
    is_aliased: bool
    reason: str


def has_cache_writes(module: fx.GraphModule) -> bool:
    return any(node.target in (WRITE_CACHE, DECODE_ATTENTION) for node in queries.all_nodes(module))


def writes_state(module: fx.GraphModule) -> bool:
    """Whether a functional graph writes to an input or a buffer."""
    return bool(queries.write_backs(module.graph))


def is_in_place(node: fx.Node) -> bool:
    return node.target is WRITE_CACHE and bool(queries.named_arguments(node)["in_place"])


def set_in_place(write: fx.Node, in_place: bool) -> None:
    write.args, write.kwargs = tuple((queries.named_arguments(write) | {"in_place": in_place}).values()), {}


def new_value(write_back: fx.Node) -> fx.Node:
    value = write_back.args[1]
    assert isinstance(value, fx.Node)
    return value


def state_written_by(write_back: fx.Node) -> State:
    target = queries.operand(write_back)
    buffer = target.target if target.op == "get_attr" else target.meta.get(BUFFER)
    tensor, is_aliased = tensor_of(target), is_in_place(new_value(write_back))
    elements = None if tensor is None else element_bounds(tensor.shape)[1]
    return State(
        name=str(buffer or target.name),
        kind="buffer" if buffer else "input",
        bytes=None if tensor is None or elements is None else elements * tensor.itemsize,
        is_aliased=is_aliased,
        reason=_IN_PLACE if is_aliased else write_back.meta.get(COPY_REASON, _NOT_EXAMINED),
    )


def describe(states: Iterable[State]) -> str:
    return json.dumps(list(map(vars, states)))


def compiled_state(outer: fx.Graph) -> list[State]:
    descriptions = (node.args[2] for node in outer.find_nodes(op="call_function", target=KEEP_STATE))
    return [State(**plain) for description in descriptions for plain in json.loads(str(description))]


def state_of(graph: fx.Graph) -> list[State]:
    """The state that a lowered graph, or the outer graph of a compiled module, writes to."""
    return compiled_state(graph) or list(map(state_written_by, queries.write_backs(graph)))
