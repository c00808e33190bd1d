"""What ``enable`` changes in the process, and what it leaves alone."""

import copy
import gc
import inspect
import logging
import pkgutil
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from packaging.version import Version

import trt_collectives
from tests.support.launch import ROOT
from tests.support.programs import Program, all_reduce, data
from trt_collectives import options
from trt_collectives.cli.main import main
from trt_collectives.integrations import patches, tensorrt
from trt_collectives.integrations import torch_tensorrt as upstream
from trt_collectives.integrations.patching import Scope, Symbol
from trt_collectives.runtime.call_guard import CallGuard

pytestmark = pytest.mark.skipif(not tensorrt.is_rtx(), reason="offline builds need TensorRT-RTX")

ALL = [patch for scope in patches.SCOPES for patch in scope.patches]


def snapshot():
    """Each function and value of torch and Torch-TensorRT, and of their classes, by identity and by code."""
    gc.collect()
    modules = [
        each for name, each in list(sys.modules.items()) if name.partition(".")[0] in ("torch", "torch_tensorrt")
    ]
    owners = {id(each): each for each in modules}
    owners |= {id(x): x for each in modules for x in vars(each).values() if issubclass(type(x), type)}
    return {
        (key, name): (value, value.__code__ if inspect.isfunction(value) else None)
        for key, owner in owners.items()
        for name, value in vars(owner).items()
        if type(value) in (type(snapshot), type, type(sys), frozenset, classmethod) or name == "dist"
    }


def changed_between(before, after):
    return {
        key[1]
        for key in before
        if key in after and any(a is not b for a, b in zip(before[key], after[key], strict=True))
    }


def names_in(*scopes):
    targets = [target for scope in scopes for patch in scope.patches for target in patch.targets]
    return {str(target).rpartition(".")[2] for target in targets}


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)

    def forward(self, x):
        self.total = self.total + x
        return self.total * 2


@pytest.fixture
def stock_process():
    with trt_collectives.offline():
        trt_collectives.enable()
        trt_collectives.disable()
        yield


def test_only_the_listed_entry_points_stay_patched(world, stock_process):
    import torch_tensorrt

    def build():
        torch_tensorrt.compile(Program(all_reduce), ir="dynamo", inputs=[data(4)])

    # Imports and lazy set-up come first.
    trt_collectives.enable()
    build()
    trt_collectives.disable()
    before, converters = snapshot(), set(upstream.CONVERTER_TABLE.get())
    trt_collectives.enable()
    build()
    # Functions that are wrapped in place change under each name that they were imported by.
    aliases = {"dynamo_compile", "dynamo_trace", "dynamo_cross_compile_for_windows", "torchscript_compile"}
    aliases |= {"dynamo_convert_exported_program_to_serialized_trt_engine", "ts_convert_method_to_trt_engine"}
    changed = changed_between(before, snapshot()) - aliases
    assert {"compile", "_export"} <= changed <= names_in(patches.ENABLED, patches.ENGINES)
    with pytest.raises(ValueError, match="cannot be used with collectives"):
        torch_tensorrt.compile(Program(all_reduce), inputs=[data(4)], enable_resource_partitioning=True)
    trt_collectives.disable()
    assert not changed_between(before, snapshot()) and set(upstream.CONVERTER_TABLE.get()) == converters


def test_offline_is_undone_even_after_an_error():
    with trt_collectives.offline():
        pass
    before = snapshot()
    with pytest.raises(KeyError), trt_collectives.offline(overlap=True):
        trt_collectives.enable(symmetric=True)
        assert options.with_defaults({}) == trt_collectives.Options(symmetric=True)
        raise KeyError
    assert not changed_between(before, snapshot()) and options.enabled() is None


@pytest.mark.parametrize("has_process_group", [False, True])
def test_a_model_without_collectives_exports_as_torch_does(request, stock_process, has_process_group):
    def exported():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            program = torch.export.export(Counting(), (data(4),))
        said = [str(each.message) for each in caught if "assigned during export" in str(each.message)]
        return str(program.run_decompositions()), str(program), sorted(program.graph_module.meta), said

    if has_process_group:
        request.getfixturevalue("world")
    stock = exported()
    trt_collectives.enable()
    assert exported() == stock
    assert str(trt_collectives.export(Counting(), (data(4),))) != stock[1]


def test_an_entry_point_that_was_imported_before_enable_is_ours_too(world, stock_process):
    from torch_tensorrt.dynamo import compile

    trt_collectives.enable()
    compiled = compile(trt_collectives.export(Program(all_reduce), (data(4),)), arg_inputs=[data(4)])
    assert [each.placement for each in trt_collectives.explain(compiled).collectives] == ["native"]
    assert next(iter(inspect.signature(compile).parameters)) == "exported_program"


def test_another_thread_keeps_the_stock_behaviour():
    scope, seen = Scope("in this test", per_thread=True), []
    scope.patch("textwrap:dedent", "text", "To see who gets it.", "compiler.stepping:skip")
    dedent = Symbol("textwrap:dedent")
    with scope.entered(), scope.entered():
        thread = threading.Thread(target=lambda: seen.append(dedent.get()(" a")))
        thread.start()
        thread.join()
        seen.append(dedent.get()(" a"))
    assert [*seen, dedent.get()(" a")] == ["a", None, "a"]


def test_each_record_is_true(stock_process):
    import transformers.modeling_utils  # noqa: F401

    for patch in ALL:
        assert patch.reason.endswith(".")
        assert patch.wrapper is None or callable(pkgutil.resolve_name(f"trt_collectives.{patch.wrapper}"))
        if patch is not patches.TORCHSCRIPT or upstream.FEATURES.get().torchscript_frontend:
            assert not list(filter(None, map(patch.change_in, patch.targets))), patch


def test_torch_tensorrt_still_calls_each_hook_by_its_name(stock_process):
    for target in (target for patch in patches.COMPILE.patches if patch.wrapper for target in patch.targets):
        module, _, name = target.path.partition(":")
        assert "." in name or inspect.getsource(sys.modules[module]).count(name) > 1, target


def test_enable_names_each_target_that_has_changed(stock_process, monkeypatch):
    with (
        mock.patch.object(tensorrt, "torch_tensorrt_version", lambda: Version("2.15.0")),
        pytest.warns(UserWarning, match="not tested with Torch-TensorRT 2.15.0"),
    ):
        trt_collectives.enable()
    trt_collectives.disable()
    monkeypatch.setattr("torch_tensorrt.dynamo._compiler.post_lowering", lambda gm, settings, stage: gm)
    with pytest.warns(
        UserWarning, match=r"_compiler\.post_lowering, but its parameters now begin \(gm, settings, stage"
    ):
        trt_collectives.enable()
    trt_collectives.disable()
    monkeypatch.delattr("torch_tensorrt.dynamo._refit.post_lowering")
    monkeypatch.delattr("torch_tensorrt.dynamo._compiler.lift_mutated_buffers")
    with pytest.raises(RuntimeError, match=r"needs \S*\.lift_mutated_buffers, \S*_refit\.post_lowering, which is gone"):
        trt_collectives.enable()


def test_doctor_lists_each_patch_with_its_reason(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "all are as expected" in printed
    assert all(patch.reason in printed and all(str(x) in printed for x in patch.targets) for patch in ALL)


def test_the_trial_export_of_a_distributed_model_leaves_its_state(world, stock_process):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.counts = {"calls": [torch.zeros(4)]}

        def forward(self, x):
            self.counts["calls"][0].add_(1)
            return all_reduce(x)

    trt_collectives.enable()
    torch.export.export(model := Model(), (data(4),))
    assert model.counts["calls"][0].tolist() == [0] * 4


def test_a_backward_graph_is_lowered_by_us_too(world, stock_process, caplog):
    linear = torch.nn.Linear(4, 4)
    trt_collectives.enable()
    compiled = torch.compile(lambda x: all_reduce(linear(x)), backend="tensorrt", options={"dryrun": True})
    with torch.enable_grad():
        total = compiled(data(2, 4)).sum()
        with caplog.at_level(logging.INFO, "trt_collectives"):
            total.backward()
    assert "1 collective(s) on 1 group(s): 1 in native layers" in caplog.messages


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_module_that_was_loaded_before_enable_is_guarded_once_it_is_copied(world, stock_process, copied):
    loaded = torch.export.load(ROOT / "tests" / "fixtures" / "compiled_outside_v1_rank0.pt2").module()
    trt_collectives.enable()
    assert [isinstance(each.forward, CallGuard) for each in (loaded, copied(loaded))] == [False, True]


def test_only_a_function_with_collectives_outlasts_the_recompile_limit(world, stock_process):
    def graphs_of(function):
        def backend(graph, inputs):
            graphs.append(graph)
            return torch_tensorrt_backend(graph, inputs, options={"dryrun": True})

        graphs, compiled = [], torch.compile(function, backend=backend, dynamic=False)
        for size in (2, 3, 4):
            compiled(data(size))
        return len(graphs)

    from torch_tensorrt.dynamo.backend import torch_tensorrt_backend

    trt_collectives.enable()
    with torch._dynamo.config.patch(recompile_limit=2):
        assert (graphs_of(lambda x: all_reduce(x) + 1), graphs_of(lambda x: x.sin() + 1)) == (3, 2)
