"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.graph.sites import is_site
from trt_collectives.passes.canonical.functionalize import functionalize, is_in_place_collective
from trt_collectives.passes.canonical.fuse import fuse, is_functional_collective
from trt_collectives.passes.compat.bound_slices import bound_slices
from trt_collectives.passes.compat.keepdim import keepdim
from trt_collectives.passes.compat.masked_writes import masked_writes
from trt_collectives.passes.context import Context, logger
from trt_collectives.passes.optimize.any_dimension import any_dimension
from trt_collectives.passes.optimize.bucket import bucket
from trt_collectives.passes.optimize.merge_reductions import merge_reductions
from trt_collectives.passes.optimize.remove_copies import remove_copies
from trt_collectives.passes.optimize.sink_views import sink_views
from trt_collectives.passes.schedule.copy_engine import copy_engine
from trt_collectives.passes.schedule.epilogue import epilogue
from trt_collectives.passes.schedule.fused_kernel import fused_kernel
from trt_collectives.passes.schedule.order import order, unorder
from trt_collectives.passes.schedule.overlap import overlap
from trt_collectives.passes.schedule.place import place
from trt_collectives.passes.schedule.staging import staging
from trt_collectives.passes.schedule.symmetric import symmetric

Pass = Callable[[fx.GraphModule, Context], None]

# After these, every collective is an opaque op, as the model issues it.
FUSE: Sequence[Pass] = (unorder, functionalize, fuse)
# These come before Torch-TensorRT's own passes, whose constant folder would run a stock collective.
TIDY: Sequence[Pass] = (
    keepdim,
    masked_writes,
    bound_slices,
    remove_copies,
    any_dimension,
    merge_reductions,
    sink_views,
    bucket,
)
# These come after them, when it is known which nodes will be in an engine.
SCHEDULE: Sequence[Pass] = (place, fused_kernel, epilogue, overlap, copy_engine, symmetric, staging, order)


def is_stock_collective(node: fx.Node) -> bool:
    return is_functional_collective(node) or is_in_place_collective(node)


def has_collectives(module: fx.GraphModule) -> bool:
    return any(is_site(node) or is_stock_collective(node) for node in queries.all_nodes(module))


def run(passes: Sequence[Pass], module: fx.GraphModule, context: Context) -> None:
    """Rewrites the module's graphs in place."""
    for rewrite in passes:
        if not _is_wanted(rewrite, context):
            continue
        context.begin(rewrite.__name__)
        rewrite(module, context)
        outcome = context.outcomes[-1]
        if outcome.changed or outcome.skipped:
            logger.info("%s", outcome)


def recompile(module: fx.GraphModule) -> None:
    for owner in queries.graph_modules(module):
        owner.graph.lint()
        owner.recompile()


def _is_wanted(rewrite: Pass, context: Context) -> bool:
    options = context.options
    merges = context.target.agree is not None if options.merge_reductions is None else options.merge_reductions
    switches: dict[Pass, bool] = {
        merge_reductions: merges,
        bucket: options.bucket_bytes > 0,
        fused_kernel: options.fused_all_reduce,
        epilogue: options.fused_all_reduce,
        overlap: options.overlap or options.copy_engine,
        copy_engine: options.copy_engine,
        symmetric: options.symmetric,
    }
    return switches.get(rewrite, True) and rewrite.__name__ not in options.skip_passes
