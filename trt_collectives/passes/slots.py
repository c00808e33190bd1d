"""Which collectives can run through a buffer of ours, and how many bytes they take there."""

from trt_collectives.graph.meta import IN_PYTORCH
from trt_collectives.graph.shapes import element_bounds, value_of
from trt_collectives.graph.sites import Site
from trt_collectives.ops.dtypes import WIDENED
from trt_collectives.ops.kinds import BITWISE_REDUCTIONS
from trt_collectives.passes.context import Context

# The scheduler never has more collectives in flight, and waits in the order that it starts.
MAX_IN_FLIGHT = 4
# As kStagingAlignment in csrc/core/staging.h.
_ALIGNMENT = 256


def why_not_staged(site: Site, context: Context) -> str | None:
    """Why a collective can use none of the fast paths, if so."""
    emitter = context.target.emitter
    if emitter is not None and not emitter.uses_core:
        return f"the {emitter} emitter has no fast paths"
    if emitter is not None and site.placement == IN_PYTORCH:
        return "it runs in PyTorch"
    if site.call.reduction in BITWISE_REDUCTIONS:
        return "NCCL does not run it"
    return "its shapes are not recorded" if site.tensors() is None else None


def staged_bytes(site: Site, *, receives_all: bool = False) -> int | None:
    """The most that the inputs and results take; None if unbounded. ``receives_all`` sizes a result as its input."""
    call, total = site.call, 0
    for index, tensor in enumerate(site.tensors() or ()):
        if call.recv_splits and not site.has_even_splits():
            result = [sum(map(value_of, call.recv_splits)), *tensor.shape[1:]]
        else:
            result = list(tensor.shape) if receives_all or call.recv_splits else call.result_shape(tensor.shape)
        has_result = index in call.answered(len(site.inputs))
        for shape in [tensor.shape] * call.has_input(index) + [result] * has_result:
            _, elements = element_bounds(shape)
            if elements is None:
                return None
            total += aligned(elements * (4 if tensor.dtype in WIDENED else tensor.dtype.itemsize))
    return total


def padding_for(tensors: int) -> int:
    """Each further tensor's input and result start at an aligned address of their own."""
    return 2 * _ALIGNMENT * (tensors - 1)


def aligned(size: int, unit: int = _ALIGNMENT) -> int:
    return -(-size // unit) * unit
