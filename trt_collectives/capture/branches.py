"""Records the model's own tests of dynamic sizes, such as ``if x.shape[0] > 1``. A trace follows one branch of each.

torch records them too, but among guards of its own that may fail harmlessly, and not those that it takes as given.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram

from trt_collectives.graph import assumptions, queries
from trt_collectives.graph.shapes import same_size

Arguments = ParamSpec("Arguments")
_TRANSFORMERS_ATTENTION = ("transformers.integrations.sdpa_attention", "sdpa_attention_forward")


def noting_branches(export: Callable[Arguments, ExportedProgram]) -> Callable[Arguments, ExportedProgram]:
    """Makes an export note in its program all that it assumed of sizes."""

    @functools.wraps(export)
    def export_and_note(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ExportedProgram:
        taken: list[tuple[Any, assumptions.Fact]] = []
        stock = torch.SymBool.__bool__

        def decide(test: torch.SymBool) -> bool:
            # Deciding may replace the symbols.
            condition, holds, frame = test.node.expr, stock(test), _asking_frame()
            if queries.is_users_file(frame.f_code.co_filename) and not _is_same_either_way(frame):
                line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                reason = f"only that branch of {line} was traced; use torch.cond, or {assumptions.COMPILE_ANOTHER}"
                taken.append((test.node.shape_env, (condition if holds else sympy.Not(condition), reason)))
            return holds

        with mock.patch.object(torch.SymBool, "__bool__", decide):
            program = export(*args, **kwargs)
        # An export may trace several times.
        last = assumptions.Inputs.of_program(program).shape_env
        assumptions.note(program, [fact for shape_env, fact in taken if shape_env is last])
        return program

    return export_and_note


def _asking_frame() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(each for each in frames if each.f_globals is not globals() and each.f_code.co_name != "__bool__")


def _is_same_either_way(frame: FrameType) -> bool:
    """transformers drops ``is_causal`` for one token. That matters only with no mask and earlier keys."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != _TRANSFORMERS_ATTENTION:
        return False
    query, key, mask = map(frame.f_locals.get, ("query", "key", "attention_mask"))
    return mask is not None or (query is not None and key is not None and same_size(query.shape[2], key.shape[2]))
