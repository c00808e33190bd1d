"""Keeps a module's state that of its model, also when the user gives the model another tensor between calls."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor
from torch.export import ExportedProgram
from torch.utils.weak import WeakTensorKeyDictionary

from trt_collectives.capture.contents import ABSENT, Path, contents, read, tensors_in, text_of, write
from trt_collectives.errors import CollectiveError
from trt_collectives.graph import queries
from trt_collectives.integrations.torch.dispatch import is_tracing
from trt_collectives.integrations.torch.dynamo import hidden_from_dynamo
from trt_collectives.integrations.torch.tensors import (
    holders_of,
    is_being_captured,
    local_tensor,
    replace_buffers,
    storage_of,
    with_local_tensor,
)
from trt_collectives.ops.dtypes import dtype_name
from trt_collectives.ops.input_checks import overlapping

# A key in a module's meta.
_HOMES = "trt_collectives.homes"
# The state whose address a CUDA graph holds.
_captured = WeakTensorKeyDictionary()


class _Place:
    """A path into a model that does not keep it alive. A user may keep a part, and let go of what wrapped it."""

    def __init__(self, model: torch.nn.Module, path: Path) -> None:
        self.name, self._starts = text_of(path), list[tuple[Callable[[], Any], Path]]()
        self._start_at(model, path)

    def _start_at(self, owner: Any, path: Path) -> None:
        self._starts = [(_reference(read(owner, path[:depth])), path[depth:]) for depth in range(len(path))]

    def get(self) -> Any:
        """Gives the place itself if nothing of the model is left."""
        for reference, path in self._starts:
            if (owner := reference()) is not None:
                return read(owner, path)
        return self

    def set(self, value: Any) -> None:
        for reference, path in self._starts:
            if (owner := reference()) is not None:
                self._start_at(write(owner, path, value), path)
                return


def _reference(owner: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(owner)
    except TypeError:
        return lambda: owner


class _Homes(dict[str, tuple[list[_Place], bool]]):
    """For each buffer of a program: where the model keeps it, and whether forward assigns to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has state of its own.
        return dict, ()


def with_homes(program: ExportedProgram, model: torch.nn.Module, assigned: Collection[Path]) -> ExportedProgram:
    """Notes in the program where the model keeps its buffers."""
    if isinstance(model, fx.GraphModule) and _HOMES in model.meta:
        program.graph_module.meta[_HOMES] = model.meta[_HOMES]
        return program
    paths: dict[Any, list[Path]] = {}
    for path, tensor in tensors_in(contents(model)).items():
        paths.setdefault(_identity(tensor), []).append(path)
    tensors, homes = program.state_dict | program.constants, _Homes()
    for name in program.graph_signature.buffers:
        if found := paths.get(_identity(tensors[name])):
            homes[name] = [_Place(model, path) for path in found], any(path in assigned for path in found)
    program.graph_module.meta[_HOMES] = homes
    return program


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A program has another tensor for the same shard."""
    local = _local(tensor)
    return (storage_of(local), local.storage_offset(), local.shape) if local.layout == torch.strided else (id(local),)


def homes_of(module: fx.GraphModule) -> dict[str, tuple[list[_Place], bool]]:
    return dict(module.meta.get(_HOMES, {}))


def follow_model(module: fx.GraphModule, homes: dict[str, Any], names: dict[str, str] | None = None) -> None:
    """``names`` has a compiled module's name for each written buffer. A lowered one also reads the model's others."""
    written = set(names or ())
    if names is None:
        written = {str(queries.operand(node).target) for node in queries.write_backs(module.graph)}
        names = {name: name for name, _ in module.named_buffers(remove_duplicate=False)}
    tables: dict[str, _Buffers] = {}
    all_places = [homes[name][0][0] for name in names if name in homes]
    for name in (name for name in names if name in homes):
        owner, _, attribute = names[name].rpartition(".")
        if owner not in tables:
            tables[owner] = replace_buffers(module.get_submodule(owner), _Buffers)
        (places, is_assigned), kind = homes[name], _State if name in written else _ReadOnly
        tables[owner].states[attribute] = kind(module.get_buffer(names[name]), places, is_assigned, all_places)


class _Buffers(dict[str, Any]):
    """A module's table of buffers. Calls, copies and saving all read it, and so see the model's present tensors."""

    def __init__(self, buffers: dict[str, Any]) -> None:
        super().__init__(buffers)
        self.states: dict[str, _State] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.states and not torch.compiler.is_exporting():
            self.states[name].follow(self, name, may_be_written=True)
        return super().__getitem__(name)

    def items(self) -> Any:
        for name, state in self.states.items():
            state.follow(self, name, may_be_written=False)
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class _State:
    def __init__(self, tensor: torch.Tensor, places: list[_Place], is_assigned: bool, others: list[_Place]) -> None:
        self._places, self._is_assigned, self._others = places, is_assigned, others
        # The module's tensor, and the model's. They differ for a DTensor.
        self._tensor, self._whole = tensor, tensor
        self._own_holders: object = None
        # A replay writes to these, whatever the model holds by then.
        self._in_graphs: dict[int, torch.Tensor] = {}
        self._placements = getattr(places[0].get(), "placements", None)

    @hidden_from_dynamo
    def follow(self, table: dict[str, Any], name: str, *, may_be_written: bool) -> None:
        if is_tracing() or not isinstance(dict.get(table, name), torch.Tensor):
            return
        if dict.get(table, name) is not self._tensor:
            self._take_from_module(dict.__getitem__(table, name))
        elif any(place.get() is not self._whole for place in self._places):
            self._take_from_model()
        dict.__setitem__(table, name, self._tensor)
        if is_being_captured(self._tensor):
            _captured[self._tensor], self._in_graphs[id(self._tensor)] = True, self._tensor
        elif may_be_written and self._is_assigned and self._tensor not in _captured:
            self._keep_from_others(table, name)

    def _keep_from_others(self, table: dict[str, Any], name: str) -> None:
        """The module writes where the model assigns. Whoever else holds the old tensor must not see that."""
        if self._holders() != self._own_holders:
            with torch.inference_mode(False), torch.no_grad():
                self._bind(self._tensor.clone())
            dict.__setitem__(table, name, self._tensor)
            self._own_holders = self._holders()

    def _holders(self) -> object:
        return holders_of(self._tensor), holders_of(self._whole)

    def _take_from_module(self, tensor: torch.Tensor) -> None:
        """The user has assigned to the module itself. If they have moved or cast it, it goes on without the model."""
        if _describe(tensor) != _describe(self._tensor) or tensor.device != self._tensor.device:
            self._places = []
        self._bind(tensor)

    def _take_from_model(self) -> None:
        held = {place.name: value for place in self._places if (value := place.get()) is not place}
        if not held or any(isinstance(value, torch.Tensor) and value.is_meta for value in held.values()):
            # The model is gone, or has given up its memory.
            self._places = []
            return
        self._places = [place for place in self._places if place.name in held]
        (name, new), *others = held.items()
        for other, value in others:
            if value is not new:
                raise CollectiveError(f"{name} and {other} were one tensor when the model was traced; assign both")
        if _describe(_local(new)) != _describe(self._tensor) or getattr(new, "placements", None) != self._placements:
            raise CollectiveError(
                f"the model's {name} is now {_describe(_local(new))}, but the module keeps {_describe(self._tensor)} "
                "there; assign a tensor like the one that was traced, or compile again"
            )
        if not self._is_assigned:
            _require_apart(name, _local(new), [each for each in self._others if each.name not in held])
        self._whole = new
        self._bind(_local(new).to(self._tensor.device))

    def _bind(self, tensor: torch.Tensor) -> None:
        if self._placements is None or not self._places:
            self._whole = tensor
        elif tensor is not _local(self._whole) or not isinstance(self._whole, DTensor):
            self._whole = with_local_tensor(self._places[0].get(), tensor)
        self._tensor, self._own_holders = tensor, None
        for place in self._places:
            place.set(self._whole)


class _ReadOnly(_State):
    """Another module may write it, and so give the model a new tensor. One of another kind is not for this module."""

    def _take_from_module(self, tensor: torch.Tensor) -> None:
        self._places, self._tensor = [], tensor

    def _take_from_model(self) -> None:
        new = _local(whole := self._places[0].get())
        if _describe(new) == _describe(self._tensor) and new.device == self._tensor.device:
            self._whole, self._tensor = whole, new

    def _keep_from_others(self, table: dict[str, Any], name: str) -> None:
        pass


def _require_apart(name: str, tensor: torch.Tensor, others: Iterable[_Place]) -> None:
    held = {place.name: _local(value) for place in others if isinstance(value := place.get(), torch.Tensor)}
    near = {name: each for name, each in held.items() if storage_of(each) == storage_of(tensor)}
    if pair := overlapping([tensor, *near.values()], [0]):
        raise CollectiveError(f"the model's {name} now shares memory with {list(near)[pair[1] - 1]}; assign a clone")


def _local(value: Any) -> Any:
    return local_tensor(value) if isinstance(value, DTensor) else value


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    return "absent" if value is ABSENT else f"a {type(value).__name__}"
