"""One record for each pass, in the order in which they run.

The pass ``name`` of stage ``stage`` is the function ``name`` in ``passes/<stage>/<name>.py``. The table imports none of
them, so that ``Options`` can check names against it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Literal["canonical", "compat", "optimize", "schedule"]
    # Whether skip_passes may name it.
    is_optional: bool = True
    # Whether peers can tell that it ran. Then it changes only what they agree to, all ranks must have it switched
    # alike, and, if it is optional, it is left out where a rank may be compiling alone.
    is_observable: bool = False
    # Options of which any one turns it on, by not being False or 0. None counts where peers can be asked.
    switches: tuple[str, ...] = ()
    # Whether it also runs on a model that has no collectives.
    is_for_any_model: bool = False
    # Refit needs the graph that was compiled, so it leaves the pass out for an engine with an older record.
    since_record_format: int = 1


PASSES = (
    Pass("unorder", "canonical", is_optional=False),
    Pass("twin_groups", "canonical", is_optional=False),
    Pass("take_over", "canonical", is_optional=False),
    Pass("functionalize", "canonical"),
    Pass("fuse", "canonical", is_optional=False),
    Pass("keepdim", "compat", is_for_any_model=True),
    Pass("returned_clones", "compat", is_for_any_model=True, since_record_format=2),
    Pass("masked_writes", "compat"),
    Pass("bound_slices", "compat"),
    Pass("vector_sorts", "compat", since_record_format=2),
    Pass("extremes", "compat", since_record_format=2),
    Pass("integer_sums", "compat", since_record_format=2),
    Pass("remove_copies", "optimize"),
    Pass("cache_writes", "optimize", since_record_format=2),
    Pass("any_dimension", "optimize"),
    Pass("merge_reductions", "optimize", is_observable=True, switches=("merge_reductions",)),
    Pass("sink_views", "optimize"),
    Pass("bucket", "optimize", is_observable=True, switches=("bucket_bytes",)),
    # In compile, Torch-TensorRT's own passes run here. Only after them is it known which nodes will be in an engine.
    Pass("routed_rows", "schedule", is_observable=True, since_record_format=2),
    Pass("data_sizes", "schedule", since_record_format=2),
    Pass("dynamic_forms", "schedule", since_record_format=2),
    Pass("place", "schedule", is_optional=False, is_observable=True),
    Pass("empty_results", "schedule", since_record_format=2),
    Pass("fused_kernel", "schedule", is_observable=True, switches=("fused_all_reduce",)),
    Pass("epilogue", "schedule", switches=("fused_all_reduce",)),
    Pass("overlap", "schedule", switches=("overlap", "copy_engine")),
    Pass("copy_engine", "schedule", is_observable=True, switches=("copy_engine",)),
    Pass("symmetric", "schedule", is_observable=True, switches=("symmetric",)),
    Pass("staging", "schedule", is_optional=False),
    Pass("order", "schedule", is_optional=False),
)
