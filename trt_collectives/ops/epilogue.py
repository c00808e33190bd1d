"""What follows an all-reduce on each rank: a short list of steps, each on the result of the step before.

Ops, saved programs and engines hold it as text, which ``csrc/core/epilogue.cpp`` reads too. Llama's is::

    residual, keep, rms_norm 1e-05 round weight

``bias`` adds one row to every row, and ``residual`` a tensor of the all-reduce's size. ``keep`` makes the value
so far a further result. A norm works on the last dimension; after its epsilon come any of ``round``, ``weight`` or
``1+weight``, and ``shift``. The tensors that the steps read are the call's *extras*, in the order of the steps.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

aten = torch.ops.aten

# As kMaxSteps in csrc/core/epilogue.h.
MAX_STEPS = 8
_NORMS = ("rms_norm", "layer_norm")
_STEP = re.compile(
    r"(bias|residual|keep)|(rms_norm|layer_norm) (\d[\d.]*(?:e[-+]\d+)?)( round)?(?: (weight|1\+weight))?( shift)?"
)


@dataclass(frozen=True)
class Step:
    """A step computes in float32, and rounds its result to the all-reduce's dtype."""

    name: str
    # The rest is for norms. Llama's rounds once more, before it multiplies by the weight.
    epsilon: float = 0.0
    rounds_first: bool = False
    # "weight", "1+weight" or empty.
    weight: str = ""
    shifts: bool = False

    @property
    def is_norm(self) -> bool:
        return self.name in _NORMS

    @property
    def extra_count(self) -> int:
        return bool(self.weight) + self.shifts if self.is_norm else int(self.name != "keep")

    def __str__(self) -> str:
        words = [repr(float(self.epsilon)), "round" * self.rounds_first, self.weight, "shift" * self.shifts]
        return " ".join(filter(None, [self.name, *words])) if self.is_norm else self.name


KEEP = Step("keep")


class Arithmetic(Protocol):
    """Computes with tensors, adds nodes to a graph, or adds layers to a network."""

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...

    def shape(self, tensor: Any) -> Sequence[Any]: ...


@dataclass(frozen=True)
class Epilogue:
    steps: tuple[Step, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        return ", ".join(map(str, self.steps)) or "none"

    @staticmethod
    @functools.cache
    def parse(text: str) -> Epilogue:
        matches = [] if text == "none" else [_STEP.fullmatch(step) for step in text.split(", ")]
        steps = [
            Step(found[1])
            if found[1]
            else Step(found[2], float(found[3]), bool(found[4]), found[5] or "", bool(found[6]))
            for found in matches
            if found
        ]
        if len(steps) < len(matches) or len(steps) > MAX_STEPS:
            raise ValueError(f"{text!r} is not an epilogue of at most {MAX_STEPS} steps, such as 'bias, residual'")
        return Epilogue(tuple(steps))

    @property
    def name(self) -> str:
        """Such as ``residual+rms_norm``; empty if there are no steps."""
        return "+".join(step.name for step in self.steps if step != KEEP)

    @property
    def extra_count(self) -> int:
        return sum(step.extra_count for step in self.steps)

    @property
    def kept_count(self) -> int:
        return self.steps.count(KEEP)

    def apply(self, arithmetic: Arithmetic, value: Any, dtype: torch.dtype, extras: Sequence[Any]) -> list[Any]:
        """The last step's value, and then the kept ones. It uses only ops that Torch-TensorRT converts."""
        call, total, unread, kept = arithmetic.call, value, list(extras), []

        def next_extra(*, is_row: bool = True) -> Any:
            return call(aten.reshape.default, unread.pop(0), [-1] if is_row else list(arithmetic.shape(total)))

        for step in self.steps:
            if step.is_norm:
                value = _normalize(call, step, value, dtype, next_extra)
            elif step == KEEP:
                kept.append(value)
            else:
                value = call(aten.add.Tensor, value, next_extra(is_row=step.name == "bias"))
        return [value, *kept]


NO_EPILOGUE = Epilogue()


def _normalize(call: Callable[..., Any], norm: Step, x: Any, dtype: torch.dtype, next_row: Callable[[], Any]) -> Any:
    def cast(tensor: Any, to: torch.dtype = torch.float32) -> Any:
        return tensor if dtype == torch.float32 else call(aten._to_copy.default, tensor, dtype=to)

    x = cast(x)
    if norm.name == "layer_norm":
        x = call(aten.sub.Tensor, x, call(aten.mean.dim, x, [-1], True))
    variance = call(aten.mean.dim, call(aten.mul.Tensor, x, x), [-1], True)
    deviation = call(aten.sqrt.default, call(aten.add.Tensor, variance, norm.epsilon))
    x = call(aten.mul.Tensor, x, call(aten.div.Tensor, 1, deviation))
    if norm.rounds_first:
        x = cast(cast(x, dtype))
    if norm.weight:
        weight = cast(next_row())
        x = call(aten.mul.Tensor, x, call(aten.add.Tensor, weight, 1.0) if norm.weight == "1+weight" else weight)
    if norm.shifts:
        x = call(aten.add.Tensor, x, cast(next_row()))
    return cast(x, dtype)
