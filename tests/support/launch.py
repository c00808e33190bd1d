"""Starts ranks under mpirun. As a program, it runs test folders on 2, 3 and 4 ranks."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
CPP_BUILD = ROOT / "build" / "tests"
PROGRESS_VARIABLE = "TRT_COLLECTIVES_TEST_PROGRESS"
TOOLS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ENVIRONMENT = {
    "PATH": TOOLS,
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PMIX_MCA_ptl_base_if_include": "lo",
    "OMP_NUM_THREADS": "1",
    "TRT_COLLECTIVES_DOWNLOAD_HEADERS": "0",
}
# The benchmarks do without this, so that they time Python as users have it.
TEST_ENVIRONMENT = ENVIRONMENT | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support' / 'startup'}"}


def mpirun_command(ranks, *command):
    options = ["--host", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    return [shutil.which("mpirun", path=TOOLS), *options, "-n", str(ranks), *map(str, command)]


def run(command, *, timeout=300, env=None, stdin=None):
    """Runs a command to its end, or stops it, and returns it with all of its output in ``stdout``."""
    environment = os.environ | TEST_ENVIRONMENT | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, stdin=stdin, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Unlike a kill, this lets a launcher end its ranks.
            process.terminate()
            raise AssertionError(f"no end after {timeout} s:\n{process.communicate()[0][-4000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_suite(ranks, pytest_arguments):
    with tempfile.TemporaryDirectory() as folder:
        # What the C++ writes just before it ends a rank must not be captured.
        command = mpirun_command(ranks, sys.executable, "-m", "pytest", "--capture=sys", *pytest_arguments)
        environment = os.environ | TEST_ENVIRONMENT | {PROGRESS_VARIABLE: folder}
        status = subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode
        for file in sorted(Path(folder).glob("[0-9]*")):
            print(f"rank {file.name} of {ranks} stopped in {file.read_text()}", flush=True)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--ranks", default="2,3,4", help="numbers of ranks, with commas")
    arguments, pytest_arguments = parser.parse_known_args()
    statuses = []
    for ranks in map(int, arguments.ranks.split(",")):
        print(f"==== {ranks} ranks", flush=True)
        statuses.append(run_suite(ranks, pytest_arguments))
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
