"""The plans of quantized models at real widths, from checkpoints whose values do not matter."""

import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

import trt_collectives
from tests.support import plans
from tests.support.programs import fake_world
from trt_collectives.compiler.stepping import engines_in
from trt_collectives.ops.dtypes import FP8

_INT4 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}}
FORMATS = {
    "FP8 by tensor": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "FP8 by channel": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "FP8 by block": {"quant_method": "fp8"},
    "INT4": {"quant_method": "compressed-tensors", "config_groups": {"all": _INT4}},
}


def _stored(form, rows, columns):
    if form == "INT4":
        packed = torch.zeros(rows, columns // 8, dtype=torch.int32)
        return {"weight_packed": packed, "weight_scale": torch.rand(rows, columns // 128).bfloat16()}
    grid = {"FP8 by tensor": (), "FP8 by channel": (rows,), "FP8 by block": (rows // 128, columns // 128)}[form]
    tensors = {"weight": torch.zeros(rows, columns, dtype=FP8), "weight_scale": torch.rand(grid) + 1}
    return tensors | ({} if grid else {"input_scale": torch.tensor(0.5)})


def write(folder, name, form, layers, vocabulary=256):
    """``form`` None is bf16. Returns the bytes of the tensors."""
    family, _, sizes = plans.MODELS[name]
    config = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        shapes = {key: x.shape for key, x in transformers.AutoModelForCausalLM.from_config(config).state_dict().items()}
    tensors = {}
    for key, shape in shapes.items():
        if form and "_proj" in key:
            tensors |= {key.removesuffix("weight") + part: x for part, x in _stored(form, *shape).items()}
        else:
            tensors[key] = torch.full(shape, 0.5, dtype=torch.bfloat16)
    safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"))
    quantization = {"quantization_config": FORMATS[form]} if form else {}
    Path(folder, "config.json").write_text(json.dumps(config.to_dict() | {"dtype": "bfloat16"} | quantization))
    return sum(x.nbytes for x in tensors.values())


def decode_of(name, form, max_batch):
    """For a model of one layer: decode's plan, its weights' bytes if they were bf16, and those held over the share."""
    ranks = plans.MODELS[name][1]
    with tempfile.TemporaryDirectory() as folder:
        stored = write(folder, name, form, layers=1)
        with fake_world(ranks), plans.reading_plans(backend="plugin") as read:
            model = trt_collectives.compile_causal_lm(folder, max_batch=max_batch, max_length=128, max_aux_streams=0)
    matrices = [x for key, x in model.weights.items() if "scale" not in key]
    in_bf16 = sum(x.numel() * (4 if x.dtype == torch.int8 else 2) for x in matrices)
    return read[1][0], in_bf16, sum(x.nbytes for x in model.weights.values()) / (stored / ranks)


def bytes_over_share(name, form, layers):
    """A rank's whole saved folder, and the weights and plans that it loads, over its share of the checkpoint."""
    ranks = plans.MODELS[name][1]
    with tempfile.TemporaryDirectory() as folder, fake_world(ranks), trt_collectives.offline((8, 9), backend="native"):
        share, saved = write(folder, name, form, layers) / ranks, Path(folder, "saved")
        trt_collectives.compile_causal_lm(folder, max_batch=1, max_length=128).save(saved)
        model = trt_collectives.load_causal_lm(saved)
        loaded = sum(x.nbytes for x in model.weights.values()) + sum(len(x.plan) for x in engines_in(model))
        return sum(path.stat().st_size for path in saved.rglob("*") if path.is_file()) / share, loaded / share
