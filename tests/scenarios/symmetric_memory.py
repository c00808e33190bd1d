"""Prints whether NCCL has symmetric memory for the ranks of this job."""

import torch.distributed as dist

import trt_collectives
from tests.support.routes import has_symmetric_memory

if __name__ == "__main__":
    trt_collectives.init_distributed()
    print(f"symmetric memory: {has_symmetric_memory()}")
    dist.destroy_process_group()
