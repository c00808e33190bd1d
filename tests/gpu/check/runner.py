"""Runs jobs one after the other, each within its own limit and all within one budget."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tests.gpu.check import ROOT
from tests.gpu.check.findings import Findings, Outcome, Result

# How long a process gets to end by itself, after a peer has failed or after it was asked to.
GRACE_SECONDS = 2
SHORTEST_TRY_SECONDS = 1
KEPT_LINES = 50


@dataclass(frozen=True)
class Ending:
    # For each rank; None if it had to be stopped.
    statuses: list[int | None]
    outputs: list[str]
    timed_out: bool = False

    @property
    def output(self):
        return "\n".join(self.outputs)

    @property
    def culprit(self):
        """The rank whose output best explains a failure."""
        ranks = range(len(self.statuses))
        return max(ranks, key=lambda rank: ("FAILED" in self.outputs[rank], bool(self.statuses[rank])))


def by_status(ending):
    if any(status != 0 for status in ending.statuses):
        status, output = ending.statuses[ending.culprit], ending.outputs[ending.culprit]
        how = "stopped" if status is None else f"signal {-status}" if status < 0 else f"status {status}"
        telling = re.search(r"^FAILED.*", output, re.MULTILINE)
        return Outcome.FAILED, f"{how}: {telling[0] if telling else last_lines(output, 1)}".removesuffix(": ")
    if fallback := re.search(r"FALLBACK: (.*)", ending.output):
        return Outcome.FALLBACK, fallback[1]
    return Outcome.PASSED, ""


def last_lines(text, count):
    return "\n".join(line[:300] for line in text.strip().splitlines()[-count:])


@dataclass(frozen=True)
class Job:
    name: str
    command: list
    seconds: float
    # One process is started for each.
    environments: list[dict] = field(default_factory=lambda: [{}])
    judge: Callable[[Ending], tuple[Outcome, str]] = by_status
    # Another project's code. That it does not work here is no failure of ours.
    is_peer: bool = False


class Runner:
    def __init__(self, folder, seconds):
        self.folder = folder
        self.findings = Findings()
        self.environment = dict(os.environ)
        self.allows_fallbacks = True
        self._end = self._stage_end = time.monotonic() + seconds

    def leave(self, seconds):
        """Keeps time back from the next jobs, so that a run of hangs cannot starve the later ones."""
        self._stage_end = self._end - min(seconds, 0.75 * max(self._end - time.monotonic(), 0))

    def folder_of(self, name):
        return self.folder / re.sub(r"\W+", "-", name).strip("-")

    def note(self, name, outcome, reason="", output=""):
        result = Result(name, outcome, reason, output)
        if outcome == Outcome.FALLBACK and not self.allows_fallbacks:
            result = replace(result, outcome=Outcome.FAILED, reason=f"a fallback, where none is needed: {reason}")
        self.findings.results.append(result)
        print(f"{result.outcome:9}{name}{': ' if result.reason else ''}{result.reason}", flush=True)
        return result

    def run(self, job):
        """Runs a job and notes its result. Returns that, and all of the job's output."""
        seconds = min(job.seconds, self._stage_end - time.monotonic())
        if seconds < min(job.seconds, SHORTEST_TRY_SECONDS):
            return self.note(job.name, Outcome.NOT_RUN, "no time was left"), ""
        try:
            ending = self._execute(job, seconds)
        except OSError as error:
            return self.note(job.name, Outcome.FAILED, f"cannot start: {error}"), ""

        if not ending.timed_out:
            outcome, reason = job.judge(ending)
        elif seconds < job.seconds:
            outcome, reason = Outcome.NOT_RUN, "stopped when the time ran out"
        else:
            outcome, reason = Outcome.FAILED, "did not end within its limit"
        tail = last_lines(ending.outputs[ending.culprit], KEPT_LINES) if outcome == Outcome.FAILED else ""
        if job.is_peer and outcome == Outcome.FAILED:
            outcome, reason = Outcome.SKIPPED, f"unusable here: {reason}"
        return self.note(job.name, outcome, reason, tail), ending.output

    def ask(self, command, seconds=10):
        """The output of a command that is no check of its own; empty if it fails."""
        seconds = max(min(seconds, self._end - time.monotonic()), SHORTEST_TRY_SECONDS)
        with contextlib.suppress(OSError):
            ending = self._execute(Job("question", command, seconds), seconds)
            if ending.statuses == [0]:
                return ending.output.strip()
        return ""

    def _execute(self, job, seconds):
        folder = self.folder_of(job.name)
        folder.mkdir(parents=True, exist_ok=True)
        logs = [folder / f"rank{rank}.log" for rank in range(len(job.environments))]
        processes = []
        try:
            for log, environment in zip(logs, job.environments, strict=True):
                with log.open("wb") as file:
                    processes.append(start(job.command, self.environment | environment, file))
            timed_out = wait(processes, seconds)
            statuses = [process.returncode for process in processes]
        finally:
            stop(processes)
        return Ending(statuses, [log.read_text(errors="replace") for log in logs], timed_out)


def start(command, environment, log):
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, start_new_session=True, **streams)


def wait(processes, seconds):
    """Returns whether the time ran out with no process having failed."""
    deadline, has_failed = time.monotonic() + seconds, False
    while None in (statuses := [process.poll() for process in processes]):
        if any(statuses) and not has_failed:
            deadline, has_failed = min(deadline, time.monotonic() + GRACE_SECONDS), True
        if time.monotonic() > deadline:
            return not has_failed
        time.sleep(0.01)
    return False


def stop(processes):
    """Ends each process with its children. Asking first lets a build tool end those that are in groups of their own."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
