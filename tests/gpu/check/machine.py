"""The hardware and the libraries, and the environment that jobs need on them."""

import json
import os
import platform
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu.check.findings import Outcome
from tests.gpu.check.runner import Job

MOST_FUSED_RANKS = 8
FIRST_NCCL_TO_SHARE_A_GPU = [2, 30, 3]
ON_THIS_HOST = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


@dataclass
class Machine:
    gpus: list[dict] = field(default_factory=list)
    torch: str = ""
    nccl: list[int] = field(default_factory=list)
    # The files of NCCL and of the CUDA runtime that torch loads.
    libraries: dict[str, str] = field(default_factory=dict)
    driver: str = ""
    topology: str = ""
    nvcc: str = ""
    host: str = f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores"
    python: str = platform.python_version()

    @property
    def most_ranks(self):
        return max(2, min(len(self.gpus), MOST_FUSED_RANKS))

    @property
    def library_folders(self):
        return [str(Path(path).parent) for path in self.libraries.values()]

    def environment(self):
        """What every job gets."""
        environment = ON_THIS_HOST | {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}
        if folders := self.library_folders:
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*folders, os.getenv("LD_LIBRARY_PATH")]))
        if any(gpu["architecture"] < 90 for gpu in self.gpus):
            environment["TRT_COLLECTIVES_TEST_NO_FP8"] = "1"
        return environment

    def environments(self, ranks, common=None):
        """What each process of a job gets."""
        return [
            {"RANK": str(rank), "WORLD_SIZE": str(ranks)} | self._sharing(rank, ranks) | (common or {})
            for rank in range(ranks)
        ]

    def _sharing(self, rank, ranks):
        if not 0 < len(self.gpus) < ranks:
            return {}
        no_multicast = {"NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}
        if self.nccl >= FIRST_NCCL_TO_SHARE_A_GPU:
            return no_multicast | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        # An older NCCL refuses two ranks on a GPU, unless it takes them for two hosts.
        return no_multicast | {"NCCL_HOSTID": f"gpu-check-{rank}"}


def find_machine(runner):
    """None if torch does not work."""
    result, output = runner.run(Job("torch loads", [sys.executable, "-m", "tests.gpu.check.probe"], 90))
    if result.outcome != Outcome.PASSED:
        return None
    machine = Machine(**json.loads(re.search(r"MACHINE: (.*)", output)[1]))
    machine.driver = runner.ask(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]).split("\n")[0]
    if machine.driver and not machine.gpus:
        runner.note("the GPU", Outcome.SKIPPED, f"nvidia-smi lists one, but torch {machine.torch} cannot use it")
    if len(machine.gpus) > 1:
        matrix = runner.ask(["nvidia-smi", "topo", "-m"]).split("\n\n")[0]
        machine.topology = re.sub(r"\x1b\[\d*m", "", matrix)
    return machine
