"""Reads how a checkpoint says that it is quantized, and refuses by name what our matmuls cannot run."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

logger = logging.getLogger("trt_collectives")

# Older checkpoints of ModelOpt have only this file.
MODELOPT_FILE = "hf_quant_config.json"
FP8, INT4 = "FP8", "INT4"
_SUPPORTED = "FP8 from ModelOpt, compressed-tensors or quant_method 'fp8', and symmetric INT4 from compressed-tensors"


class Scheme(NamedTuple):
    """What the tensors themselves do not tell."""

    # The rows and columns that share a scale, unless a matrix has one for each row or for all.
    block: tuple[int, int] | None = None
    # Whether inputs that have no stored scale are rounded to FP8, each token with its own.
    by_token: bool = False


def declared_in(config: Any, modelopt_file: Path | None) -> dict[str, Any] | None:
    """A model's ``quantization_config`` as plain data."""
    for each in (config, config.get_text_config(decoder=True)):
        if declared := getattr(each, "quantization_config", None) or getattr(each, "compression_config", None):
            plain = dict(declared if isinstance(declared, Mapping) else declared.to_dict())
            method = plain.get("quant_method") or ("modelopt" if "quant_algo" in plain else "unnamed")
            return plain | {"quant_method": getattr(method, "value", method)}
    if modelopt_file is None or not modelopt_file.is_file():
        return None
    stored = json.loads(modelopt_file.read_bytes())
    return {**stored.get("quantization", stored), "quant_method": "modelopt"}


def schemes_of(declared: Mapping[str, Any] | None) -> dict[str, Scheme]:
    """For FP8 weights and for INT4 ones, as far as the checkpoint has them."""
    if declared is None:
        return {}
    readers = {"modelopt": _of_modelopt, "compressed-tensors": _of_compressed_tensors, "fp8": _of_fp8}
    if (method := declared["quant_method"]) not in readers:
        refuse(f"quant_method {method!r}")
    if declared.get("kv_cache_quant_algo") or declared.get("kv_cache_scheme"):
        logger.warning("the checkpoint has scales for a quantized KV cache, but ours keeps the model's dtype")
    return readers[method](declared)


def refuse(what: str) -> NoReturn:
    raise ValueError(f"the checkpoint is quantized with {what}, which is not supported; we run {_SUPPORTED}")


def _of_modelopt(declared: Mapping[str, Any]) -> dict[str, Scheme]:
    size, algorithm = declared.get("group_size") or 128, declared.get("quant_algo")
    known = {"FP8": Scheme(), "FP8_PER_CHANNEL_PER_TOKEN": Scheme(by_token=True), "FP8_PB_WO": Scheme((size, size))}
    if algorithm is None:
        return {}
    return {FP8: known[algorithm]} if algorithm in known else refuse(f"ModelOpt's {algorithm}")


def _of_fp8(declared: Mapping[str, Any]) -> dict[str, Scheme]:
    if (experts := declared.get("expert_dtype", "fp8")) != "fp8":
        refuse(f"expert_dtype {experts!r}")
    block = declared.get("weight_block_size", (128, 128))
    return {FP8: Scheme(block and tuple(block), declared.get("activation_scheme", "dynamic") == "dynamic")}


def _of_compressed_tensors(declared: Mapping[str, Any]) -> dict[str, Scheme]:
    if declared.get("transform_config"):
        refuse("compressed-tensors' transforms")
    if (sparsity := (declared.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors' {sparsity}")
    schemes: dict[str, Scheme] = {}
    for group in (declared.get("config_groups") or {}).values():
        kind, scheme = _of_group(group)
        if schemes.setdefault(kind, scheme) != scheme:
            refuse(f"two schemes of {kind} in compressed-tensors")
    return schemes


def _of_group(group: Any) -> tuple[str, Scheme]:
    if not isinstance(group, Mapping) or not group.get("weights") or group.get("output_activations"):
        refuse(f"compressed-tensors' group {group}")
    weights, inputs = group["weights"], group.get("input_activations")
    kind, strategy = _number_format(weights), weights.get("strategy") or "tensor"
    if kind not in (FP8, INT4) or strategy not in ("tensor", "channel", "group", "block"):
        refuse(f"compressed-tensors' weights in {kind} by {strategy}")
    if weights.get("actorder") in ("group", "dynamic", True):
        refuse("compressed-tensors' actorder 'group'")
    blocks = {"group": (1, weights.get("group_size")), "block": weights.get("block_structure")}
    block = tuple(blocks[strategy]) if strategy in blocks else None
    if not inputs:
        return kind, Scheme(block)
    how = ("dynamic" if inputs.get("dynamic") else "static", inputs.get("strategy") or "tensor")
    is_known = how in (("static", "tensor"), ("dynamic", "token")) or (block and how == ("dynamic", "group"))
    if (kind, _number_format(inputs)) != (FP8, FP8) or not is_known:
        refuse(f"compressed-tensors' {kind} weights and {how[0]} {_number_format(inputs)} activations by {how[1]}")
    return kind, Scheme(block, how == ("dynamic", "token"))


def _number_format(arguments: Mapping[str, Any]) -> str:
    kind = {"float": "FP", "int": "INT"}.get(arguments.get("type", "int"), str(arguments.get("type")))
    is_mx = "uint8" in str(arguments.get("scale_dtype"))
    prefix = "asymmetric " * (not arguments.get("symmetric", True)) + "MX" * is_mx
    return f"{prefix}{kind}{arguments.get('num_bits', 8)}"
