"""Traces ``self.total = self.total + x`` as a write to the tensor that the module held before.

torch's export drops such an assignment to a plain attribute. It knows a buffer only by the last part of its name, and
carries out a swap of two one after the other.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from trt_collectives.capture import accesses, interception, model_state, python_state, uncertain_copies
from trt_collectives.capture.contents import Path, contents, path_of, read, restored_afterwards, tensors_in, text_of
from trt_collectives.errors import CaptureError
from trt_collectives.graph.shapes import same_shape
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.tensors import shares_storage, tree_leaves, tree_map, wrapping_calls
from trt_collectives.ops.dtypes import dtype_name

Result = TypeVar("Result")


class _TraceAgain(Exception):
    """Ends a trace in which forward has run more than once."""


class Assignments:
    """Traces the assignments that forward makes to a model's buffers and tensor attributes, and vets all others."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._is_vetted = model, False
        # Whether forward replaces a plain attribute, which a trace takes for a constant. A new value that is the same
        # in each call, and takes no part of the old one, need not be kept.
        self.need_buffers = False
        self.assigned: set[Path] = set()

    def traced(self, trace: Callable[[], Result]) -> Result:
        with wrapping_calls(self._model, self._call):
            with contextlib.suppress(_TraceAgain):
                return trace()
            return trace()

    def _call(self, call: functools.partial[Any]) -> Any:
        with patches.BUFFER_HOOKS.replaced(lambda _: {}), restored_afterwards(self._model):
            result, writes, needs_vetting = self._run(call)
        if needs_vetting and not self._is_vetted and not self.need_buffers:
            self._is_vetted, buffers = True, set(map(id, self._model.buffers()))
            with patches.BUFFER_HOOKS.replaced(lambda _: {}), restored_afterwards(self._model):
                varying = python_state.require_repeatable(self._model, call)
            self.need_buffers |= any(id(read(self._model, x)) not in buffers for x in self.assigned & set(varying))
            raise _TraceAgain
        if not writes:
            return result

        def apart(value: Any) -> Any:
            """An assignment leaves the old tensor as it was, for whoever still has it."""
            is_old = isinstance(value, torch.Tensor) and any(shares_storage(value, old) for old, _ in writes)
            return value.clone() if is_old else value

        result = tree_map(apart, result)
        for old, new in [(old, apart(new)) for old, new in writes]:
            old.copy_(new.detach() if new.requires_grad else new)
        return result

    def _run(self, call: functools.partial[Any]) -> tuple[Any, list[tuple[torch.Tensor, torch.Tensor]], bool]:
        """Also returns each buffer's old and new tensor, and whether forward has changed anything else."""
        model = self._model
        parameters = dict(model.named_parameters(remove_duplicate=False))
        before, values = self._held(parameters), python_state.fingerprints(model)
        buffers, held = set(map(id, model.buffers())), set(map(id, before.values()))
        unread = held - buffers

        def note_reads(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if func == model_state.SET_DATA and id(args[0]) in held and _is_another_value(*args):
                raise model_state.refusal_of_assignment_to_data(interception.users_line())
            value = func(*args, **kwargs)
            unread.difference_update(map(id, accesses.read_by(func, args, kwargs, value)) if unread else ())
            return value

        with interception.Mode(note_reads) if held else contextlib.nullcontext():
            result = python_state.leaving_arguments(call, lambda: uncertain_copies.watched(model, call))
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in parameters and _is_another_value(parameters[name], parameter):
                raise CaptureError(
                    f"the model replaces its parameter {name}, a constant in an engine; register it as a buffer"
                )
        changed = {path: new for path, old in before.items() if (new := read(model, path)) is not old}
        self.assigned = set(changed)
        unread.difference_update(map(id, tree_leaves((result, list(changed.values())))))
        self.need_buffers |= any(id(before[path]) not in buffers | unread for path in changed)
        writes = {path: (before[path], new) for path, new in changed.items() if id(before[path]) in buffers}
        holders = Counter(id(x) for path, x in before.items() if not text_of(path).endswith(model_state.AS_BUFFER))
        for path, (old, new) in writes.items():
            _require_writable(text_of(path), old, new, is_shared=holders[id(old)] > 1)
        return result, list(writes.values()), len(writes) < len(changed) or values != python_state.fingerprints(model)

    def _held(self, parameters: Iterable[str]) -> dict[Path, torch.Tensor]:
        others = set(map(path_of, parameters))
        return {path: tensor for path, tensor in tensors_in(contents(self._model)).items() if path not in others}


def _is_another_value(old: torch.Tensor, new: torch.Tensor) -> bool:
    """A cast or a view of ``old`` does not count: each call would make the same one."""
    return (
        new is not old and new.dtype == old.dtype and same_shape(new.shape, old.shape) and not shares_storage(new, old)
    )


def _require_writable(name: str, old: torch.Tensor, new: Any, *, is_shared: bool) -> None:
    if not isinstance(new, torch.Tensor) or new.dtype != old.dtype or not same_shape(new.shape, old.shape):
        raise CaptureError(
            f"the model replaces {name}, {_describe(old)}, by {_describe(new)}, but state keeps its shape and dtype "
            "between calls; allocate the largest size and write into that, or return the value"
        )
    if is_shared:
        raise CaptureError(
            f"the model replaces {name}, whose tensor it also keeps under another name; give each a tensor of its own"
        )


def _describe(tensor: Any) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "no tensor"
