"""What a pipeline saves of its transformers, and how they are read back."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from trt_collectives.diffusion.signature import Signature
from trt_collectives.diffusion.skeleton import Skeleton
from trt_collectives.diffusion.step import Built
from trt_collectives.diffusion.transformer import CompiledTransformer
from trt_collectives.formats.versions import DIFFUSION_FORMAT
from trt_collectives.ops.dtypes import dtype_name
from trt_collectives.schedule import schedule_of
from trt_collectives.serving import files, folder


def save(path: str | os.PathLike[str], transformers: Mapping[str, CompiledTransformer]) -> None:
    described, weights = {}, dict[str, torch.Tensor]()
    for name, each in transformers.items():
        model = each.skeleton.model
        if _class_named(type(model).__name__) is not type(model):
            raise ValueError(f"{type(model).__name__} cannot be saved, since loading knows only diffusers' own models")
        described[name] = {
            "class": type(model).__name__,
            "config": json.loads(model.to_json_string()),
            "dtypes": {key: dtype_name(weight.dtype) for key, weight in model.named_parameters()},
            "signature": dataclasses.asdict(each.signature),
            "requirements": each.built.requirements,
        }
        weights |= {f"{name}/matrices/{key}": matrix for key, matrix in each.built.weights.items()}
        weights |= {
            f"{name}/buffers/{key}": x.clone(memory_format=torch.contiguous_format) for key, x in model.named_buffers()
        }
    description = {"kind": files.DIFFUSION, "format": DIFFUSION_FORMAT, "transformers": described}
    stages = {name: each.step for name, each in transformers.items()}
    write = functools.partial(files.write, description=description, stages=stages, weights=weights)
    folder.save(path, schedule_of(next(iter(stages.values()))).groups(), write)


class Saved(files.Saved):
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise ValueError(f"{path.parent} is not for load_diffusion; use load_causal_lm")
        super().__init__(path, files.DIFFUSION, DIFFUSION_FORMAT)

    def transformers(self, device: torch.device) -> Iterator[tuple[str, tuple[Skeleton, Signature, Built]]]:
        stages, weights = self.read(device)

        def under(prefix: str) -> dict[str, torch.Tensor]:
            return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}

        for name, described in self.description["transformers"].items():
            signature = Signature.from_plain(described["signature"])
            model = _without_weights(described, under(f"{name}/buffers/"))
            skeleton = Skeleton(model, device)
            skeleton.table_modules = list(signature.table_modules)
            built = Built(stages[name], under(f"{name}/matrices/"), described["requirements"])
            yield name, (skeleton, signature, built)


def _class_named(name: str) -> Any:
    found = getattr(diffusers, name, None)
    return found if isinstance(found, type) and issubclass(found, diffusers.ModelMixin) else None


def _without_weights(described: Mapping[str, Any], buffers: Mapping[str, torch.Tensor]) -> nn.Module:
    """Not on the meta device as a whole, since a model may keep its position tables in plain attributes."""
    if (kind := _class_named(described["class"])) is None:
        raise ValueError(f"diffusers {diffusers.__version__} has no model {described['class']}; upgrade it")

    def on_meta(_module: object, _name: str, weight: Any) -> Any:
        return weight if weight is None else nn.Parameter(weight.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta), torch.random.fork_rng([]):
        model: nn.Module = kind.from_config(described["config"])
    # A layer with an adapter had its weights one level down.
    dtypes = {name.replace(".base_layer", ""): getattr(torch, dtype) for name, dtype in described["dtypes"].items()}
    for name, weight in model.named_parameters():
        weight.data = weight.to(dtypes.get(name, next(iter(dtypes.values()))))
    for name, buffer in buffers.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, buffer)
    return model
