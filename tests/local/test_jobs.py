"""Whole jobs: faults that end processes, programs that outlive their job, and the harness itself."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch

import trt_collectives
from tests.scenarios.process_faults import TwoLines
from tests.support import fixtures
from tests.support.compiler import require_plugins
from tests.support.launch import CPP_BUILD, ROOT, TEST_ENVIRONMENT, mpirun_command, run
from trt_collectives.formats.versions import PROGRAM_FORMAT
from trt_collectives.ops.ordering import TOKEN
from trt_collectives.schedule import Schedule

FAULTS = [sys.executable, "-m", "tests.scenarios.process_faults"]


def rank_0_of_two(scenario):
    """With no launcher, which would end the survivor before it could end itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = os.environ | TEST_ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with subprocess.Popen([*FAULTS, scenario], cwd=ROOT, env=shared | {"RANK": "1"}) as peer:
        try:
            return run([*FAULTS, scenario], env=shared | {"RANK": "0"}, timeout=120)
        finally:
            peer.kill()


@pytest.mark.parametrize(("scenario", "cause"), [("killed", "NCCL reports"), ("stalled", "timed out after 3 s")])
def test_the_survivor_names_the_collective_and_ends(scenario, cause):
    result = rank_0_of_two(scenario)
    assert result.returncode == 70 and "returned" not in result.stdout, result.stdout
    assert "all_reduce on group [0, 1] cannot finish" in result.stdout and cause in result.stdout, result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "name"),
    [
        ("a_replay", "a CUDA graph"),
        ("an_engines_graph", "a TensorRT engine"),
        ("a_native_layer", "a TensorRT engine"),
        ("a_vote_beside_native_layers", "a TensorRT engine"),
        ("a_users_graph_of_native_layers", "a CUDA graph"),
    ],
)
def test_a_stall_that_the_core_did_not_launch_ends_the_process(where, name):
    require_plugins()
    result = rank_0_of_two(f"stalled_in_{where}")
    assert result.returncode == 70 and "returned" not in result.stdout, result.stdout
    assert f"a collective in {name} cannot finish: timed out after 1 s" in result.stdout, result.stdout


@pytest.mark.slow
def test_an_error_that_the_cpp_runtime_only_logs_is_raised_and_still_shown():
    result = run([sys.executable, "-m", "tests.scenarios.engine_log"])
    assert result.returncode == 0 and "finished" in result.stdout, result.stdout
    assert "ERROR: [Torch-TensorRT] - of another module" in result.stdout, result.stdout


def test_a_failure_that_nothing_checks_ends_the_process():
    require_plugins()
    result = run(mpirun_command(2, *FAULTS, "unchecked"))
    assert result.returncode == 71 and "returned" not in result.stdout, result.stdout
    assert "all_reduce #0 on group [0, 1]: the group is not connected" in result.stdout


@pytest.mark.slow
def test_a_script_destroys_its_process_group_and_exits():
    require_plugins()
    result = run(mpirun_command(2, *FAULTS, "exits_with_a_graph_alive"), timeout=120)
    assert result.returncode == 0 and result.stdout.count("finished") == 2, result.stdout


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_after_a_missed_rendezvous():
    torchrun = ["torchrun", "--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = run([*torchrun, "-m", "tests.scenarios.new_worlds", "restarted"], timeout=120)
    assert result.returncode == 0 and result.stdout.count("finished") == 2, result.stdout


@pytest.mark.slow
def test_a_process_group_that_is_made_again_with_other_ranks(tmp_path):
    require_plugins()
    result = run(mpirun_command(3, sys.executable, "-m", "tests.scenarios.new_worlds", "remade", tmp_path))
    assert result.returncode == 0 and result.stdout.count("finished") == 3, result.stdout


@pytest.mark.slow
def test_a_profiler_sees_a_range_for_each_collective_with_its_line():
    require_plugins()
    profiler = {"NVTX_INJECTION64_PATH": str(CPP_BUILD / "libprinting_profiler.so")}
    result = run(mpirun_command(2, *FAULTS, "profiled"), env=profiler)
    assert result.returncode == 0, result.stdout
    # On each rank, in an engine and in a lowered module.
    first_line = TwoLines.forward.__code__.co_firstlineno + 1
    for line, kind in enumerate(("all_reduce", "all_gather"), first_line):
        assert result.stdout.count(f"range {kind} at process_faults.py:{line} ended") == 4, result.stdout


@pytest.mark.slow
def test_saved_programs_run_in_a_larger_job(tmp_path):
    for ranks, step in ((2, "save"), (4, "load")):
        command = mpirun_command(ranks, sys.executable, "-m", "tests.scenarios.saved_programs", step, tmp_path)
        result = run(command, env={"CUDA_VISIBLE_DEVICES": ""})
        assert result.returncode == 0, result.stdout


def test_a_newer_format_is_refused(world):
    newer = PROGRAM_FORMAT + 1
    module = torch.export.load(fixtures.FOLDER / "program_v1_rank0.pt2").module()
    module.graph.find_nodes(op="call_function", target=TOKEN)[0].update_arg(1, newer)
    module.recompile()
    for use in (trt_collectives.connect, trt_collectives.lower, lambda module: module(torch.ones(64))):
        with pytest.raises(
            trt_collectives.CollectiveError,
            match=f"has format {newer}, but this trt_collectives reads up to {PROGRAM_FORMAT}",
        ):
            use(module)
    with pytest.raises(trt_collectives.CollectiveError, match=f"has format {newer}"):
        Schedule.from_plain({"format": newer})


def test_a_manifest_of_format_1_opens():
    schedule = Schedule.from_manifest((fixtures.FOLDER / "manifest_v1.txt").read_text())
    assert schedule.summary() == "5 collective(s) on 2 group(s): 5 in plugins, 1 symmetric, 2 overlapped"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["time.sleep(60)", "os._exit(9)"])
def test_a_hung_or_dead_rank_fails_the_suite_and_names_the_test(tmp_path, fault):
    (tmp_path / "test_it.py").write_text(
        f"import os, time\ndef test_fault():\n    if os.environ['RANK'] == '1': {fault}\n"
    )
    command = [sys.executable, "-m", "tests.support.launch", "--ranks", "2", "-p", "tests.conftest", tmp_path]
    result = run(command, env={"TRT_COLLECTIVES_TEST_SECONDS": "2"}, timeout=50)
    assert result.returncode != 0 and re.search(r"rank 1 of 2 stopped in \S*test_it.py::test_fault", result.stdout), (
        result.stdout
    )
