"""A block sharded by hand, with in-place and asynchronous collectives.

mpirun -n 2 python examples/megatron_block.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from compile_and_compare import compile_and_compare

import trt_collectives


class MegatronMLP(torch.nn.Module):
    def __init__(self, up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.up = torch.nn.Parameter(up.chunk(ranks, 0)[rank].clone())
        self.down = torch.nn.Parameter(down.chunk(ranks, 1)[rank].clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.linear(F.gelu(F.linear(x, self.up)), self.down)
        work = dist.all_reduce(y, async_op=True)
        residual = x * 2
        work.wait()
        return y + residual


device = trt_collectives.init_distributed()
torch.manual_seed(0)
x, up, down = (torch.randn(shape).to(device) / 8 for shape in ((2, 16, 64), (192, 64), (64, 192)))
compile_and_compare(MegatronMLP(up, down), x, expected=F.linear(F.gelu(F.linear(x, up)), down) + x * 2)
# Engines must let go of torch's communicator before it is destroyed.
trt_collectives.disconnect()
dist.destroy_process_group()
