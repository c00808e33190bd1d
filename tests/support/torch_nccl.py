"""The life cycle of the communicator in torch's ProcessGroupNCCL, for groups that are really gloo's."""

import contextlib
import ctypes
import functools
import weakref
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

_communicators = weakref.WeakValueDictionary()
_shut_down_gloo = dist.ProcessGroup.shutdown
_backends = weakref.WeakKeyDictionary()
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Communicator:
    def __init__(self):
        self.contexts = weakref.WeakSet()
        _communicators[id(self)] = self


class Backend:
    def __init__(self, group):
        self._group = weakref.proxy(group)
        self.communicators = []

    def _comm_ptr(self):
        return id(self.communicators[0]) if self.communicators else 0

    def eager_connect_single_device(self, _device):
        """Collective, and it does not look for one that exists."""
        self._group.barrier().wait(timedelta(seconds=20))
        self.communicators.append(Communicator())


def backend_of(group):
    if group not in _backends:
        _backends[group] = Backend(group)
    return _backends[group]


def communicator_in(capsule):
    return _communicators[_get_pointer(capsule, None)]


@contextlib.contextmanager
def standing_in():
    get_backend = dist.ProcessGroup._get_backend

    @functools.wraps(get_backend)
    def nccl_for_cuda(group, device):
        return backend_of(group) if device.type == "cuda" else get_backend(group, device)

    def shut_down(group):
        # NvInferRuntime.h, on setCommunicator.
        assert not any(each.contexts for each in backend_of(group).communicators), "a context outlives its communicator"
        _shut_down_gloo(group)

    with mock.patch.multiple(dist.ProcessGroup, _get_backend=nccl_for_cuda, shutdown=shut_down):
        try:
            yield
        finally:
            _backends.clear()
