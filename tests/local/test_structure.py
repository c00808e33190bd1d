"""The rules that keep the package maintainable."""

import ast
import re

import pytest
import torch

from tests.gpu.open_questions import QUESTIONS
from tests.support.launch import ROOT
from tests.support.programs import all_reduce, data, group_of, trace
from trt_collectives import torch_internals

PACKAGE = ROOT / "trt_collectives"
SHARED = {"errors", "options", "patching", "torch_internals"}
MAY_IMPORT = {
    "ops": set(),
    "passes": {"ops"},
    "capture": {"ops", "passes"},
    "runtime": {"ops", "passes", "schedule", "_native"},
    "engine": {"ops", "passes", "schedule", "capture", "runtime"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_one_way(layer):
    names = [name for path in (PACKAGE / layer).glob("*.py") for name in imports(path)]
    used = {name.split(".")[1] for name in names if name.startswith("trt_collectives.")}
    assert used and used <= MAY_IMPORT[layer] | SHARED | {layer}


def test_private_names_of_torch_are_imported_in_one_module():
    importers = {
        path.name for path in PACKAGE.rglob("*.py") if any(re.match(r"torch\b.*\._", name) for name in imports(path))
    }
    assert importers == {"torch_internals.py"}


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
    assert list(torch_internals.process_groups()[group]) == [2, 0]
    assert torch_internals.process_group_named(group.group_name) is group
    assert "cpu" in torch_internals.device_types(group) and torch_internals.default_store() is not None
    assert torch_internals.qualified_name(torch.ops.aten.add.Tensor) == "aten::add"

    [x] = trace(all_reduce, data(6), mode="symbolic").graph.find_nodes(op="placeholder")
    [size] = x.meta["val"].shape
    assert torch_internals.size_hint(size) == 6 and torch_internals.size_bounds(size) == (2, None)
    assert torch_internals.is_known_multiple(3 * size, 3) and not torch_internals.is_known_multiple(size, 3)
