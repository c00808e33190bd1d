"""Keeps ``torch.compile`` compiling once it has met a collective.

At its recompile limit it runs the model eagerly, on that rank alone. Eager collectives use torch's communicator, and
would never meet those in the peers' engines.
"""

from __future__ import annotations

import contextlib
import functools
import logging

from trt_collectives import torch_internals

logger = logging.getLogger("trt_collectives")


class RecompileLimit:
    def __init__(self) -> None:
        self.has_met_collectives = False

    def lifted_for_collectives(self) -> contextlib.AbstractContextManager[object]:
        return torch_internals.overruling_recompile_limit(self._goes_on)

    def _goes_on(self, limit: str) -> bool:
        if self.has_met_collectives:
            _warn_of(limit)
        return self.has_met_collectives


@functools.cache
def _warn_of(limit: str) -> None:
    logger.warning(
        "torch.compile has reached its %s. It goes on compiling, because a rank that fell back to eager would "
        "deadlock with its peers' engines; mark the sizes that vary with torch._dynamo.mark_dynamic",
        limit,
    )
