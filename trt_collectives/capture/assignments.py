"""Traces ``self.total = self.total + x`` as a write to the tensor that the module held before.

torch's export drops such an assignment to a plain attribute. It knows a buffer only by the last part of its name, and
carries out a swap of two one after the other.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives import torch_internals
from trt_collectives.capture import model_state
from trt_collectives.errors import CaptureError
from trt_collectives.graph.shapes import same_shape
from trt_collectives.torch_internals import shares_storage


class Assignments:
    """Those that forward makes to a model's buffers and tensor attributes, alone or in lists and dicts."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._untraced = dict(self._held())
        # Plain attributes, which a trace takes for constants and cannot write to.
        self._replaced_constants: list[torch.Tensor] = []

    def as_writes(self) -> contextlib.AbstractContextManager[None]:
        return torch_internals.wrapping_calls(self._model, self._call)

    def are_lost_in(self, program: ExportedProgram) -> bool:
        """An attribute whose old value is never read, such as a result kept for debugging, changes no later call."""
        constants = [each for each in program.constants.values() if isinstance(each, torch.Tensor)]
        return any(shares_storage(old, constant) for old in self._replaced_constants for constant in constants)

    def _call(self, call: Callable[[], Any]) -> Any:
        before, restore = dict(self._held()), model_state.snapshot(self._model)
        with torch_internals.without_exports_watch_of_buffers():
            result = call()
        after = dict(self._held())
        # Not otherwise, so that torch still warns of a tensor in an attribute that had none.
        if changed := [name for name, old in before.items() if after.get(name) is not old]:
            restore()
        buffers = set(map(id, self._model.buffers()))
        writes = [(name, before[name], after.get(name)) for name in changed if id(before[name]) in buffers]
        plain = [name for name in changed if id(before[name]) not in buffers]
        self._replaced_constants += [self._untraced[name] for name in plain if name in self._untraced]
        if not writes:
            return result
        holders = Counter(id(tensor) for name, tensor in before.items() if not name.endswith(model_state.AS_BUFFER))
        for name, old, new in writes:
            _require_writable(name, old, new, is_shared=holders[id(old)] > 1)

        def apart(value: Any) -> Any:
            """An assignment leaves the old tensor as it was, for whoever still has it."""
            is_old = isinstance(value, torch.Tensor) and any(shares_storage(value, old) for _, old, _ in writes)
            return value.clone() if is_old else value

        result = torch_internals.tree_map(apart, result)
        for old, new in [(old, apart(new)) for _, old, new in writes]:
            old.copy_(new.detach() if new.requires_grad else new)
        return result

    def _held(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, module in self._model.named_modules():
            prefix = f"{path}." if path else ""
            kept = dict(module.named_buffers(recurse=False, remove_duplicate=False)) | model_state.attributes(module)
            for name, value in kept.items():
                yield from _tensors_in(prefix + name, value)


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(f"{name}[{key!r}]", item)


def _require_writable(name: str, old: torch.Tensor, new: torch.Tensor | None, *, is_shared: bool) -> None:
    if new is None or new.dtype != old.dtype or not same_shape(new.shape, old.shape):
        raise CaptureError(
            f"the model replaces {name}, {_describe(old)}, by {_describe(new)}, but state keeps its shape and dtype "
            "between calls; allocate the largest size, and write into that"
        )
    if is_shared:
        raise CaptureError(
            f"the model replaces {name}, whose tensor it also keeps under another name; give each a tensor of its own"
        )


def _describe(tensor: torch.Tensor | None) -> str:
    return "no tensor" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
