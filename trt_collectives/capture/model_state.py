"""The tensors that a model keeps, and what forward does to them."""

import contextlib
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from trt_collectives.capture.interception import users_line
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import same_shape
from trt_collectives.integrations.torch.dispatch import is_fake
from trt_collectives.integrations.torch.tensors import around_calls, shares_storage, tree_leaves, tree_map
from trt_collectives.ops.input_checks import overlapping

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_SIGNS_OF_A_WRITE_TO_A_CONSTANT = (
    "mutating a non-functional tensor",
    "expected to have an entirely functional graph",
    "n=copy_, n.args[0]=_tensor_constant",
)
# Ends the name of a buffer that stands for a tensor in a list, a dict or another object.
AS_BUFFER = "_as_buffer"
SET_DATA = vars(torch.Tensor.__base__)["data"].__set__


class Attribute(NamedTuple):
    """A plain attribute of a module, or of an object that a module keeps, such as a KV cache."""

    # Relative to the model, as in ``cache.layers[0].keys``.
    path: str
    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return _table_of(self.owner)[self.name]


class _Slots(MutableMapping[str, Any]):
    """``vars`` for an object that has ``__slots__``."""

    def __init__(self, owner: Any) -> None:
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        self._owner = owner
        self._slots = {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)


def _table_of(owner: Any) -> MutableMapping[str, Any]:
    return vars(owner) if hasattr(owner, "__dict__") else _Slots(owner)


def attributes(model: torch.nn.Module) -> list[Attribute]:
    owners: list[tuple[str, Any]] = list(model.named_modules())
    seen, found = {id(owner) for _, owner in owners}, []
    for prefix, owner in owners:
        for name, value in _table_of(owner).items():
            if name not in _OF_ANY_MODULE:
                found.append(attribute := Attribute(f"{prefix}.{name}".lstrip("."), owner, name))
                for path, item in items_in(attribute.path, value):
                    if id(item) not in seen and _may_keep_state(item):
                        seen.add(id(item))
                        owners.append((path, item))
    return found


def items_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from items_in(f"{path}[{key!r}]", item)
    else:
        yield path, value


def _may_keep_state(value: Any) -> bool:
    """Objects of torch or of Python, such as a device mesh or a logger, hold no model state."""
    library = str(type(value).__module__).partition(".")[0]
    is_foreign = library.startswith(("torch", "tensorrt", "trt_collectives")) or library in sys.stdlib_module_names
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    is_plain = has_attributes and not isinstance(value, type | torch.Tensor | torch.nn.Module)
    return isinstance(value, types.SimpleNamespace) or (not is_foreign and is_plain)


@contextlib.contextmanager
def restored_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward stores on its modules, such as a mask that it computes once."""
    restore = snapshot(model)
    try:
        yield
    finally:
        restore()


def snapshot(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back what the modules hold now."""
    owners = [*model.modules(), *(attribute.owner for attribute in attributes(model))]
    tables = list({id(owner): _table_of(owner) for owner in owners}.values())
    containers = [*tables, *(x for table in tables for x in table.values() if isinstance(x, dict | list | deque))]
    saved: list[tuple[Any, Any]] = [(x, dict(x) if isinstance(x, Mapping) else list(x)) for x in containers]

    def restore() -> None:
        for container, content in saved:
            if isinstance(content, list):
                container.clear()
                container.extend(content)
            elif container.keys() != content.keys() or any(container[key] is not content[key] for key in content):
                container.clear()
                container.update(content)

    return restore


def snapshot_of_values(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back the values of its plain tensors.

    torch's export really runs ``self.items[0].mul_(2)``, where no operand is a fake.
    """
    held = [attribute.value for attribute in attributes(model)]
    saved = [(x, x.detach().to("cpu", copy=True)) for x in tree_leaves(held) if _has_plain_data(x)]

    def restore() -> None:
        for tensor, values in saved:
            if not torch.equal(tensor.cpu(), values):
                tensor.detach().copy_(values)

    return restore


def _has_plain_data(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta


def refuse_fake_constants(program: ExportedProgram) -> None:
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor) and is_fake(value):
            raise CaptureError(
                f"the constant {name} has no data: the model keeps it in a cache outside its modules, which tracing "
                "has filled. Clear that cache, and run the model once before capturing it"
            )


def is_write_to_a_constant(error: BaseException) -> bool:
    """Export takes every tensor for a constant that is not an input, a parameter or a buffer."""
    return any(sign in str(error) for sign in _SIGNS_OF_A_WRITE_TO_A_CONSTANT)


@contextlib.contextmanager
def naming_shared_memory(kept: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """torch fails an assertion of its own when a program writes to one of two tensors that overlap."""
    try:
        yield
    except AssertionError as error:
        tensors = {name: x for name, x in kept().items() if _has_plain_data(x)}
        pair = overlapping(list(tensors.values()), range(len(tensors)))
        if pair is None or "expected compiled_fn to be GraphModule" not in str(error):
            raise
        raise refusal_of_shared_memory(*(list(tensors)[index] for index in sorted(pair))) from error


def refusal_of_shared_memory(first: str, second: str) -> CaptureError:
    return CaptureError(
        f"the model writes to {first} or {second}, which share memory; an engine would not see the write through "
        "both, so keep one tensor and take the view in forward"
    )


def may_be_written_by(program: ExportedProgram) -> bool:
    """Whether the program, functional or not, may write to an input or a buffer."""
    signature = program.graph_signature
    is_declared = bool(signature.buffers_to_mutate or signature.user_inputs_to_mutate)
    return is_declared or any(map(queries.may_write, queries.all_nodes(program.graph_module)))


def writes_to_a_constant(program: ExportedProgram) -> bool:
    """``torch.export.export`` accepts such a write, and the next decomposition fails."""
    writes = (node for node in program.graph.nodes if queries.may_write(node) and node.all_input_nodes)
    targets = {queries.view_root(queries.operand(node)).name for node in writes}
    return not targets.isdisjoint(program.graph_signature.inputs_to_lifted_tensor_constants)


@contextlib.contextmanager
def attributes_as_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Lets forward write to the plain tensors that modules keep, alone or in lists, dicts and other objects."""
    # Keyed by the tensor's identity, so that one which is kept in several places stays one.
    places = {id(x): (module, name) for module in model.modules() for name, x in module.named_buffers(recurse=False)}
    holders: list[tuple[MutableMapping[str, Any], str]] = []

    def traced(value: Any) -> Any:
        return getattr(*places[id(value)]) if id(value) in places else value

    @contextlib.contextmanager
    def with_traced_tensors() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for table, name in holders:
                stack.callback(table.__setitem__, name, table[name])
                table[name] = tree_map(traced, table[name])
            yield

    with restored_afterwards(model), contextlib.ExitStack() as stack:
        for attribute in attributes(model):
            path, owner, name, value = *attribute, attribute.value
            tensors = {at: item for at, item in items_in(path, value) if type(item) is torch.Tensor}
            if path in tensors and isinstance(owner, torch.nn.Module) and id(value) not in places:
                del vars(owner)[name]
                owner.register_buffer(name, value)
                places[id(value)] = owner, name
            elif tensors:
                holders.append((_table_of(owner), name))
            for at, tensor in tensors.items():
                if id(tensor) not in places:
                    buffer = re.sub(r"\W+", "_", at).rstrip("_") + AS_BUFFER
                    while hasattr(model, buffer):
                        buffer = f"another_{buffer}"
                    model.register_buffer(buffer, tensor)
                    places[id(tensor)] = model, buffer
        stack.enter_context(around_calls(model, with_traced_tensors))
        yield


def trace_assignment_to_data(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """``tensor.data = new``, which goes past the dispatcher and so past the trace."""
    layouts = [(x.storage_offset(), *x.shape, *x.stride()) for x in (tensor, new)]
    # As after `tensor.data += ...`.
    changes_nothing = shares_storage(tensor, new) and tensor.dtype == new.dtype and same_shape(*layouts)
    if not changes_nothing:
        raise refusal_of_assignment_to_data(users_line())


def refusal_of_assignment_to_data(line: str) -> CaptureError:
    return CaptureError(f"the assignment to .data at {line}: a graph cannot hold it; rebind the name, or use copy_")
