"""Starts a rank under ``mpirun`` or ``torchrun``."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import torch
import torch.distributed as dist

from trt_collectives.integrations.torch.distributed import default_store
from trt_collectives.options import as_timeout

# NCCL's multicast cannot serve two ranks on a GPU, and NCCL overlooks the sharing unless those ranks are neighbours.
SHARED_GPU_SETTINGS = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def is_launched() -> bool:
    return "RANK" in os.environ or _OPEN_MPI_NAMES["RANK"] in os.environ


def init_distributed(backend: str | None = None, *, timeout: timedelta | float | None = None) -> torch.device:
    """Reads the launcher's environment, sets this rank's device, starts the process group, and returns the device.

    Ranks share GPUs if a host has more ranks than GPUs. With GPUs, ``LOCAL_RANK`` becomes the device's index, which is
    what other libraries take it for.

    Args:
        backend: Of the process group. By default NCCL with GPUs, else gloo.
        timeout: Of the process group, as a ``timedelta`` or in seconds. By default torch's.
    """
    if not is_launched():
        raise RuntimeError(
            "no launcher started this process; run it under `mpirun -n 2` or `torchrun --nproc-per-node 2`"
        )
    environ = os.environ
    if "RANK" not in environ:
        # Other libraries read torchrun's names.
        environ.update({name: environ[source] for name, source in _OPEN_MPI_NAMES.items()})
    rank, world_size = int(environ["RANK"]), int(environ["WORLD_SIZE"])
    local_size = int(environ.get("LOCAL_WORLD_SIZE", 1))

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        environ["LOCAL_RANK"] = str(device.index)
    if was_started := dist.is_initialized():
        # Peers may not make this call, so they cannot be asked.
        is_shared = device.type == "cuda" and local_size > torch.cuda.device_count()
    else:
        dist.init_process_group(
            backend or ("nccl" if device.type == "cuda" else "gloo"),
            init_method=_meeting_point(is_one_host=local_size == world_size),
            rank=rank,
            world_size=world_size,
            timeout=None if timeout is None else as_timeout(timeout),
        )
        is_shared = device.type == "cuda" and _any_gpu_is_shared(device)
    # In time, since NCCL reads these when it creates its first communicator.
    if is_shared or environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        for name, value in SHARED_GPU_SETTINGS.items():
            environ.setdefault(name, value)
    if not was_started and world_size > 1 and "nccl" in dist.get_backend():
        # The first use of NCCL's communicator needs all ranks. A later send or receive may have only two.
        dist.barrier(device_ids=[device.index])
    return device


def ranks_on_this_gpu() -> int:
    """This rank included. Only ``init_distributed`` learns of others, when it starts the process group."""
    store, keys = default_store(), _gpu_keys()
    if not store.check([keys[dist.get_rank()]]):
        return 1
    gpus = store.multi_get(keys)
    return gpus.count(gpus[dist.get_rank()])


def _any_gpu_is_shared(device: torch.device) -> bool:
    """A count of GPUs cannot tell: a scheduler may show each rank only its own, and hosts may differ."""
    store, keys = default_store(), _gpu_keys()
    store.set(keys[dist.get_rank()], str(torch.cuda.get_device_properties(device).uuid))
    return len(set(store.multi_get(keys))) < len(keys)


def _gpu_keys() -> list[str]:
    return [f"trt_collectives/gpu/{rank}" for rank in range(dist.get_world_size())]


def _meeting_point(*, is_one_host: bool) -> str:
    environ = os.environ
    if "MASTER_ADDR" in environ:
        environ.setdefault("MASTER_PORT", "29500")
        return "env://"
    if not is_one_host or "PMIX_NAMESPACE" not in environ:
        raise RuntimeError("set MASTER_ADDR to the host of rank 0, as in `mpirun -x MASTER_ADDR=host ...`")
    # mpirun removes this folder when the job ends, and a file needs no free port.
    folder = Path(environ.get("PMIX_SERVER_TMPDIR", tempfile.gettempdir()))
    return f"file://{folder}/trt_collectives-{quote(environ['PMIX_NAMESPACE'], safe='@')}"
