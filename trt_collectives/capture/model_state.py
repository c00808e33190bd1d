"""Keeps a trace's fake tensors out of the user's model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_collectives.errors import CaptureError
from trt_collectives.torch_internals import is_fake


@contextlib.contextmanager
def restored_afterwards(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward stores on its modules, such as a mask that it computes once."""
    tables = [vars(module) for module in model.modules()]
    containers: list[Any] = [*tables, *(x for table in tables for x in table.values() if isinstance(x, dict | list))]
    saved = [(container, container.copy()) for container in containers]
    try:
        yield
    finally:
        for container, content in saved:
            if isinstance(container, list):
                container[:] = content
            elif container.keys() != content.keys() or any(container[key] is not content[key] for key in content):
                container.clear()
                container.update(content)


def refuse_fake_constants(program: ExportedProgram) -> None:
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor) and is_fake(value):
            raise CaptureError(
                f"the constant {name} has no data: the model keeps it in a cache outside its modules, which tracing "
                "has filled. Clear that cache, and run the model once before capturing it"
            )
