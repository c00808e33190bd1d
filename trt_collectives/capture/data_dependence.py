"""Sizes and branches that depend on the values of tensors, which a trace does not know."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from trt_collectives.capture.interception import users_line
from trt_collectives.errors import CaptureError
from trt_collectives.integrations.torch.sizes import DATA_DEPENDENT_ERRORS
from trt_collectives.integrations.torch.tensors import around_calls
from trt_collectives.ops.routing import COUNT

_HINT = (
    "Pad to a fixed capacity and mask the padding, choose with torch.where or torch.cond, or state what always holds "
    "with torch._check. Sizes from tolist() may be the splits of all_to_all_single, if nothing tests them"
)
_EXPERTS_IN_TRANSFORMERS = ("transformers/distributed/expert_parallel.py", "transformers/integrations/moe.py")


def export_or_explain(model: torch.nn.Module, export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Where torch gives up on a value, tries again with each ``bincount`` as long as its ``minlength``."""
    with contextlib.suppress(*DATA_DEPENDENT_ERRORS):
        return export()
    with explained(), around_calls(model, _Counting):
        return export()


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except DATA_DEPENDENT_ERRORS as error:
        line = users_line(error)
        is_hugging_faces = line.rpartition(":")[0].endswith(_EXPERTS_IN_TRANSFORMERS)
        raise CaptureError(
            f"a size or a branch at {line} depends on the values in a tensor, which a trace does not know. "
            + ("For a mixture of experts, use trt_collectives.compile_causal_lm" if is_hugging_faces else _HINT)
        ) from error


class _Counting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.bincount, torch.Tensor.bincount):
            given = dict(zip(("input", "weights", "minlength"), args, strict=False)) | kwargs
            if given.get("weights") is None and given.get("minlength"):
                return COUNT(given["input"], given["minlength"], users_line())
        return func(*args, **kwargs)
