"""Starts a worker for each team of contenders, and collects its figures."""

import importlib.util
import json
import sys

from tests.gpu.check import lineup
from tests.gpu.check.findings import Figure, Outcome, Setting
from tests.gpu.check.runner import Job, by_status

SECONDS = 60
# vLLM is slow to import, and FlashInfer compiles its kernels at their first use.
PACKAGE_SECONDS = 100
PACKAGES = ("vllm", "flashinfer")
PEERS = ("nccl_no_window", "torch_symmetric", *PACKAGES)
FIRST_NCCL_WITH_NO_WINDOW = [2, 29, 2]
ENVIRONMENTS = {
    # Streams that share a hardware queue wait for each other, and ranks that are streams would then deadlock.
    "streams": {"CUDA_DEVICE_MAX_CONNECTIONS": "32"},
    "nccl": {"NCCL_SYM_NOWIN_ENABLE": "0"},
    "nccl_no_window": {"NCCL_SYM_NOWIN_ENABLE": "1"},
    # Its own check of peer access needs the whole of vLLM's process groups.
    "vllm": {"VLLM_SKIP_P2P_CHECK": "1", "VLLM_NO_USAGE_STATS": "1"},
    "flashinfer": {"FLASHINFER_NO_DOWNLOAD": "1"},
}


def unsupported_reason(team, machine, ranks):
    """Why a peer cannot run here, if that is known without trying."""
    if team in PACKAGES and not importlib.util.find_spec(team):
        return "it is not installed"
    if not machine.gpus:
        return "it needs a GPU"
    if team == "nccl_no_window" and machine.nccl < FIRST_NCCL_WITH_NO_WINDOW:
        return f"it needs NCCL {'.'.join(map(str, FIRST_NCCL_WITH_NO_WINDOW))}"
    if team != "torch_symmetric" and ranks > 1 and len(machine.gpus) == 1:
        return "it needs a GPU for each rank"
    return None


def with_its_figures(ending):
    outcome, reason = by_status(ending)
    return outcome, reason or "; ".join(" ".join(line.split()) for line in ending.output.splitlines())


class TimingJobs:
    def __init__(self, runner, machine, programs):
        self._runner, self._machine, self._programs = runner, machine, programs
        self._verb = "time" if machine.gpus else "try"

    def in_one_process(self):
        self._run(f"{self._verb} the epilogue", "epilogue", Setting.EPILOGUE, 1)
        for ranks in (2, 4) if self._machine.gpus else (3,):
            self._run(f"{self._verb} the kernel on {ranks} streams", "streams", Setting.STREAMS, ranks)
        if self._programs.benchmark:
            self._runner.run(Job("time the sum of pieces", [self._programs.benchmark], SECONDS, judge=with_its_figures))

    def between_processes(self, ranks):
        setting = Setting.GPUS if len(self._machine.gpus) > 1 else Setting.PROCESSES
        for team in ("fused", "nccl", *PEERS):
            self._run(f"{self._verb} {team} on {ranks} ranks", team, setting, ranks)

    def attention(self, team):
        for setting in lineup.ATTENTION_HEADS:
            name = f"{self._verb} the {setting}{f' with {team}' * (team in PEERS)}"
            self._run(name, team, setting, 1, "attention_worker")

    def _run(self, name, team, setting, ranks, worker="worker"):
        if team in PEERS and (reason := unsupported_reason(team, self._machine, ranks)):
            self._runner.note(name, Outcome.SKIPPED, reason)
            return
        if not self._programs.shim:
            self._runner.note(name, Outcome.NOT_RUN, "the shim was not built")
            return
        folder = self._runner.folder_of(name)
        device = "gpu" if self._machine.gpus else "fake"
        arguments = [team, setting, ranks, device, self._programs.shim, folder]
        common = ENVIRONMENTS.get(team, {})
        if team == "torch_symmetric" and setting == Setting.PROCESSES:
            common = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
        environments = self._machine.environments(1 if setting == Setting.STREAMS else ranks, common)
        command = [sys.executable, "-m", f"tests.gpu.check.{worker}", *arguments]
        seconds = PACKAGE_SECONDS if team in PACKAGES else SECONDS
        try:
            self._runner.run(Job(name, command, seconds, environments, is_peer=team in PEERS))
        finally:
            self._runner.findings.figures += read_figures(folder / "figures.jsonl", setting, ranks)


def read_figures(path, setting, ranks):
    """Each was checked on all ranks, so it holds even if its job failed later. A line may have been cut short."""
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Figure(setting, ranks, **json.loads(line)) for line in whole_lines]
