"""A transformer whose weights are fake tensors, and so have shapes but no memory.

What its forward computes from weights is fake too, and all else is real. So running it gives the position tables
(RoPE) as the model's own Python makes them, in whatever precision, and the lengths of the sequences.
"""

import contextlib
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trt_collectives.diffusion import plan
from trt_collectives.diffusion.arguments import Arguments
from trt_collectives.diffusion.support import refuse
from trt_collectives.integrations import diffusers
from trt_collectives.integrations.patching import temporarily
from trt_collectives.integrations.torch.dispatch import FakeTensorMode, is_fake
from trt_collectives.integrations.torch.tensors import tree_leaves

_POSITIONAL = re.compile("rope|rotary|pos_embed")
# Gets a table's module by name, the stock call of it, and that call's arguments.
TableMaker = Callable[[str, Callable[[], Any], Sequence[Any]], Any]


@dataclasses.dataclass
class Outline:
    """What one run showed."""

    # The module and the result of each call, in order.
    tables: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    # The arguments of those calls.
    given_to_tables: list[Any] = dataclasses.field(default_factory=list)
    # By the place in the plan: the number of tokens, and their dimension.
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    dims: dict[str, int] = dataclasses.field(default_factory=dict)
    # With fake tensors. None if the run stopped early.
    output: Any = None

    def extent(self) -> tuple[int, int]:
        return len(self.tables), len(self.lengths)

    def modules_with_fake_tables(self) -> set[str]:
        return {name for name, table in self.tables if not all(map(_is_real, tree_leaves(table)))}


class _Enough(Exception):
    pass


class Skeleton:
    def __init__(self, model: Any, device: torch.device) -> None:
        self._mode, self.device = FakeTensorMode(allow_non_fake_inputs=True), device
        self.model = copy_of(model, device, lambda _, weight: self.fake(weight.shape, weight.dtype))
        children = model.named_children()
        # Until a run shows that one depends on weights after all.
        self.table_modules = [name for name, x in children if _POSITIONAL.search(name) and not [*x.parameters()]]

    def fake(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=self.device)

    def run(
        self,
        arguments: Arguments,
        real: Collection[str],
        *,
        until: Sequence[int] | None = None,
        tables: Iterable[tuple[str, Any]] | None = None,
    ) -> Outline:
        """Only the tensors named in ``real`` keep their values. ``until`` is the ``extent`` at which to stop.

        With ``tables``, those of an earlier run are used again.
        """
        outline, earlier = Outline(), None if tables is None else iter(tables)

        def stop_if_enough() -> None:
            if until is not None and outline.extent() == tuple(until):
                raise _Enough

        def make_table(name: str, stock: Callable[[], Any], given: Sequence[Any]) -> Any:
            outline.tables.append((name, stock()) if earlier is None else next(earlier))
            outline.given_to_tables += given
            stop_if_enough()
            return outline.tables[-1][1]

        def split(place: str, tensor: torch.Tensor, dim: int) -> torch.Tensor:
            if outline.lengths.setdefault(place, tensor.shape[dim]) != tensor.shape[dim]:
                refuse(self.model, f"its plan splits sequences of several lengths at {place}")
            outline.dims[place] = dim
            stop_if_enough()
            return tensor

        fakes = {name: self.fake(x.shape, x.dtype) for name, x in arguments.tensors.items() if name not in real}
        with (
            contextlib.suppress(_Enough),
            torch.no_grad(),
            making_tables(self.model, self.table_modules, make_table),
            plan.following(self.model, split, lambda tensor, _: tensor),
        ):
            stop_if_enough()
            outline.output = self.model(**arguments.with_tensors(fakes).to(self.device).values)
        return outline


def copy_of(model: Any, device: torch.device, weight_for: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """With other weights, and ready to be traced. The model is left as it is."""
    memo: dict[int, Any] = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for name, weight in model.named_parameters():
        memo[id(weight)] = nn.Parameter(weight_for(name, weight.detach()), requires_grad=False)
    copied = copy.deepcopy(model, memo).eval()
    diffusers.use_torchs_attention(copied)
    return copied


@contextlib.contextmanager
def making_tables(model: nn.Module, names: Iterable[str], make: TableMaker) -> Iterator[None]:
    def forward(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Mapping[str, Any]) -> Any:
        return make(name, functools.partial(stock, *args, **kwargs), [*args, *kwargs.values()])

    with contextlib.ExitStack() as stack:
        for name, module in ((name, model.get_submodule(name)) for name in names):
            stack.enter_context(temporarily(module, "forward", functools.partial(forward, name, module.forward)))
        yield


def _is_real(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and not is_fake(leaf)
