"""The kinds of transformer that cannot be compiled, as far as that shows before one runs."""

from typing import Any, NoReturn

from trt_collectives.capture.subclasses import is_wrapper
from trt_collectives.diffusion.mesh import Mesh
from trt_collectives.errors import CaptureError
from trt_collectives.integrations import diffusers
from trt_collectives.ops.dtypes import FLOATS


def refuse(model: Any, reason: str) -> NoReturn:
    raise CaptureError(f"compile_diffusion cannot take {type(model).__name__}: {reason}")


def require_supported(model: Any, mesh: Mesh) -> None:
    if diffusers.is_parallel(model):
        refuse(model, "it is parallel already; load it whole, and pass the configuration as parallel")
    if hooks := diffusers.hooks_of(model):
        refuse(model, f"it has a hook for {hooks[0]}, and an engine can neither cache nor offload; leave that off")
    for name, parameter in model.named_parameters():
        if getattr(model, "is_quantized", False) or is_wrapper(parameter) or parameter.dtype not in FLOATS:
            refuse(model, f"it is quantized, or {name} is not a plain tensor of 16 or 32 bits")
    if mesh.context_size > 1 and diffusers.context_parallel_plan(model) is None:
        refuse(model, "diffusers has no plan for its context parallelism")
    if mesh.tensor.size > 1 and diffusers.tensor_parallel_plan(model) is None:
        refuse(model, "diffusers has no plan for its tensor parallelism; use Ulysses or ring")
