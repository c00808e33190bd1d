"""The dispatch modes that a trace runs in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from trt_collectives.integrations import patches


def is_tracing() -> bool:
    """Whether this thread's ops are being recorded and not run."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None or is_fx_symbolic_tracing()


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Ops run as they are, even while ``torch.compile`` is tracing with fake tensors."""
    with _disable_current_modes(), torch.no_grad():
        yield


@contextlib.contextmanager
def as_in_a_trace(mode: FakeTensorMode) -> Iterator[None]:
    """Without Python's dispatcher, a composite op such as ``pad`` would fix the sizes of its fake operands."""
    with mode, enable_python_dispatcher(), torch.no_grad():
        yield


def first_op_of(call: Callable[[], object]) -> tuple[OpOverload, dict[str, Any]]:
    """The first operator that a call dispatches, and its arguments by name. The call ends there, before it runs."""

    class Reached(Exception):
        pass

    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace == "prim":
                return op(*args)
            names = [argument.name for argument in op._schema.arguments]
            raise Reached(op, dict(zip(names, args, strict=False)) | (kwargs or {}))

    try:
        with torch._C.DisableTorchFunction(), cast(Any, Stop)():
            call()
    except Reached as reached:
        return reached.args[0], reached.args[1]
    raise AssertionError("the call dispatched no operator")


def seeing_untraced_ops(see: Callable[[OpOverload], None]) -> contextlib.AbstractContextManager[None]:
    """Reports the ops that reach a traced tensor itself. All do on a thread that lacks the trace's modes."""

    def dispatch(stock: Callable[..., Any], owner: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        if op.namespace != "prim" and op not in FunctionalTensor.metadata_fns:
            see(op)
        return stock(owner, op, *args, **kwargs)

    return patches.TENSOR_DISPATCH.wrapped(dispatch)
