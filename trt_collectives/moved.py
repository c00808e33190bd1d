"""Keeps the old paths of moved modules importable. Pickles name some of them, and programs may."""

from __future__ import annotations

import importlib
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


def keep_old_paths() -> None:
    for old, new in MOVED.items():
        module = sys.modules[f"{_PACKAGE}.{old}"] = importlib.import_module(f"{_PACKAGE}.{new}")
        parent, name = old.split(".")
        setattr(sys.modules[f"{_PACKAGE}.{parent}"], name, module)
