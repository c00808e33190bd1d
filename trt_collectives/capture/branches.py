"""Records the model's own tests of dynamic sizes, such as ``if x.shape[0] > 1``. A trace follows one branch of each.

torch records them too, but among guards of its own that may fail harmlessly, and not those that it takes as given.
"""

import contextvars
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec

import sympy
import torch
from torch.export import ExportedProgram

from trt_collectives.graph import assumptions, queries
from trt_collectives.graph.shapes import same_size
from trt_collectives.integrations import patches, patching
from trt_collectives.integrations.torch.sizes import watching_guards
from trt_collectives.ops.input_checks import COMPILE_ANOTHER, Assumption

Arguments = ParamSpec("Arguments")
_branches = contextvars.ContextVar[list[tuple[Any, assumptions.Fact]]]("branches")
_of_inputs = contextvars.ContextVar[list[Assumption]]("of_inputs")


def assume(shape_env: Any, fact: assumptions.Fact) -> None:
    """Adds to what the running export notes."""
    _branches.get().append((shape_env, fact))


def assume_of_input(index: int, condition: str, reason: str) -> None:
    """Likewise, for what is no size. ``{}`` stands for the input."""
    _of_inputs.get().append(Assumption(condition.format(f"{{{index}}}"), reason))


def noting_branches(export: Callable[Arguments, ExportedProgram]) -> Callable[Arguments, ExportedProgram]:
    """Makes an export note in its program all that it assumed of sizes, and at which line."""

    @functools.wraps(export)
    def export_and_note(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ExportedProgram:
        branches: list[tuple[Any, assumptions.Fact]] = []
        guards: list[tuple[Any, assumptions.Fact]] = []

        def decide(stock: Callable[[torch.SymBool], bool], test: torch.SymBool) -> bool:
            # Read the condition first: deciding it may replace its symbols.
            condition, holds = test.node.expr, stock(test)
            if _is_a_branch(frame := next(_callers()), condition):
                reason = f"only that branch of {_line_of(frame)} was traced; use torch.cond, or {COMPILE_ANOTHER}"
                branches.append((test.node.shape_env, (condition if holds else sympy.Not(condition), reason)))
            return holds

        def add_guard(shape_env: Any, guard: Any) -> None:
            frame = next(filter(_is_users, _callers()), None)
            if frame is not None and assumptions.is_about_values(guard):
                guards.append((shape_env, (guard, f"that held while {_line_of(frame)} was traced; {COMPILE_ANOTHER}")))

        of_inputs: list[Assumption] = []
        with (
            patches.SIZE_TEST.wrapped(decide),
            watching_guards(add_guard),
            patching.set_to(_branches, branches),
            patching.set_to(_of_inputs, of_inputs),
        ):
            program = export(*args, **kwargs)
        # An export may trace several times.
        last = assumptions.Inputs.of_program(program).shape_env
        assumptions.note(program, [fact for shape_env, fact in (*branches, *guards) if shape_env is last], of_inputs)
        return program

    return export_and_note


def _callers() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = (__name__, patching.__name__)
    return (each for each in frames if each.f_globals.get("__name__") not in own and each.f_code.co_name != "__bool__")


def _is_users(frame: FrameType) -> bool:
    return queries.is_users_file(frame.f_code.co_filename)


def _line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_test_for_one(condition: Any) -> bool:
    has_remainder = any(each.func.__name__.endswith("Mod") for each in sympy.preorder_traversal(condition))
    return bool(condition.is_Relational and {0, 1} & {condition.lhs, condition.rhs} and not has_remainder)


def _is_a_branch(frame: FrameType, condition: Any) -> bool:
    """transformers, like torch, tests for a size of 1 to take a short cut, and its long way is right for any size."""
    if not frame.f_globals.get("__name__", "").startswith("transformers."):
        return _is_users(frame)
    if frame.f_code.co_name != "sdpa_attention_forward":
        return not _is_test_for_one(condition)
    # The exception: for one token, SDPA drops is_causal, which matters with past keys and no mask.
    query, key, mask = (frame.f_locals[name] for name in ("query", "key", "attention_mask"))
    return mask is None and not same_size(query.shape[2], key.shape[2])
