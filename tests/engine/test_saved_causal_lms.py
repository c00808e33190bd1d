"""``save`` and ``load_causal_lm`` on two ranks that share a folder, and what goes wrong on one of them."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import assert_generates_alike, prompts
from tests.support.compiler import on_the_device, require_plugins, running_engines
from tests.support.programs import group_of, rank
from trt_collectives import CollectiveError
from trt_collectives.distributed.rendezvous import Rendezvous
from trt_collectives.formats.versions import CAUSAL_LM_FORMAT
from trt_collectives.serving import files, folder

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(scope="module", autouse=True)
def engines():
    require_plugins()
    with running_engines(), on_the_device():
        yield


@pytest.fixture(scope="module")
def whole():
    return causal_lms.tiny()


@pytest.fixture(scope="module")
def model(whole):
    trt_collectives.enable(backend="plugin", timeout=120)
    return causal_lms.compiled(causal_lms.sharded(whole))


@pytest.fixture
def saved(model, tmp_path):
    """A folder with the model, which by default generates 3 tokens."""
    folders = [tmp_path / "a folder [1]"]
    dist.broadcast_object_list(folders)
    save(model, folders[0], tokens=3)
    dist.barrier()
    return folders[0]


def save(model, path, *, tokens):
    model.generation_config = transformers.GenerationConfig(max_new_tokens=tokens, pad_token_id=0)
    model.save(path)


def tokens_of_what_is_in(path):
    dist.barrier()
    return trt_collectives.load_causal_lm(path).generate(**prompts(2)).shape[1] - 2


def own_files(path):
    return sorted(each for each in (path / f"rank{rank()}").rglob("*") if each.is_file())


def test_it_is_plans_safetensors_and_json_and_loads_with_no_pickle(model, whole, saved):
    assert {each.suffix for each in own_files(saved)} == {".plan", ".safetensors", ".json"}
    shards = [safetensors.torch.load_file(each) for each in own_files(saved) if each.suffix == ".safetensors"]
    assert sorted(name for shard in shards for name in shard) == sorted(model.weights) and len(shards) > 3
    trt_collectives.disconnect()
    with mock.patch("torch.load", None), mock.patch("torch.export.load", None):
        loaded = trt_collectives.load_causal_lm(str(saved))
    trt_collectives.connect(model)
    assert type(loaded.config) is type(whole.config) and loaded.generate(**prompts(2)).shape == (1, 5)
    for lengths in ((9, 2, 5), (1,)):
        assert_generates_alike(loaded, whole, prompts(*lengths))
    assert loaded.layout == model.layout
    assert trt_collectives.explain(loaded).collectives == trt_collectives.explain(model).collectives

    # Over the files that its own weights came from.
    save(loaded, saved, tokens=4)
    assert len(list((saved / f"rank{rank()}").iterdir())) == 1 and tokens_of_what_is_in(saved) == 4
    assert_generates_alike(loaded, whole, prompts(3))


def fails_at(step, error):
    def all_reduce(rendezvous, name, *arguments, stock=Rendezvous.all_reduce):
        if name == step:
            raise error
        return stock(rendezvous, name, *arguments)

    return mock.patch.object(Rendezvous, "all_reduce", all_reduce)


STOPS = {
    "before it has a name": lambda error: fails_at("name", error),
    "among the weights": lambda error: mock.patch.object(safetensors.torch, "save_file", side_effect=error),
    "in the flush": lambda error: mock.patch.object(os, "fsync", side_effect=error),
    "in the rename": lambda error: mock.patch.object(Path, "rename", side_effect=error),
}


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(("failing", "error"), [(0, OSError(28, "No space left on device")), (1, KeyboardInterrupt())])
def test_a_save_that_stops_on_one_rank_raises_on_all_and_leaves_the_old_model(model, saved, stop, failing, error):
    if rank() == failing:
        with STOPS[stop](error), pytest.raises(type(error)):
            save(model, saved, tokens=5)
    else:
        with pytest.raises(CollectiveError, match=f"rank {failing} .* failed in save: {type(error).__name__}"):
            save(model, saved, tokens=5)
    assert tokens_of_what_is_in(saved) == 3
    save(model, saved, tokens=6)
    assert len(list((saved / f"rank{rank()}").iterdir())) == 1 and tokens_of_what_is_in(saved) == 6


def test_ranks_that_are_killed_between_their_steps_leave_one_whole_model(model, saved):
    """No handler runs then. Rank 0 has both saves, and rank 1 first half of the new one, then all, then only that."""
    with mock.patch.object(folder.shutil, "rmtree"):
        save(model, saved, tokens=5)
    old, new = sorted((saved / "rank1").iterdir())
    for step, tokens in (
        (lambda: new.rename(f"{new}.unfinished"), 3),
        (lambda: Path(f"{new}.unfinished").rename(new), 5),
        (lambda: shutil.rmtree(old), 5),
    ):
        dist.barrier()
        if rank() == 1:
            step()
        assert tokens_of_what_is_in(saved) == tokens


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def assert_refused_at_once(path, *, by, error, message):
    """A rank that waited for its timeout would raise a TimeoutError."""
    dist.barrier()
    with pytest.raises(error if rank() == by else CollectiveError, match=message):
        trt_collectives.load_causal_lm(path)


@pytest.mark.parametrize("name", ["checksums.json", "model.json", "decode-0.plan", "weights-001.safetensors"])
def test_a_file_that_is_damaged_or_missing_on_one_rank_raises_on_all(saved, name):
    [path] = (saved / "rank1").glob(f"*/{name}")
    dist.barrier()
    content = path.read_bytes() if rank() == 1 else None
    for spoil, error, message in (
        (flip_a_bit, (ValueError, FileNotFoundError), "is damaged|is missing"),
        (lambda path: path.write_bytes(content[:-9]), ValueError, f"{name} is damaged"),
        (Path.unlink, FileNotFoundError, f"{name} is missing"),
    ):
        if rank() == 1:
            spoil(path)
        assert_refused_at_once(saved, by=1, error=error, message=message)
        if rank() == 1:
            path.write_bytes(content)
    assert tokens_of_what_is_in(saved) == 3


def test_a_rank_without_a_folder_and_folders_of_two_saves(model, saved):
    if rank() == 0:
        (saved / "rank0").rename(saved / "aside")
    assert_refused_at_once(saved, by=0, error=FileNotFoundError, message="no saved model in .*rank0, .* has rank1")
    save(model, saved, tokens=4)
    if rank() == 0:
        shutil.rmtree(saved / "rank0")
        (saved / "aside").rename(saved / "rank0")
    dist.barrier()
    with pytest.raises((ValueError, CollectiveError), match="no save is in the folders of all ranks"):
        trt_collectives.load_causal_lm(saved)


def rewrite_description(path, change):
    [description] = (path / f"rank{rank()}").glob("*/model.json")
    change(plain := json.loads(description.read_text()))
    description.write_text(json.dumps(plain))
    checksums = json.loads((listed := description.with_name("checksums.json")).read_text())
    checksums["sha256"]["model.json"] = files._sha256(description)
    listed.write_text(json.dumps(checksums))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plain: plain.update(format=CAUSAL_LM_FORMAT + 1), "upgrade it"),
        (lambda plain: plain["layout"].update(max_length=10**12), "takes 192,000,000,000,000 bytes"),
        (lambda plain: plain["stages"]["decode"]["nodes"][-2].update(target="load_library"), "which is no operator"),
        (lambda plain: plain["stages"]["decode"]["nodes"][0].update(target="x=print()"), "a name that is none"),
        (lambda plain: plain["stages"]["decode"]["nodes"][-2].update(target="aten.save.default"), "opens a file"),
        (lambda plain: plain["stages"]["decode"]["nodes"][-2].update(op="call_method"), "reaches into Python"),
    ],
)
def test_a_description_that_cannot_be_followed(saved, change, message):
    if rank() == 1:
        rewrite_description(saved, change)
    assert_refused_at_once(saved, by=1, error=ValueError, message=message)


def test_it_loads_on_other_ranks_and_saves_as_the_ranks_that_it_was_compiled_for(model, whole, saved):
    trt_collectives.disconnect()
    groups = {(0, 1): group_of(1, 0)}
    loaded = trt_collectives.load_causal_lm(saved, groups=groups)
    assert_generates_alike(loaded, whole, prompts(4, 2))
    save(loaded, saved, tokens=4)
    trt_collectives.disconnect()
    trt_collectives.connect(model)
    assert tokens_of_what_is_in(saved) == 4
