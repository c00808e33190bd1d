"""The C++ tests, each in processes of its own so that one failure hides no other."""

import shutil

from tests.gpu.check.findings import Outcome
from tests.gpu.check.runner import Job, by_status

TEST_SECONDS = 40
SANITIZER_SECONDS = 60
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
SANITIZER_STATUS = 86
# Beyond this, the sums and products that most of the core's tests expect are not exact.
MOST_EXACT_RANKS = 4
WATCHDOG_STATUS = 70
LAST_WORDS = {"fatal_dead_peer_in_a_replayed_graph": "all_reduce #5 on group [0, 1] cannot finish"}


def ended_by_watchdog(message):
    def judge(ending):
        outcome, reason = by_status(ending)
        if outcome == Outcome.FALLBACK:
            return outcome, reason
        if ending.statuses[0] == WATCHDOG_STATUS and message in ending.outputs[0] and not any(ending.statuses[1:]):
            return Outcome.PASSED, ""
        return Outcome.FAILED, f"expected status {WATCHDOG_STATUS} and '{message}', but got {reason or 'status 0'}"

    return judge


def by_sanitizer(ending):
    if "Device not supported" in ending.output:
        return Outcome.SKIPPED, "compute-sanitizer says: Device not supported"
    outcome, reason = by_status(ending)
    if outcome == Outcome.PASSED and "SUMMARY" not in ending.output:
        return Outcome.FAILED, "compute-sanitizer gave no summary, so it checked nothing"
    return outcome, reason


class CppTests:
    def __init__(self, runner, machine, programs):
        self._runner, self._machine, self._programs = runner, machine, programs
        self._names = runner.ask([programs.tests], seconds=30).split() if programs.tests else []

    def kernels(self):
        for test in self._starting_with("kernel_") + self._starting_with("protocol_"):
            self._run(test, test)

    def core(self, ranks):
        for test in self._starting_with("core_" if ranks <= MOST_EXACT_RANKS else "core_fused_"):
            self._run(f"{test} on {ranks} ranks", test, ranks=ranks)

    def dead_peers(self):
        for test, message in LAST_WORDS.items():
            for name in self._starting_with(test):
                self._run(name, name, ranks=2, judge=ended_by_watchdog(message))

    def sanitizers(self):
        beside_nvcc = self._programs.nvcc and shutil.which("compute-sanitizer", path=self._programs.nvcc.parent)
        sanitizer = beside_nvcc or shutil.which("compute-sanitizer")
        if not self._machine.gpus or not sanitizer:
            reason = "it is not installed" if self._machine.gpus else "it needs a GPU"
            for tool in SANITIZERS:
                self._runner.note(f"compute-sanitizer's {tool}", Outcome.SKIPPED, reason)
            return
        # Starting the sanitizer is slow, so a kernel's tests share a process.
        prefixes = sorted({"_".join(test.split("_")[:2]) for test in self._starting_with("kernel_")})
        for tool in SANITIZERS:
            # The tests check each call of CUDA themselves, and some expect an error.
            under = [sanitizer, "--tool", tool, "--error-exitcode", SANITIZER_STATUS, "--report-api-errors", "no"]
            for prefix in prefixes:
                self._run(f"{prefix}_* under {tool}", prefix, SANITIZER_SECONDS, under=under, judge=by_sanitizer)

    def _starting_with(self, prefix):
        tests = [name for name in self._names if name.startswith(prefix)]
        if not self._programs.tests:
            self._runner.note(f"{prefix}*", Outcome.NOT_RUN, "the tests were not built")
        elif not tests:
            self._runner.note(f"{prefix}*", Outcome.FAILED, f"{self._programs.tests.name} lists no such test")
        return tests

    def _run(self, name, prefix, seconds=TEST_SECONDS, *, ranks=1, under=(), judge=by_status):
        meeting_place = self._runner.folder_of(name) / "ids"
        meeting_place.mkdir(parents=True)
        command = [*under, self._programs.tests, meeting_place, prefix]
        self._runner.run(Job(name, command, seconds, self._machine.environments(ranks), judge))
