"""The tensors that a model keeps, and what forward does to them."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.capture.contents import Path, contents, path_of, restored_afterwards, tensors_in, text_of, write
from trt_collectives.capture.interception import users_line
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import same_shape
from trt_collectives.integrations.torch.dispatch import is_fake
from trt_collectives.integrations.torch.tensors import around_calls, shares_storage
from trt_collectives.ops.input_checks import overlapping

_SIGNS_OF_A_WRITE_TO_A_CONSTANT = (
    "mutating a non-functional tensor",
    "expected to have an entirely functional graph",
    "n=copy_, n.args[0]=_tensor_constant",
)
# Ends the name of a buffer that stands for a tensor in a list, a dict or another object.
AS_BUFFER = "_as_buffer"
SET_DATA = vars(torch.Tensor.__base__)["data"].__set__


def snapshot_of_values(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back the values of its plain tensors.

    torch's export really runs ``self.items[0].mul_(2)``, where no operand is a fake.
    """
    saved = [(x, x.detach().to("cpu", copy=True)) for x in _plain_tensors(model).values() if _has_plain_data(x)]

    def restore() -> None:
        for tensor, values in saved:
            if not torch.equal(tensor.cpu(), values):
                tensor.detach().copy_(values)

    return restore


def _has_plain_data(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta


def refuse_fake_constants(program: ExportedProgram) -> None:
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor) and is_fake(value):
            raise CaptureError(
                f"the constant {name} has no data: the model keeps it in a cache outside its modules, which tracing "
                "has filled. Clear that cache, and run the model once before capturing it"
            )


def is_write_to_a_constant(error: BaseException) -> bool:
    """Export takes every tensor for a constant that is not an input, a parameter or a buffer."""
    return any(sign in str(error) for sign in _SIGNS_OF_A_WRITE_TO_A_CONSTANT)


@contextlib.contextmanager
def naming_shared_memory(kept: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
    """torch fails an assertion of its own when a program writes to one of two tensors that overlap."""
    try:
        yield
    except AssertionError as error:
        tensors = {name: x for name, x in kept().items() if _has_plain_data(x)}
        pair = overlapping(list(tensors.values()), range(len(tensors)))
        if pair is None or "expected compiled_fn to be GraphModule" not in str(error):
            raise
        raise refusal_of_shared_memory(*(list(tensors)[index] for index in sorted(pair))) from error


def refusal_of_shared_memory(first: str, second: str) -> CaptureError:
    return CaptureError(
        f"the model writes to {first} or {second}, which share memory; an engine would not see the write through "
        "both, so keep one tensor and take the view in forward"
    )


def may_be_written_by(program: ExportedProgram) -> bool:
    """Whether the program, functional or not, may write to an input or a buffer."""
    signature = program.graph_signature
    is_declared = bool(signature.buffers_to_mutate or signature.user_inputs_to_mutate)
    return is_declared or any(map(queries.may_write, queries.all_nodes(program.graph_module)))


def writes_to_a_constant(program: ExportedProgram) -> bool:
    """``torch.export.export`` accepts such a write, and the next decomposition fails."""
    writes = (node for node in program.graph.nodes if queries.may_write(node) and node.all_input_nodes)
    targets = {queries.view_root(queries.operand(node)).name for node in writes}
    return not targets.isdisjoint(program.graph_signature.inputs_to_lifted_tensor_constants)


@contextlib.contextmanager
def attributes_as_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Lets forward write to the plain tensors that modules keep, alone or in lists, dicts and other objects."""
    # Keyed by the tensor's identity, so that one which is kept in several places stays one.
    places = {id(x): (module, name) for module in model.modules() for name, x in module.named_buffers(recurse=False)}
    holders: dict[Path, tuple[torch.nn.Module, str]] = {}

    @contextlib.contextmanager
    def with_traced_tensors() -> Iterator[None]:
        with restored_afterwards(model):
            for path, place in holders.items():
                write(model, path, getattr(*place))
            yield

    with restored_afterwards(model):
        modules = {path_of(name): module for name, module in model.named_modules()}
        for path, tensor in _plain_tensors(model).items():
            if type(tensor) is not torch.Tensor:
                continue
            if path[:-1] in modules and id(tensor) not in places:
                owner, name = places[id(tensor)] = modules[path[:-1]], str(path[-1])
                del vars(owner)[name]
                owner.register_buffer(name, tensor)
                continue
            if id(tensor) not in places:
                buffer = re.sub(r"\W+", "_", text_of(path)).rstrip("_") + AS_BUFFER
                while hasattr(model, buffer):
                    buffer = f"another_{buffer}"
                model.register_buffer(buffer, tensor)
                places[id(tensor)] = model, buffer
            holders[path] = places[id(tensor)]
        with around_calls(model, with_traced_tensors):
            yield


def _plain_tensors(model: torch.nn.Module) -> dict[Path, torch.Tensor]:
    """Those under a name that is no parameter's or buffer's."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    registered = {path_of(name) for name, _ in named}
    return {path: tensor for path, tensor in tensors_in(contents(model)).items() if path not in registered}


def trace_assignment_to_data(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """``tensor.data = new``, which goes past the dispatcher and so past the trace."""
    layouts = [(x.storage_offset(), *x.shape, *x.stride()) for x in (tensor, new)]
    # As after `tensor.data += ...`.
    changes_nothing = shares_storage(tensor, new) and tensor.dtype == new.dtype and same_shape(*layouts)
    if not changes_nothing:
        raise refusal_of_assignment_to_data(users_line())


def refusal_of_assignment_to_data(line: str) -> CaptureError:
    return CaptureError(f"the assignment to .data at {line}: a graph cannot hold it; rebind the name, or use copy_")
