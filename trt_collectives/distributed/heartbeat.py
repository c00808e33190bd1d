"""A sign of life that a rank gives while its own thread is busy with something else."""

import atexit
import contextlib
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta


class Heartbeat:
    """Calls ``beat`` several times within each ``timeout``, until it is stopped or ``seconds`` have passed."""

    def __init__(self, beat: Callable[[], None], timeout: timedelta, seconds: float = math.inf) -> None:
        self._stopped = threading.Event()
        interval, end = min(timeout.total_seconds() / 10, 0.5), time.monotonic() + seconds
        self._thread = threading.Thread(target=self._run, args=(beat, interval, end), name=__name__, daemon=True)
        # A thread that is inside the store when the interpreter ends would abort the process.
        atexit.register(self.stop)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        atexit.unregister(self.stop)

    def _run(self, beat: Callable[[], None], interval: float, end: float) -> None:
        # The store raises RuntimeError when it is gone, and then there is no one to tell.
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < end:
                beat()
                if self._stopped.wait(interval):
                    break
