"""Keeps the old paths of moved modules and functions importable. Pickles name some of them, and programs may."""

from __future__ import annotations

import importlib
import pkgutil
import sys

_PACKAGE = "trt_collectives"
# By the folder that they are in now.
_FROM_PASSES = {
    "graph": "cost editor regroup shapes sites",
    "passes.canonical": "functionalize fuse group_arguments",
    "passes.compat": "bound_slices keepdim masked_writes",
    "passes.optimize": "any_dimension bucket merge_reductions remove_copies sink_views",
    "passes.schedule": "copy_engine order overlap place scheduler staging strategies symmetric",
}
MOVED = {
    **{f"passes.{name}": f"{folder}.{name}" for folder, names in _FROM_PASSES.items() for name in names.split()},
    **{f"runtime.{name}": f"peers.{name}" for name in ("differences", "rendezvous", "verification")},
    "passes.graphs": "graph.queries",
    "runtime.error_check": "runtime.call_guard",
}
MOVED_FUNCTIONS = {
    "passes.copy_engine.can_hang": "ops.groups.copy_engines_can_hang",
    "passes.order.unorder": "passes.canonical.unorder.unorder",
    "passes.pipeline.has_collectives": "graph.stock.has_collectives",
    "passes.pipeline.is_stock_collective": "graph.stock.is_stock_collective",
    "runtime.connection.connect": "connecting.connect",
}


def keep_old_paths() -> None:
    for old, new in MOVED.items():
        module = sys.modules[f"{_PACKAGE}.{old}"] = importlib.import_module(f"{_PACKAGE}.{new}")
        parent, name = old.split(".")
        setattr(sys.modules[f"{_PACKAGE}.{parent}"], name, module)
    for old, new in MOVED_FUNCTIONS.items():
        parent, name = old.rsplit(".", 1)
        setattr(importlib.import_module(f"{_PACKAGE}.{parent}"), name, pkgutil.resolve_name(f"{_PACKAGE}.{new}"))
