"""Defines an op for each kind in the table, with overloads ``default``, ``start`` and ``wait``.

Each takes a list of tensors, so a coalesced collective is the same op with a longer list. ``after``
is empty, or holds a token and then any tensors that must be computed first; with a token, the op
returns a new one after its results, as does a call that has none. ``extras`` are the tensors that only the
``epilogue`` reads.

Saved programs hold these schemas: only append to them, with defaults.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trt_collectives.integrations.torch.graphs import OpOverload
from trt_collectives.ops.epilogue import Epilogue
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_REDUCE, KINDS, Collective, Kind

LIBRARY = torch.library.Library("trt_collectives", "DEF")
_OVERLOADS = {"whole": "", "start": ".start", "wait": ".wait"}
_STAGING = {"strategy": "str", "slot": "int", "staging_bytes": "int"}

_ops: dict[tuple[Kind, str], OpOverload] = {}
_meanings: dict[object, tuple[Kind, str]] = {}


def define(
    schema: str, run: Callable[..., Any] | None, fake: Callable[..., Any], *, foldable: bool = False
) -> OpOverload:
    """Registers an op. Unless it is ``foldable``, it is neither run at compile time nor dropped when unused."""
    # The constant folder evaluates any op on constants, pure or not, unless it has this tag.
    LIBRARY.define(schema, tags=() if foldable else (torch.Tag.nondeterministic_seeded,))
    name = schema.partition("(")[0]
    if run is not None:
        LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trt_collectives::{name}", fake, lib=LIBRARY)
    packet, _, overload = name.partition(".")
    op: OpOverload = getattr(getattr(torch.ops.trt_collectives, packet), overload or "default")
    if not foldable:
        torch.fx.node.has_side_effect(op)
    return op


def implement_collectives(run: Callable[..., list[torch.Tensor]]) -> None:
    """Registers ``run(call, inputs, extras)``, from the runtime, as the eager body of every collective."""
    for (kind, phase), op in _ops.items():
        LIBRARY.impl(op, functools.partial(_kernel, run, kind, phase), "CompositeExplicitAutograd")


def collective_ops() -> list[OpOverload]:
    return list(_ops.values())


def op_for(kind: Kind, phase: str) -> OpOverload:
    return _ops[kind, phase]


def is_collective(target: object) -> bool:
    return target in _meanings


def pack(
    call: Collective, inputs: Sequence[Any], after: Sequence[Any] = (), extras: Sequence[Any] = ()
) -> tuple[OpOverload, tuple[Any, ...]]:
    """The op and the arguments that perform ``call``."""
    values = [getattr(call, name) for name in (*call.kind.attributes, *_STAGING)]
    attributes = [list(value) if isinstance(value, tuple) else value for value in values]
    arguments = (list(inputs), list(call.group.ranks), call.group.position, *attributes, list(after))
    optional = (list(extras) or None, str(call.epilogue), call.source) if call.epilogue or call.source else ()
    return _ops[call.kind, call.phase], (*arguments, *optional)


def unpack(op: object, arguments: Sequence[Any]) -> tuple[Collective, list[Any], list[Any], list[Any]]:
    """The call, its inputs, ``after`` and ``extras``: the inverse of ``pack``."""
    return _unpack(*_meanings[op], arguments)


def new_token(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(1, dtype=torch.float32, device=like.device)


def _unpack(kind: Kind, phase: str, arguments: Sequence[Any]) -> tuple[Collective, list[Any], list[Any], list[Any]]:
    # The dispatcher and older programs leave out arguments at the end that have their defaults.
    names = ("inputs", "ranks", "position", *kind.attributes, *_STAGING, "after", "extras", "epilogue", "source")
    given = dict(zip(names, arguments, strict=False))
    inputs, after, extras = (list(given.pop(name, None) or ()) for name in ("inputs", "after", "extras"))
    group = Group(tuple(given.pop("ranks")), given.pop("position"))
    epilogue = Epilogue.parse(given.pop("epilogue", "none"))
    return Collective(kind, group, phase=phase, epilogue=epilogue, **given), inputs, after, extras


def _fake_results(call: Collective, inputs: Sequence[torch.Tensor], _: object) -> list[torch.Tensor]:
    sources = [inputs[index] for index in call.result_sources(len(inputs))]
    # Not new_empty: on a constant, a trace would run it and take its garbage for a constant too.
    return [torch.empty(call.result_shape(x.shape), dtype=x.dtype, device=x.device) for x in sources]


def _kernel(results: Callable[..., list[torch.Tensor]], kind: Kind, phase: str, *arguments: Any) -> list[torch.Tensor]:
    call, inputs, after, extras = _unpack(kind, phase, arguments)
    if not inputs:
        raise ValueError(f"{kind} needs at least one tensor")
    if call.epilogue and (kind, call.reduction, phase, len(inputs)) != (ALL_REDUCE, "sum", "whole", 1):
        raise ValueError("only a whole all-reduce that sums one tensor takes an epilogue")
    if len(extras) != call.epilogue.extra_count:
        raise ValueError(f"the epilogue '{call.epilogue}' takes {call.epilogue.extra_count} extras, not {len(extras)}")
    outputs = results(call, inputs, extras)
    # torch cannot load a program in which an op returns an empty list.
    has_token = after or (not outputs and phase == "whole")
    return [*outputs, new_token(inputs[0])] if has_token else outputs


def _define_collective(kind: Kind, phase: str) -> None:
    attributes = ", ".join(f"{type_} {name}" for name, type_ in (kind.attributes | _STAGING).items())
    since_format_2 = 'Tensor[]? extras=None, str epilogue="none", str source=""'
    schema = f"(Tensor[] inputs, int[] ranks, int position, {attributes}, Tensor[] after, {since_format_2}) -> Tensor[]"
    fake = functools.partial(_kernel, _fake_results, kind, phase)
    op = _ops[kind, phase] = define(kind.name + _OVERLOADS[phase] + schema, None, fake)
    _meanings[op] = kind, phase


for _kind in KINDS.values():
    for _phase in _OVERLOADS:
        _define_collective(_kind, _phase)
