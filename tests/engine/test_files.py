"""A save keeps the old file until the new one is whole, and only whole files that belong together run."""

import contextlib
import copy
import io
import os
import resource
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.support.programs import Program, all_reduce, assert_like_eager, data, rank, slow_but_for
from tests.support.spoiled_files import flip_a_bit, pickle_that_creates, rewrite
from trt_collectives import ScheduleMismatch
from trt_collectives.cli.main import main
from trt_collectives.distributed import origins

pytestmark = pytest.mark.ranks(2)


def model(seed):
    return Program(lambda x, weight: all_reduce(x @ weight), data(4, 4, seed=seed))


@pytest.fixture
def upstream():
    import torch_tensorrt

    return torch_tensorrt


@pytest.fixture
def compile_(plugin):
    return lambda seed, **how: plugin.compile(model(seed), [data(2, 4)], settings={"immutable_weights": False}, **how)


@pytest.fixture
def refit(upstream):
    def refitted(module, seed, **how):
        return upstream.dynamo.refit_module_weights(module, trt_collectives.export(model(seed), (data(2, 4),)), **how)

    return refitted


def assert_runs(module, seed):
    assert_like_eager(module, model(seed), data(2, 4))


def by_torch_tensorrt(module, path):
    import torch_tensorrt

    torch_tensorrt.save(module, str(path), retrace=False)
    return torch_tensorrt.load(str(path)).module()


def by_export(module, path):
    torch.export.save(torch.export.export(module, (data(2, 4),)), path)
    return torch.export.load(path).module()


def by_pickle(module, path):
    torch.save(module, path)
    return torch.load(path, weights_only=False)


each_route = pytest.mark.parametrize(
    "reloaded", slow_but_for(by_torch_tensorrt, [by_torch_tensorrt, by_export, by_pickle])
)


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_save_that_stops_leaves_the_old_file(compile_, upstream, tmp_path):
    old, new, path = compile_(1), compile_(2), tmp_path / "model.pt2"
    upstream.save(old, str(path), retrace=False)
    content = path.read_bytes()
    for stop, error in (
        (
            mock.patch("torch.export.pt2_archive._package._package_extra_files", side_effect=KeyboardInterrupt),
            KeyboardInterrupt,
        ),
        (mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")), OSError),
        (full_disk(), OSError),
    ):
        with pytest.raises(error), stop:
            upstream.save(new, str(path), retrace=False)
        assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]
    assert_runs(by_torch_tensorrt(new, path), 2)


def test_a_save_keeps_links_and_permissions_and_takes_a_file_object(compile_, upstream, tmp_path):
    compiled, link, target = compile_(1), tmp_path / "model.pt2", tmp_path / "blob"
    target.touch()
    target.chmod(0o640)
    link.symlink_to(target)
    upstream.save(compiled, file_path=link, retrace=False, extra_files={"note": "kept"})
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640 and len(os.listdir(tmp_path)) == 2
    assert_runs(upstream.load(str(link), extra_files=(extras := {"note": ""})).module(), 1)
    assert extras == {"note": "kept"}
    upstream.save(compiled, file := io.BytesIO(), retrace=False)
    file.seek(0)
    assert_runs(upstream.load(file).module(), 1)


def test_a_flipped_bit_is_refused_in_our_files_and_left_to_torch_in_others(compile_, upstream, tmp_path):
    upstream.save(compile_(1), str(path := tmp_path / "model.pt2"), retrace=False)
    flip_a_bit(path, "opaque_obj_0")
    for load, file in (
        (upstream.load, str(path)),
        (torch.export.load, path),
        (upstream.load, io.BytesIO(path.read_bytes())),
    ):
        with pytest.raises(ValueError, match=r"is damaged: Bad CRC-32 .*; copy it again"):
            load(file)
    torch.export.save(torch.export.export(torch.nn.Linear(4, 4, bias=False), (data(2, 4),)), path)
    flip_a_bit(path, "weight_0")
    assert torch.export.load(path).module()(data(2, 4)).shape == (2, 4)


@pytest.mark.parametrize("retrace", slow_but_for(False, [False, True]))
@pytest.mark.stock_export
def test_the_command_explains_an_engine_without_unpickling_it(compile_, upstream, tmp_path, capsys, retrace):
    upstream.save(compile_(1), str(path := tmp_path / "model.pt2"), arg_inputs=[data(2, 4)], retrace=retrace)
    rewrite(path, "opaque_obj_0", lambda _: pickle_that_creates(tmp_path / "ran"))
    assert main(["explain", str(path)]) == 0
    out = capsys.readouterr().out
    assert "1 in plugins" in out and "1 engine(s)" in out and not (tmp_path / "ran").exists()


@each_route
@pytest.mark.stock_export
def test_files_from_before_and_after_a_refit_do_not_run_together(compile_, refit, reloaded, tmp_path):
    before = compile_(1)
    first, second = refit(before, 2), refit(before, 3)
    for pair in ((before, first), (first, second)):
        mixed = reloaded(pair[rank()], tmp_path / "model.pt2")
        for use in (trt_collectives.verify, trt_collectives.connect, lambda module: copy.copy(module)(data(2, 4))):
            with pytest.raises(ScheduleMismatch, match=r"test_files.py:\d+, .* differ in the refit .* the same refit"):
                use(mixed)
    assert_runs(reloaded(second, tmp_path / "model.pt2"), 3)


@each_route
@pytest.mark.stock_export
def test_files_of_different_compilations_do_not_run_in_a_connected_process(compile_, reloaded, tmp_path):
    both = [compile_(1), compile_(2)]
    with pytest.raises(ScheduleMismatch, match="one and the same compile"):
        reloaded(both[rank()], tmp_path / "model.pt2")(data(2, 4))
    assert_runs(both[0], 1)


@pytest.mark.slow
def test_a_file_that_was_compiled_alone_does_not_run_with_one_that_was_not(compile_, tmp_path):
    both = [compile_(1), compile_(2, verify=False, connect=False)]
    with pytest.raises(ScheduleMismatch, match="rank 1 has a file that was compiled alone"):
        trt_collectives.connect(by_pickle(both[rank()], tmp_path / "model.pt"))


@pytest.mark.slow
def test_a_refit_in_place_counts_and_so_does_its_job(compile_, refit, tmp_path):
    stale = by_pickle(compiled := compile_(1), tmp_path / "model.pt")
    refit(compiled, 2, in_place=True)
    with pytest.raises(ScheduleMismatch, match=r"rank 0 has refit 1 of job \w+, rank 1 has no refit"):
        trt_collectives.connect(stale if rank() else compiled)
    with mock.patch.object(origins, "_name_of_job", lambda: "yesterday"):
        of_yesterday = refit(stale, 3)
    with pytest.raises(ScheduleMismatch, match="rank 1 has refit 1 of job yesterday"):
        by_pickle(of_yesterday if rank() else compiled, tmp_path / "model.pt")(data(2, 4))


def test_one_rank_may_refit_or_copy_alone_what_all_have_loaded(compile_, refit, tmp_path):
    loaded = by_pickle(compile_(1), tmp_path / "model.pt")
    spare = copy.deepcopy(loaded)
    assert_runs(module := refit(loaded, 2) if rank() else loaded, 1 + rank())
    assert_runs(spare if rank() else module, 1)
    assert_runs(module := refit(module, 3) if rank() else module, 1 + 2 * rank())
    trt_collectives.connect(module)
