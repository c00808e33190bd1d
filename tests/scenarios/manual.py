"""Runs the manual's Python samples in order, with the names that they take for granted."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import trt_collectives
from tests.support import causal_lms, fake_gpu, models, pipelines
from tests.support.compiler import HAS_GPU, running_engines
from tests.support.programs import assert_same, data

if not HAS_GPU:
    fake_gpu.load()
samples = Path(sys.argv[1])
os.chdir(samples.parent)
with torch.device(trt_collectives.init_distributed()), running_engines(), torch.no_grad():
    model, x = models.megatron(), data(2, 4, 12)
    names = {"sharded_model": model, "x": x, "rank": dist.get_rank(), "replica_group": dist.group.WORLD}
    names["checkpoint"] = "checkpoint"
    whole, (pipeline, _) = causal_lms.tiny(), pipelines.tiny(pipelines.flux)
    if dist.get_rank() == 0:
        causal_lms.save_checkpoint(whole, names["checkpoint"])
        pipeline.save_pretrained("pipeline")
    dist.barrier()
    names |= {"pipeline_name": "pipeline", "dtype": torch.float32, "smallest": 2, "largest": 4}
    names["call"] = pipelines.CALLS[pipelines.flux][1]
    names["input_ids"] = causal_lms.prompts(3)["input_ids"]
    exec(compile(samples.read_text(), samples, "exec"), names)
    assert_same(names["y"], names["sharded_model"](names["x"]))
    assert_same(names["tokens"], whole.generate(**names["prompts"], max_new_tokens=16))
dist.destroy_process_group()
