"""One rank's files of one saved model: plans, safetensors and JSON, with their checksums."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import fx

from trt_collectives.formats.archives import flush
from trt_collectives.formats.versions import require_readable
from trt_collectives.graph import plain, queries
from trt_collectives.ops.groups import Group
from trt_collectives.runtime.engine_guard import guarded
from trt_collectives.runtime.executable import Bindings, Engine
from trt_collectives.schedule import schedule_of

# The kinds of model, as the functions that load them are named.
CAUSAL_LM, DIFFUSION = "causal_lm", "diffusion"
_DESCRIPTION, _CHECKSUMS = "model.json", "checksums.json"
# A file's tensors pass through the host's memory together, so each holds only a part of the weights.
_LEAST_FILES, _MOST_BYTES_IN_A_FILE = 8, 1 << 30


def write(
    folder: Path,
    description: Mapping[str, Any],
    stages: Mapping[str, fx.GraphModule],
    weights: Mapping[str, torch.Tensor],
) -> None:
    """Creates the folder. Every file is synced to disk when this returns."""
    plans: dict[str, bytes] = {}
    tensors = dict(weights)
    description = {
        **description,
        "groups": [[group.ranks, group.position] for group in schedule_of(next(iter(stages.values()))).groups()],
        "weights": list(weights),
        "stages": {name: _describe(module, name, plans, tensors) for name, module in stages.items()},
    }
    folder.mkdir(parents=True)
    for name, plan in plans.items():
        (folder / name).write_bytes(plan)
    for index, shard in enumerate(_shards(tensors)):
        safetensors.torch.save_file(shard, folder / f"weights-{index:03}.safetensors")
    (folder / _DESCRIPTION).write_text(json.dumps(description), encoding="utf-8")
    checksums = {path.name: _sha256(path) for path in sorted(folder.iterdir())}
    (folder / _CHECKSUMS).write_text(json.dumps({"sha256": checksums}, indent=2), encoding="utf-8")
    for path in [*folder.iterdir(), folder]:
        flush(path)


class Saved:
    """What ``write`` wrote. No file is read before its checksum has been compared."""

    def __init__(self, folder: Path, kind: str, newest_format: int) -> None:
        self._folder = folder
        try:
            self._checksums: dict[str, str] = dict(json.loads(self._existing(_CHECKSUMS).read_bytes())["sha256"])
        except (ValueError, KeyError, TypeError):
            raise self._damaged(_CHECKSUMS) from None
        self.description = json.loads(self._checked(_DESCRIPTION).read_bytes())
        if (found := self.description.get("kind", CAUSAL_LM)) != kind:
            raise ValueError(f"{folder.parents[1]} is not for load_{kind}; use load_{found}")
        require_readable(folder, self.description["format"], newest_format, ValueError)
        self.groups = [Group(tuple(ranks), position) for ranks, position in self.description["groups"]]

    def weight_bytes(self) -> int:
        return sum(self._existing(name).stat().st_size for name in self._checksums if name != _DESCRIPTION)

    def read(self, device: torch.device) -> tuple[dict[str, fx.GraphModule], dict[str, torch.Tensor]]:
        """The stages and the weights."""
        tensors: dict[str, torch.Tensor] = {}
        for name in self._checksums:
            if name.endswith(".safetensors"):
                tensors |= safetensors.torch.load_file(self._checked(name), device=str(device))
        try:
            stages = {name: self._module(each, tensors, device) for name, each in self.description["stages"].items()}
            weights = {name: tensors[name] for name in self.description["weights"]}
        except KeyError:
            # A tensor is missing, so the checksums omit one of the files.
            raise self._damaged(_CHECKSUMS) from None
        return stages, weights

    def _module(self, described: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> fx.GraphModule:
        def attribute(entry: Any) -> Any:
            if "plan" in entry:
                return Engine(self._checked(entry["plan"]).read_bytes(), Bindings(**entry["bindings"]))
            return tensors[entry["tensor"]] if "tensor" in entry else self._module(entry, tensors, device)

        attributes = {name: attribute(entry) for name, entry in described["attributes"].items()}
        return guarded(fx.GraphModule(attributes, plain.from_plain(described["nodes"], device)))

    def _existing(self, name: str) -> Path:
        if not (path := self._folder / Path(name).name).is_file():
            raise FileNotFoundError(f"{path} is missing; copy the whole folder, or save the model again")
        return path

    def _checked(self, name: str) -> Path:
        if name not in self._checksums:
            raise self._damaged(_CHECKSUMS)
        if _sha256(path := self._existing(name)) != self._checksums[name]:
            raise self._damaged(name)
        return path

    def _damaged(self, name: str) -> ValueError:
        why = "" if name == _CHECKSUMS else f": its SHA-256 is not the one in {_CHECKSUMS}"
        return ValueError(f"{self._folder / name} is damaged{why}; copy it again, or save the model again")


def _describe(module: fx.GraphModule, path: str, plans: dict[str, bytes], tensors: dict[str, torch.Tensor]) -> Any:
    """Adds what does not belong in JSON to ``plans`` and ``tensors``."""
    attributes: dict[str, Any] = {}
    for node in module.graph.nodes:
        if node.op not in ("get_attr", "call_module"):
            continue
        value, name = queries.attribute(node), f"{path}.{str(node.target).lstrip('_')}"
        if isinstance(value, Engine):
            plans[file := f"{name.replace('.run_on_acc_', '-')}.plan"] = value.plan
            attributes[node.target] = {"plan": file, "bindings": dataclasses.asdict(value.bindings)}
        elif isinstance(value, fx.GraphModule):
            attributes[node.target] = _describe(value, name, plans, tensors)
        else:
            tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
            attributes[node.target] = {"tensor": name}
    return {"nodes": plain.to_plain(module.graph), "attributes": attributes}


def _shards(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    limit = min(sum(tensor.nbytes for tensor in tensors.values()) // _LEAST_FILES, _MOST_BYTES_IN_A_FILE)
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > limit:
            yield shard
            shard = {}
        shard[name] = tensor
    if shard:
        yield shard


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
