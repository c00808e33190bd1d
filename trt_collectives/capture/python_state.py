"""Refuses a model whose next call would differ from the traced one, through what forward keeps outside its tensors.

A counter and a mask that is computed once both change the model. To tell them apart, forward runs twice on the traced
tensors, and each value gets a number that stands for how it was computed. The two calls must give the same numbers.
"""

import functools
import operator
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from trt_collectives.capture import accesses, interception
from trt_collectives.capture.contents import (
    ABSENT,
    Path,
    contents,
    fingerprint,
    read,
    snapshot,
    tensors_in,
    text_of,
    write,
)
from trt_collectives.errors import CaptureError
from trt_collectives.graph.queries import is_users_file
from trt_collectives.integrations import patches
from trt_collectives.integrations.torch.dispatch import is_fake
from trt_collectives.integrations.torch.tensors import storage_of, tree_leaves, tree_map

# What a value may depend on, besides the model's tensors: what differs in each call, and dynamic sizes.
_DATA, _SIZES = "data", "sizes"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNBACKED = re.compile(r"\bz?uf?\d+")
_DRAWS = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|exponential|poisson")
_USE_A_BUFFER = "keep it in a buffer of a fixed shape, and choose with torch.where; or move that line out of forward"
_RETURN_IT = (
    "return it or keep it in a local variable; or allocate it before compiling, as early_initialization does for "
    "Hugging Face's caches"
)


def fingerprints(model: torch.nn.Module) -> dict[Path, Any]:
    return {path: fingerprint(value) for path, value in contents(model).items()}


def differences(first: dict[Path, Any], second: dict[Path, Any]) -> list[Path]:
    return [path for path in first | second if first.get(path, ABSENT) != second.get(path, ABSENT)]


def require_repeatable(model: torch.nn.Module, call: functools.partial[Any]) -> list[Path]:
    """Returns the tensors that forward replaces by a value that may differ in each call. It spoils the trace."""
    restore, before, numbering = snapshot(model), fingerprints(model), _Numbering()
    tensors, buffers = tensors_in(contents(model)), set(map(id, model.buffers()))
    first = numbering.run(model, call, tensors)
    changed = differences(before, fingerprints(model))

    def refuse(path: Path, why: str, cure: str) -> NoReturn:
        restore()
        line = _line_that_changes(lambda: fingerprint(read(model, path)), call)
        raise CaptureError(f"the model sets {text_of(path)} at {line}{why}; {cure}")

    varying = {_DATA, *(path for path in tensors if first.held.get(path) != first.start[path])}
    kept = {path: numbering.sources[first.held[path]] for path in changed if path in first.held}
    for path in (path for path, sources in kept.items() if sources & varying):
        refuse(path, " to a value of that call, but a graph updates only the tensors that were there", _RETURN_IT)
    if changed:
        # What forward assigns to a buffer is carried over, and so is no difference between the calls.
        for path in (path for path, tensor in tensors.items() if id(tensor) in buffers):
            write(model, path, tensors[path])
        try:
            second = numbering.run(model, call, tensors)
        except Exception as error:
            refuse(changed[0], f", and its second call fails with {type(error).__name__}", _USE_A_BUFFER)
        for path in differences(first.held, second.held):
            if path not in tensors:
                culprit = path if path in changed else changed[0]
                refuse(culprit, " anew in each call, but a graph fixes all that is not a tensor", _USE_A_BUFFER)
        messages = [[n for n in each.messages if numbering.sources[n] & varying] for each in (first, second)]
        if (first.results, first.held, messages[0]) != (second.results, second.held, messages[1]):
            refuse(changed[0], ", so its second call differs from its first", f"run it once first, or {_USE_A_BUFFER}")
        for path in (path for path, sources in kept.items() if _SIZES in sources and not second.tests_kept_size):
            refuse(path, " from a dynamic size, which a graph does not keep", _RETURN_IT)
    return [path for path in tensors if path in first.held and numbering.sources[first.held[path]] & varying]


def leaving_arguments(call: functools.partial[Any], make: Callable[[], Any]) -> Any:
    """``make`` makes the call. A module takes its arguments apart, so what forward stores in them would be lost."""
    args, kwargs = tree_map(lambda leaf: leaf, (call.args, call.keywords))
    result = make()
    known = set(map(id, tree_leaves((args, kwargs, result))))
    if any(id(tensor) not in known for tensor in accesses.tensors_among(call.args, call.keywords)):
        again = functools.partial(call.func, *args, **kwargs)
        line = _line_that_changes(lambda: list(map(id, accesses.tensors_among(args, kwargs))), again)
        raise CaptureError(
            f"the model stores a tensor in one of its arguments at {line}, which its caller would never get; return "
            "it, write to the old one in place, or store it in a copy of that list or dict"
        )
    return result


class _Call(NamedTuple):
    """The numbers of the model's tensors before it, of all that it holds afterwards, and of what the call gave."""

    start: dict[Path, int]
    held: dict[Path, int]
    results: list[int]
    messages: list[int]
    # It compared a size with itself, as a table does that is kept for one size.
    tests_kept_size: bool


class _Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.sources: list[frozenset[Any]] = []
        # By a tensor's id, which stays its own while it is held here; and by storage, the last write.
        self._made: dict[int, tuple[torch.Tensor, int]] = {}
        self._written: dict[int, int] = {}
        self._from_data: dict[str, str] = {}
        self._messages: list[int] = []

    def run(self, model: torch.nn.Module, call: functools.partial[Any], tensors: dict[Path, torch.Tensor]) -> _Call:
        """Numbers the inputs and ``tensors`` alike in each call."""
        inputs, tests = accesses.tensors_among(call.args, call.keywords), []
        given = [*((path, path, x) for path, x in tensors.items()), *((i, _DATA, x) for i, x in enumerate(inputs))]
        for key, source, tensor in given:
            self._made[id(tensor)] = tensor, self._number(("given", key), source=source)
            self._written.pop(storage_of(tensor), None)
        start = {path: self._of(tensor) for path, tensor in tensors.items()}
        self._from_data, self._messages = {}, []

        def decide(stock: Callable[[torch.SymBool], bool], test: torch.SymBool) -> bool:
            tests.append(is_users_file(sys._getframe(2).f_code.co_filename) and not test.node.expr.free_symbols)
            return stock(test)

        with interception.Mode(self._on_call), patches.SIZE_TEST.wrapped(decide):
            result = call()
        held = {path: self._of(value) for path, value in contents(model).items()}
        return _Call(start, held, list(map(self._of, tree_leaves((result, inputs)))), self._messages, any(tests))

    def _on_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        made, written = accesses.tensors_among(result), accesses.written_by(func, args, kwargs)
        communicates, name = interception.communicates(func), accesses.name_of(func)
        if not (made or written or communicates):
            return result
        reads = set(map(id, accesses.read_by(func, args, kwargs, result)))
        # An operand that is not read lends its dtype, and to some ops its shape.
        has_shape = name.endswith(("_like", "_as")) and name != "type_as"
        parts = [
            self._of((x.dtype, has_shape and x.shape) if isinstance(x, torch.Tensor) and id(x) not in reads else x)
            for x in tree_leaves((args, kwargs))
        ]
        # What a rank receives into an empty tensor is its peer's.
        is_received = communicates and not any(self.sources[part] - {_SIZES} for part in parts)
        source = _DATA if is_received or _DRAWS.search(name) else None
        number = self._number((getattr(func, "__self__", None) if name == "__get__" else name, *kwargs), parts, source)
        self._messages += [number] * communicates
        self._written |= dict.fromkeys(map(storage_of, written), number)
        for index, tensor in enumerate(made):
            self._made.setdefault(id(tensor), (tensor, self._number(index, [number])))
        return result

    def _of(self, value: Any) -> int:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._made:
                made = self._of((value.dtype, value.shape)) if is_fake(value) else self._number(("global", id(value)))
                self._made[id(value)] = value, made
            last = self._written.get(storage_of(value))
            return self._made[id(value)][1] if last is None else self._number(None, [self._made[id(value)][1], last])
        if isinstance(value, tuple | slice):
            parts = value if isinstance(value, tuple) else (value.start, value.stop, value.step)
            # A tuple of the model's has its tensors under paths of their own.
            return self._number(type(value).__name__, [self._of(x) for x in parts if not isinstance(x, torch.Tensor)])
        if isinstance(value, _SYMBOLIC) and value.node.expr.free_symbols:
            # Each call has symbols of its own for what it reads from a tensor.
            text, count = _UNBACKED.subn(
                lambda x: self._from_data.setdefault(x[0], f"#{len(self._from_data)}"), f"{value}"
            )
            return self._number(("symbolic", text), source=_DATA if count else _SIZES)
        return self._number(("plain", fingerprint(value)))

    def _number(self, what: Hashable, parts: Sequence[int] = (), source: Any = None) -> int:
        if (key := (what, *parts)) not in self._numbers:
            self._numbers[key] = len(self.sources)
            own = frozenset(() if source is None else [source])
            self.sources.append(functools.reduce(operator.or_, (self.sources[part] for part in parts), own))
        return self._numbers[key]


def _line_that_changes(observe: Callable[[], object], call: Callable[[], Any]) -> str:
    """Steps through the user's code, since Python has no hook for a write to a list or an array."""
    first, lines = observe(), ["an unknown line"]

    def step(frame: FrameType, event: str, _: object) -> Any:
        if observe() != first or not interception.is_users_frame(frame):
            return None
        lines[0] = interception.users_line(frame=frame.f_back if event == "return" else frame)
        return step

    outer = sys.gettrace()
    sys.settrace(step)
    try:
        call()
    finally:
        sys.settrace(outer)
    return lines[0]
