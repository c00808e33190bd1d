"""Tiny quantized checkpoints, which tests/scenarios/quantize.py has the formats' own tools write."""

import fcntl
import hashlib
import sys

from tests.support import causal_lms
from tests.support.launch import ROOT, run

EXPECTED = "expected.pt"
WITH_QUANTIZERS = {"TRT_COLLECTIVES_TEST_QUANTIZERS": "1"}
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
# Two ranks divide neither the KV heads nor the blocks of 128, and a head is half a block.
_WIDTHS = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}
_WIDTHS |= {"head_dim": 64}
_ROUTED = {"num_experts_per_tok": 2, "num_local_experts": 7}
MODELS = {
    "dense": ("qwen2", _WIDTHS),
    # transformers itself misreads a matrix whose last block is not whole.
    "whole blocks": ("qwen3_moe", _WIDTHS | _ROUTED | {"head_dim": 128, "moe_intermediate_size": 256}),
    "joined": ("phi3", _WIDTHS),
    "experts": ("qwen3_moe", _WIDTHS | _ROUTED | {"moe_intermediate_size": 256}),
    "experts in one tensor": ("gpt_oss", _WIDTHS | _ROUTED | {"intermediate_size": 64}),
}
# The tool, its preset or arguments, and the model.
CHECKPOINTS = {
    "modelopt-tensor": ("modelopt", "FP8_DEFAULT_CFG", "dense"),
    "modelopt-channel": ("modelopt", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "dense"),
    "modelopt-block": ("modelopt", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "dense"),
    "modelopt-older": ("older modelopt", "FP8_DEFAULT_CFG", "joined"),
    "modelopt-experts": ("modelopt", "FP8_DEFAULT_CFG", "experts"),
    "modelopt-experts-in-one": ("modelopt", "FP8_DEFAULT_CFG", "experts in one tensor"),
    "compressed-tensor": ("compressed-tensors", "FP8", "dense"),
    "compressed-channel": ("compressed-tensors", "FP8_DYNAMIC", "experts"),
    "compressed-weights-only": ("compressed-tensors", "FP8_DYNAMIC without activations", "dense"),
    "compressed-block": ("compressed-tensors", "FP8_BLOCK", "joined"),
    "compressed-int4": ("compressed-tensors", "W4A16", "dense"),
    "compressed-int4-experts": ("compressed-tensors", "W4A16", "experts"),
    "fp8-block": ("fp8", {}, "whole blocks"),
    "fp8-tensor": ("fp8", {"weight_block_size": None, "activation_scheme": "static"}, "dense"),
}
SUPPORTED = list(CHECKPOINTS)
CHECKPOINTS |= {
    "compressed-int8": ("compressed-tensors", "W8A8", "dense"),
    "compressed-asymmetric": ("compressed-tensors", "W4A16_ASYM", "dense"),
}


def request():
    return causal_lms.prompts(9, 9)


def folder_of(name):
    """All are written once for each version of their recipe, since importing the tools takes long."""
    recipe = ("tests/scenarios/quantize.py", __file__, causal_lms.__file__, "constraints.txt")
    digest = hashlib.sha256(b"".join((ROOT / file).read_bytes() for file in recipe)).hexdigest()[:16]
    (folder := ROOT / "build" / "quantized" / digest).mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            result = run([sys.executable, "-m", "tests.scenarios.quantize", folder], env=WITH_QUANTIZERS | _ON_THE_CPU)
            assert result.returncode == 0, result.stdout
            (folder / "done").touch()
    return folder / name
