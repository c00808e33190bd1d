"""Checks the route that collectives take, so that a fallback to plain NCCL cannot pass for a fast path."""

import collections
import contextlib
import ctypes
import functools

import pytest
import torch
import torch.distributed as dist

import trt_collectives
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, device
from trt_collectives.runtime.core import cpp

ROUTES = ("nccl", "window", "one_shot", "two_shot")
NCCL_WIN_COLL_SYMMETRIC = 1
PROBE_BYTES = 2 << 20


class Team(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int), ("rank", ctypes.c_int), ("stride", ctypes.c_int))


@functools.cache
def has_symmetric_memory():
    """Asks NCCL itself, on a communicator of torch's. Every rank must call it."""
    if not HAS_GPU:
        return True
    group = dist.new_group(backend="nccl")
    dist.all_reduce(torch.zeros(1, device=device()), group=group)
    communicator = ctypes.c_void_p(group._get_backend(device())._comm_ptr())
    nccl, memory, window = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), ctypes.c_void_p()
    size = ctypes.c_size_t(PROBE_BYTES)
    assert nccl.ncclMemAlloc(ctypes.byref(memory), size) == 0
    # Without symmetric memory, NCCL succeeds and gives no window.
    assert nccl.ncclCommWindowRegister(communicator, memory, size, ctypes.byref(window), NCCL_WIN_COLL_SYMMETRIC) == 0
    # A group across hosts gets windows too, and its data still goes over the network.
    nccl.ncclTeamLsa.restype = Team
    is_usable = bool(window) and nccl.ncclTeamLsa(communicator).size == dist.get_world_size()
    everywhere = torch.tensor([int(is_usable)], device=device())
    dist.all_reduce(everywhere, dist.ReduceOp.MIN, group=group)
    has_windows = bool(everywhere)
    if window:
        assert nccl.ncclCommWindowDeregister(communicator, window) == 0
    assert nccl.ncclMemFree(memory) == 0
    dist.destroy_process_group(group)
    return has_windows


def require_symmetric_memory():
    if not has_symmetric_memory():
        pytest.skip("NCCL has no symmetric memory on these GPUs")


@contextlib.contextmanager
def counting_routes():
    """Yields a counter, which afterwards holds the launches on each route. Connecting anew restarts the counts."""

    def counts():
        return collections.Counter({route: cpp.launches_on(route) for route in ROUTES})

    before, taken = counts(), collections.Counter()
    yield taken
    taken.update(counts() - before)


@contextlib.contextmanager
def taking(**expected):
    """Asserts how many collectives take each route."""
    if any(count for route, count in expected.items() if route != "nccl"):
        require_symmetric_memory()
    with counting_routes() as taken:
        yield
    assert taken == collections.Counter(expected)


@contextlib.contextmanager
def launching(kernel, times):
    """Asserts how often one of our kernels runs. The fake has no names, so there it must be the only one."""
    if HAS_GPU:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
            torch.cuda.synchronize()
        launches = sum(kernel in event.name for event in profile.events())
    else:
        before = fake_gpu.get("cudaLaunchKernel")
        yield
        launches = fake_gpu.get("cudaLaunchKernel") - before
    assert launches == times


def require_planned_windows(module):
    """From now on, each call of the module must use a window for every collective that is not planned as direct."""
    planned = sum(collective.strategy != "direct" for collective in trt_collectives.explain(module).collectives)
    counts_before = []

    def check(*_):
        assert cpp.launches_on("window") - counts_before.pop() == planned, "a collective fell back to plain NCCL"

    module.register_forward_pre_hook(lambda *_: counts_before.append(cpp.launches_on("window")))
    module.register_forward_hook(check)
