"""Reads a saved causal LM of format 1: a file of Torch-TensorRT's for each rank.

Its one engine holds the weights. It has a profile for prefill and one for decode, and both take kv_len as a size.
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

import torch

from trt_collectives.compiler import stepping
from trt_collectives.llm.files import require_known_format
from trt_collectives.llm.layout import Layout, Profile
from trt_collectives.llm.parts import Parts, configs_from
from trt_collectives.schedule import schedule_of

_DESCRIPTION = "trt_collectives_causal_lm.json"


class SavedInFormat1:
    def __init__(self, path: Path) -> None:
        import torch_tensorrt

        # Read before the engine, since Torch-TensorRT hides why a file did not load.
        try:
            with zipfile.ZipFile(path) as archive:
                [name] = [name for name in archive.namelist() if name.endswith(f"/{_DESCRIPTION}")]
                self._description = json.loads(archive.read(name))
                if (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"bad CRC of {damaged}")
        except (zipfile.BadZipFile, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not saved from compile_causal_lm; save it again") from error
        require_known_format(self._description["format"], path)

        sizes = dict(self._description["layout"])
        prefill = Profile(sizes["max_batch"], sizes.pop("max_tokens"))
        self.layout = Layout(
            **sizes,
            prefill_profiles=[prefill],
            decode_profiles=[prefill, prefill._replace(tokens=1)],
            masked_caches=list(range(len(sizes["caches"]))),
            why_masked="it was saved by an earlier release; compile it again",
            decode_has_kv_len=True,
        )
        self._step = torch_tensorrt.load(str(path)).module()
        for node, name in zip(self._step.graph.find_nodes(op="placeholder"), self.layout.step_inputs(), strict=True):
            node.target = name
        stepping.with_own_engines(self._step)
        self.groups = schedule_of(self._step).groups()

    def weight_bytes(self) -> int:
        return sum(len(engine.plan) for engine in stepping.engines_in(self._step))

    def read(self, device: torch.device) -> Parts:
        return Parts(self._step, self._step, {}, self.layout, *configs_from(self._description))
