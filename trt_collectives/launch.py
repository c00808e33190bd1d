"""Starts a rank under ``mpirun`` or ``torchrun``."""

from __future__ import annotations

import os
import tempfile
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import torch
import torch.distributed as dist

from trt_collectives.options import as_timeout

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

    The backend is NCCL with GPUs, else gloo. Ranks share GPUs if a host has more ranks than GPUs.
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
        if local_size > torch.cuda.device_count():
            environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    if not dist.is_initialized():
        dist.init_process_group(
            backend or ("nccl" if device.type == "cuda" else "gloo"),
            init_method=_meeting_point(is_one_host=local_size == world_size),
            rank=rank,
            world_size=world_size,
            timeout=None if timeout is None else as_timeout(timeout),
        )
    return device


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
