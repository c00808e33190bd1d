"""Traces ``self.total = self.total + x`` as a write to the tensor that the module held before.

torch's export drops such an assignment to a plain attribute. It knows a buffer only by the last part of its name, and
carries out a swap of two one after the other.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from trt_collectives.capture import interception, model_state
from trt_collectives.errors import CaptureError
from trt_collectives.graph.shapes import same_shape
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.tensors import shares_storage, tree_leaves, tree_map, wrapping_calls
from trt_collectives.ops.dtypes import dtype_name

_READS_OF_METADATA = ("__get__", "__len__", "size", "dim", "numel")


class Assignments:
    """Traces the assignments that forward makes to a model's buffers and tensor attributes."""

    def __init__(self, model: torch.nn.Module, *, has_state_in_attributes: bool = False) -> None:
        self._model, self._has_state_in_attributes = model, has_state_in_attributes
        # Whether forward reads and replaces a plain attribute, which a trace takes for a constant. One whose old value
        # is never read, such as a result kept for debugging, changes no later call.
        self.need_buffers = False

    def as_writes(self) -> contextlib.AbstractContextManager[None]:
        return wrapping_calls(self._model, self._call)

    def _call(self, call: Callable[[], Any]) -> Any:
        before, restore = self._held(), model_state.snapshot(self._model)
        buffers, held = set(map(id, self._model.buffers())), set(map(id, before.values()))
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        unread = held - buffers

        def note_reads(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if func == model_state.SET_DATA and id(args[0]) in held and _is_another_value(*args):
                raise model_state.refusal_of_assignment_to_data(interception.users_line())
            value = func(*args, **kwargs)
            if isinstance(value, torch.Tensor) or getattr(func, "__name__", "") not in _READS_OF_METADATA:
                unread.difference_update(map(id, tree_leaves((args, kwargs))))
            return value

        watch = interception.Mode(note_reads) if held else contextlib.nullcontext()
        with patches.BUFFER_HOOKS.replaced(lambda _: {}), watch:
            result = call()
        after = self._held()
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if name in parameters and _is_another_value(parameters[name], parameter):
                raise CaptureError(
                    f"the model replaces its parameter {name}, a constant in an engine; register it as a buffer"
                )
        if self._has_state_in_attributes:
            self._refuse_new_state(before)
        # Restore only after a change, so that torch still warns of a tensor in an attribute that had none.
        if changed := [name for name, old in before.items() if after.get(name) is not old]:
            restore()
        writes = [(name, before[name], after.get(name)) for name in changed if id(before[name]) in buffers]
        unread.difference_update(map(id, tree_leaves((result, [after.get(name) for name in changed]))))
        self.need_buffers |= any(id(before[name]) not in buffers | unread for name in changed)
        if not writes:
            return result
        holders = Counter(id(tensor) for name, tensor in before.items() if not name.endswith(model_state.AS_BUFFER))
        for name, old, new in writes:
            _require_writable(name, old, new, is_shared=holders[id(old)] > 1)

        def apart(value: Any) -> Any:
            """An assignment leaves the old tensor as it was, for whoever still has it."""
            is_old = isinstance(value, torch.Tensor) and any(shares_storage(value, old) for _, old, _ in writes)
            return value.clone() if is_old else value

        result = tree_map(apart, result)
        for old, new in [(old, apart(new)) for _, old, new in writes]:
            old.copy_(new.detach() if new.requires_grad else new)
        return result

    def _held(self) -> dict[str, torch.Tensor]:
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        return buffers | _tensors_in(model_state.attributes(self._model))

    def _refuse_new_state(self, before: Container[str]) -> None:
        """With state in attributes, a new tensor in an object is taken for a lazily allocated KV cache."""
        objects = [each for each in model_state.attributes(self._model) if not isinstance(each.owner, torch.nn.Module)]
        for name in _tensors_in(objects):
            if name not in before:
                raise CaptureError(
                    f"the model makes {name} in forward, so each call would make it anew; allocate it before "
                    "compiling, as early_initialization does for Hugging Face's caches"
                )


def _tensors_in(attributes: Iterable[model_state.Attribute]) -> dict[str, torch.Tensor]:
    items = (item for attribute in attributes for item in model_state.items_in(attribute.path, attribute.value))
    return {path: item for path, item in items if isinstance(item, torch.Tensor)}


def _is_another_value(old: torch.Tensor, new: torch.Tensor) -> bool:
    """A cast or a view of ``old`` does not count: each call would make the same one."""
    return (
        new is not old and new.dtype == old.dtype and same_shape(new.shape, old.shape) and not shares_storage(new, old)
    )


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
    return "no tensor" if tensor is None else f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
