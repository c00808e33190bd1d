"""Checks and times the core and the kernels on this machine's GPUs, or else checks them on the fakes."""

import argparse
import functools
import importlib.util
import shutil
import signal
import sys
import traceback

from tests.gpu.check import ROOT, report
from tests.gpu.check.build import build
from tests.gpu.check.cpp_tests import CppTests
from tests.gpu.check.findings import Outcome
from tests.gpu.check.machine import Machine, find_machine
from tests.gpu.check.runner import Runner
from tests.gpu.check.timing_jobs import TimingJobs

# Eight minutes, less what stopping a job and writing the reports can take.
BUDGET_SECONDS = 465
INTERRUPTED_STATUS = 130


def plan(machine, tests, timing):
    """The stages in order of worth, each with the seconds that those before it must leave."""
    most = machine.most_ranks
    stages = [
        (tests.kernels, 0),
        (functools.partial(timing.attention, "attention"), 40),
        (timing.in_one_process, 40),
        (functools.partial(tests.core, 2), 60),
        (tests.dead_peers, 15),
        (functools.partial(timing.between_processes, most), 70),
        (tests.sanitizers, 60),
    ]
    if most > 2:
        stages += [(functools.partial(tests.core, most), 40), (functools.partial(timing.between_processes, 2), 0)]
    if most > 3:
        stages.append((functools.partial(tests.core, 3), 0))
    return [*stages, (functools.partial(timing.attention, "flashinfer"), 0)]


def run_stages(runner, stages):
    for index, (stage, _) in enumerate(stages):
        runner.leave(sum(seconds for _, seconds in stages[index + 1 :]))
        try:
            stage()
        except Exception as error:
            runner.note("gpu-check itself", Outcome.FAILED, repr(error), traceback.format_exc())


def check(runner, machine, folder):
    if not machine.gpus:
        print("There is no GPU, so this runs on the fakes and gives no figures.", flush=True)
    runner.environment |= machine.environment()
    runner.allows_fallbacks = bool(machine.gpus)
    programs = build(runner, machine, folder)
    if not (programs.tests and programs.shim) and not runner.findings.count(Outcome.FAILED):
        runner.note("build", Outcome.FAILED, "it used up the time; another run goes on where it stopped")
    run_stages(runner, plan(machine, CppTests(runner, machine, programs), TimingJobs(runner, machine, programs)))


def main(seconds=BUDGET_SECONDS, folder=ROOT / "build"):
    shutil.rmtree(folder / "gpu-check" / "jobs", ignore_errors=True)
    folder.mkdir(exist_ok=True)
    for earlier_report in folder.glob("gpu-check.*"):
        earlier_report.unlink()
    runner, machine, status = Runner(folder / "gpu-check" / "jobs", seconds), None, 0
    try:
        if not importlib.util.find_spec("torch"):
            advice = "name a Python that has, as in `make gpu-check PYTHON=/path/to/python`, or run `make build` first"
            runner.note("torch loads", Outcome.FAILED, f"{sys.executable} has no torch; {advice}")
        elif machine := find_machine(runner):
            check(runner, machine, folder / "gpu-check" / "cpp")
    except KeyboardInterrupt:
        runner.note("all later checks", Outcome.NOT_RUN, "interrupted")
        status = INTERRUPTED_STATUS
    except Exception as error:
        runner.note("gpu-check itself", Outcome.FAILED, repr(error), traceback.format_exc())

    print()
    for target in report.write(folder, machine or Machine(), runner.findings):
        print(f"{target.verdict}: {target.claim} ({target.evidence})")
    where = "On the fakes" if machine and not machine.gpus else "Checks"
    print(f"{where}: {report.summary(runner.findings)}. See {folder / 'gpu-check.md'}")
    return status or int(runner.findings.count(Outcome.FAILED) > 0 or machine is None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    parser.add_argument("--seconds", type=float, default=BUDGET_SECONDS, help="the time for everything")
    # The jobs are in process groups of their own, so only this process can end them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main(parser.parse_args().seconds))
