"""Runs the passes that ``table.py`` lists."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable

from torch import fx

from trt_collectives.graph import queries
from trt_collectives.passes.context import Context, logger
from trt_collectives.passes.table import PASSES, Pass

_Rewrite = Callable[[fx.GraphModule, Context], None]


def of_stages(*stages: str) -> list[Pass]:
    return [each for each in PASSES if each.stage in stages]


def named(*names: str) -> list[Pass]:
    by_name = {each.name: each for each in PASSES}
    return [by_name[name] for name in names]


def run(passes: Iterable[Pass], module: fx.GraphModule, context: Context) -> None:
    """Rewrites the module's graphs in place, with those of the passes that the options turn on."""
    for each in passes:
        if not _is_on(each, context):
            continue
        context.begin(each.name)
        context.dump(module, "before")
        _rewrite_of(each)(module, context)
        context.dump(module, "after")
        outcome = context.outcomes[-1]
        if outcome.changed or outcome.skipped:
            logger.info("%s", outcome)


def recompile(module: fx.GraphModule) -> None:
    for owner in queries.graph_modules(module):
        owner.graph.lint()
        owner.recompile()


def _rewrite_of(each: Pass) -> _Rewrite:
    rewrite: _Rewrite = getattr(importlib.import_module(f"{__package__}.{each.folder}.{each.name}"), each.name)
    return rewrite


def _is_on(each: Pass, context: Context) -> bool:
    values = [getattr(context.options, switch) for switch in each.switches]
    is_switched_on = not values or any(context.target.agree is not None if x is None else x for x in values)
    return is_switched_on and each.name not in context.options.skip_passes
