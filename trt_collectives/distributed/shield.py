"""Holds back a rank's errors and interrupts, so that it can first leave a sequence of collectives with its peers."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")
# Those whose handlers programs use to raise.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


class Shield:
    """Keeps the first error of an ``attempt`` or of a signal's handler."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._is_in_attempt = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside, a signal interrupts only an attempt. The error is raised at the end."""
        try:
            with contextlib.ExitStack() as stack:
                for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                    if callable(handler := signal.getsignal(number)):
                        ours = functools.partial(self._handle, handler)
                        stack.callback(_put_back, number, ours, handler)
                        signal.signal(number, ours)
                yield
        finally:
            try:
                if self.error is not None:
                    raise self.error
            finally:
                # Its traceback holds this object.
                self.error = None

    def attempt(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """None if it fails. After an error nothing more is attempted."""
        if self.error is None:
            try:
                self._is_in_attempt = True
                result = work(*args)
                self._is_in_attempt = False
                return result
            except BaseException as error:
                self._is_in_attempt = False
                self.error = self.error or error
        return None

    def _handle(self, handler: Callable[..., object], *args: Any) -> None:
        try:
            handler(*args)
        except BaseException as error:
            if self._is_in_attempt:
                raise
            # An interrupt outranks an error, which the caller may catch to go on.
            self.error = error


def _put_back(number: int, ours: object, handler: Callable[..., object]) -> None:
    """Unless the program has set another meanwhile."""
    if signal.getsignal(number) is ours:
        signal.signal(number, handler)
