"""The kernels' self-test as a user meets it. tests/cpp/self_test_test.cpp has each fault that it must find."""

import json
import pickle
import re
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.support import epilogues, fake_gpu
from tests.support.compiler import device, needs_fake_gpu
from tests.support.epilogues import WIDTH
from tests.support.programs import Program, all_reduce, assert_same, data, grid, lower_export, rank, size
from tests.support.routes import require_symmetric_memory, taking
from trt_collectives.cli import doctor
from trt_collectives.distributed import launch
from trt_collectives.integrations.torch.distributed import default_store

FUSED = {"fused_all_reduce": True, "bucket_bytes": 0}


def summed(**options):
    model = Program(lambda x: all_reduce(x * 2) + x)
    return model, lower_export(model, data(4, WIDTH), **FUSED | options)


def assert_takes(route, model, module):
    with taking(**{route: 1}):
        assert_same(module(data(4, WIDTH)), model(data(4, WIDTH)))


def on_rank_1(fault):
    return fake_gpu.failing(fault, skip=0 if rank() == 1 else -1)


@pytest.mark.ranks(3)
def test_explain_shows_the_times_and_a_rule_that_can_be_pinned(plugin):
    require_symmetric_memory()
    compiled = plugin.check(epilogues.stack(), data(3, WIDTH), **FUSED)
    report = trt_collectives.explain(compiled)
    [measured] = json.loads(report.to_json())["self_tests"]
    assert measured["rule_source"] == "measured" and measured["seconds"] < 2 and not measured["fallback"]
    assert measured["timings"][0]["bytes"] == 8192 and all(timing["nccl"] > 0 for timing in measured["timings"])
    assert "passed its self-test" in str(report) and str(pickle.loads(pickle.dumps(report))) == str(report)
    rule = tuple(map(int, re.search(r"fused_all_reduce_rule=\((\d+), (\d+)\)", str(report)).groups()))

    trt_collectives.disconnect()
    assert not trt_collectives.explain(compiled).self_tests
    trt_collectives.enable(fused_all_reduce_rule=rule)
    trt_collectives.connect(compiled)
    [pinned] = trt_collectives.explain(compiled).self_tests
    assert (list(pinned.rule), pinned.rule_source, pinned.timings) == (measured["rule"], "given", ())


@needs_fake_gpu
@pytest.mark.ranks(2)
@pytest.mark.quick
@pytest.mark.parametrize(
    ("rule", "route"), [("measured", "nccl"), ("fixed", "one_shot"), ((0, 1 << 20), "two_shot")], ids=str
)
def test_a_loaded_module_takes_its_rule_from_the_options_or_the_slowest_rank(rule, route, tmp_path):
    model, lowered = summed()
    torch.export.save(torch.export.export(lowered, (data(4, WIDTH),)), tmp_path / "model.pt2")
    trt_collectives.enable(fused_all_reduce_rule=rule)
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    with fake_gpu.settings(trip_ns=90_000 * rank()):
        trt_collectives.connect(loaded)
    assert_takes(route, model, loaded)


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_a_second_module_is_not_tested_again():
    (model, first), (_, second) = summed(), summed(fused_all_reduce_max_bytes=4096)
    trt_collectives.connect(first)
    launches = fake_gpu.get("wrong_all_reduce")
    trt_collectives.connect(second)
    assert fake_gpu.get("wrong_all_reduce") == launches
    assert [trt_collectives.explain(each).self_tests[0].rule for each in (first, second)] == [
        (4 << 20,) * 2,
        (4096,) * 2,
    ]
    assert_takes("one_shot", model, second)


@pytest.mark.ranks(2)
def test_a_module_that_is_connected_takes_new_mailboxes_with_a_peers_new_copy():
    require_symmetric_memory()
    trt_collectives.enable(fused_all_reduce_rule="fixed")
    (model, first), (_, second) = summed(), summed()
    trt_collectives.connect(first)
    assert_takes("one_shot", model, first)
    trt_collectives.connect(mixed := (first, second)[rank()])
    assert_takes("one_shot", model, mixed)


def summed_over_a_grid():
    row, column = grid()
    model = Program(lambda x: all_reduce(all_reduce(x, group=row) + x, group=column))
    return model, lower_export(model, data(4, WIDTH), **FUSED)


@pytest.mark.ranks(4)
def test_all_ranks_raise_if_one_has_another_rule():
    """Rank 2 shares no group with it."""
    require_symmetric_memory()
    model, lowered = summed_over_a_grid()
    trt_collectives.enable(fused_all_reduce_rule="fixed" if rank() == 1 else "measured")
    with pytest.raises(trt_collectives.CollectiveError, match="differ in the option fused_all_reduce_rule"):
        trt_collectives.connect(lowered)
    trt_collectives.enable(fused_all_reduce_rule="fixed")
    trt_collectives.connect(lowered)
    with taking(one_shot=2):
        assert_same(lowered(data(4, WIDTH)), model(data(4, WIDTH)))


@needs_fake_gpu
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("fault", "why"), [("wrong_all_reduce", "rank 1: one-shot gave"), ("mute_all_reduce", "stalled")]
)
def test_a_fault_on_one_rank_sends_the_group_to_nccl_with_one_warning(fault, why, caplog):
    (model, first), (_, second) = summed(), summed()
    with on_rank_1(fault), fake_gpu.settings(timer_slowdown=int(fault == "mute_all_reduce")):
        trt_collectives.connect(first, second)
    assert caplog.text.count("falls back to plain NCCL") == 1 and why in caplog.text
    for module in (first, second):
        assert_takes("nccl", model, module)
        assert why in str(trt_collectives.explain(module))


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_mailboxes_that_one_rank_cannot_open_send_the_group_to_nccl(caplog):
    model, lowered = summed()
    # The first nine check the epilogue.
    with fake_gpu.failing("cudaLaunchKernel", skip=9 if rank() == 1 else -1):
        trt_collectives.connect(lowered)
    assert "falls back to plain NCCL: rank 1 could not prepare the fused kernel" in caplog.text
    assert_takes("nccl", model, lowered)


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_a_wrong_epilogue_raises_on_all_ranks_also_without_the_fused_kernel():
    _, lowered = summed(fused_all_reduce_max_bytes=1)
    with on_rank_1("wrong_epilogue"), pytest.raises(trt_collectives.CollectiveError, match="fused_all_reduce=False"):
        trt_collectives.connect(lowered)
    model, lowered = summed(fused_all_reduce=False)
    trt_collectives.connect(lowered)
    assert_takes("nccl", model, lowered)


@needs_fake_gpu
@pytest.mark.ranks(4)
def test_only_the_groups_of_a_faulty_launch_fall_back():
    model, lowered = summed_over_a_grid()
    with on_rank_1("wrong_all_reduce"):
        trt_collectives.connect(lowered)
    failed = [test.ranks for test in trt_collectives.explain(lowered).self_tests if test.fallback]
    assert failed == ([(0, 1)] if rank() < 2 else [])
    with taking(nccl=len(failed), one_shot=2 - len(failed)):
        assert_same(lowered(data(4, WIDTH)), model(data(4, WIDTH)))


@needs_fake_gpu
@pytest.mark.ranks(3)
def test_ranks_that_the_job_knows_to_share_a_gpu_split_it():
    """Whether or not they are in one group, where the core would see it by itself."""
    model, lowered = summed()
    properties = mock.Mock(uuid="shared" if rank() < 2 else "own")
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
        assert launch._any_gpu_is_shared(device())
    try:
        with fake_gpu.settings(multiprocessors=4):
            trt_collectives.connect(lowered)
            assert trt_collectives.explain(lowered).self_tests[0].blocks == (2 if rank() < 2 else 4)
            assert_takes("one_shot", model, lowered)
    finally:
        default_store().delete_key(launch._gpu_keys()[rank()])


@needs_fake_gpu
@pytest.mark.ranks(2)
def test_doctor_shows_the_result(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "init_distributed", lambda **_: device())
    monkeypatch.setattr(doctor.dist, "destroy_process_group", lambda: None)
    monkeypatch.setenv("RANK", "0")
    assert doctor.run(None) == 0
    printed = capsys.readouterr().out
    assert f"right on {size()} ranks" in printed and "The measured rule: one-shot up to 4,194,304 bytes" in printed
    assert "decode attention (bfloat16, groups of 4, head_dim 128) matches PyTorch" in printed
    with on_rank_1("wrong_all_reduce"):
        assert doctor.run(None) == 0
    assert "falls back to plain NCCL: the fused kernel failed its self-test on rank 1" in capsys.readouterr().out
