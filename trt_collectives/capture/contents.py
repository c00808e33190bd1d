"""All that a model holds, at any depth of modules, containers and objects, and the path to each."""

import argparse
import contextlib
import enum
import functools
import itertools
import numbers
import random
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from trt_collectives.integrations.torch.tensors import table_with, tensor_tables

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_SEQUENCES = (list, tuple, deque)
_TOLD_BY_REPR = (numbers.Number, str, bytes, enum.Enum, np.generic, torch.dtype, torch.device, range, bytearray)
_DATA = (int, float, list, dict, set, deque, np.ndarray, np.generic, torch.Tensor, type(None))
_SCALARS = {int, float, bool, str, bytes, type(None)}
_LIBRARIES = ("torch", "torch_tensorrt", "tensorrt", "tensorrt_rtx", "trt_collectives", "numpy")
# A container with more scalars than this, such as a vocabulary, counts as one value.
_MOST_PARTS = 256
# What ``read`` gives where a path leads nowhere.
ABSENT = object()


class Name(str):
    """A step to an attribute. Any other step is a key or an index."""


Path = tuple[Any, ...]


def text_of(path: Path) -> str:
    """Such as ``cache.layers[0].keys``."""
    return "".join(f".{step}" if isinstance(step, Name) else f"[{step!r}]" for step in path).lstrip(".")


def path_of(dotted_name: str) -> Path:
    return tuple(map(Name, filter(None, dotted_name.split("."))))


def contents(model: torch.nn.Module) -> dict[Path, Any]:
    """A container or an object that is held twice has its contents under its first path."""
    owners: list[tuple[Path, Any]] = [(path_of(name), module) for name, module in model.named_modules()]
    seen, found = {id(owner) for _, owner in owners}, {}
    for prefix, owner in owners:
        for step, value in _parts_of(owner):
            found[path := (*prefix, step)] = value
            if isinstance(value, tuple) or (id(value) not in seen and _has_parts(value)):
                seen.add(id(value))
                owners.append((path, value))
    return found


def tensors_in(held: dict[Path, Any]) -> dict[Path, torch.Tensor]:
    return {path: value for path, value in held.items() if isinstance(value, torch.Tensor)}


def read(owner: Any, path: Path) -> Any:
    try:
        for step in path:
            if isinstance(step, Name):
                owner = getattr(owner, step)
            else:
                # A defaultdict must not grow.
                owner = owner.get(step, ABSENT) if isinstance(owner, dict) else owner[step]
    except (AttributeError, LookupError, TypeError):
        return ABSENT
    return owner


def write(owner: Any, path: Path, value: Any) -> Any:
    """Goes past any ``__setattr__``. Returns the owner, or for a tuple a new one."""
    step = path[0]
    if len(path) > 1:
        part = read(owner, path[:1])
        if (value := write(part, path[1:], value)) is part:
            return owner
    if isinstance(step, Name):
        (table_with(owner, step) if isinstance(owner, torch.nn.Module) else _table_of(owner))[str(step)] = value
    elif isinstance(owner, tuple):
        return getattr(owner, "_make", type(owner))([*owner[:step], value, *owner[step + 1 :]])
    else:
        owner[step] = value
    return owner


def fingerprint(value: Any) -> Any:
    """Equal for values that mean the same to forward, leaving aside their parts and a tensor's elements."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor
    if isinstance(value, (*_TOLD_BY_REPR, torch.SymInt, torch.SymFloat, torch.SymBool, type)):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if _is_table_of_scalars(value):
        return type(value), hash(tuple(value.items() if isinstance(value, dict) else value))
    if isinstance(value, set | frozenset):
        return len(value), frozenset(map(fingerprint, value))
    if isinstance(value, random.Random | np.random.Generator):
        return repr(value.getstate() if isinstance(value, random.Random) else value.bit_generator.state)
    function = value.__func__ if isinstance(value, types.MethodType) else value
    return function.__code__ if isinstance(function, types.FunctionType) else type(value)


def snapshot(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back what the model holds now, but for the elements of its tensors."""
    values = [model, *model.modules(), *contents(model).values()]
    modules = [each for each in values if isinstance(each, torch.nn.Module)]
    values += [value for module in modules for name, value in vars(module).items() if name in _OF_ANY_MODULE]
    values += [_table_of(each) for each in values if _has_attributes(each)]
    steps = [step for each in {id(value): value for value in values}.values() if (step := _restorer(each))]

    def restore() -> None:
        for step in steps:
            step()

    return restore


@contextlib.contextmanager
def restored_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward stores in the model, such as a mask that it computes once."""
    restore = snapshot(model)
    try:
        yield
    finally:
        restore()


def _restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, dict | _Members | list | deque | set | bytearray):
        return functools.partial(_refill, value, _elements(value))
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return functools.partial(np.copyto, value, value.copy())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _elements(container: Any) -> list[Any]:
    return list(
        itertools.chain.from_iterable(container.items()) if isinstance(container, dict | _Members) else container
    )


def _refill(container: Any, elements: list[Any]) -> None:
    if list(map(id, _elements(container))) == list(map(id, elements)):
        return
    container.clear()
    if isinstance(container, dict | _Members):
        for key, value in zip(elements[::2], elements[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(elements)


def _parts_of(owner: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(owner, torch.nn.Module):
        items = (item for table in tensor_tables(owner) for item in table.items())
        yield from ((Name(name), value) for name, value in items if name not in _OF_ANY_MODULE)
        yield from ((Name(name), child) for name, child in owner.named_children())
    elif _has_attributes(owner):
        yield from ((Name(name), value) for name, value in _table_of(owner).items())
    if isinstance(owner, (dict, *_SEQUENCES)) and not _is_table_of_scalars(owner):
        yield from owner.items() if isinstance(owner, dict) else enumerate(owner)
    name = Name("__base__" if isinstance(owner, type) else "__class__")
    if _is_users(kind := getattr(owner, name)):
        yield name, kind


def _is_table_of_scalars(value: Any) -> bool:
    if not isinstance(value, (dict, *_SEQUENCES)) or len(value) <= _MOST_PARTS:
        return False
    return set(map(type, value.values() if isinstance(value, dict) else value)) <= _SCALARS


def _has_parts(value: Any) -> bool:
    return isinstance(value, (dict, *_SEQUENCES)) or _has_attributes(value)


def _has_attributes(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | types.SimpleNamespace | argparse.Namespace | UserDict | UserList):
        return True
    if isinstance(value, type):
        return _is_users(value)
    has_table = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    is_plain = has_table and not isinstance(value, tuple | enum.Enum | torch.Tensor | types.ModuleType)
    return is_plain and _is_users(type(value))


def _is_users(kind: type | None) -> bool:
    """Objects of torch or of Python, such as a device mesh or a logger, hold no model state."""
    library = str(getattr(kind, "__module__", "builtins")).partition(".")[0]
    return library not in _LIBRARIES and library not in sys.stdlib_module_names


def _table_of(owner: Any) -> MutableMapping[str, Any]:
    return vars(owner) if hasattr(owner, "__dict__") and not isinstance(owner, type) else _Members(owner)


class _Members(MutableMapping[str, Any]):
    """``vars`` for an object that has ``__slots__``, and for the data of a class."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._base: Any = type if isinstance(owner, type) else object

    def __iter__(self) -> Iterator[str]:
        if self._base is type:
            items = vars(self._owner).items()
            return iter([name for name, value in items if isinstance(value, _DATA) and not name.startswith("__")])
        members = (item for kind in type(self._owner).__mro__ for item in vars(kind).items())
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        return (name for name in slots if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self._owner, name)
