"""The two things that a collective can become in an engine, and what each supports. ``converters/`` emits them."""

from dataclasses import dataclass

import torch

from trt_collectives.ops.dtypes import WIDENED, Trait, dtypes_with
from trt_collectives.ops.kinds import ALL_TO_ALL, BROADCAST, Collective


@dataclass(frozen=True)
class Emitter:
    # As in the option ``backend``. Manifests and refit records store it.
    name: str
    # What reports call one of its layers.
    layer: str
    dtypes: tuple[torch.dtype, ...]
    # The dtypes that it casts for the wire, which a peer in PyTorch would not.
    recast_dtypes: tuple[torch.dtype, ...]
    # Whether it runs in our C++ core, which has any group, splits and strategy. Otherwise it uses torch's communicator.
    uses_core: bool

    def __str__(self) -> str:
        return self.name

    def recasts(self, call: Collective, dtype: torch.dtype) -> bool:
        return dtype in self.recast_dtypes and (dtype in WIDENED or call.kind in (ALL_TO_ALL, BROADCAST))

    def unsupported_reason(self, call: Collective, *, has_even_splits: bool, world_size: int | None) -> str | None:
        if self.uses_core:
            return None
        if call.kind.native_operation is None:
            return f"TensorRT has no layer for {call.kind}"
        if not has_even_splits:
            return f"the {self} emitter takes only even splits"
        # TensorRT's subsets of ranks are unreliable up to 11.2.
        if call.group.ranks != tuple(range(world_size or call.group.size)):
            return f"the {self} emitter takes only the whole world, in rank order"
        return None


PLUGIN = Emitter("plugin", "plugin", dtypes_with(Trait.PLUGIN), dtypes_with(Trait.WIDENED), uses_core=True)
NATIVE = Emitter(
    "native",
    "native layer",
    dtypes_with(Trait.NATIVE),
    dtypes_with(Trait.WIDENED | Trait.WIDENED_IN_NATIVE),
    uses_core=False,
)
# In order of preference.
EMITTERS = {each.name: each for each in (PLUGIN, NATIVE)}
