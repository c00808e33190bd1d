"""What earlier releases stored still gives the results of eager PyTorch. See tests/fixtures/README.md."""

import json
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.fixtures import models_v1 as models
from tests.fixtures import models_v2
from tests.support import fake_gpu
from tests.support.compiler import HAS_GPU, Compiler, device, engines_of, needs_fake_gpu
from tests.support.fixtures import FOLDER, stored_module, stored_program, stored_refit
from tests.support.programs import Program, all_reduce, assert_like_eager, assert_same, group_of, rank
from tests.support.routes import counting_routes, require_symmetric_memory, taking
from trt_collectives import CollectiveError
from trt_collectives.compiler import modes
from trt_collectives.formats import older_records
from trt_collectives.formats.refit_record import Record
from trt_collectives.formats.versions import RECORD_FORMAT
from trt_collectives.graph.queries import all_nodes
from trt_collectives.graph.sites import is_site
from trt_collectives.integrations import patches
from trt_collectives.passes.schedule import overlap
from trt_collectives.passes.table import PASSES
from trt_collectives.runtime.call_guard import CallGuard

pytestmark = pytest.mark.ranks(2)
PROGRAMS = {
    "exported": models.each_kind,
    "lowered": models.each_kind,
    "overlapped": models.each_kind_beside_compute,
    "windows": models.sum_and_gather,
    "symmetric_bucket": models.each_kind,
    "compiled_outside": models.only_a_sum,
}


@pytest.fixture
def x():
    """The files hold tensors of the CPU."""
    group_of(1, 0)
    with torch.device("cpu"):
        yield models.values(4, 4, seed=2)


def assert_runs_before_and_after_connecting(module, model, x):
    """That is, in torch.distributed and then in the core."""
    assert_like_eager(module, model, x)
    trt_collectives.connect(module)
    trt_collectives.verify(module)
    assert_like_eager(module, model, x)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_program_runs(name, x):
    assert_runs_before_and_after_connecting(stored_program(name, rank()).module(), PROGRAMS[name](), x)


@pytest.mark.parametrize("name", ["exported", "overlapped", "symmetric_bucket"])
def test_a_saved_program_is_lowered_again(name, x):
    assert_like_eager(trt_collectives.lower(stored_program(name, rank())), PROGRAMS[name](), x)


@pytest.mark.skipif(HAS_GPU, reason="its weights are on the CPU")
def test_a_saved_export_compiles(plugin, x):
    compiled = plugin.compile(stored_program("exported", rank()).module(), [x])
    plugin.compare(compiled, models.each_kind(), x, orders=1)


def test_a_saved_compiled_module_explains_and_checks_its_sizes(x):
    program = stored_program("compiled_outside", rank())
    [collective] = trt_collectives.explain(program).collectives
    assert collective.placement == "pytorch" and "torch_executed_ops" in collective.placement_reason
    assert_like_eager(program.module(), models.only_a_sum(), x.repeat(2, 1))
    with pytest.raises(CollectiveError, match="dimension 0 can be at most 8"):
        program.graph_module(x.repeat(3, 1))


def test_a_pickled_module_runs(x):
    module = stored_module("lowered_module", rank())
    assert_runs_before_and_after_connecting(module, models.each_kind_beside_compute(), x)


def test_a_pickled_connected_module_runs_unconnected(x):
    module = stored_module("connected_module", rank())
    assert any(isinstance(value, CallGuard) for value in vars(module).values())
    assert_like_eager(module, models.sum_and_gather(), x)


def test_a_pickled_connected_module_gets_new_buffers(x):
    require_symmetric_memory()
    module = stored_module("connected_module", rank())
    assert_runs_before_and_after_connecting(module, models.sum_and_gather(), x)
    with counting_routes() as taken:
        # The core takes only tensors of its device.
        module.to(device())(x.to(device()))
    assert taken["window"] > 0


@needs_fake_gpu
def test_nccl_finds_the_new_buffers_of_a_pickled_module_in_windows(x):
    trt_collectives.connect(module := stored_module("connected_module", rank()))
    before = fake_gpu.get("window_collectives")
    module(x)
    assert fake_gpu.get("window_collectives") > before


def test_a_pickled_module_with_rooted_collectives_runs(x):
    assert_like_eager(stored_module("rooted_module", rank()), models.rooted, x)


def settings_with(record):
    from torch_tensorrt.dynamo import CompilationSettings

    settings = CompilationSettings()
    settings.trt_collectives_record = record
    return settings


def lowered_for_refit(model, x, settings):
    """What refit does before it needs an engine."""
    from torch_tensorrt.dynamo import _refit
    from torch_tensorrt.dynamo.lowering import get_decompositions

    with modes.Refit.entered({}):
        program = _refit.pre_export_lowering(trt_collectives.export(model, (x,)), settings)
        return _refit.post_lowering(program.run_decompositions(get_decompositions()).module(), settings)


@pytest.mark.parametrize("name", models.REFITS)
def test_a_refit_record_gives_the_graph_that_was_compiled(plugin, name):
    trt_collectives.enable(**plugin.options)
    record, compiled_graph = stored_refit(name, rank())
    model, x = models.refit_model(name, seed=3), models.values(4, 4)
    settings = settings_with(record)
    lowered = lowered_for_refit(model, x, settings)
    assert models.outline(lowered) == compiled_graph
    # The next refit reads it again.
    assert settings.trt_collectives_record == record
    *results, _token = lowered(x)
    assert_same(results, model(x))


@pytest.mark.parametrize("name", ["alternating_unverified", "merges_verified", "symmetric_verified"])
def test_a_new_refit_record_gives_the_graph_that_was_compiled(plugin, name):
    import torch_tensorrt

    def keep_outline(stock, module, *args, **kwargs):
        outlines.append(models.outline(module))
        return stock(module, *args, **kwargs)

    outlines, model, x = [], models.refit_model(name, seed=1), models.values(4, 4)
    trt_collectives.enable(**plugin.options, **models.REFITS[name][1])
    with patches.BUILD_MODULE.wrapped(keep_outline):
        [engine] = engines_of(torch_tensorrt.compile(model, ir="dynamo", inputs=[x]))
    assert json.loads(engine.settings.trt_collectives_record)["format"] == RECORD_FORMAT
    assert [models.outline(lowered_for_refit(model, x, engine.settings))] == outlines


@needs_fake_gpu
@pytest.mark.parametrize(("version", "ties"), [(2, 1), (3, 0)])
def test_a_native_engine_is_refitted_with_the_ordering_layers_of_its_own_format(version, ties):
    """From format 3 on, a slice is known to need what it is cut from."""
    import torch_tensorrt

    def model(seed):
        return Program(lambda x, w: all_reduce((all_reduce(x @ w) @ w)[:, :2]), models.values(4, 4, seed=seed))

    x = models.values(4, 4)

    def as_stored(record, settings, stock=Record.store_in):
        """A record before format 4 names no passes."""
        stock(record, settings)
        plain = json.loads(settings.trt_collectives_record)
        settings.trt_collectives_record = json.dumps(
            {key: plain[key] for key in plain.keys() - {"passes"}} | {"format": version}
        )

    with (
        mock.patch.object(modes, "PASSES", {each.name: each for each in older_records.passes_of(version)}),
        mock.patch.object(Record, "store_in", as_stored),
    ):
        compiled = Compiler(backend="native").compile(model(1), [x], settings={"immutable_weights": False})
    [engine] = engines_of(compiled)
    assert sum(step.kind == "ELEMENTWISE" and "'AND'" in step.identity for step in engine.executor.steps) == ties
    refitted = torch_tensorrt.dynamo.refit_module_weights(compiled, trt_collectives.export(model(2), (x,)))
    assert_like_eager(refitted, model(2), x)


def test_refit_runs_the_passes_that_its_record_names(plugin):
    """So a pass that a later release adds needs no new format."""
    record, _ = stored_refit("alternating_unverified", rank())
    model, x = models.refit_model("alternating_unverified", seed=3), models.values(4, 4)
    trt_collectives.enable(**plugin.options)

    def calls_with(names):
        plain = json.loads(record) | {"format": RECORD_FORMAT, "passes": names}
        return sum(map(is_site, lowered_for_refit(model, x, settings_with(json.dumps(plain))).graph.nodes))

    assert calls_with(list(PASSES)) < calls_with([name for name in PASSES if name != "bucket"])
    with pytest.raises(CollectiveError, match="the pass hoist of a later trt_collectives"):
        calls_with([*PASSES, "hoist"])


def test_a_newer_refit_record_is_refused(plugin):
    trt_collectives.enable(**plugin.options)
    settings = settings_with(json.dumps({"format": RECORD_FORMAT + 1}))
    with pytest.raises(CollectiveError, match=f"has format {RECORD_FORMAT + 1}, but .* reads up to {RECORD_FORMAT};"):
        lowered_for_refit(models.only_a_sum(), models.values(4, 4), settings)


def test_a_saved_engine_opens_and_explains_and_its_record_replays():
    """The engine itself needs a GPU and TensorRT-RTX, so it is left serialized."""
    from torch_tensorrt.dynamo.runtime import _TRTEngine

    def left_serialized(info):
        engine = _TRTEngine.TRTEngine.__new__(_TRTEngine.TRTEngine)
        engine.cudagraph, engine.settings = (
            None,
            engine.decode_metadata(info[_TRTEngine.SERIALIZED_METADATA_IDX])["settings"],
        )
        return engine

    trt_collectives.enable()
    with mock.patch.object(_TRTEngine, "_reconstruct_trt_engine", left_serialized):
        program = stored_program("compiled_engine", 0)
    collectives = trt_collectives.explain(program).collectives
    assert [(c.kind, len(c.shapes), c.placement) for c in collectives] == [
        ("all_reduce", 2, "native"),
        ("all_reduce", 1, "native"),
    ]
    [engine] = program.constants.values()
    model, x = models.refit_model("symmetric_verified", seed=3), models.values(4, 4)
    lowered = lowered_for_refit(model, x, engine.settings)
    assert lowered.code.count("all_reduce.default(") == 2
    assert_same(list(lowered(x)[:-1]), model(x))


# Format 2. Its engines are descriptions for the network executor.


def oracle(name, seed=1):
    case = models_v2.CASES[name]
    return (case.oracle or case.model)(seed)


def assert_like_its_model(module, model, x):
    """Twice, since some have state."""
    for each in (x, x.flip(0, 1)):
        actual, expected = module(each.clone()), model(each.clone())
        is_half = any(weight.dtype == torch.float16 for weight in model.parameters())
        torch.testing.assert_close(actual, expected, **dict.fromkeys(("rtol", "atol"), 1e-2 if is_half else 2e-3))


def loaded(name):
    import torch_tensorrt

    return torch_tensorrt.load(str(FOLDER / f"compiled_{name}_v2_rank{rank()}.pt2"))


@pytest.fixture
def enabled(plugin):
    trt_collectives.enable(**plugin.options)


@pytest.mark.parametrize(
    ("stage", "name"),
    [*(("exported", name) for name in models_v2.EXPORTED), *(("lowered", name) for name in models_v2.LOWERED)],
)
def test_a_program_of_format_2_runs_and_is_lowered_again(stage, name, x):
    def program():
        return stored_program(f"{stage}_{name}", rank(), 2)

    assert_like_its_model(program().module(), oracle(name), x)
    for module in (program().module(), trt_collectives.lower(program())):
        trt_collectives.connect(module)
        assert_like_its_model(module, oracle(name), x)


@needs_fake_gpu
@pytest.mark.parametrize("name", models_v2.EXPORTED)
def test_an_export_of_format_2_compiles(enabled, name, x):
    import torch_tensorrt

    compiled = torch_tensorrt.dynamo.compile(stored_program(f"exported_{name}", rank(), 2), arg_inputs=[x])
    assert engines_of(compiled)
    assert_like_its_model(compiled, oracle(name), x)


@needs_fake_gpu
@pytest.mark.parametrize("name", models_v2.COMPILED)
def test_a_compiled_module_of_format_2_runs(enabled, name, x):
    assert_like_its_model(module := loaded(name).module(), oracle(name), x)
    if name == "epilogues":
        with taking(one_shot=4):
            module(x)


@needs_fake_gpu
def test_a_compiled_module_of_format_2_keeps_its_checks(enabled, x):
    module = loaded("decoder").module()
    for _ in range(3):
        module(x)
    with pytest.raises(RuntimeError, match="writes outside the cache's 6 positions"):
        module(x)

    module = stored_module("checking_module", rank(), 2)
    assert_same(module(x.repeat(2, 1), 3), models_v2.Scaled()(x.repeat(2, 1), 3))
    with pytest.raises(CollectiveError, match="needs factor == 3"):
        module(x, 4)


@needs_fake_gpu
def test_the_files_hold_every_op_and_plugin_field_of_format_2(enabled):
    compiled = list(map(loaded, models_v2.COMPILED))
    programs = [stored_program(f"exported_{name}", rank(), 2) for name in models_v2.EXPORTED]
    programs += [stored_program(f"lowered_{name}", rank(), 2) for name in models_v2.LOWERED]
    modules = [*(each.graph_module for each in (*compiled, *programs)), stored_module("checking_module", rank(), 2)]
    names = ["attend", "expert_linear", "count", "running_sum", "write_cache", "keep_state", "require", "empty"]
    names += ["unwritten", "check_inputs", "check_constant", "check_sizes", "reduce", "exchange"]
    expected = [f"{name}.default" for name in names]
    expected += [f"{kind}.{phase}" for kind in ("reduce", "exchange") for phase in ("start", "wait")]
    targets = {str(node.target) for module in modules for node in all_nodes(module)}
    assert not {f"trt_collectives.{name}" for name in expected} - targets

    engines = [each for program in compiled for each in program.constants.values() if hasattr(each, "cuda_engine")]
    plugins = [plugin for engine in engines for plugin in engine.cuda_engine.executor.plugins()]
    texts = b" ".join(b"%s=%s" % (name.encode(), value) for plugin in plugins for name, *_, value in plugin.fields)
    words = [b"format=\2", b"kind=exchange", b"kind=reduce ", b"strategy=fused", b"phase=wait", b"source=models_v2.py"]
    words += [b"bias", b"residual", b"keep", b"rms_norm", b"layer_norm", b"round", b"weight", b"shift"]
    assert not [word for word in words if word not in texts]
    # Before an engine is built, that sum is folded.
    assert "1+weight" in stored_program("lowered_epilogues", rank(), 2).graph_module.code


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("lowered_module", lambda: Program(models.rooted)),
        ("connected_module", models_v2.epilogues),
        pytest.param("compiled_decoder", models_v2.Decoder, marks=needs_fake_gpu),
    ],
)
def test_a_pickled_module_of_format_2_runs(enabled, name, model, x):
    trt_collectives.connect(module := stored_module(name, rank(), 2))
    assert_like_its_model(module, model(), x)


@pytest.mark.parametrize("name", models_v2.CASES)
def test_a_refit_record_of_format_2_gives_the_graph_that_was_compiled(enabled, name, monkeypatch):
    # As it was for the fixtures.
    monkeypatch.setattr(overlap, "_is_worthwhile", lambda *_: True)
    (record, compiled_graph), case = stored_refit(name, rank(), 2), models_v2.CASES[name]
    settings = settings_with(record)
    vars(settings).update(case.settings)
    assert models.outline(lowered_for_refit(case.model(seed=3), models.values(4, 4), settings)) == compiled_graph


@needs_fake_gpu
@pytest.mark.parametrize("name", models_v2.PICKLED)
def test_an_engine_of_format_2_is_refitted(enabled, name, x):
    import torch_tensorrt

    new = trt_collectives.export(models_v2.CASES[name].model(seed=3), (x,))
    refitted = torch_tensorrt.dynamo.refit_module_weights(stored_module(f"compiled_{name}", rank(), 2), new)
    assert_like_its_model(refitted, oracle(name, seed=3), x)
