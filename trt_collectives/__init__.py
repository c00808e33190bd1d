"""Multi-GPU inference for Torch-TensorRT: one engine per rank, with the collectives inside.

Importing the package registers its ops and changes nothing else. It needs no GPU and no TensorRT.
"""

from trt_collectives.compiler.activation import disable, enable, offline
from trt_collectives.compiler.exporting import export
from trt_collectives.compiler.lowering import lower
from trt_collectives.diffusion.entry import compile_diffusion, load_diffusion
from trt_collectives.distributed.launch import init_distributed
from trt_collectives.errors import CaptureError, CollectiveError, ScheduleMismatch
from trt_collectives.formats import pickled_names
from trt_collectives.llm.entry import compile_causal_lm, load_causal_lm
from trt_collectives.ops import library
from trt_collectives.ops.cache import write_cache
from trt_collectives.options import Options
from trt_collectives.report.report import Report, explain
from trt_collectives.runtime import eager
from trt_collectives.runtime.connecting import connect, verify
from trt_collectives.runtime.connection import disconnect

__all__ = [
    "CaptureError",
    "CollectiveError",
    "Options",
    "Report",
    "ScheduleMismatch",
    "compile_causal_lm",
    "compile_diffusion",
    "connect",
    "disable",
    "disconnect",
    "enable",
    "explain",
    "export",
    "init_distributed",
    "load_causal_lm",
    "load_diffusion",
    "lower",
    "offline",
    "verify",
    "write_cache",
]

library.implement_collectives(eager.run)
pickled_names.register()
