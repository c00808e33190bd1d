"""The table of collectives. A row defines a kind's ops, their shapes and their eager body, so no pass changes.

A new kind also needs torch's calls for it, in ops/functional.py or in capture/in_place.py, distributed_calls.py and
raw_c10d.py; and a member of ``Kind`` in csrc/core/collective.h, for which the compiler then asks for the cases. If it
reduces, has a root or takes several NCCL calls, see ``Collective::reduces``, ``validate`` and ``Communicator::issue``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trt_collectives.ops.epilogue import NO_EPILOGUE, Epilogue
from trt_collectives.ops.groups import Group

# An int, a SymInt, or the graph node that computes one.
Size = Any

REDUCTIONS = ("sum", "avg", "min", "max", "product")
# As kAllRows in csrc/core/collective.h: in an engine, a split of as many rows as the input has.
ALL_ROWS = -2
# The strategy of a plain NCCL call.
DIRECT = "direct"
# NCCL has no bitwise reductions, so they always run in torch.distributed.
BITWISE_REDUCTIONS = ("band", "bor", "bxor")


@dataclass(frozen=True)
class Kind:
    name: str
    # The op's own arguments, each a field of Collective, with its schema type.
    attributes: dict[str, str]
    # The size of a result's dimension 0, from the input's; None where the shape does not change.
    result_rows: Callable[[Collective, Size], Size] | None
    # Starts the op in torch.distributed on flat (output, input); the output begins as the input if shapes are kept.
    # None for an exchange (batched send/recv), which takes a call for each tensor.
    start_in_c10d: Callable[..., Any] | None
    # The member of TensorRT's CollectiveOperation; None if it has none.
    native_operation: str | None
    # Whether each input is cut into one piece for each rank.
    splits_input: bool = False
    # Whether all ranks pass inputs of one size.
    uniform: bool = True
    # Whether each tensor has a result on every rank.
    answers_all: bool = True
    # For the cost model, from the group's size: how many times an input's bytes cross a rank's link in a large group.
    traffic: Callable[[int], int] = lambda _: 1

    @property
    def reduces(self) -> bool:
        return "reduction" in self.attributes

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Collective:
    """Everything about one call except its tensors."""

    kind: Kind
    group: Group
    reduction: str = "none"
    # A position in the group.
    root: int = 0
    # Rows for each peer; both empty for an even all-to-all.
    send_splits: Sequence[Size] = ()
    recv_splits: Sequence[Size] = ()
    # "whole", or "start" and "wait" when it overlaps with compute.
    phase: str = "whole"
    # DIRECT, or the name of one in passes/strategies.py.
    strategy: str = DIRECT
    # The staging buffer, or -1, and the most that this call puts there.
    slot: int = -1
    staging_bytes: int = 0
    # Local to this rank: its peers may have another epilogue, or none.
    epilogue: Epilogue = NO_EPILOGUE
    # Such as "model.py:12", for profilers. The last pass sets it, so that no other tells calls apart by it.
    source: str = ""
    # Of an exchange, whose group is this rank and its peers: the other end of each tensor, as a position. The tensors
    # to send come first. The others stand only for the dtype and shape of what is received.
    sends_to: Sequence[int] = ()
    receives_from: Sequence[int] = ()
    # One for each message, so that ``verify`` can pair and name them.
    tags: Sequence[int] = ()
    lines: Sequence[str] = ()

    def result_sources(self, tensors: int) -> list[int]:
        """The result rule: for each result, the travelling tensor from which it takes its dtype and ``result_shape``.

        A start has no results. Any other call has one for each tensor that does not only leave, and then the values
        that its epilogue keeps.
        """
        return [] if self.phase == "start" else [*self.answered(tensors), *[0] * self.epilogue.kept_count]

    def answered(self, tensors: int) -> range:
        """The tensors for which this rank gets something back."""
        only_sends = self.kind is REDUCE and self.group.position != self.root
        return range(tensors if only_sends else len(self.sends_to), tensors)

    def has_input(self, tensor: int) -> bool:
        return self.kind is not EXCHANGE or tensor < len(self.sends_to)

    def result_shape(self, shape: Sequence[Size]) -> list[Size]:
        if self.kind.result_rows is None:
            return list(shape)
        if not shape and self.kind.splits_input:
            raise ValueError(f"{self.kind} cannot split a 0-d tensor")
        return [self.kind.result_rows(self, shape[0] if shape else 1), *shape[1:]]

    def fields(self) -> dict[str, Any]:
        """The description as the C++ core and the plugin take it."""
        own = {name: value for name, value in vars(self).items() if name not in ("group", "tags", "lines")}
        group = {"ranks": self.group.ranks, "position": self.group.position}
        return own | group | {"kind": self.kind.name, "epilogue": str(self.epilogue)}


def reduction_for(dtype: torch.dtype, reduction: str) -> str:
    """The reduction to run on the integers that stand for ``dtype``. As in torch, bools add up to "any"."""
    if dtype == torch.bool and reduction == "avg":
        raise ValueError("bool has no average")
    return "max" if dtype == torch.bool and reduction == "sum" else reduction


ALL_REDUCE = Kind(
    "all_reduce",
    {"reduction": "str"},
    result_rows=None,
    start_in_c10d=lambda output, _, **how: dist.all_reduce(output, **how),
    native_operation="ALL_REDUCE",
    traffic=lambda _: 2,
)
ALL_GATHER = Kind(
    "all_gather",
    {},
    result_rows=lambda call, rows: rows * call.group.size,
    start_in_c10d=dist.all_gather_single,
    native_operation="ALL_GATHER",
    traffic=lambda size: size,
)
REDUCE_SCATTER = Kind(
    "reduce_scatter",
    {"reduction": "str"},
    result_rows=lambda call, rows: rows // call.group.size,
    start_in_c10d=dist.reduce_scatter_single,
    native_operation="REDUCE_SCATTER",
    splits_input=True,
)
ALL_TO_ALL = Kind(
    "all_to_all",
    {"send_splits": "SymInt[]", "recv_splits": "SymInt[]"},
    result_rows=lambda call, rows: sum(call.recv_splits) if call.recv_splits else rows,
    start_in_c10d=dist.all_to_all_single,
    native_operation="ALL_TO_ALL",
    splits_input=True,
    uniform=False,
)
BROADCAST = Kind(
    "broadcast",
    {"root": "int"},
    result_rows=None,
    start_in_c10d=lambda output, _, **how: dist.broadcast(output, **how),
    native_operation="BROADCAST",
)
REDUCE = Kind(
    "reduce",
    {"reduction": "str", "root": "int"},
    result_rows=None,
    start_in_c10d=lambda output, _, group_src, **how: dist.reduce(output, group_dst=group_src, **how),
    native_operation=None,
    answers_all=False,
)
# A batched send/recv (P2P). Unlike the other kinds, it is no call that a whole group makes alike.
EXCHANGE = Kind(
    "exchange",
    {"sends_to": "int[]", "receives_from": "int[]", "tags": "int[]", "lines": "str[]"},
    result_rows=None,
    start_in_c10d=None,
    native_operation=None,
    uniform=False,
    answers_all=False,
)

KINDS = {kind.name: kind for kind in (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, EXCHANGE)}
