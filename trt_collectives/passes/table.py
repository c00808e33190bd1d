"""One record for each pass, in the order in which they run.

The pass ``name`` is the function ``name`` in ``passes/<folder>/<name>.py``. The table imports none of
them, so that ``Options`` can check names against it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Pass:
    name: str
    folder: str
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
    Pass("unorder", "canonical", "canonical", is_optional=False),
    Pass("twin_groups", "canonical", "canonical", is_optional=False),
    Pass("take_over", "canonical", "canonical", is_optional=False),
    Pass("functionalize", "canonical", "canonical"),
    Pass("fuse", "canonical", "canonical", is_optional=False),
    Pass("keepdim", "legalize", "compat", is_for_any_model=True),
    Pass("returned_clones", "legalize", "compat", is_for_any_model=True, since_record_format=2),
    Pass("masked_writes", "legalize", "compat"),
    Pass("bound_slices", "legalize", "compat"),
    Pass("vector_sorts", "legalize", "compat", since_record_format=2),
    Pass("extremes", "legalize", "compat", since_record_format=2),
    Pass("integer_sums", "legalize", "compat", since_record_format=2),
    Pass("remove_copies", "state", "optimize"),
    Pass("cache_writes", "state", "optimize", since_record_format=2),
    Pass("any_dimension", "collectives", "optimize"),
    Pass("merge_reductions", "collectives", "optimize", is_observable=True, switches=("merge_reductions",)),
    Pass("sink_views", "collectives", "optimize"),
    Pass("bucket", "collectives", "optimize", is_observable=True, switches=("bucket_bytes",)),
    # In compile, Torch-TensorRT's own passes run here. Only after them is it known which nodes will be in an engine.
    Pass("routed_rows", "legalize", "schedule", is_observable=True, since_record_format=2),
    Pass("data_sizes", "legalize", "schedule", since_record_format=2),
    Pass("dynamic_forms", "legalize", "schedule", since_record_format=2),
    Pass("place", "schedule", "schedule", is_optional=False, is_observable=True),
    Pass("empty_results", "legalize", "schedule", since_record_format=2),
    Pass("fused_kernel", "schedule", "schedule", is_observable=True, switches=("fused_all_reduce",)),
    Pass("epilogue", "fusion", "schedule", switches=("fused_all_reduce",)),
    Pass("overlap", "schedule", "schedule", switches=("overlap", "copy_engine")),
    Pass("copy_engine", "schedule", "schedule", is_observable=True, switches=("copy_engine",)),
    Pass("symmetric", "schedule", "schedule", is_observable=True, switches=("symmetric",)),
    Pass("staging", "schedule", "schedule", is_optional=False),
    Pass("order", "schedule", "schedule", is_optional=False),
)
