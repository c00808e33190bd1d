"""Answers each line of standard input on rank 0, up to an empty one, while the other ranks follow. It needs GPUs.

mpirun -n 3 python examples/serve.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import sys

import torch.distributed as dist
from transformers import AutoTokenizer, TextStreamer

import trt_collectives

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="the name or the folder of a chat model")
checkpoint = parser.parse_args().checkpoint

device = trt_collectives.init_distributed()
model = trt_collectives.compile_causal_lm(checkpoint, max_batch=1, max_length=1024)

if dist.get_rank() > 0:
    model.follow()
else:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    # Open MPI 5 does not pass on the end of its input.
    while line := sys.stdin.readline().strip():
        chat = [{"role": "user", "content": line}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        try:
            model.generate(**prompt, max_new_tokens=64, streamer=streamer)
        except ValueError as error:
            print(f"refused: {error}")
    model.release()
trt_collectives.disconnect()
dist.destroy_process_group()
