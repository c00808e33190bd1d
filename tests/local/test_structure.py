"""The rules that keep the package maintainable."""

import ast
import inspect
import re

import pytest
import torch

import trt_collectives
from tests.gpu.open_questions import QUESTIONS
from tests.support.launch import ROOT
from tests.support.programs import all_reduce, data, group_of, trace
from trt_collectives import Options
from trt_collectives.integrations import patches
from trt_collectives.integrations.patching import Patch, Scope
from trt_collectives.integrations.torch.distributed import (
    default_store,
    device_types,
    process_group_named,
    process_groups,
)
from trt_collectives.integrations.torch.graphs import qualified_name
from trt_collectives.integrations.torch.sizes import is_known_multiple, size_bounds, size_hint
from trt_collectives.passes.strategies import STRATEGIES
from trt_collectives.passes.table import PASSES

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "trt_collectives"
# Any part may import these, which import only each other.
SHARED = ["errors", "options", "passes.table", "formats.versions", "integrations"]
# Each may import those before it, and no other.
LAYERS = [
    "ops",
    "graph",
    "capture",
    "passes",
    "schedule",
    "distributed",
    "runtime",
    "formats",
    "converters",
    "compiler",
    "report",
    "serving",
    "llm",
    "diffusion",
    "cli",
]
FOLDERS_OF_PASSES = ["canonical", "legalize", "state", "collectives", "fusion", "schedule"]
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    return next((part for part in (*SHARED, *LAYERS) if f"{name}.".startswith(f"{part}.")), name.partition(".")[0])


def used_by(module):
    """The dotted names within the package that a file imports."""
    prefix = "trt_collectives."
    return {name.removeprefix(prefix) for name in imports(MODULES[module]) if name.startswith(prefix)}


def users_of(pattern):
    return {module for module, path in MODULES.items() if re.search(pattern, path.read_text(), re.MULTILINE)}


def test_every_file_has_its_place():
    assert set(map(part_of, MODULES)) == {*LAYERS, *SHARED, "__init__", "__main__"}


@pytest.mark.parametrize("part", [*SHARED, *LAYERS])
def test_imports_point_one_way(part):
    allowed = {*SHARED, *(LAYERS[: LAYERS.index(part) + 1] if part in LAYERS else ()), *["_cpp"] * (part == "runtime")}
    for module in (module for module in MODULES if part_of(module) == part):
        assert set(map(part_of, used_by(module))) <= allowed, module


@pytest.mark.parametrize("folder", FOLDERS_OF_PASSES)
def test_a_folder_of_passes_lends_nothing_but_to_the_readers_of_old_records(folder):
    users = {module for module in MODULES if any(name.startswith(f"passes.{folder}.") for name in used_by(module))}
    assert {module for module in users if not module.startswith(f"passes.{folder}.")} <= {"formats.older_records"}


def test_private_names_of_other_libraries_are_imported_in_one_folder():
    private = r"(torch|torch_tensorrt|transformers|diffusers)\b.*\._"
    users = {module for module, path in MODULES.items() if any(re.match(private, name) for name in imports(path))}
    assert set(map(part_of, users)) == {"integrations"}


def test_every_patch_is_in_the_table():
    assert users_of(r"\bmock\b") == {"integrations.patching"}
    assert users_of(r"[A-Z]\.patch\(") == {"integrations.patches"}
    assert users_of(r"\bSymbol\(") == {"integrations.torch_tensorrt"}
    # A record with no wrapper does nothing unless some code applies it.
    for name, patch in vars(patches).items():
        if isinstance(patch, Patch) and patch.wrapper is None:
            assert users_of(rf"patches\.{name}\."), name
        elif isinstance(patch, Scope):
            assert patch in patches.SCOPES
            assert not any(each.wrapper for each in patch.patches) or users_of(rf"patches\.{name}\.entered"), name


def test_emitters_strategies_and_dtypes_are_spelled_out_in_one_file_each():
    assert users_of(r'[=!]= "(plugin|native|direct|fused|symmetric|copy_engine)"') == set()
    assert users_of(r"torch\.bfloat16, torch\.|torch\.float16, torch\.|torch\.float8") == {"ops.dtypes"}


def test_each_pass_has_one_true_record():
    rewrites = set()
    for module, path in MODULES.items():
        found = re.findall(r"^def ([a-z]\w+)\(module: fx.GraphModule, context: \w*Context\)", path.read_text(), re.M)
        rewrites |= set(found) if module.startswith(("passes.", "compiler.boundary.")) else set()
    by_strategies = {name for name, each in PASSES.items() if each.path.startswith("passes.strategies.")}
    assert rewrites == PASSES.keys() - by_strategies and len(by_strategies) == len(STRATEGIES)
    for each in PASSES.values():
        source = (MODULES.get(each.path) or MODULES[each.path.rpartition(".")[0]]).read_text()
        assert each.is_observable == bool(re.search(r"context\.(agreed|target\.agree)\(", source)), each
        assert all(hasattr(Options(), name) for name in each.switches), each


def test_public_functions_document_their_arguments():
    for function in filter(inspect.isfunction, (getattr(trt_collectives, name) for name in trt_collectives.__all__)):
        for name in inspect.signature(function).parameters:
            assert re.search(rf"^ +{name}: ", function.__doc__, re.MULTILINE), (function.__name__, name)


def test_the_architecture_names_only_files_that_exist():
    names = re.findall(r"`([\w/]+\.(?:py|cpp|cuh?|h))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(names) > 10
    assert not [
        name for name in names if not any((folder / name).exists() for folder in (ROOT, PACKAGE, ROOT / "csrc"))
    ]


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


def test_no_assertion_passes_just_because_there_is_a_gpu():
    excused = re.compile(r"\bassert \(?\s*(HAS_GPU|torch\.cuda\.is_available\(\))\s+or\b")
    assert not [path for path in (ROOT / "tests").rglob("*.py") if excused.search(path.read_text())]
