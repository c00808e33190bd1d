"""Runs the passes that ``table.py`` lists."""

import inspect
import pkgutil
from collections.abc import Iterable

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.passes.context import Context, logger
from trt_collectives.passes.table import Pass


def run(passes: Iterable[Pass], module: fx.GraphModule, context: Context) -> fx.GraphModule:
    """Runs those that the options turn on. The result is ``module``, unless Torch-TensorRT's passes made a new one."""
    for each in passes:
        if not _is_on(each, context):
            continue
        found = pkgutil.resolve_name(f"trt_collectives.{each.path}")
        rewrite = getattr(found, each.name) if inspect.ismodule(found) else found
        context.begin(each.name)
        context.dump(module, "before")
        module = rewrite(module, context) or module
        context.dump(module, "after")
        outcome = context.outcomes[-1]
        if outcome.changed or outcome.skipped:
            logger.info("%s", outcome)
    return module


def recompile(module: fx.GraphModule) -> None:
    for owner in queries.graph_modules(module):
        owner.graph.lint()
        owner.recompile()


def _is_on(each: Pass, context: Context) -> bool:
    values = [getattr(context.options, switch) for switch in each.switches]
    is_switched_on = not values or any(context.target.agree is not None if x is None else x for x in values)
    return is_switched_on and each.name not in context.options.skip_passes
