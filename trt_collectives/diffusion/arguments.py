"""The arguments of one call of a transformer."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trt_collectives.integrations.torch.tensors import keystr, tree_leaves, tree_map, tree_map_with_path


@dataclasses.dataclass(frozen=True)
class Arguments:
    # By name, with the defaults.
    values: Mapping[str, Any]

    @staticmethod
    def of(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        bound = inspect.signature(type(model).forward).bind(model, *args, **kwargs)
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = bound.signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                values |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        # Some schedulers count in integers, and one engine is to serve all.
        if isinstance(time := values.get("timestep"), torch.Tensor) and not time.is_floating_point():
            values["timestep"] = time.float()
        # Pipelines pass either for "no options".
        return Arguments({name: None if isinstance(x, dict) and not x else x for name, x in values.items()})

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """By names such as ``hidden_states`` and ``controlnet_block_samples[0]``."""
        found: dict[str, torch.Tensor] = {}

        def note(name: str, path: Any, leaf: Any) -> None:
            if isinstance(leaf, torch.Tensor):
                found[name + keystr(path)] = leaf

        for name, value in self.values.items():
            tree_map_with_path(functools.partial(note, name), value)
        return found

    @functools.cached_property
    def forms(self) -> dict[str, str]:
        return {name: form_of(value) for name, value in self.values.items()}

    def key(self) -> tuple[object, ...]:
        """All but the tensors' values."""
        return *self.forms.items(), *((name, x.dtype, tuple(x.shape)) for name, x in self.tensors.items())

    def holds_only_numbers(self, name: str) -> bool:
        leaves = tree_leaves(self.values[name])
        return bool(leaves) and all(type(leaf) in (int, float) for leaf in leaves)

    def with_values(self, values: Mapping[str, Any]) -> Arguments:
        return Arguments({**self.values, **values})

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Arguments:
        def choose(name: str, path: Any, leaf: Any) -> Any:
            return tensors.get(name + keystr(path), leaf)

        return Arguments(
            {name: tree_map_with_path(functools.partial(choose, name), x) for name, x in self.values.items()}
        )

    def to(self, device: torch.device) -> Arguments:
        return self.with_tensors({name: tensor.to(device) for name, tensor in self.tensors.items()})


class _AnyTensor:
    def __repr__(self) -> str:
        return "a tensor"


def form_of(value: Any) -> str:
    """As text, with "a tensor" for any."""
    return repr(tree_map(lambda leaf: _AnyTensor() if isinstance(leaf, torch.Tensor) else leaf, value))
