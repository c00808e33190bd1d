"""The tensors that a model keeps, and what forward does to them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.capture.interception import users_line
from trt_collectives.errors import CaptureError
from trt_collectives.graph import queries
from trt_collectives.graph.shapes import same_shape
from trt_collectives.torch_internals import around_calls, is_fake, shares_storage, tree_leaves, tree_map

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
# Ends the name of a buffer that stands for a tensor in a list or a dict.
AS_BUFFER = "_as_buffer"


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """What it keeps besides parameters, buffers and children."""
    return {name: value for name, value in vars(module).items() if name not in _OF_ANY_MODULE}


@contextlib.contextmanager
def restored_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward stores on its modules, such as a mask that it computes once."""
    restore = snapshot(model)
    try:
        yield
    finally:
        restore()


def snapshot(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back what the modules hold now."""
    tables = [vars(module) for module in model.modules()]
    containers: list[Any] = [*tables, *(x for table in tables for x in table.values() if isinstance(x, dict | list))]
    saved = [(container, container.copy()) for container in containers]

    def restore() -> None:
        for container, content in saved:
            if isinstance(container, list):
                container[:] = content
            elif container.keys() != content.keys() or any(container[key] is not content[key] for key in content):
                container.clear()
                container.update(content)

    return restore


@contextlib.contextmanager
def with_values_restored(model: torch.nn.Module) -> Iterator[None]:
    """torch's export really runs ``self.items[0].mul_(2)``, as it makes no fake of a tensor in a list or a dict."""
    held = [x for module in model.modules() for x in attributes(module).values() if isinstance(x, dict | list | tuple)]
    saved = [(x, x.detach().to("cpu", copy=True)) for x in tree_leaves(held) if _has_plain_data(x)]
    try:
        yield
    finally:
        for tensor, values in saved:
            if not torch.equal(tensor.cpu(), values):
                tensor.detach().copy_(values)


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
    return isinstance(error, RuntimeError) and "mutating a non-functional tensor" in str(error)


def may_be_written_by(program: ExportedProgram) -> bool:
    """Whether the program, functional or not, may write to an input or a buffer."""
    signature = program.graph_signature
    is_declared = bool(signature.buffers_to_mutate or signature.user_inputs_to_mutate)
    return is_declared or any(map(queries.may_write, queries.all_nodes(program.graph_module)))


def writes_to_a_constant(program: ExportedProgram) -> bool:
    """``torch.export.export`` lets that pass, and the next decomposition fails."""
    writes = (node for node in program.graph.nodes if queries.may_write(node) and node.all_input_nodes)
    targets = {queries.view_root(queries.operand(node)).name for node in writes}
    return not targets.isdisjoint(program.graph_signature.inputs_to_lifted_tensor_constants)


@contextlib.contextmanager
def attributes_as_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Lets forward write to the plain tensors that modules keep, alone or in lists and dicts."""
    # By the tensor's identity, so that one which is kept in several places stays one.
    places = {id(x): (module, name) for module in model.modules() for name, x in module.named_buffers(recurse=False)}
    holders: list[tuple[dict[str, Any], str]] = []

    def traced(value: Any) -> Any:
        return getattr(*places[id(value)]) if id(value) in places else value

    @contextlib.contextmanager
    def with_traced_tensors() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for table, name in holders:
                stack.callback(table.__setitem__, name, table[name])
                table[name] = tree_map(traced, table[name])
            yield

    with restored_afterwards(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, value in attributes(module).items():
                tensors = [x for x in tree_leaves(value) if type(x) is torch.Tensor]
                if tensors and tensors[0] is value and id(value) not in places:
                    del vars(module)[name]
                elif tensors:
                    holders.append((vars(module), name))
                for index, tensor in enumerate(tensors):
                    if id(tensor) not in places:
                        buffer = name if tensor is value else f"{name}_{index}{AS_BUFFER}"
                        module.register_buffer(buffer, tensor)
                        places[id(tensor)] = module, buffer
        stack.enter_context(around_calls(model, with_traced_tensors))
        yield


def trace_assignment_to_data(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """``tensor.data = new``, which goes past the dispatcher and so past the trace."""
    layouts = [(x.storage_offset(), *x.shape, *x.stride()) for x in (tensor, new)]
    # As after `tensor.data += ...`.
    changes_nothing = shares_storage(tensor, new) and tensor.dtype == new.dtype and same_shape(*layouts)
    if not changes_nothing:
        raise refusal_of_assignment_to_data(users_line())


def refusal_of_assignment_to_data(line: str) -> CaptureError:
    return CaptureError(f"the assignment to .data at {line}: a graph cannot hold it; rebind the name, or use copy_")
