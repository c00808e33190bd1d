"""Starts two ranks on each of several pretended hosts. Only torch's view of the GPUs is a stand-in."""

import contextlib
import os
import types
from unittest import mock

import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig
from transformers.distributed.utils import initialize_distributed_mesh

import trt_collectives

RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])
SHARING = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
# The GPUs that this rank sees, what the user has set, the GPU that it must take, and what NCCL must then read.
LAYOUTS = {
    "a-gpu-each": (["A", "B"], {}, "AB"[RANK], {}),
    "one-gpu": (["A"], {}, "A", SHARING),
    "each-sees-only-its-own": (["AB"[RANK]], {}, "AB"[RANK], {}),
    "sharing-by-request": (["A", "B"], {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, "AB"[RANK], SHARING),
    "multicast-by-request": (["A"], {"NCCL_NVLS_ENABLE": "1"}, "A", SHARING | {"NCCL_NVLS_ENABLE": "1"}),
}


@contextlib.contextmanager
def seeing(gpus):
    """Yields the GPUs that were made current. As in CUDA, an index beyond the last is an error."""
    current = []
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: len(gpus),
            set_device=lambda device: current.append(gpus[device.index]),
            get_device_properties=lambda device: types.SimpleNamespace(uuid=gpus[device.index]),
        ),
        mock.patch.object(torch.accelerator, "set_device_index", lambda index: current.append(gpus[index])),
    ):
        yield current


def shard_with_transformers():
    with (
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cuda")),
        mock.patch.object(dist, "init_device_mesh"),
    ):
        initialize_distributed_mesh(DistributedConfig(tp_size=2))


for name in SHARING:
    os.environ.pop(name, None)
for name, (gpus, given, gpu, expected) in LAYOUTS.items():
    own_job = {"PMIX_NAMESPACE": f"{os.environ['PMIX_NAMESPACE']}-{name}"}
    with mock.patch.dict(os.environ, given | own_job), seeing(gpus) as current:
        trt_collectives.init_distributed("gloo")
        shard_with_transformers()
        assert current == [gpu, gpu], name
        assert {key: os.environ[key] for key in SHARING if key in os.environ} == expected, name
    dist.barrier()
    dist.destroy_process_group()
print(f"{len(LAYOUTS)} layouts are right")
