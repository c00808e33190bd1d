"""A Hugging Face model, sharded by its own plan.

mpirun -n 3 python examples/hugging_face_plan.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch
import torch.distributed as dist
from compile_and_compare import compile_and_compare
from transformers import AutoModelForCausalLM

import trt_collectives


class Logits(torch.nn.Module):
    def __init__(self, checkpoint: str, **loading: object) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, **loading).eval()

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, use_cache=False).logits


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="the number of ranks must divide its key-value heads")
checkpoint = parser.parse_args().checkpoint

device = trt_collectives.init_distributed()
input_ids = torch.arange(16, device=device)[None]
expected = Logits(checkpoint).to(device)(input_ids).detach()
compile_and_compare(Logits(checkpoint, tp_plan="auto"), input_ids, expected=expected)
trt_collectives.disconnect()
dist.destroy_process_group()
