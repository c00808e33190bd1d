"""Reads a saved causal LM of format 1: a file of Torch-TensorRT's for each rank."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import fx

from trt_collectives.formats import archives, untrusted
from trt_collectives.formats.versions import CAUSAL_LM_FORMAT, require_readable

_DESCRIPTION = "trt_collectives_causal_lm.json"


def read_description(path: Path) -> Any:
    """With today's layout."""
    try:
        with archives.opened(path) as archive:
            [name] = [name for name in archive.namelist() if name.endswith(f"/{_DESCRIPTION}")]
            description = json.loads(archive.read(name))
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or was not saved from compile_causal_lm; save it again") from error
    require_readable(path, description["format"], CAUSAL_LM_FORMAT, ValueError)

    # The engine has a profile for prefill and one for decode, and both take kv_len as a size.
    layout = description["layout"]
    prefill = [layout["max_batch"], layout.pop("max_tokens")]
    layout |= {"prefill_profiles": [prefill], "decode_profiles": [prefill, [layout["max_batch"], 1]]}
    layout |= {"kernel_calls": [], "masked_caches": list(range(len(layout["caches"]))), "decode_has_kv_len": True}
    layout["why_masked"] = "it was saved by an earlier release; compile it again"
    return description


def load_step(path: Path, input_names: Sequence[str]) -> fx.GraphModule:
    step: fx.GraphModule = untrusted.read_program(path, with_engines=True).module()
    for node, name in zip(step.graph.find_nodes(op="placeholder"), input_names, strict=True):
        node.target = name
    return step
