"""Hooks into ``torch.compile``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import fx
from torch._compile import _disable_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


def hidden_from_dynamo(function: Function) -> Function:
    """Like ``torch.compiler.disable``, but it does not import Dynamo until it is called."""
    return cast(Function, _disable_dynamo(function))


def overruling_recompile_limit(goes_on: Callable[[str], bool]) -> contextlib.AbstractContextManager[object]:
    """``goes_on`` is asked, with the name of the limit, whenever ``torch.compile`` would give up on a function."""
    from torch._dynamo import convert_frame

    stock = cast(Any, convert_frame).exceeds_recompile_limit

    def exceeds(*args: Any) -> tuple[bool, str]:
        is_exceeded, limit = stock(*args)
        return is_exceeded and not goes_on(limit), limit

    return mock.patch.object(convert_frame, "exceeds_recompile_limit", exceeds)


def around_compiling_a_frame(
    context: Callable[[CodeType], contextlib.AbstractContextManager[object]],
) -> contextlib.AbstractContextManager[object]:
    """When no graph fits a call, ``torch.compile`` does its work in a context, which is given the function's code."""
    from torch._dynamo.convert_frame import CatchErrorsWrapper

    stock = CatchErrorsWrapper.__call__

    def compile_frame(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        with context(frame.f_code):
            return stock(wrapper, frame, *args, **kwargs)

    return mock.patch.object(CatchErrorsWrapper, "__call__", compile_frame)


def writes_to_its_inputs(dynamo_graph: fx.Graph) -> bool:
    """Dynamo has run the graph on fake tensors, which count their writes."""
    examples = (node.meta.get("example_value") for node in dynamo_graph.find_nodes(op="placeholder"))
    return any(isinstance(each, torch.Tensor) and not each.is_inference() and each._version for each in examples)
