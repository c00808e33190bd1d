import json
import sys
import zipfile
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import trt_collectives
from tests.support import models
from tests.support.launch import mpirun_command, run
from tests.support.programs import Program, all_gather, all_reduce, data, fake_world, group_of
from trt_collectives.cli.main import main
from trt_collectives.compiler import availability
from trt_collectives.graph.sites import sites
from trt_collectives.integrations import tensorrt
from trt_collectives.report.picture import time_line


def mixed():
    def forward(x):
        return all_gather(all_reduce(x.view(-1), "max"), group_of(0, 2)), all_reduce(x.double())

    return trt_collectives.export(Program(forward), (data(2, 3),))


@pytest.mark.quick
def test_the_table_says_where_each_collective_runs_and_why(world):
    lines = [" ".join(line.split()) for line in str(trt_collectives.explain(mixed(), backend="native")).splitlines()]
    assert lines[0] == "3 collective(s) on 2 group(s): 1 in native layers, 2 in PyTorch"
    assert lines[2] == "# source kind group dtype shape bytes runs in strategy"
    assert lines[3].startswith("0 test_explain.py:")
    assert lines[3].endswith("all_reduce max [0, 1, 2, 3] float32 [2, 3] 24 native layer (1) direct (2)")
    assert "(3) the native emitter takes only the whole world, in rank order" in lines
    assert "sink_views: 1 views moved below an all-reduce" in lines


@pytest.mark.quick
def test_every_graph_of_a_module_is_covered(world):
    second = trt_collectives.export(Program(lambda x: all_gather(x @ x)), (data(4, 4),))
    both = torch.nn.Sequential(mixed().module(), torch.nn.ReLU(), torch.nn.Sequential(second.module()))
    report = trt_collectives.explain(both, backend="plugin")
    assert [c.kind for c in report.collectives] == ["all_reduce", "all_gather", "all_reduce", "all_gather"]
    assert "0: 3 collective(s)" in str(report) and "2.0: 1 collective(s)" in str(report)
    assert [graph["collectives"] for graph in json.loads(report.to_json())["graphs"]] == [3, 1]
    assert report.engines is None and "known once it is compiled" in str(report)


@pytest.mark.skipif(not tensorrt.is_rtx(), reason="offline builds need TensorRT-RTX")
def test_engines_are_counted_and_what_stayed_in_pytorch_is_named(world):
    with trt_collectives.offline():
        import torch_tensorrt

        split, plain = (
            torch_tensorrt.compile(Program(function), ir="dynamo", inputs=[data(4)], min_block_size=1)
            for function in (lambda x: all_reduce(x).lgamma().lgamma().sin(), torch.sin)
        )
    report = trt_collectives.explain(split)
    assert (report.engines, report.in_pytorch) == (2, {"aten::lgamma": 2})
    assert "2 engine(s); also in PyTorch: aten::lgamma (2 times)" in str(report)
    together = json.loads(trt_collectives.explain(torch.nn.Sequential(plain, split)).to_json())
    assert (together["engines"], len(together["collectives"]), together["emitter"]) == (3, 1, "native")


def test_the_graph_is_dumped_before_and_after_each_pass(world, tmp_path):
    for _ in range(2):
        trt_collectives.lower(mixed(), dump_dir=tmp_path / "dumps é", skip_passes=["keepdim"])
    first, second = sorted((tmp_path / "dumps é").iterdir())
    assert (first.name, second.name) == ("rank0-0", "rank0-1")
    names = sorted(file.stem for file in first.iterdir())
    assert names[:2] == ["01-unorder-after", "01-unorder-before"] and not [name for name in names if "keepdim" in name]
    before, after = (next(first.glob(f"*-order-{moment}.txt")).read_text() for moment in ("before", "after"))
    assert "trt_collectives.token" not in before and "trt_collectives.token" in after


def test_the_cost_of_compute_is_its_flops(world):
    def forward(x):
        heads = x.view(1, 4, 1024, 1024)
        attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return all_reduce(torch.nn.functional.linear(x, x[:2048]).sin()), attended

    program = trt_collectives.export(Program(forward), (torch.empty(4096, 1024, device="meta"),))
    flops = 2 * 4096 * 1024 * 2048 + 2 * (2 * 4 * 1024**3)
    assert json.loads(trt_collectives.explain(program).to_json())["compute_seconds"] == pytest.approx(flops / 1e14)


def test_buckets_are_predicted_where_compile_would_form_them(world):
    program = trt_collectives.export(Program(lambda x: (all_reduce(x), all_reduce(x + 1))), (data(4),))
    cases = ({}, {"verify": False}, {"verify": False, "bucket_bytes": 64})
    assert [len(trt_collectives.explain(program, **options).collectives) for options in cases] == [1, 2, 1]


def test_json(world):
    report = json.loads(trt_collectives.explain(mixed(), backend="plugin").to_json())
    assert [(c["ranks"], c["placement"]) for c in report["collectives"]][1:] == [
        ([0, 2], "plugin"),
        ([0, 1, 2, 3], "pytorch"),
    ]
    assert {"name": "sink_views", "changed": {"views moved below an all-reduce": 1}, "skipped": {}} in report["passes"]


def test_the_picture_shows_what_overlap_hides(world):
    program = trt_collectives.export(models.weight_sharded(layers=8, width=1024), (data(1024, 1024),))
    plain, overlapped = (trt_collectives.explain(program, backend="plugin", overlap=on) for on in (False, True))
    ends = [max(span.end for span in time_line(report._schedule)) for report in (plain, overlapped)]
    compute, link = plain._schedule.compute_seconds, plain.collectives[0].link_seconds
    assert ends == pytest.approx([compute + 8 * link, compute + link])
    assert "Estimated" in overlapped.to_svg() and overlapped.to_svg().count("all_gather models.py") == 8


def test_users_names_stay_text(world):
    module = mixed().module()
    name = "<script>&'\x1b[31m.py"
    sites(module.graph)[0].node.meta["stack_trace"] = f'File "/models/{name}", line 7, in forward'
    report = trt_collectives.explain(module, backend="plugin")
    picture = ElementTree.fromstring(report.to_svg())
    assert "<script>&'[31m.py:7" in "".join(picture.itertext()) and not any(
        "script" in element.tag for element in picture.iter()
    )
    assert "\x1b" not in str(report) and json.loads(report.to_json())["collectives"][0]["source"] == f"/models/{name}:7"


@pytest.fixture
def saved(tmp_path):
    with fake_world(4):
        torch.export.save(mixed(), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_the_command_needs_no_process_group(saved, capsys):
    picture = saved.with_suffix(".svg")
    assert (
        main(
            [
                "explain",
                str(saved),
                "-o",
                "backend=plugin",
                "-o",
                "skip_passes=bucket,sink_views",
                "--svg",
                str(picture),
            ]
        )
        == 0
    )
    assert "2 in plugins, 1 in PyTorch" in capsys.readouterr().out and picture.read_text().startswith("<svg")
    assert main(["explain", str(saved), "--json", "-o", "overlap=true"]) == 0
    assert len(json.loads(capsys.readouterr().out)["collectives"]) == 3


def test_a_missing_or_wrong_file_or_option_gets_one_line(saved, tmp_path, capfd):
    (tmp_path / "text.pt2").write_text("hello")
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:2000])
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt2")
    zipfile.ZipFile(tmp_path / "empty.pt2", "w").close()
    cases = [([tmp_path / name], "is not a program") for name in ("text.pt2", "cut.pt2", "weights.pt2", "empty.pt2")]
    cases += [([tmp_path / "absent.pt2"], "no such file"), ([tmp_path], "no such file")]
    cases += [([saved, "-o", "overlap"], "NAME=VALUE"), ([saved, "-o", "speed=1"], "unknown option")]
    cases += [
        ([saved, "--svg", saved], "would overwrite"),
        ([saved, "--svg", tmp_path / "no" / "x.svg"], "No such file"),
    ]
    for arguments, message in cases:
        assert main(["explain", *map(str, arguments)]) == 2
        out, err = capfd.readouterr()
        assert not out and err.count("\n") == 1 and message in err


def test_doctor_works_with_tensorrt_absent(capsys):
    with mock.patch.multiple(tensorrt, bindings=lambda: None, installed_version=lambda _: None):
        assert main(["doctor"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Torch-TensorRT not installed", "TensorRT not installed", "emitter none is available"} <= set(lines)
    assert (
        f"-> {availability.INSTALL_HINT}" in lines and f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" in lines
    )


@pytest.mark.slow
def test_doctor_checks_an_all_reduce_under_a_launcher():
    result = run(mpirun_command(2, sys.executable, "-m", "trt_collectives", "doctor"))
    assert result.returncode == 0 and result.stdout.count("right on 2 ranks") == 1 and "auto picks" in result.stdout
