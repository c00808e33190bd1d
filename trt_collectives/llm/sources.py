"""What ``compile_causal_lm`` takes: a checkpoint's name, a loaded model, or a model with adapters."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

from trt_collectives import options
from trt_collectives.capture.subclasses import is_wrapper
from trt_collectives.distributed.aborts import has_peers
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.llm.checkpoint import schemes
from trt_collectives.llm.checkpoint.collectives import Group
from trt_collectives.llm.checkpoint.loading import load_shard, revision_of
from trt_collectives.llm.support import refuse
from trt_collectives.serving import progress


def is_checkpoint(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def model_from(
    source: Any, group: dist.ProcessGroup | None, dtype: torch.dtype | str | None, device: torch.device, max_length: int
) -> Any:
    """This rank's shard, as a model of transformers. Only a checkpoint is read to ``device``."""
    if is_checkpoint(source):
        return _loaded(source, group, dtype, device, max_length)
    if group is not None or dtype is not None:
        raise TypeError("group and dtype are for a checkpoint's name; a loaded model keeps its own sharding and dtype")
    model = _with_adapters(source) if hasattr(source, "get_base_model") else source
    if not (isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
        raise TypeError(
            "expected a checkpoint's name, or a Hugging Face causal LM as from AutoModelForCausalLM, not "
            f"{type(source).__name__}"
        )
    _require_plain_weights(model)
    if getattr(model, "_pp_stage", None) is not None:
        refuse(model, "pp_size splits its layers, and we generate only with tensor and expert parallelism")
    return model


def quantization_of(config: Any, name: str) -> dict[str, Any] | None:
    """What the config says, or a file beside it."""
    return schemes.declared_in(config, _modelopt_file_of(name))


def _loaded(name: Any, group: dist.ProcessGroup | None, dtype: Any, device: torch.device, max_length: int) -> Any:
    """A rank that cannot read its files fails all, and they wait for a slow download."""
    if group is not None and not (isinstance(group, dist.ProcessGroup) and dist.get_rank(group) >= 0):
        raise ValueError(f"group must be a process group that this rank is in, not {group!r}")
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype)
    ranks = Group.of(group)
    # With no GPU, real or pretended, only PyTorch will run it.
    capability = torch.cuda.get_device_capability() if options.enabled() is not None else None
    peers = [ranks.ranks] if ranks.size > 1 and has_peers() else []
    with (
        Rendezvous(peers, options.timeout_or_default(), "compile") as rendezvous,
        rendezvous.long_work(),
        progress.shown(os.fspath(name), "reading its weights"),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        # A host that is offline may have an older snapshot, whose slices would not fit the others'.
        revision = rendezvous.all_reduce("revision", revision_of(name), max) or None
        return load_shard(name, ranks, dtype, device, capability, max_length, revision)


def _with_adapters(model: Any) -> Any:
    """peft puts its layers into the model that it wraps. Some methods also work on the inputs, outside that."""
    for config in (model.peft_config[name] for name in model.active_adapters):
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            refuse(
                model, "its adapter adds to the prompt or depends on it; only adapters of weights, such as LoRA, work"
            )
    return model.get_base_model()


def _require_plain_weights(model: Any) -> None:
    hint = "pass the checkpoint's name instead of the model, which keeps FP8 and INT4 quantized"
    if (declared := quantization_of(model.config, model.name_or_path)) is not None:
        method = declared["quant_method"]
        fate = "dropped its scales" if method == "modelopt" else "given it kernels that no engine can run"
        refuse(model, f"it is quantized with {method}, and transformers has {fate}; {hint}")
    for name, parameter in model.named_parameters():
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        if is_wrapper(local) or (local.is_floating_point() and local.itemsize == 1):
            kind = local.dtype if local.itemsize == 1 else type(local).__name__
            refuse(model, f"{name} is quantized as a {kind}, which would be expanded on each call; {hint}")


def _modelopt_file_of(name: str) -> Path | None:
    if not name or Path(name).is_dir():
        return Path(name, schemes.MODELOPT_FILE) if name else None
    try:
        found = transformers.utils.cached_file(name, schemes.MODELOPT_FILE, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
    return found and Path(found)
