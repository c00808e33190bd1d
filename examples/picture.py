"""Writes a picture, made on all ranks together. The first run compiles and saves, and later ones load. It needs GPUs.

mpirun -n 2 python examples/picture.py black-forest-labs/FLUX.1-schnell compiled "A cow on the moon" cow.png
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import DiffusionPipeline

import trt_collectives

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pipeline", help="the name or the folder of a text-to-image pipeline")
parser.add_argument("folder", type=Path, help="for the compiled transformer")
parser.add_argument("prompt")
parser.add_argument("picture", type=Path)
parser.add_argument("--side", type=int, default=1024, help="the picture's height and width")
parser.add_argument("--steps", type=int, default=4)
arguments = parser.parse_args()

trt_collectives.init_distributed()
call = {"prompt": arguments.prompt, "num_inference_steps": arguments.steps}
call |= {"height": arguments.side, "width": arguments.side}
if arguments.folder.exists():
    pipeline = DiffusionPipeline.from_pretrained(arguments.pipeline, transformer=None, torch_dtype=torch.bfloat16)
    pipeline = trt_collectives.load_diffusion(pipeline, arguments.folder)
else:
    pipeline = DiffusionPipeline.from_pretrained(arguments.pipeline, torch_dtype=torch.bfloat16)
    pipeline = trt_collectives.compile_diffusion(pipeline, [call])
    pipeline.save(arguments.folder)

[picture] = pipeline(**call, generator=torch.Generator().manual_seed(0)).images
if dist.get_rank() == 0:
    picture.save(arguments.picture)
trt_collectives.disconnect()
dist.destroy_process_group()
