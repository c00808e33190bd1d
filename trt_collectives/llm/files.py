"""What a causal LM saves, and how it is read back."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from trt_collectives.compiler import stepping
from trt_collectives.formats import causal_lm_v1
from trt_collectives.formats.versions import CAUSAL_LM_FORMAT
from trt_collectives.llm.layout import Layout
from trt_collectives.llm.parts import Parts
from trt_collectives.schedule import schedule_of
from trt_collectives.serving import files, folder


def save(path: str | os.PathLike[str], parts: Parts) -> None:
    # A model of format 1 has one module for prefill and decode.
    stages = {"prefill": parts.prefill} | ({} if parts.decode is parts.prefill else {"decode": parts.decode})
    description = {
        "format": CAUSAL_LM_FORMAT,
        "layout": dataclasses.asdict(parts.layout),
        "config": json.loads(parts.config.to_json_string(use_diff=False)),
        "generation_config": json.loads(parts.generation_config.to_json_string(use_diff=False)),
    }
    write = functools.partial(files.write, description=description, stages=stages, weights=parts.weights)
    folder.save(path, schedule_of(parts.prefill).groups(), write)


class Saved(files.Saved):
    def __init__(self, path: Path) -> None:
        super().__init__(path, files.CAUSAL_LM, CAUSAL_LM_FORMAT)
        self.layout = Layout.from_plain(self.description["layout"])

    def parts(self, device: torch.device) -> Parts:
        stages, weights = self.read(device)
        decode = stages.get("decode", stages["prefill"])
        return Parts(stages["prefill"], decode, weights, self.layout, *_configs_from(self.description))


class SavedInFormat1:
    """Format 1 has one engine, which holds the weights, and serves both prefill and decode."""

    def __init__(self, path: Path) -> None:
        self._description = causal_lm_v1.read_description(path)
        self.layout = Layout.from_plain(self._description["layout"])
        self._step = stepping.with_own_engines(causal_lm_v1.load_step(path, list(self.layout.step_inputs())))
        self.groups = schedule_of(self._step).groups()

    def weight_bytes(self) -> int:
        return sum(len(engine.plan) for engine in stepping.engines_in(self._step))

    def parts(self, device: torch.device) -> Parts:
        return Parts(self._step, self._step, {}, self.layout, *_configs_from(self._description))


def opened(path: Path) -> Saved | SavedInFormat1:
    return Saved(path) if path.is_dir() else SavedInFormat1(path)


def _configs_from(description: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's config and its generation config."""
    # The class of a model with code of its own is not known here, and generate needs only what all have.
    kind, model_type = transformers.PreTrainedConfig, description["config"]["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_dict(_without_backbones(description["config"]))
    return config, transformers.GenerationConfig.from_dict(description["generation_config"])


def _without_backbones(config: Any) -> Any:
    """transformers would look such a name up on the Hub."""
    if not isinstance(config, dict):
        return config
    return {name: _without_backbones(value) for name, value in config.items() if name != "backbone"}
