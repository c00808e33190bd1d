"""Resolves the names that older pickles hold, where the object has since moved.

The other classes that pickles name are still where they were, and the stored fixtures fail if one moves.
"""

import pkgutil
import sys
import types

MOVED = {
    "runtime.error_check:ErrorCheck": "runtime.call_guard:CallGuard",
    "passes.functionalize:run_in_c10d": "formats.lowered_v1:run_in_c10d",
    "ops.raw_c10d:run_in_c10d": "formats.lowered_v1:run_in_c10d",
}


def register() -> None:
    """Unpickling imports a name's module, so each old one needs an entry in ``sys.modules``."""
    for old, new in MOVED.items():
        path, name = f"trt_collectives.{old}".split(":")
        module = sys.modules.setdefault(path, types.ModuleType(path))
        setattr(module, name, pkgutil.resolve_name(f"trt_collectives.{new}"))
