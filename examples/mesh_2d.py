"""Data parallelism on one axis of a mesh and tensor parallelism on the other.

torchrun --nproc-per-node 4 examples/mesh_2d.py

The plugin emitter puts both axes into one engine. The native one, all that TensorRT-RTX has, leaves
subgroups to PyTorch.
"""

import torch
import torch.distributed as dist
from compile_and_compare import compile_and_compare
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trt_collectives


class TwoAxes(torch.nn.Module):
    def __init__(self, mlp: torch.nn.Sequential, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mlp = parallelize_module(mlp, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        self.replicas = mesh["data"]

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(self.mlp(rows), self.replicas, [Shard(0)]).full_tensor()


device = trt_collectives.init_distributed()
mesh = init_device_mesh(device.type, (2, dist.get_world_size() // 2), mesh_dim_names=("data", "tensor"))
torch.manual_seed(0)
mlp = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).to(device)
batch = torch.randn(8, 64).to(device)
expected = mlp(batch).detach()
compile_and_compare(TwoAxes(mlp, mesh), batch.chunk(2)[mesh["data"].get_local_rank()], expected=expected)
trt_collectives.disconnect()
dist.destroy_process_group()
