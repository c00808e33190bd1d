"""The options behind every ``**options``."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from trt_collectives.integrations.patching import set_to
from trt_collectives.passes.table import PASSES

BACKENDS = ("auto", "plugin", "native")
OPTIONAL_PASSES = tuple(each.name for each in PASSES.values() if each.is_optional)
_MIB = 1 << 20
# What bucket_bytes=None stands for, where peers can be asked.
AGREED_BUCKET_BYTES = _MIB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How models are lowered and run. ``docs/usage.md`` describes each option."""

    backend: Literal["auto", "plugin", "native"] = "auto"
    verify: bool = True
    connect: bool = True
    timeout: timedelta = timedelta(minutes=10)
    skip_passes: Collection[str] = ()
    bucket_bytes: int | None = None
    merge_reductions: bool | None = None
    overlap: bool = False
    prefetch_bytes: int = 1024 * _MIB
    copy_engine: bool = False
    copy_engine_min_bytes: int = 16 * _MIB
    copy_engine_needs_overlap: bool = True
    symmetric: bool = False
    symmetric_max_bytes: int = _MIB
    fused_all_reduce: bool = False
    fused_all_reduce_max_bytes: int = 4 * _MIB
    fused_all_reduce_rule: Literal["measured", "fixed"] | tuple[int, int] = "measured"
    attention_kernel: bool = True
    dump_dir: str | os.PathLike[str] | None = None

    def __new__(cls, **options: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(options.keys() - names):
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(names)}")
        return super().__new__(cls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In the releases before attention_kernel, the default of bucket_bytes was spelled as this number.
        had_default = "attention_kernel" not in state and state["bucket_bytes"] == AGREED_BUCKET_BYTES
        vars(self).update(state, **{"bucket_bytes": None} if had_default else {})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "bool" and not isinstance(value, bool):
                raise _invalid(field.name, value, "True or False")
            is_size = field.type == "int" or (field.type == "int | None" and value is not None)
            if is_size and (type(value) is not int or value < 0):
                raise _invalid(field.name, value, "a whole number of bytes, 0 or more")
        if self.backend not in BACKENDS:
            raise _invalid("backend", self.backend, f"one of {', '.join(BACKENDS)}")
        if not isinstance(self.merge_reductions, bool | None):
            raise _invalid("merge_reductions", self.merge_reductions, "True, False or None")
        if self.dump_dir is not None:
            if not isinstance(self.dump_dir, str | os.PathLike) or self.dump_dir == "":
                raise _invalid("dump_dir", self.dump_dir, "the path of a folder, or None")
            object.__setattr__(self, "dump_dir", os.fspath(self.dump_dir))
        skipped = self.skip_passes
        if not isinstance(skipped, list | tuple | set | frozenset) or any(x not in OPTIONAL_PASSES for x in skipped):
            raise _invalid("skip_passes", skipped, f"a list of names from {', '.join(OPTIONAL_PASSES)}")
        object.__setattr__(self, "skip_passes", tuple(sorted(set(skipped))))
        object.__setattr__(self, "timeout", as_timeout(self.timeout))
        object.__setattr__(self, "fused_all_reduce_rule", _as_rule(self.fused_all_reduce_rule))


def as_timeout(value: object) -> timedelta:
    """Accepts a ``timedelta`` or seconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0.001 <= seconds <= 1e9:
        raise _invalid("timeout", value, "a timedelta or a number of seconds, from 0.001 to 1e9")
    return timedelta(seconds=seconds)


def _as_rule(value: object) -> object:
    if value in ("measured", "fixed"):
        return value
    sizes = tuple(value) if isinstance(value, list | tuple) else ()
    if len(sizes) != 2 or any(type(size) is not int for size in sizes) or not 0 <= sizes[0] <= sizes[1] < 1 << 63:
        expected = "'measured', 'fixed', or the bytes up to which one-shot and then two-shot run, as (65536, 1048576)"
        raise _invalid("fused_all_reduce_rule", value, expected)
    return sizes


def to_plain(options: Options) -> dict[str, Any]:
    """The options in JSON's types; ``Options(**plain)`` gives them back."""
    plain = dataclasses.asdict(options)
    return plain | {"timeout": options.timeout.total_seconds(), "skip_passes": list(options.skip_passes)}


def with_defaults(given: Mapping[str, Any]) -> Options:
    """The given options, on top of those of ``enable``, on top of those of ``by_default``."""
    return Options(**{**_defaults.get({}), **(_enabled or {}), **given})


def timeout_or_default(timeout: timedelta | float | None = None) -> timedelta:
    return with_defaults({} if timeout is None else {"timeout": timeout}).timeout


def enabled() -> Mapping[str, Any] | None:
    """The arguments of the ``enable`` that is in force."""
    return _enabled


def set_enabled(arguments: Mapping[str, Any] | None) -> None:
    global _enabled
    _enabled = arguments


def by_default(**defaults: Any) -> contextlib.AbstractContextManager[None]:
    return set_to(_defaults, defaults)


def _invalid(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"option {name} must be {expected}, not {value!r}")


_enabled: Mapping[str, Any] | None = None
_defaults = contextvars.ContextVar[Mapping[str, Any]]("defaults")
