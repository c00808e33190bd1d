"""Compiles a sharded block that ModelOpt or torchao has quantized, with ``torch_tensorrt.compile``."""

from unittest import mock

import modelopt.torch.quantization as mtq
import pytest
import torch
import torch.distributed as dist
from modelopt.torch.quantization.utils import export_torch_mode
from torchao import quantization as ao

import trt_collectives
from tests.support import causal_lms, fake_gpu
from tests.support.compiler import HAS_GPU, Compiler, running_engines
from trt_collectives.passes.context import logger


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(dist.get_rank())
        self.up, self.down = torch.nn.Linear(128, 256), torch.nn.Linear(256, 128, bias=False)

    def forward(self, x):
        dist.all_reduce(y := self.down(self.up(x).relu()))
        return x + y


def check(name, model, x, is_expanded=False, **arguments):
    expected = model(x)
    with export_torch_mode(), mock.patch.object(logger, "warning") as warning:
        compiled = Compiler(backend="plugin").compile(model, [x], **arguments)
    assert any("has expanded" in call.args[0] for call in warning.call_args_list) == is_expanded, name
    error, rounding = (compiled(x) - expected).abs().mean(), (Block()(x) - expected).abs().mean()
    assert error < rounding / 100, (name, error, rounding)
    print(name, "is right", flush=True)


if not HAS_GPU:
    fake_gpu.load()
with torch.device(trt_collectives.init_distributed()), running_engines(), torch.no_grad():
    x = torch.randn(16, 128, generator=torch.Generator(torch.get_default_device()).manual_seed(0))
    for name in ("FP8_DEFAULT_CFG", "INT8_DEFAULT_CFG"):
        check(name, mtq.quantize(Block(), getattr(mtq, name), lambda model: model(x)), x)
    for config, engines in (
        (ao.Int8WeightOnlyConfig(), 1),
        (ao.Float8WeightOnlyConfig(), 1),
        (ao.IntxWeightOnlyConfig(weight_dtype=torch.int4), 1),
        # torchao's own ops have no converters.
        (ao.Int8DynamicActivationInt8WeightConfig(), None),
    ):
        ao.quantize_(model := Block(), config)
        check(type(config).__name__, model, x, is_expanded=engines == 1, engines=engines)
    ao.quantize_(model := causal_lms.tiny(), ao.Int8WeightOnlyConfig())
    with pytest.raises(trt_collectives.CaptureError, match=r"q_proj.weight is quantized as a Int8Tensor"):
        causal_lms.compiled(model)
dist.destroy_process_group()
