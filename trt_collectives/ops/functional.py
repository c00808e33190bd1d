"""torch's functional collectives, in our terms."""

from collections.abc import Mapping
from typing import Any

from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER, Collective, Kind

NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
_KINDS = {
    "all_reduce": ALL_REDUCE,
    "all_gather_into_tensor": ALL_GATHER,
    "reduce_scatter_tensor": REDUCE_SCATTER,
    "all_to_all_single": ALL_TO_ALL,
    "broadcast": BROADCAST,
}


def kind_of(name: str) -> Kind | None:
    return _KINDS.get(name.removesuffix("_").removesuffix("_out").removesuffix("_coalesced"))


def describe(kind: Kind, arguments: Mapping[str, Any], group: Group, reduction: str) -> Collective:
    """``arguments`` are the op's, by name."""
    return Collective(
        kind,
        group,
        reduction,
        root=arguments.get("src", 0),
        send_splits=tuple(arguments.get("input_split_sizes", ())),
        recv_splits=tuple(arguments.get("output_split_sizes", ())),
    )
