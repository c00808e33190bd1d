"""Turns a model's own plans for tensor and expert parallelism into the slices that one rank holds.

Layers that feed each other, as those of an attention or an MLP do, are split together and in whole units: heads, or a
quantized matrix's blocks. Ranks may get different numbers of them, so nothing is padded.
"""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from trt_collectives.llm.checkpoint import collectives
from trt_collectives.llm.checkpoint.separable import is_separable
from trt_collectives.llm.experts import is_routed

_INNER = ("colwise", "unit_colwise", "packed_colwise", "rowwise", "unit_rowwise", "packed_rowwise")
_GATHERED, _SPLIT_INPUT = ("colwise_gather_output", "colwise_rep"), ("rowwise_split_input", "rowwise_rep")
# These matter only to gradients and to DTensors, or leave a small layer whole.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params", "embedding_colwise")
_SUMMED = ("moe_tp_experts", "all_reduce")
_JOINED_HEADS, _JOINED_GATE = "qkv_proj", "gate_up_proj"
_OF_KV_HEADS = re.compile(r"(k|v|key|value)(_proj)?")
# FP8 matmuls need a multiple of 16, and the others are fastest with one.
_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class Cut:
    """What a rank holds of one dimension of a parameter."""

    dim: int
    ranges: Sequence[range]


@dataclasses.dataclass
class Shards:
    # By the parameter's name. Any other is whole.
    cuts: dict[str, Cut] = dataclasses.field(default_factory=dict)
    # What makes each module work on its slices, once it has them.
    hooks: list[tuple[str, Callable[[Any], None]]] = dataclasses.field(default_factory=list)


def share(count: int, ranks: int, position: int) -> range:
    """As even as can be, with the larger ones first."""
    least, rest = divmod(count, ranks)
    start = position * least + min(position, rest)
    return range(start, start + least + (position < rest))


def heads_of(heads: int, kv_heads: int, ranks: int, position: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. With too few KV heads, several ranks get each, and share out its queries."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        own = share(kv_heads, ranks, position)
        return range(own.start * group, own.stop * group), own
    kv_head, team = next((head, team) for head in range(kv_heads) if position in (team := share(ranks, kv_heads, head)))
    own = share(group, len(team), position - team.start)
    return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)


class Planner:
    def __init__(self, model: Any, group: collectives.Group, alignment: Callable[[str, int], int]) -> None:
        """``alignment`` gives the unit of a dimension of a parameter, in its checkpoint."""
        self._model, self._group, self._alignment = model, group, alignment
        self._modules, self._parameters = (
            dict(model.named_modules()),
            dict(model.named_parameters(remove_duplicate=False)),
        )
        self._shards = Shards()

    def plan(self) -> Shards:
        if self._group.size == 1:
            return self._shards
        if not self._model.config.get_text_config(decoder=True).base_model_tp_plan:
            self._refuse("transformers has no plan for its tensor parallelism; shard it yourself, and pass that model")
        experts = [name for name, module in self._modules.items() if is_routed(module)]
        for name in experts:
            self._split_experts(name)
        blocks: dict[str, dict[str, str]] = defaultdict(dict)
        for name, style in self._styles().items():
            if not any(f"{name}.".startswith(f"{each}.") for each in experts):
                blocks[name.rpartition(".")[0]][name] = style
        for parent, planned in blocks.items():
            styles = self._with_joined_parts_apart(planned)
            if inner := {name: style for name, style in styles.items() if style in _INNER}:
                self._split_together(parent, inner)
            for name, style in styles.items():
                if name not in inner:
                    self._split_alone(name, style)
        return self._shards

    def _styles(self) -> dict[str, str]:
        plan = {**self._model.ep_plan, **self._model.tp_plan}
        names = {name: re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in (*self._modules, *self._parameters)}
        return {name: plan[pattern] for name, pattern in names.items() if pattern in plan}

    def _with_joined_parts_apart(self, styles: Mapping[str, str]) -> Mapping[str, str]:
        """A plan gathers the output of joined matrices, since it can split only evenly. We split each part."""
        gathered = [name.rpartition(".")[2] for name, style in styles.items() if style in _GATHERED]
        is_pair = len(styles) == 2 and any(style in _SPLIT_INPUT for style in styles.values())
        if not is_pair or gathered not in ([_JOINED_HEADS], [_JOINED_GATE]):
            return styles
        return {name: "packed_colwise" if style in _GATHERED else "rowwise" for name, style in styles.items()}

    def _split_together(self, parent: str, styles: Mapping[str, str]) -> None:
        members = {name: (self._weight_of(name), self._dim_of(name, style)) for name, style in styles.items()}
        is_attention = any(hasattr(self._modules[parent], x) for x in ("is_causal", "num_key_value_groups"))
        # The column-parallel ones first.
        layers = [self._modules[x] for x in sorted(styles, key=lambda x: "rowwise" in styles[x]) if x in self._modules]
        if not all(map(_is_plain_linear, layers)):
            return
        if layers and not is_attention and not is_separable(self._modules[parent], layers[0], layers[-1].in_features):
            return
        parts_of = self._by_heads(parent, styles) if is_attention else self._by_units(parent, styles, members)
        for name, (weight, dim) in members.items():
            parts, size = parts_of(name), self._parameters[weight].shape[dim]
            width, rest = divmod(size, sum(count for count, _ in parts))
            if rest:
                self._refuse(f"{name} has {size} features, which are not those of its {parts[0][0]} heads or units")
            starts = [sum(count for count, _ in parts[:index]) for index in range(len(parts))]
            ranges = [
                range((at + own.start) * width, (at + own.stop) * width)
                for at, (_, own) in zip(starts, parts, strict=True)
            ]
            self._cut(name, Cut(dim, ranges))
            if name in self._modules and "rowwise" in styles[name]:
                self._shards.hooks.append((name, self._group.sum_outputs))

    def _by_heads(self, parent: str, styles: Mapping[str, str]) -> Callable[[str], list[tuple[int, range]]]:
        """For each member, the parts that it joins: how many heads each has, and which are this rank's."""
        module = self._modules[parent]
        outputs = [self._modules[name] for name, style in styles.items() if "rowwise" in style]
        width = next(filter(None, (getattr(module, x, None) for x in ("v_head_dim", "head_dim", "head_size"))), None)
        if len(outputs) != 1 or width is None:
            self._refuse(f"the plan of {parent} is not one of heads and one output projection")
        heads = outputs[0].in_features // width
        kv_heads = heads // getattr(module, "num_key_value_groups", 1)
        if heads < self._group.size:
            self._refuse(f"{parent} has only {heads} attention heads; use that many ranks or fewer")
        own, own_kv = heads_of(heads, kv_heads, self._group.size, self._group.position)
        self._shards.hooks.append((parent, lambda module: collectives.set_heads(module, len(own), len(own_kv))))

        def parts_of(name: str) -> list[tuple[int, range]]:
            if styles[name] == "packed_colwise":
                return [(heads, own), (kv_heads, own_kv), (kv_heads, own_kv)]
            return [(kv_heads, own_kv) if _OF_KV_HEADS.fullmatch(name.rpartition(".")[2]) else (heads, own)]

        return parts_of

    def _by_units(
        self, parent: str, styles: Mapping[str, str], members: Mapping[str, tuple[str, int]]
    ) -> Callable[[str], list[tuple[int, range]]]:
        copies = {name: 2 if style.startswith("packed") else 1 for name, style in styles.items()}
        size = min(self._parameters[weight].shape[dim] // copies[name] for name, (weight, dim) in members.items())
        own = self._aligned_share(parent, size, math.lcm(*(self._alignment(*each) for each in members.values())))
        return lambda name: [(size, own)] * copies[name]

    def _aligned_share(self, name: str, size: int, alignment: int) -> range:
        """In the largest unit that leaves no rank an eighth more than its share."""
        ranks = self._group.size
        if size < ranks:
            self._refuse(f"{name} has only {size} features; use that many ranks or fewer")
        most = 1.125 * size / ranks
        units = (math.lcm(alignment, _ALIGNMENT), _ALIGNMENT, math.gcd(alignment, _ALIGNMENT // 2), 1)
        fitting = (unit for unit in units if size >= unit * ranks and -(-size // (unit * ranks)) * unit <= most)
        unit = next(fitting, units[2] if size >= units[2] * ranks else 1)
        own = share(-(-size // unit), ranks, self._group.position)
        return range(own.start * unit, min(size, own.stop * unit))

    def _split_alone(self, name: str, style: str) -> None:
        group, hooks = self._group, self._shards.hooks
        if style in _SUMMED:
            hooks.append((name, group.sum_outputs))
        elif style in (*_SPLIT_INPUT, *_GATHERED) and not _is_plain_linear(self._modules.get(name)):
            return
        elif style in _SPLIT_INPUT:
            weight = self._weight_of(name)
            own = self._aligned_share(name, self._parameters[weight].shape[-1], self._alignment(weight, -1))
            self._cut(name, Cut(-1, [own]))
            hooks.append((name, lambda module: group.sum_outputs(module, columns=own)))
        elif style in (*_GATHERED, "embedding_rowwise"):
            # An all-gather needs equal parts, and a tied embedding the same rows as the head.
            size = len(self._parameters[self._weight_of(name)])
            most = -(-size // group.size)
            if most * (group.size - 1) < size:
                self._cut(name, Cut(0, [own := range(size)[most * group.position :][:most]]))
                if style in _GATHERED:
                    hooks.append((name, lambda module: group.gather_outputs(module, most, size)))
                else:
                    hooks.append((name, lambda module: group.look_up_rows(module, own)))
        elif style not in _WHOLE:
            self._refuse(f"its plan has the style {style!r} for {name}; load it with from_pretrained, and pass that")

    def _split_experts(self, name: str) -> None:
        module = self._modules[name]
        if (count := len(module.down_proj)) < self._group.size:
            self._refuse(f"{name} has only {count} experts; use that many ranks or fewer")
        own = share(count, self._group.size, self._group.position)
        for each, parameter in module.named_parameters(prefix=name):
            if len(parameter) != count or each.rpartition(".")[0] != name:
                self._refuse(f"{each} does not have a row for each expert")
            self._shards.cuts[each] = Cut(0, [own])
        self._shards.hooks.append((name, lambda module: self._group.route_to(module, own)))

    def _weight_of(self, name: str) -> str:
        if name not in self._parameters and not isinstance(self._modules[name], nn.Linear | nn.Embedding):
            self._refuse(f"its plan splits {name}, which is a {type(self._modules[name]).__name__}")
        return name if name in self._parameters else f"{name}.weight"

    def _dim_of(self, name: str, style: str) -> int:
        return -1 if "rowwise" in style or self._parameters[self._weight_of(name)].dim() == 1 else -2

    def _cut(self, name: str, cut: Cut) -> None:
        weight = self._weight_of(name)
        cut = Cut(cut.dim % self._parameters[weight].dim(), cut.ranges)
        self._shards.cuts[weight] = cut
        if weight != name and cut.dim == 0:
            self._shards.cuts[f"{name}.bias"] = cut

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot shard {type(self._model).__name__} over {self._group.size} ranks: {reason}")


def _is_plain_linear(module: object) -> bool:
    """One with a forward of its own may use more than its slices, and so stays whole."""
    return getattr(type(module), "forward", None) is nn.Linear.forward


def indices_of(shape: Sequence[int], cut: Cut | None) -> list[torch.Tensor]:
    ranges = [cut.ranges if cut and cut.dim == dim else [range(size)] for dim, size in enumerate(shape)]
    return [torch.cat([torch.arange(x.start, x.stop, device="cpu") for x in each]) for each in ranges]
