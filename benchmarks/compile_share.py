"""Our passes' share of compile, on SmolLM2-135M as rank 0 of a fake group of three."""

import logging
import time
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import trt_collectives
from tests.support.dtensor_plans import shard
from tests.support.models import Logits
from tests.support.programs import fake_world
from trt_collectives.cli.demo import TOKENS
from trt_collectives.compiler import driver, hooks
from trt_collectives.integrations import patches
from trt_collectives.passes import pipeline

spent = []


def timed(function, sign=1):
    def wrapper(*args):
        began = time.perf_counter()
        result = function(*args)
        spent.append(sign * (time.perf_counter() - began))
        return result

    return wrapper


logging.disable(logging.WARNING)
with (
    fake_world(3),
    torch.no_grad(),
    trt_collectives.offline(merge_reductions=True) as build,
    mock.patch.object(pipeline, "run", timed(pipeline.run)),
    # Torch-TensorRT's own passes run in the midst of ours.
    patches.LOWER.wrapped(lambda stock, *args: timed(stock, sign=-1)(*args)),
    mock.patch.object(pipeline, "recompile", timed(pipeline.recompile)),
    mock.patch.object(hooks, "has_collectives", timed(hooks.has_collectives)),
    mock.patch.object(driver, "read_schedule", timed(driver.read_schedule)),
):
    import torch_tensorrt

    llama = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32).eval()
    shard(llama, torch.device("cpu"))
    began = time.perf_counter()
    torch_tensorrt.compile(Logits(llama), ir="dynamo", inputs=[torch.zeros(1, TOKENS, dtype=torch.int64)])
    total = time.perf_counter() - began
print(f"{sum(spent):.2f} s of {total:.1f} s: {sum(spent) / total:.1%}; {build.engines}")
