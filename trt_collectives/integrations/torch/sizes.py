"""Symbolic sizes, their ranges and their guards."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from trt_collectives.integrations import patches

# What ``tensor.item()`` decomposes to.
ITEM = torch.ops.aten._local_scalar_dense.default
# What a trace raises when it needs the values in a tensor.
DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


def size_bounds(size: int | torch.SymInt) -> tuple[int, int | None]:
    """The least and greatest value of a size, without a guard. None means unbounded."""
    if isinstance(size, int):
        return size, size
    bounds = cast(Any, size.node.shape_env).bound_sympy(size.node.expr)
    lower, upper = bounds.lower, bounds.upper
    return max(int(lower), 0) if lower.is_Integer else 0, int(upper) if upper.is_Integer else None


def exclude_zero(symbol: torch.SymInt) -> None:
    """Narrows a size's range, with no guard."""
    ranges = cast(Any, symbol.node.shape_env).var_to_range
    ranges[symbol.node.expr] &= ValueRanges(1, int_oo)


def limit_count(symbol: torch.SymInt, greatest: int) -> None:
    """Gives a count that comes from the data its range, with no guard. It replaces any that the model has claimed."""
    cast(Any, symbol.node.shape_env).var_to_range[symbol.node.expr] = ValueRanges(0, greatest)


def unbacked_symbols(values: Any) -> set[Any]:
    """The integers that come from the data, among the values and in the shapes of their tensors."""
    return set(free_unbacked_symbols(_symbolic_sizes(values)))


def ranges_from_data(values: Any) -> dict[Any, Any]:
    """The range of each unbacked symbol, as an ``ExportedProgram`` holds it."""
    sizes = _symbolic_sizes(values)
    return {each: size.node.shape_env.var_to_range[each] for size in sizes for each in free_unbacked_symbols(size)}


def _symbolic_sizes(values: Any) -> list[Any]:
    sizes = [size for x in tree_leaves(values) for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    return [size for size in sizes if isinstance(size, torch.SymInt | torch.SymBool)]


def least_value(expression: Any, ranges: Mapping[Any, tuple[int, int | None]]) -> Any:
    """A lower bound, from the least and greatest value of each symbol. None means unbounded."""
    known = {
        symbol: ValueRanges(low, int_oo if high is None else max(low, high)) for symbol, (low, high) in ranges.items()
    }
    return bound_sympy(expression, known).lower


def guards_of(shape_env: Any) -> list[Any]:
    """Each condition that a trace relied on."""
    deferred = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
    return [each.expr for each in (*shape_env.guards, *deferred)]


def watching_guards(watch: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[object]:
    """Calls ``watch(shape_env, condition)`` for each new guard, on the stack that asked for it."""

    def log_guard(
        stock: Callable[..., None], shape_env: Any, prefix: str, guard: Any, *args: Any, **kwargs: Any
    ) -> None:
        if "suppressed" not in prefix:
            watch(shape_env, guard)
        stock(shape_env, prefix, guard, *args, **kwargs)

    return patches.NEW_GUARD.wrapped(log_guard)


def remembering_arithmetic() -> contextlib.AbstractContextManager[object]:
    """Memoizes operations on sizes, except those that a trace is to record."""
    results: dict[object, Any] = {}

    def compute(stock: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        if get_proxy_mode() is not None or not isinstance(second, SymNode):
            return stock(first, second)
        key = stock, first.shape_env, first._expr, first.pytype, second._expr, second.pytype
        if (result := results.get(key)) is None:
            result = results[key] = stock(first, second)
        # A trace knows a size by its identity, and would read all that share one from the same tensor.
        own = SymNode.__new__(SymNode)
        vars(own).update(vars(result))
        return own

    return patches.SIZE_ARITHMETIC.wrapped(compute)


def saved_guards(program: ExportedProgram, texts: Mapping[str, str]) -> list[str]:
    """A program's guards on sizes. ``texts`` has the Python for each input: ``L['batch']['ids']`` is ``batch_ids``."""

    def text_of(path: re.Match[str]) -> str:
        return texts.get("_".join(re.findall(r"\w+", path[1])).lower(), path[0])

    named = [re.sub(r"\bL((?:\[[^]]+])+)", text_of, guard) for guard in program._guards_code]
    return [guard.replace(".size()", ".shape") for guard in named if ".stride()" not in guard and "L[" not in guard]


def as_python(expression: Any, texts: Mapping[Any, str]) -> str:
    """``texts`` has the Python for each symbol."""

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return texts[symbol]

    return str(Printer().doprint(expression))


def is_known_multiple(size: torch.SymInt, factor: int) -> bool:
    """Whether divisibility follows from the size's expression or from a check that the model has made."""
    remainder: Any = (size % factor).node
    return bool(remainder.expr == 0 or remainder.expr in remainder.shape_env.divisible)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that a size had in the example inputs."""
    return size if isinstance(size, int) else cast(int | None, size.node.hint)


@contextlib.contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        yield


def size_oblivious() -> contextlib.AbstractContextManager[object]:
    """In this context, a trace does not assume that a dynamic size is more than 1."""
    return cast(contextlib.AbstractContextManager[object], cast(Any, _config).patch(backed_size_oblivious=True))


def require_equal(first: int | torch.SymInt, second: int | torch.SymInt) -> None:
    """A trace then has one symbol for both."""
    torch._check(first == second)
