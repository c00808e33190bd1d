"""Builds a causal LM with no weights, and reads into it this rank's slices of a checkpoint."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn

from trt_collectives.llm import experts
from trt_collectives.llm.checkpoint import lazy, names, schemes
from trt_collectives.llm.checkpoint.collectives import Group
from trt_collectives.llm.checkpoint.plan import Cut, Planner, indices_of
from trt_collectives.llm.checkpoint.weights import UNUSED, Weight, weights_in
from trt_collectives.llm.experts import is_routed
from trt_collectives.llm.quantized import QuantizedMatrix
from trt_collectives.llm.support import refuse, require_supported_code, require_supported_config
from trt_collectives.ops.dtypes import FLOATS

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DESCRIPTIONS = ["config.json", "generation_config.json", "adapter_config.json", schemes.MODELOPT_FILE, _INDEX]
_LEAST_CAPABILITY_FOR_FP8 = (8, 9)


def load_shard(
    name: str | os.PathLike[str],
    group: Group,
    dtype: torch.dtype | None,
    device: torch.device,
    capability: tuple[int, int] | None,
    max_length: int,
    revision: str | None = None,
) -> Any:
    """Nothing is communicated. What can be refused without the weights is refused before they are downloaded."""
    folder = _folder_with(name, revision, _DESCRIPTIONS)
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise ValueError(f"{name} is an adapter; load it with peft, and pass the PeftModel")
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a checkpoint of transformers")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    require_supported_config(os.fspath(name), config, max_length)
    known = schemes.schemes_of(schemes.declared_in(config, folder / schemes.MODELOPT_FILE))
    if schemes.FP8 in known and capability is not None and capability < _LEAST_CAPABILITY_FOR_FP8:
        raise ValueError(
            f"{name} is in FP8, which needs a GPU of compute capability 8.9 or more, such as an L40S or an H100, but "
            f"this one has {capability[0]}.{capability[1]}; use a checkpoint in INT4 or in 16 bits"
        )
    model = _without_weights(config, dtype or config.dtype or torch.float32, device)
    require_supported_code(model)
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    weights = names.by_parameter(model, weights_in(_tensors_of(name, revision, folder), known))
    _drop_other_modalities(model)
    _require_all_found(model, weights, name)
    shards = Planner(model, group, lambda parameter, dim: weights[parameter].alignment(dim)).plan()
    try:
        _read(model, weights, shards.cuts, device)
    except torch.OutOfMemoryError as error:
        error.add_note(f"a shard of {name} for {group.size} rank(s) does not fit this GPU; use more ranks")
        raise
    for module, hook in shards.hooks:
        hook(model.get_submodule(module))
    model.config.name_or_path = os.fspath(name)
    return model


def revision_of(name: str | os.PathLike[str]) -> str:
    """The commit that a name on the Hub stands for on this host. A folder has none."""
    return "" if Path(name).expanduser().is_dir() else _folder_with(name, None, _DESCRIPTIONS).name


def _folder_with(name: str | os.PathLike[str], revision: str | None, patterns: list[str]) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not isinstance(name, str) or folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(
            f"{os.fspath(name)!r} is neither a folder nor the name of a model on the Hugging Face Hub"
        )
    return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))


def _tensors_of(name: str | os.PathLike[str], revision: str | None, folder: Path) -> dict[str, lazy.Lazy]:
    index = folder / _INDEX
    is_indexed = index.is_file() and not (folder / _ONE_FILE).is_file()
    files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if is_indexed else [_ONE_FILE]
    folder = _folder_with(name, revision, files)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise FileNotFoundError(
            f"{name} has no {missing[0]}; other formats load with from_pretrained, so pass that model"
        )
    return lazy.tensors_in(*(folder / file for file in files))


def _without_weights(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The buffers that a checkpoint leaves out, such as RoPE's frequencies, are computed."""
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}, not {dtype!r}")
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        refuse(config.model_type, "transformers has no causal LM of that type")
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype, attn_implementation="eager", trust_remote_code=False)
    for module in filter(is_routed, model.modules()):
        # No other implementation takes quantized matrices.
        module.config._experts_implementation_internal = experts.registered()
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            _replace(model, name, torch.empty_like(buffer, device=device))
    model.initialize_weights()
    return model.eval()


def _drop_other_modalities(model: Any) -> None:
    """Requests have only text, so an encoder of images or sound is never read."""
    text = model.config.get_text_config(decoder=True)
    for name, module in list(model.named_modules())[::-1]:
        if isinstance(module, transformers.PreTrainedModel) and module.config.get_text_config(decoder=True) is not text:
            model.set_submodule(name, nn.Module())


def _require_all_found(model: Any, weights: Mapping[str, Weight], checkpoint: object) -> None:
    expected = model.state_dict()
    for name, tensor in expected.items():
        if name not in weights:
            raise ValueError(f"{checkpoint} has no tensor for {name}, which {type(model).__name__} needs")
        if weights[name].shape != tensor.shape:
            shapes = list(weights[name].shape), list(tensor.shape)
            raise ValueError(f"{name} has the shape {shapes[0]} in {checkpoint}, but {shapes[1]} by its config")
        if (
            tensor.is_floating_point()
            and weights[name].scale is None
            and not weights[name].values.dtype.is_floating_point
        ):
            schemes.refuse(f"{weights[name].values.dtype} in {name}")
    # Ignoring a scale would silently change the tokens.
    matrices = {name for name, module in model.named_modules() if isinstance(module, nn.Linear) or is_routed(module)}
    for name in weights.keys() - expected.keys():
        # Experts may be stored one by one.
        owner = re.sub(r"\.\d+\.\w+$", "", name.rpartition(".")[0])
        if {name.rpartition(".")[0], owner} & matrices and not name.endswith(("bias", *UNUSED)):
            schemes.refuse(f"the tensor {name}")


def _read(model: Any, weights: Mapping[str, Weight], cuts: Mapping[str, Cut], device: torch.device) -> None:
    in_float32 = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(model.dtype)]
    # Tied parameters share a tensor if they have the same slice.
    loaded: dict[object, torch.Tensor] = {}
    for name, empty in model.state_dict().items():
        weight, cut = weights[name], cuts.get(name)
        indices = indices_of(weight.shape, cut)
        if weight.scale is not None:
            _read_quantized(model, name, weight, indices, device)
            continue
        dtype = torch.float32 if any(pattern.search(name) for pattern in in_float32) else empty.dtype
        if (key := (id(weight), repr(cut), dtype)) not in loaded:
            loaded[key] = weight.values.read(indices, dtype, device)
        _replace(model, name, loaded[key])


def _read_quantized(model: Any, name: str, weight: Weight, indices: lazy.Indices, device: torch.device) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if type(module) is nn.Linear:
        matrix: QuantizedMatrix = weight.read_quantized(indices, device)
        matrix.bias = module.bias
        model.set_submodule(path, matrix)
    elif is_routed(module):
        if module.is_transposed:
            weight, indices = weight.transpose(1, 2), [indices[0], indices[2], indices[1]]
        delattr(module, attribute)
        module.add_module(attribute, weight.read_quantized(indices, device))
    else:
        schemes.refuse(f"scales for {name}, in a {type(module).__name__} that multiplies by itself")


def _replace(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
