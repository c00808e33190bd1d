"""How names in other libraries are found, checked and replaced. ``patches.py`` lists those that are replaced."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

# Called as ``wrapper(stock, *args, **kwargs)`` in place of ``stock(*args, **kwargs)``.
Wrapper = Callable[..., Any]
# "redirect" is for a function that users may have imported by name. "replace" is for a value: its wrapper is called
# once, with the stock value, and returns the new one.
How = Literal["wrap", "redirect", "replace"]


def temporarily(owner: object, name: str, value: object) -> contextlib.AbstractContextManager[object]:
    """Sets an attribute for a while. On a module or a class of another library, use a ``Patch``."""
    return mock.patch.object(owner, name, value)


@dataclass(frozen=True)
class Symbol:
    """A name in another library, as ``module:attribute`` or ``module:Class.attribute``."""

    path: str

    def __str__(self) -> str:
        return self.path.replace(":", ".")

    def get(self) -> Any:
        return pkgutil.resolve_name(self.path)

    def exists(self) -> bool:
        try:
            self.get()
        except (ImportError, AttributeError):
            return False
        return True

    def replaced(self, value: object) -> contextlib.AbstractContextManager[object]:
        return temporarily(*self._owner_and_name(), value)

    def wrapped(self, wrapper: Wrapper) -> contextlib.AbstractContextManager[object]:
        stock = inspect.getattr_static(*self._owner_and_name(), None)
        if isinstance(stock, classmethod):
            return self.replaced(classmethod(_calling(wrapper, stock.__func__)))
        return self.replaced(_calling(wrapper, self.get()))

    @contextlib.contextmanager
    def redirected(self, wrapper: Wrapper) -> Iterator[None]:
        """Wraps a function in place, which also reaches whoever has already imported it by name."""
        function = self.get()
        before = function.__code__, function.__kwdefaults__
        stock = types.FunctionType(before[0], function.__globals__, None, function.__defaults__, function.__closure__)
        stock.__kwdefaults__ = before[1]
        with mock.patch.dict(vars(function), __signature__=inspect.signature(function)):
            function.__code__ = _forwarding_code(before[0].co_freevars)
            function.__kwdefaults__ = {"_forward_to": functools.partial(wrapper, stock)}
            try:
                yield
            finally:
                function.__code__, function.__kwdefaults__ = before

    def _owner_and_name(self) -> tuple[object, str]:
        module, _, attributes = self.path.partition(":")
        parents, _, name = attributes.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{parents}"), name


@dataclass(frozen=True)
class Patch:
    """``wrapper`` is a dotted name within the package. Without one, the code that needs the patch applies it."""

    scope: Scope
    targets: tuple[Symbol, ...]
    # The leading parameters of each target, on which the wrapper relies. None where it relies on none.
    parameters: tuple[str, ...] | None
    reason: str
    wrapper: str | None
    how: How

    @contextlib.contextmanager
    def wrapped(self, wrapper: Wrapper) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for target in self.targets:
                stack.enter_context(target.redirected(wrapper) if self.how == "redirect" else target.wrapped(wrapper))
            yield

    def replaced(self, change: Callable[[Any], object]) -> contextlib.AbstractContextManager[object]:
        """For a single target that is a value. ``change`` gets the stock one."""
        [target] = self.targets
        return target.replaced(change(target.get()))

    def change_in(self, target: Symbol) -> str | None:
        """How a target differs from what the wrapper was written for."""
        if not target.exists():
            return "that is gone"
        if self.parameters is None:
            return None
        given = inspect.signature(target.get()).parameters
        later = list(given.values())[len(self.parameters) :]
        needs_more = any(x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in later)
        if tuple(given)[: len(self.parameters)] != self.parameters or needs_more:
            return f"its parameters now begin ({', '.join(list(given)[:8])}), not ({', '.join(self.parameters)})"
        return None


class Scope:
    """Patches that are in force together. Entering nests, also across threads."""

    def __init__(self, duration: str, *, per_thread: bool = False) -> None:
        """With ``per_thread``, other threads meanwhile get the stock behaviour."""
        self.duration, self._per_thread = duration, per_thread
        self.patches: list[Patch] = []
        self._lock, self._entries, self._applied = threading.RLock(), 0, contextlib.ExitStack()
        self._is_entered_here = contextvars.ContextVar(duration, default=False)

    def patch(
        self, targets: str, parameters: str | None, reason: str, wrapper: str | None = None, how: How = "wrap"
    ) -> Patch:
        """Adds a record. ``targets`` and ``parameters`` are separated by spaces."""
        expected = None if parameters is None else tuple(parameters.split())
        self.patches.append(Patch(self, tuple(map(Symbol, targets.split())), expected, reason, wrapper, how))
        return self.patches[-1]

    def is_entered_here(self) -> bool:
        return self._is_entered_here.get()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Applies the patches that name their wrappers."""
        with self._lock:
            if self._entries == 0:
                self._apply()
            self._entries += 1
        try:
            with set_to(self._is_entered_here, True) if self._per_thread else contextlib.nullcontext():
                yield
        finally:
            with self._lock:
                self._entries -= 1
                if self._entries == 0:
                    self._applied.close()

    def _apply(self) -> None:
        with contextlib.ExitStack() as stack:
            for patch in self.patches:
                if patch.wrapper is not None:
                    wrapper = pkgutil.resolve_name(f"trt_collectives.{patch.wrapper}")
                    if patch.how == "replace":
                        stack.enter_context(patch.replaced(wrapper))
                    else:
                        stack.enter_context(patch.wrapped(self._if_here(wrapper) if self._per_thread else wrapper))
            self._applied = stack.pop_all()

    def _if_here(self, wrapper: Wrapper) -> Wrapper:
        def choose(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs) if self.is_entered_here() else stock(*args, **kwargs)

        return choose


@contextlib.contextmanager
def set_to(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _calling(wrapper: Wrapper, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return replacement


@functools.cache
def _forwarding_code(free_variables: tuple[str, ...]) -> types.CodeType:
    """A function takes new code only if that has as many free variables as its closure."""
    names = ", ".join(free_variables)
    source = f"lambda {names}: lambda *args, _forward_to, **kwargs: (_forward_to(*args, **kwargs), [{names}])[0]"
    forward: types.FunctionType = eval(compile(source, "<trt_collectives patch>", "eval"))(*free_variables)
    return forward.__code__
