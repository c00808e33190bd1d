"""A pytest plugin that keeps the ranks of an mpirun job on the same test, and bounds each test's time."""

import faulthandler
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support.launch import PROGRESS_VARIABLE
from trt_collectives.integrations.torch.distributed import default_store

TEST_SECONDS = float(os.environ.get("TRT_COLLECTIVES_TEST_SECONDS", 300))
# How long a failed rank waits for peers, which may be stuck in a collective that it never joined.
GRACE_SECONDS = 20


def sizes_of(item):
    """A test's own marker replaces its file's. A parameter's only narrows."""
    has_own = any(mark.name == "ranks" for mark in getattr(item.function, "pytestmark", ()))
    marks = [mark for mark in item.own_markers if mark.name == "ranks"] if has_own else list(item.iter_markers("ranks"))
    return [size for size in (2, 3, 4) if all(size in mark.args for mark in marks)]


class Lockstep:
    def __init__(self):
        trt_collectives.init_distributed("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.progress = Path(os.environ[PROGRESS_VARIABLE]) / str(self.rank)
        self.stderr = None
        self.has_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session):
        self.stderr = os.fdopen(os.dup(sys.__stderr__.fileno()), "w")
        if self.rank > 0:
            writer = session.config.get_terminal_writer()
            writer._file = Path(os.devnull).open("w")  # noqa: SIM115

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        """A test is slow on more ranks than it needs. Those that need no peer come last, and are dealt out."""
        sizes = {item: sizes_of(item) for item in items}
        items[:] = [item for item in items if self.size in sizes[item] or not item.get_closest_marker("ranks")]
        for item in items:
            if self.size > sizes[item][0]:
                item.add_marker(pytest.mark.slow)
        yield
        alone = [item for item in items if item.get_closest_marker("alone")]
        items[:] = [*(item for item in items if item not in alone), *alone[self.rank :: self.size]]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.has_failed = False
        self.progress.write_text(item.nodeid)
        faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=self.stderr)
        result = yield
        if not item.get_closest_marker("alone"):
            self.wait_for_peers(item.nodeid)
        faulthandler.cancel_dump_traceback_later()
        self.progress.unlink()
        return result

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.has_failed = True
            # At once, since the job may not live to print a summary.
            print(f"\nFAILED {report.nodeid} on rank {self.rank}:\n{report.longreprtext}", file=self.stderr, flush=True)

    def wait_for_peers(self, name):
        store, began = default_store(), time.monotonic()
        store.set(f"finished/{name}/{self.rank}", "")
        while not store.check([f"finished/{name}/{rank}" for rank in range(self.size)]):
            if self.has_failed and time.monotonic() - began > GRACE_SECONDS:
                os._exit(1)
            time.sleep(0.005)

    def pytest_unconfigure(self):
        # mpirun ends every rank when one fails, so none leaves before rank 0 has printed its summary.
        sys.stdout.flush()
        self.has_failed = False
        self.wait_for_peers("the summary")
        dist.destroy_process_group()
