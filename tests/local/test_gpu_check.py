"""The logic of ``make gpu-check``, on small processes and made-up figures."""

import json
import math
import re
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from tests.gpu.check import __main__ as command
from tests.gpu.check import attention_worker, lineup, report, targets
from tests.gpu.check.cpp_tests import by_sanitizer, ended_by_watchdog
from tests.gpu.check.findings import Figure, Findings, Outcome, Result, Setting
from tests.gpu.check.machine import Machine
from tests.gpu.check.measure import Contender
from tests.gpu.check.runner import Ending, Job, Runner
from tests.gpu.check.timing_jobs import read_figures
from tests.gpu.check.worker import Worker
from tests.support.launch import run

pytestmark = pytest.mark.slow

GPU = {"name": "Made-up GPU", "architecture": 90, "multiprocessors": 9, "memory_bytes": 8 << 30, "l2_bytes": 50 << 20}


def machine_with(gpus, nccl=(2, 28, 9)):
    return Machine([GPU] * gpus, "2.11.0", list(nccl))


def shell(runner, script, seconds=10, ranks=1, **options):
    job = Job(script, ["sh", "-c", script], seconds, machine_with(0).environments(ranks), **options)
    return runner.run(job)[0]


def timed(setting, ranks, times):
    return [Figure(setting, ranks, name, *size, time) for name, time in times.items() for size in lineup.sizes(setting)]


def written(folder, machine, findings):
    report.write(folder, machine, findings)
    return (folder / "gpu-check.md").read_text(), json.loads((folder / "gpu-check.json").read_text())


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path, 60)


def test_a_failure_a_crash_and_a_hang_do_not_stop_the_rest(runner):
    assert shell(runner, "echo FAILED here; echo later; exit 3").reason == "status 3: FAILED here"
    assert shell(runner, "kill -KILL $$").reason == "signal 9"
    assert shell(runner, "sleep 60", seconds=0.1).reason == "did not end within its limit"
    runner.run(Job("absent", ["./no-such-program"], 1))
    shell(runner, "true")
    assert [result.outcome for result in runner.findings.results] == [Outcome.FAILED] * 4 + [Outcome.PASSED]


def test_a_failed_rank_ends_its_peers_and_their_children(runner, tmp_path):
    script = f"cd {tmp_path}; [ $RANK = 1 ] && echo the cause && exit 4; sleep 60 & echo $! > child; wait"
    assert shell(runner, script, seconds=30, ranks=2).reason == "status 4: the cause"
    child = Path("/proc", (tmp_path / "child").read_text().strip(), "cmdline")
    time.sleep(0.1)
    assert not child.exists() or not child.read_text()


def test_a_fallback_is_no_pass_and_on_the_fakes_a_failure(runner):
    script = "[ $RANK = 0 ] || echo FALLBACK: no windows"
    assert shell(runner, script, ranks=2) == Result(script, Outcome.FALLBACK, "no windows")
    assert shell(runner, "echo FALLBACK: no windows; exit 1").outcome == Outcome.FAILED
    runner.allows_fallbacks = False
    assert shell(runner, script, ranks=2).outcome == Outcome.FAILED


def test_a_broken_peer_is_a_skip(runner):
    result = shell(runner, "echo no NVLink; exit 1", is_peer=True)
    assert (result.outcome, result.reason) == (Outcome.SKIPPED, "unusable here: status 1: no NVLink")


def test_hangs_use_up_only_their_own_stage(tmp_path):
    runner, began = Runner(tmp_path, 3), time.monotonic()
    hangs = (lambda: [shell(runner, "sleep 60") for _ in range(3)], 0)
    command.run_stages(runner, [hangs, (lambda: 1 / 0, 0), (lambda: shell(runner, "true"), 1.8)])
    outcomes = [result.outcome for result in runner.findings.results]
    assert outcomes == [Outcome.NOT_RUN] * 3 + [Outcome.FAILED, Outcome.PASSED] and time.monotonic() - began < 5


@pytest.mark.parametrize(
    ("judge", "statuses", "output", "outcome"),
    [
        (ended_by_watchdog("#5"), [70, None], "#5 cannot finish", Outcome.PASSED),
        (ended_by_watchdog("#5"), [70, 0], "#6 cannot finish", Outcome.FAILED),
        (ended_by_watchdog("#5"), [1, 0], "#5 cannot finish", Outcome.FAILED),
        (ended_by_watchdog("#5"), [0, 0], "", Outcome.FAILED),
        (ended_by_watchdog("#5"), [0, 0], "FALLBACK: no peer memory", Outcome.FALLBACK),
        (by_sanitizer, [0], "ERROR SUMMARY: 0 errors", Outcome.PASSED),
        (by_sanitizer, [86], "ERROR SUMMARY: 2 errors", Outcome.FAILED),
        (by_sanitizer, [0], "", Outcome.FAILED),
        (by_sanitizer, [1], "Error: Device not supported.", Outcome.SKIPPED),
    ],
)
def test_special_endings(judge, statuses, output, outcome):
    assert judge(Ending(statuses, [output] * len(statuses)))[0] == outcome


@pytest.mark.parametrize(
    ("outcome", "status"), [(Outcome.FAILED, 1), (Outcome.FALLBACK, 0), (Outcome.SKIPPED, 0), (KeyboardInterrupt, 130)]
)
def test_the_status_and_the_reports_after_each_ending(outcome, status, tmp_path, monkeypatch):
    def check(runner, *_):
        runner.findings.figures += timed(Setting.EPILOGUE, 1, {lineup.EPILOGUE: 9, lineup.MEMCPY: 1})
        if outcome is KeyboardInterrupt:
            raise outcome
        runner.note("a check", outcome)

    monkeypatch.setattr(command, "find_machine", lambda _: machine_with(1))
    monkeypatch.setattr(command, "check", check)
    assert command.main(folder=tmp_path) == status
    data = json.loads((tmp_path / "gpu-check.json").read_text())
    assert data["counts"]["passed"] == 0 and len(data["checks"]) == 1 and data["targets"][1]["verdict"] == "missed"


def test_only_ranks_that_share_a_gpu_are_disguised():
    assert len({each["NCCL_HOSTID"] for each in machine_with(1).environments(2)}) == 2
    assert machine_with(1, (2, 30, 7)).environments(2)[1]["NCCL_MULTI_RANK_GPU_ENABLE"] == "1"
    assert machine_with(2).environments(2)[1] == {"RANK": "1", "WORLD_SIZE": "2"}


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """With no C++ code, and a clock on which each call takes 7 microseconds."""
    monkeypatch.setenv("RANK", "0")
    worker = Worker(Setting.EPILOGUE, 1, False, mock.Mock(), tmp_path)
    worker.device.microseconds = lambda *_: 21.0
    return worker


def right(problem):
    for result, value in zip(problem.results, problem.add_and_norm(problem.input), strict=True):
        result.copy_(value)
    return problem.output, problem.kept


@pytest.mark.parametrize("fault", ["one value", "no residual", "nothing in a replay"])
def test_wrong_values_are_not_timed(fault, worker, tmp_path):
    calls = []

    def call(problem):
        if fault == "no residual":
            problem.residual.zero_()
        if not (fault == "nothing in a replay" and calls):
            calls.append(right(problem))
        if fault == "one value":
            problem.output[2, 5] += 0.25
        return problem.output, problem.kept

    assert not worker.run(Contender("faulty", call), 3, 64) and not (tmp_path / "figures.jsonl").exists()


def test_the_time_of_nccl_is_never_given_as_the_kernels(worker, tmp_path, capsys):
    for tokens, route in [(1, "one-shot"), (2, "NCCL")]:
        worker.shim.launches.side_effect = [{route: 0}, {route: 4}]
        assert worker.run(Contender(lineup.FUSED, right), tokens, 64)
    figure = json.loads((tmp_path / "figures.jsonl").read_text())
    assert (figure["route"], figure["microseconds"]) == ("one-shot", 7)
    assert capsys.readouterr().out.count("FALLBACK: ") == 1


@pytest.mark.parametrize("fault", [None, "one value", "a position too few", "nothing in a replay"])
def test_attention_is_timed_only_if_it_is_right(fault, tmp_path):
    job = attention_worker.AttentionJob(Setting.QWEN_ATTENTION, False, mock.Mock(), tmp_path)
    job.device.microseconds = lambda *_: 14.0
    calls = []

    def contender(job, layer):
        if fault == "a position too few":
            layer.caches = [cache[:, :, 1:] for cache in layer.caches]

        def call():
            calls.append(output := attention_worker.torch_folded(job, layer)())
            output[1, 2, 3, 4] += 0.1 * (fault == "one value")
            return output.fill_(math.nan) if fault == "nothing in a replay" and len(calls) > 1 else output

        return call

    assert job.run({"some": contender}, 2, 32) == (fault is None)
    figures = read_figures(tmp_path / "figures.jsonl", Setting.QWEN_ATTENTION, 1)
    assert figures == ([] if fault else [Figure(Setting.QWEN_ATTENTION, 1, "some", 2, 32, 7)])


def verdicts(judged):
    return [str(target.verdict) for target in judged]


def test_all_reduce_targets():
    times = {lineup.FUSED: 5, lineup.NCCL: 10, lineup.TORCH_ONE_SHOT: 5.1, lineup.VLLM: 5}
    figures = timed(Setting.GPUS, 2, times)
    judged = targets.all_reduce_targets(machine_with(2), figures)
    assert verdicts(judged) == ["met", "not settled", "met", "not settled", "missed", "not settled"]
    assert verdicts(targets.all_reduce_targets(machine_with(2), figures[1:]))[0] == "not settled"
    slow = Figure(Setting.GPUS, 2, lineup.FUSED, 1, 4096, 5.1)
    missed = targets.all_reduce_targets(machine_with(2), [slow, *figures[1:]])[0]
    assert missed.verdict == "missed" and "the least at 1 x 4096" in missed.evidence
    [on_one] = targets.all_reduce_targets(machine_with(1), timed(Setting.PROCESSES, 2, times))
    assert on_one.verdict == "not settled" and "one GPU cannot settle" in on_one.evidence


@pytest.mark.parametrize(
    ("copy", "separate", "l2_bytes", "expected"),
    [
        (86, 101, 50 << 20, ["met", "met"]),
        (84, 99, 50 << 20, ["missed", "missed"]),
        (86, 101, 1 << 30, ["not settled", "met"]),
    ],
)
def test_epilogue_targets_take_the_faster_copy(copy, separate, l2_bytes, expected):
    times = {lineup.EPILOGUE: 100, lineup.MEMCPY: 200, lineup.COPY_KERNEL: copy, lineup.ADD_AND_NORM: separate}
    machine = Machine([GPU | {"l2_bytes": l2_bytes}])
    assert verdicts(targets.epilogue_targets(machine, timed(Setting.EPILOGUE, 1, times))) == expected


@pytest.mark.parametrize(("copy", "folded", "verdict"), [(81, 101, "met"), (79, 99, "missed")])
def test_attention_targets_take_the_faster_copy_and_the_faster_form_of_torchs(copy, folded, verdict, tmp_path):
    times = {lineup.ATTENTION: 100, lineup.MEMCPY: 200, lineup.COPY_KERNEL: copy}
    times |= {lineup.TORCH_ATTENTION: 300, lineup.TORCH_FOLDED_ATTENTION: folded}
    figures = timed(Setting.QWEN_ATTENTION, 1, times)
    assert verdicts(targets.attention_targets(machine_with(1), figures)) == [verdict] * 2 + ["not settled"] * 2
    text, _ = written(tmp_path, machine_with(1), Findings(figures=figures))
    assert "| Positions | Batch | our attention |" in text and "| 8192 | 16 | 100.00 (2684 GB/s) |" in text


def test_the_report_of_one_gpu(tmp_path):
    results = [
        Result("a", Outcome.PASSED),
        Result("b", Outcome.FALLBACK, "x | y"),
        Result("c", Outcome.FAILED, "", "!"),
    ]
    figures = timed(Setting.EPILOGUE, 1, {lineup.EPILOGUE: 100}) + timed(Setting.STREAMS, 2, {"one-shot": 4})
    text, data = written(tmp_path, machine_with(1), Findings(results, figures))
    assert "1 x Made-up GPU (SM 90" in text and "| NCCL | 2.28.9 |" in text and data["machine"]["gpus"] == [GPU]
    assert "1 passed, 1 failed, 1 fallback, 0 skipped, 0 not run" in text and r"| `b` | fallback | x \| y |" in text
    assert "| 4096 | 8192 | 100.00 (2684 GB/s) |" in text and "last output of `c`" in text
    assert re.search(r"as streams on one GPU\n\n.*launch cost only", text) and "fakes" not in text
    assert {each["contender"] for each in data["figures"] if each["launch_cost_only"]} == {"one-shot"}


def test_there_are_no_figures_without_a_gpu(tmp_path):
    findings = Findings(figures=timed(Setting.EPILOGUE, 1, {lineup.EPILOGUE: 123.25, lineup.MEMCPY: 123.25}))
    text, data = written(tmp_path, machine_with(0), findings)
    assert "No GPU was used" in text and data["device"] == "fake" and "123.25" not in text + json.dumps(data)
    assert {target["verdict"] for target in data["targets"]} == {"not settled"}


def test_it_imports_nothing_but_torch():
    forbid = "import sys; sys.modules.update(dict.fromkeys(['trt_collectives', 'pytest', 'tests.support']))"
    result = run(
        [sys.executable, "-c", f"{forbid}; from tests.gpu.check import __main__, attention_worker, probe, worker"]
    )
    assert result.returncode == 0, result.stdout
