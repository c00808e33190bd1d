"""Has each format's own tool quantize tiny models, write their checkpoints, and compute what they should give."""

import json
import shutil
import sys
import types
from pathlib import Path

import modelopt.torch.quantization as mtq
import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export import export_hf_checkpoint
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support import causal_lms
from tests.support.quantized_checkpoints import CHECKPOINTS, EXPECTED, MODELS, request


def tiny(name):
    family, sizes = MODELS[name]
    model = causal_lms.with_random_vectors(causal_lms.tiny(family, initializer_range=0.06, **sizes))
    # Or all matrices would have nearly the same scale, which would hide a wrong one.
    for name, matrix in model.named_parameters():
        if matrix.dim() > 1 and "proj" in name:
            for dim in range(matrix.dim()):
                factors = (0.5 + torch.rand(matrix.shape[dim] // 32 + 1)).repeat_interleave(
                    32 if dim or matrix.dim() < 3 else 1
                )
                matrix.data *= factors[: matrix.shape[dim]].view(-1, *[1] * (matrix.dim() - 1 - dim))
    model.config.architectures = [type(model).__name__]
    return model


def calibrate(model):
    model(torch.randint(causal_lms.VOCABULARY, (8, 16)))


def write_expected(model, folder):
    tokens = model.generate(**request(), max_new_tokens=4, do_sample=False)
    logits = model(request()["input_ids"]).logits
    folder.mkdir(exist_ok=True)
    torch.save({"tokens": tokens, "logits": logits}, folder / EXPECTED)


def with_modelopt(model, preset, folder):
    write_expected(model := mtq.quantize(model, getattr(mtq, preset), calibrate), folder)
    export_hf_checkpoint(model, export_dir=folder)


class SeparateExperts(torch.nn.ModuleList):
    """compressed-tensors quantizes only linear layers, so its users take the experts apart."""

    def __init__(self, experts):
        super().__init__()
        for gate_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
            self.append(torch.nn.Module())
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                self[-1].add_module(name, layer := torch.nn.Linear(*weight.T.shape, bias=False))
                layer.weight.data = weight.clone()

    def forward(self, x, topk_ids, topk_weights):
        results = torch.stack([e.down_proj(torch.nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1)
        return (results[torch.arange(len(x))[:, None], topk_ids] * topk_weights[..., None]).sum(1)


def observe(module, name, tensor, arguments):
    """The greatest magnitude in each block, as its observers take it."""
    scale = getattr(module, f"{name}_scale")
    blocks = {"group": (1, arguments.group_size), "block": arguments.block_structure, "channel": (1, tensor.shape[-1])}
    block = blocks.get(arguments.strategy)
    greatest = tensor.abs().max() if block is None else torch.max_pool2d(tensor.abs()[None], block, ceil_mode=True)[0]
    scale.data = calculate_qparams(-greatest, greatest, arguments)[0].view_as(scale)


def with_compressed_tensors(model, preset, folder):
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = SeparateExperts(layer.mlp.experts)
    scheme = ct.preset_name_to_scheme(preset.removesuffix(" without activations"), ["Linear"])
    if preset.endswith(" without activations"):
        scheme.input_activations = None
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    layers = [module for module in model.modules() if hasattr(module, "weight_scale")]
    model.apply(ct.disable_quantization)
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: observe(layer, "input", args[0], scheme.input_activations))
        for layer in layers
        if hasattr(layer, "input_scale")
    ]
    calibrate(model)
    for each in hooks:
        each.remove()
    for layer in layers:
        observe(layer, "weight", layer.weight, scheme.weights)
    model.apply(ct.enable_quantization)

    # No engine rounds activations in groups, and we document that they stay as they are.
    inputs = scheme.input_activations
    for layer in layers if preset == "FP8_BLOCK" else ():
        layer.quantization_scheme.input_activations = None
    write_expected(model, folder)
    for layer in layers:
        layer.quantization_scheme.input_activations = inputs

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    tensors = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)


def with_transformers(model, changes, folder):
    """Its loader quantizes only on a GPU, so its op for that is called directly. It reads the result back itself."""
    config, input_scales = transformers.FineGrainedFP8Config(**changes), {}
    for name, layer in model.named_modules() if config.activation_scheme == "static" else ():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, args, name=name: input_scales.update({name: args[0].abs().max()}))
    calibrate(model)
    model.save_pretrained(folder)
    tensors = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    tensors |= quantizer.convert({name: x for name, x in tensors.items() if name.endswith("_proj.weight")})
    tensors |= {f"{name}.activation_scale": greatest / 448 for name, greatest in input_scales.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    model.config.quantization_config = config
    model.config.save_pretrained(folder)

    read_back = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Only its GPU kernels round the inputs.
    for name in input_scales:
        scale = tensors[f"{name}.activation_scale"]
        read_back.get_submodule(name).register_forward_pre_hook(
            lambda _, args, scale=scale: (args[0] / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        )
    write_expected(read_back, folder)


def with_older_modelopt(model, preset, folder):
    with_modelopt(model, preset, folder)
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))


TOOLS = {
    "modelopt": with_modelopt,
    "older modelopt": with_older_modelopt,
    "compressed-tensors": with_compressed_tensors,
    "fp8": with_transformers,
}

if __name__ == "__main__":
    with torch.no_grad():
        for name, (tool, preset, model) in CHECKPOINTS.items():
            shutil.rmtree(folder := Path(sys.argv[1], name), ignore_errors=True)
            TOOLS[tool](tiny(model), preset, folder)
