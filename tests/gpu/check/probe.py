"""Prints what torch sees. It is a process of its own, since a broken driver can hang or crash it."""

import ctypes
import json
from pathlib import Path

import torch


def loaded_libraries():
    paths = {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    stems = ("libnccl", "libcudart")
    return {stem: str(path) for stem in stems for path in sorted(paths) if path.name.startswith(f"{stem}.so")}


def nccl_version(path):
    version = ctypes.c_int()
    ctypes.CDLL(path).ncclGetVersion(ctypes.byref(version))
    return [version.value // 10000, version.value // 100 % 100, version.value % 100]


def describe(index):
    gpu = torch.cuda.get_device_properties(index)
    return {
        "name": gpu.name,
        "architecture": 10 * gpu.major + gpu.minor,
        "multiprocessors": gpu.multi_processor_count,
        "memory_bytes": gpu.total_memory,
        "l2_bytes": gpu.L2_cache_size,
    }


if __name__ == "__main__":
    gpus = [describe(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    libraries = loaded_libraries()
    nccl = nccl_version(libraries["libnccl"]) if "libnccl" in libraries else []
    print("MACHINE:", json.dumps({"gpus": gpus, "torch": torch.__version__, "nccl": nccl, "libraries": libraries}))
