"""Slices a transformer's linear layers by its plan for tensor parallelism. No number needs to be divisible."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs
from torch import nn

from trt_collectives.diffusion.support import refuse
from trt_collectives.integrations import diffusers
from trt_collectives.ops import library
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_REDUCE, Collective


class Slices:
    """This rank's. In a group of one, they are the whole weights."""

    def __init__(self, model: Any, group: Group) -> None:
        self._group, self._specs = group, {}
        if group.size == 1:
            return
        self._heads: int = model.config.num_attention_heads
        if self._heads < group.size:
            refuse(model, f"it has only {self._heads} attention heads for {group.size} ranks of tensor parallelism")
        specs = resolve_tp_shard_specs(model, diffusers.tensor_parallel_plan(model), 1)
        self._specs = {name: spec for name, spec in specs.items() if spec.dim is not None}
        for name in self._specs:
            if type(layer := model.get_submodule(name.rpartition(".")[0])) is not nn.Linear:
                refuse(model, f"{name} is in a {type(layer).__module__} layer; fuse and unload any LoRA first")

    def of(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if (spec := self._specs.get(name)) is None:
            return weight
        return torch.cat([weight.narrow(spec.dim, own.start, len(own)) for own in self._ranges(spec)], spec.dim)

    def add_collectives(self, model: nn.Module) -> None:
        """To a model that has the slices."""
        for name, spec in self._specs.items():
            if spec.dim == 1:
                path = name.removesuffix(".weight")
                model.set_submodule(path, _RowParallel(model.get_submodule(path), self._group, self._ranges(spec)))

    def _ranges(self, spec: Any) -> list[range]:
        """A block is cut in proportion to the heads where it can be. A model may count on that to take it apart."""
        ranges, position, ranks = [], self._group.position, self._group.size
        for start, size in zip(itertools.accumulate([0, *spec.block_sizes]), spec.block_sizes, strict=False):
            units = self._heads if size % self._heads == 0 else size
            first, last = (start + units * each // ranks * (size // units) for each in (position, position + 1))
            ranges.append(range(first, last))
        return ranges


class _RowParallel(nn.Module):
    def __init__(self, layer: Any, group: Group, columns: Sequence[range]) -> None:
        super().__init__()
        self.weight, self.bias, self._in_features = layer.weight, layer.bias, layer.in_features
        self._sum, self._columns = Collective(ALL_REDUCE, group, "sum"), columns

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1] == self._in_features:
            x = torch.cat([x[..., own.start : own.stop] for own in self._columns], -1)
        op, args = library.pack(self._sum, [F.linear(x, self.weight)])
        total: torch.Tensor = op(*args)[0]
        return total if self.bias is None else total + self.bias
