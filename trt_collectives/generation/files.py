"""A saved causal LM: one of Torch-TensorRT's files for each rank, which also holds what ``generate`` needs."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from trt_collectives.generation.layout import Layout

FORMAT = 1
_DESCRIPTION = "trt_collectives_causal_lm.json"


def save(
    folder: str | os.PathLike[str], step: torch.nn.Module, layout: Layout, config: Any, generation_config: Any
) -> None:
    import torch_tensorrt

    description = {
        "format": FORMAT,
        "layout": dataclasses.asdict(layout),
        "config": json.loads(config.to_json_string(use_diff=False)),
        "generation_config": json.loads(generation_config.to_json_string(use_diff=False)),
    }
    path = _file_in(folder, {})
    path.parent.mkdir(parents=True, exist_ok=True)
    # So that a server never starts on half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        torch_tensorrt.save(step, str(draft), retrace=False, extra_files={_DESCRIPTION: json.dumps(description)})
        draft.replace(path)


def load(
    folder: str | os.PathLike[str], groups: Mapping[Sequence[int], dist.ProcessGroup]
) -> tuple[torch.nn.Module, Layout, Any, Any]:
    """The arguments of ``save``."""
    import torch_tensorrt

    path = _file_in(folder, groups)
    description = _description_in(path)
    settings = description["config"]
    # The class of a model with code of its own is not known here, and generate needs only what all have.
    kind = transformers.PreTrainedConfig
    if settings["model_type"] in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    return (
        torch_tensorrt.load(str(path)).module(),
        Layout(**description["layout"]),
        kind.from_dict(settings),
        transformers.GenerationConfig.from_dict(description["generation_config"]),
    )


def _file_in(folder: str | os.PathLike[str], groups: Mapping[Sequence[int], dist.ProcessGroup]) -> Path:
    rank = dist.get_rank() if dist.is_initialized() else 0
    stands_for = (compiled[p] for compiled, group in groups.items() if 0 <= (p := dist.get_rank(group)) < len(compiled))
    return Path(folder, f"rank{next(stands_for, rank)}.pt2")


def _description_in(path: Path) -> Any:
    """Read before the engine, since Torch-TensorRT hides why a file did not load."""
    if not path.is_file():
        found = sorted(each.name for each in path.parent.glob("rank*.pt2"))
        raise FileNotFoundError(
            f"there is no {path}, and the folder has {', '.join(found) or 'no saved model'}; call save on every rank, "
            "and load on as many, or pass groups"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            [name] = [name for name in archive.namelist() if name.endswith(f"/{_DESCRIPTION}")]
            description = json.loads(archive.read(name))
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was not saved from compile_causal_lm; save it again") from error
    if description["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {description['format']}, but this trt_collectives reads up to {FORMAT}; upgrade it"
        )
    return description
