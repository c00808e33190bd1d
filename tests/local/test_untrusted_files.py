"""Where we do the loading, a damaged file is refused, and no code from a file runs."""

import contextlib
import io
import json
import random
import zipfile

import pytest
import torch

import trt_collectives
from tests.support.fixtures import FOLDER
from tests.support.programs import Program, all_reduce, data, fake_world
from tests.support.spoiled_files import flip_a_bit, pickle_that_creates, rewrite, source_that_creates
from trt_collectives import CollectiveError
from trt_collectives.cli.main import main
from trt_collectives.formats import archives
from trt_collectives.formats.untrusted import read_program
from trt_collectives.graph import plain
from trt_collectives.ops.input_checks import CHECK_INPUTS, Assumption, Requirements


def branching(x, weight):
    with torch.no_grad():
        y = all_reduce(x @ weight + torch.tensor([1.0, 2.0, 3.0]))
    return {"y": torch.cond(y.sum() > 0, all_reduce, torch.sin, (y,)), "half": y[: x.shape[0] // 2], "none": None}


@pytest.fixture(scope="module")
def content():
    with fake_world(2):
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = trt_collectives.export(Program(branching, data(3, 3)), (data(6, 3),), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def saved(content, tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(content)
    return path


def assert_explained_as_after_torchs_load(path):
    ours, torchs = (trt_collectives.explain(read(path), backend="plugin") for read in (read_program, torch.export.load))
    assert str(ours) == str(torchs)


def test_a_program_with_control_flow_constants_and_sizes_is_read(saved):
    assert_explained_as_after_torchs_load(saved)


@pytest.mark.parametrize("name", ["exported_decoder_v2", "exported_routed_v2", "lowered_epilogues_v2", "windows_v1"])
def test_a_stored_program_is_read(name):
    assert_explained_as_after_torchs_load(FOLDER / f"{name}_rank0.pt2")


@pytest.mark.parametrize("member", ["weight_0", "models/model.json"])
def test_the_command_refuses_a_flipped_bit(saved, member, capfd):
    flip_a_bit(saved, member)
    assert main(["explain", str(saved)]) == 2
    assert "is damaged" in capfd.readouterr().err


def test_no_flipped_bit_changes_what_torch_reads_unnoticed(content):
    def as_torch_reads(content):
        reader = torch._C.PyTorchFileReader(io.BytesIO(content))
        return {name: reader.get_record(name) for name in expected_names}

    expected_names = torch._C.PyTorchFileReader(io.BytesIO(content)).get_all_records()
    expected, directory = as_torch_reads(content), zipfile.ZipFile(io.BytesIO(content)).start_dir
    # Each bit of the first weight's entry in the directory, and some anywhere.
    bits = [*range(8 * directory, 8 * (directory + 46)), *random.Random(0).sample(range(8 * len(content)), 300)]
    refused = 0
    for bit in bits:
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            archives.require_whole_if_ours(io.BytesIO(flipped))
        except ValueError:
            refused += 1
            continue
        with contextlib.suppress(RuntimeError, UnicodeDecodeError):
            assert as_torch_reads(bytes(flipped)) == expected, bit
    assert refused > len(bits) // 2


def in_json(change):
    def changed(text):
        change(value := json.loads(text))
        return json.dumps(value)

    return changed


def graph_of(program):
    return program["graph_module"]["graph"]


def with_size(text):
    def change(program):
        graph_of(program)["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = text

    return in_json(change)


def with_target(name):
    return in_json(lambda program: graph_of(program)["nodes"][0].update(target=name))


HOSTILE_GRAPHS = {
    "a size": with_size,
    "a text in a size": lambda code: with_size(f"Max({code!r}, Integer(1))"),
    "a name": lambda code: lambda text: text.replace(b'"x"', json.dumps(f"x={code}").encode()),
    "a weight's path": lambda code: lambda text: text.replace(b"weights.0", json.dumps(f'0"+{code}+"').encode()[1:-1]),
    "a function": lambda _: with_target("torch.os.mkdir"),
    "an operator that writes a file": lambda _: with_target("torch.ops.aten.save.default"),
}


@pytest.mark.parametrize("where", HOSTILE_GRAPHS)
def test_code_in_the_graph_is_refused(saved, tmp_path, where):
    rewrite(saved, "models/model.json", HOSTILE_GRAPHS[where](source_that_creates(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"could run code|the graph calls"):
        read_program(saved)
    assert not (tmp_path / "ran").exists()


def test_pickles_and_guards_are_not_run(saved, tmp_path, capfd):
    ran = tmp_path / "ran"
    rewrite(saved, "sample_inputs/model.pt", lambda _: pickle_that_creates(ran))
    rewrite(saved, "models/model.json", in_json(lambda each: each.update(guards_code=[source_that_creates(ran)])))
    assert main(["explain", str(saved)]) == 0

    rewrite(saved, "weight_0", lambda _: pickle_that_creates(ran))
    rewrite(saved, "weights_config.json", in_json(lambda each: each["config"]["weights.0"].update(use_pickle=True)))
    assert main(["explain", str(saved)]) == 2
    assert "could run code" in capfd.readouterr().err and not ran.exists()


@pytest.mark.parametrize("condition", ["torch.os.mkdir({!r})", "[x for x in ().__class__.__mro__] == {!r}"])
def test_a_stored_condition_can_only_do_arithmetic(tmp_path, condition):
    def check(text):
        CHECK_INPUTS([data(4)], [], Requirements(["x"], [], [Assumption(text, "")]).to_json())

    check("math.floor(torch.sym_float(x.shape[0]) / 3) == min(1, x.ndim) and not -x.shape[0] % 2")
    with pytest.raises(CollectiveError, match="is not arithmetic on sizes"):
        check(condition.format(str(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("op", "target"),
    [
        ("call_method", "numpy"),
        ("call_module", "to_folder"),
        ("call_module", "engine.load"),
        ("get_attr", "forward.__globals__"),
        ("get_attr", "a._\N{FULLWIDTH LOW LINE}class__"),
    ],
)
def test_a_stored_graph_reaches_no_object_of_pythons(op, target):
    with pytest.raises(ValueError, match="reaches into Python's objects"):
        plain.from_plain([{"name": "a", "op": op, "target": target, "args": [], "kwargs": {}}], torch.device("cpu"))
