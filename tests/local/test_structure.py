"""The rules that keep the package maintainable."""

import ast
import re

import pytest
import torch

from tests.gpu.open_questions import QUESTIONS
from tests.support.launch import ROOT
from tests.support.programs import all_reduce, data, group_of, trace
from trt_collectives import Options
from trt_collectives.integrations.torch.distributed import (
    default_store,
    device_types,
    process_group_named,
    process_groups,
)
from trt_collectives.integrations.torch.graphs import qualified_name
from trt_collectives.integrations.torch.sizes import is_known_multiple, size_bounds, size_hint
from trt_collectives.passes.table import PASSES

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "trt_collectives"
SHARED = {"errors", "options", "pass_table", "torch_internals"}
# Each may import those before it, and no other.
LAYERS = [
    "ops",
    "graph",
    "passes",
    "capture",
    "schedule",
    "peers",
    "runtime",
    "engine",
    "connecting",
    "lowering",
    "report",
    "generation",
    "cli",
]
STAGES = ["canonical", "compat", "optimize", "schedule"]
# They stand outside the order: the package's face, what starts a rank, and the C++ module.
OTHERS = {"__init__", "__main__", "launch", "moved", "_cpp"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    path = PACKAGE.joinpath(*part.split("."))
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def used_by(part):
    """The dotted names within the package that a folder, with its subfolders, or a file imports."""
    names = [name for path in files_of(part) for name in imports(path)]
    return {name.removeprefix("trt_collectives.") for name in names if name.startswith("trt_collectives.")}


def test_every_part_of_the_package_has_its_place():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} <= {
        *LAYERS,
        *SHARED,
        *OTHERS,
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    used = {name.split(".")[0] for name in used_by(layer)}
    assert used and used <= {*LAYERS[: LAYERS.index(layer) + 1], *SHARED, "launch", "_cpp"}
    assert "_cpp" not in used or layer == "runtime"


def test_what_all_layers_share_imports_none_of_them():
    assert {name.split(".")[0] for part in SHARED for name in used_by(part)} <= SHARED


def test_no_helper_is_imported_from_a_stage_of_passes():
    """Other layers see only the pipeline and its context, and stages do not see each other."""
    for part in [*(layer for layer in LAYERS if layer != "passes"), *(f"passes.{stage}" for stage in STAGES)]:
        used = {".".join(name.split(".")[:2]) for name in used_by(part) if name.startswith("passes.")}
        assert used <= {"passes.pipeline", "passes.context", part}, part


def test_only_the_engine_imports_tensorrt():
    importers = [path for path in PACKAGE.rglob("*.py") if re.search(r"import_module\(.*tensorrt", path.read_text())]
    importers += [
        path for path in PACKAGE.rglob("*.py") if any("tensorrt" in name.split(".")[0] for name in imports(path))
    ]
    # The demo and generation use Torch-TensorRT as any user does.
    assert {path.parent.name for path in importers if path.name != "demo.py"} == {"engine", "generation"}
    assert not [
        name for path in files_of("generation") for name in imports(path) if re.match(r"tensorrt|\w+rt\.", name)
    ]


def test_each_pass_has_one_file_and_one_true_record():
    stages = [each.stage for each in PASSES]
    assert stages == sorted(stages, key=STAGES.index)
    sources = {
        (path.parent.name, path.stem): path.read_text() for stage in STAGES for path in files_of(f"passes.{stage}")
    }
    rewrites = {key for key, source in sources.items() if f"def {key[1]}(module: fx.GraphModule, context" in source}
    assert sorted(rewrites) == sorted((each.stage, each.name) for each in PASSES)
    for each in PASSES:
        asks_peers = (
            re.search(r"context\.(agreed|target\.agree)\(|switch_strategy\(", sources[each.stage, each.name])
            is not None
        )
        assert each.is_observable == asks_peers and all(hasattr(Options(), name) for name in each.switches), each


def test_the_architecture_names_only_files_that_exist():
    names = re.findall(r"`([\w/]+\.(?:py|cpp|cuh?|h))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(names) > 30
    assert not [
        name for name in names if not any((folder / name).exists() for folder in (ROOT, PACKAGE, ROOT / "csrc"))
    ]


def test_private_names_of_torch_are_imported_in_one_folder():
    importers = {
        path.parent for path in PACKAGE.rglob("*.py") if any(re.match(r"torch\b.*\._", name) for name in imports(path))
    }
    assert importers == {PACKAGE / "torch_internals"}


def test_only_the_plugins_include_tensorrt():
    includers = {path.parent.name for path in (ROOT / "csrc").rglob("*.*") if "#include <NvInfer" in path.read_text()}
    assert includers == {"plugins"}


def test_each_open_question_names_a_test():
    """They run only on a GPU, where a renamed test would read as the answer no."""
    for file, name in (test.split("::") for test in QUESTIONS.values()):
        assert f"def {name}(" in (ROOT / "tests" / "engine" / file).read_text()


def test_private_names_of_torch_still_mean_what_they_did(world):
    """Export's are covered by the capture tests, which fail without them."""
    group = group_of(2, 0)
    assert list(process_groups()[group]) == [2, 0]
    assert process_group_named(group.group_name) is group
    assert "cpu" in device_types(group) and default_store() is not None
    assert qualified_name(torch.ops.aten.add.Tensor) == "aten::add"

    [x] = trace(all_reduce, data(6), mode="symbolic").graph.find_nodes(op="placeholder")
    [size] = x.meta["val"].shape
    assert size_hint(size) == 6 and size_bounds(size) == (2, None)
    assert is_known_multiple(3 * size, 3) and not is_known_multiple(size, 3)
