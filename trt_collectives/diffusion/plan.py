"""Follows a model's plan for context parallelism, which says where its sequences are split and where gathered."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trt_collectives.integrations import diffusers

# Gets the name of a place in the plan, a tensor there, and its dimension of tokens.
Split = Callable[[str, torch.Tensor, int], torch.Tensor]
Gather = Callable[[torch.Tensor, int], torch.Tensor]


@contextlib.contextmanager
def following(model: torch.nn.Module, split: Split, gather: Gather) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for pattern, entry in (diffusers.context_parallel_plan(model) or {}).items():
            matches = re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch
            for module in (module for name, module in model.named_modules() if matches(name)):
                if isinstance(entry, Mapping):
                    of_inputs, of_outputs = (functools.partial(x, split, pattern, entry) for x in (_inputs, _outputs))
                    stack.enter_context(module.register_forward_pre_hook(of_inputs, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(of_outputs))
                else:
                    stack.enter_context(module.register_forward_hook(functools.partial(_gathered, gather, entry)))
        yield


def splits_outputs_of(model: torch.nn.Module, module: str) -> bool:
    entry = (diffusers.context_parallel_plan(model) or {}).get(module)
    return isinstance(entry, Mapping) and any(isinstance(key, int) for key in entry)


def _inputs(split: Split, pattern: str, entry: Mapping[Any, Any], module: Any, args: Any, kwargs: Any) -> Any:
    bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    for name in (name for name in entry if name in bound.arguments):
        bound.arguments[name] = _split(split, f"{pattern}.{name}".lstrip("."), bound.arguments[name], entry[name])
    return bound.args[1:], bound.kwargs


def _outputs(split: Split, pattern: str, entry: Mapping[Any, Any], _module: Any, _args: Any, output: Any) -> Any:
    return _each(output, lambda index, x: _split(split, f"{pattern}[{index}]", x, entry.get(index)))


def _gathered(gather: Gather, entry: Any, _module: Any, _args: Any, output: Any) -> Any:
    entries = entry if isinstance(entry, list | tuple) else [entry]
    return _each(output, lambda index, x: x if entries[index] is None else gather(x, entries[index].gather_dim))


def _split(split: Split, place: str, value: Any, how: Any) -> Any:
    if isinstance(how, list | tuple):
        return _each(value, lambda index, x: _split(split, f"{place}[{index}]", x, how[index]))
    is_meant = how is not None and isinstance(value, torch.Tensor) and how.expected_dims in (None, value.dim())
    return split(place, value, how.split_dim) if is_meant else value


def _each(value: Any, change: Callable[[int, Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(change(index, x) for index, x in enumerate(value))
    return change(0, value)
