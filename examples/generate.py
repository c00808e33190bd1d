"""Streams a sharded model's answer. The first run compiles and saves it, and later ones load it. It needs GPUs.

mpirun -n 3 python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct compiled "Who wrote Hamlet?"
"""

import argparse
from pathlib import Path

import torch.distributed as dist
from transformers import AutoTokenizer, TextStreamer

import trt_collectives

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="the name or the folder of a chat model")
parser.add_argument("folder", type=Path, help="for the compiled model")
parser.add_argument("prompt")
arguments = parser.parse_args()

device = trt_collectives.init_distributed()
if arguments.folder.exists():
    model = trt_collectives.load_causal_lm(arguments.folder)
else:
    model = trt_collectives.compile_causal_lm(arguments.checkpoint, max_batch=1, max_length=1024)
    model.save(arguments.folder)

tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
chat = [{"role": "user", "content": arguments.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if dist.get_rank() == 0 else None
model.generate(**prompt, max_new_tokens=64, streamer=streamer)
trt_collectives.disconnect()
dist.destroy_process_group()
