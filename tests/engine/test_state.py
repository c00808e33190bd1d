"""Tensors that keep their values between calls. The oracle is the same model in eager, with state of its own."""

import contextlib
import copy
import dataclasses
import json
import re
from collections import deque
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import trt_collectives
from tests.support.compiler import HAS_GPU, device
from tests.support.programs import Program, all_reduce, assert_same, clones, data
from tests.support.routes import taking
from trt_collectives import CaptureError, CollectiveError, write_cache
from trt_collectives.integrations.torch.tensors import shares_storage

pytestmark = pytest.mark.ranks(2)
SMALL = {"min_block_size": 1}
with_and_without_collectives = pytest.mark.parametrize(
    "reduce", [all_reduce, pytest.param(torch.cos, marks=pytest.mark.alone)], ids=["sharded", "alone"]
)


@dataclasses.dataclass(slots=True)
class Slotted:
    tensor: torch.Tensor


class Stateful(torch.nn.Module):
    def __init__(self, step, reduce=all_reduce):
        super().__init__()
        self.step, self.reduce = step, reduce
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for index, owner in enumerate([self, *self.layers]):
            owner.register_buffer("a", data(4, seed=index))
        self.register_buffer("b", data(4, seed=3), persistent=False)
        self.register_buffer("n", torch.tensor(0))
        self.register_buffer("cache", data(1, 1, 8, 4, seed=4))
        self.plain, self.listed = data(4, seed=5), [data(4, seed=6)]
        self.queue, self.slotted = deque([data(4, seed=7), data(4, seed=8)], maxlen=2), Slotted(data(4, seed=9))

    def forward(self, x):
        return self.step(self, self.reduce(x))

    def state(self):
        return [*self.buffers(), self.plain, *self.listed, *self.queue, self.slotted.tensor]


def counter(m, x):
    m.n.add_(1)
    return {"y": x * 0 + m.n}


def running_mean(m, x):
    m.n += 1
    m.a += (x - m.a) / m.n
    return [x - m.a, {"mean": m.a, "count": m.n}]


def swapped(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old)
    return x + 1, old


def swapped_by_name(m, x):
    m.a, m.b = m.b, m.a
    return x + m.a, m.b


def rolled(m, x):
    m.a.copy_(m.a.roll(1))
    m.b[1:] = m.b[:-1].clone()
    m.b[0] = x.sum()
    return m.b[:2] * 2


def assigned(m, x):
    old, m.n = m.a, m.n + 1
    for layer in [m, *m.layers]:
        layer.a = x = layer.a * 0.5 + x
    return old, m.a


def only_written(m, x):
    m.a.copy_(x)
    m.b.zero_()


def attributes(m, x):
    m.plain.add_(x)
    m.listed[0].mul_(0.5)
    return m.plain + m.listed[0]


def assigned_attributes(m, x):
    m.plain, m.listed[0] = m.plain + 1, m.plain * 2
    return x + m.plain + m.listed[0]


def a_queue_and_slots(m, x):
    m.queue.append(y := x + m.queue[0])
    m.slotted.tensor = m.slotted.tensor + x
    return y * m.slotted.tensor


def returned_cache(m, x):
    m.cache.index_copy_(2, m.n.view(1), x.view(1, 1, 1, 4))
    m.n += 1
    return m.cache.clone(), m.cache, m.cache.clone()


def cache_at_a_counter(m, x):
    m.a.copy_(write_cache(m.cache, x.view(1, 1, 1, 4), m.n.view(1)).sum((0, 1, 2)))
    m.n += 2
    return m.cache.float().contiguous() * 1


STEPS = [
    *(counter, running_mean, swapped, swapped_by_name, rolled, assigned, only_written, attributes),
    *(assigned_attributes, a_queue_and_slots, returned_cache, cache_at_a_counter),
]


def assert_keeps_state(module, eager, model=None):
    """What a call returns must also stay as it is in later calls, unless in eager it is the state itself."""
    ours, theirs = [], []
    for seed in range(3):
        actual, expected = module(data(4, seed=seed)), eager(data(4, seed=seed))
        assert_same(actual, expected)
        if model is not None:
            assert_same(model.state(), eager.state())
        for mine, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if other is not None and not any(shares_storage(other, kept) for kept in eager.state()):
                ours.append(mine), theirs.append(other)
        assert_same(ours, theirs)


@pytest.mark.parametrize("step", STEPS)
@with_and_without_collectives
def test_state_is_kept_between_calls(plugin, step, reduce):
    model = Stateful(step, reduce)
    compiled = plugin.compile(model, [data(4)], settings=SMALL)
    assert_keeps_state(compiled, Stateful(step, reduce), model)


@pytest.mark.parametrize("step", [running_mean, swapped, rolled, assigned, returned_cache])
@with_and_without_collectives
def test_torch_compile(plugin, step, reduce):
    trt_collectives.enable(**plugin.options)
    torch.compiler.reset()
    model = Stateful(step, reduce)
    compiled = torch.compile(model, backend="tensorrt", options=SMALL | {"pass_through_build_failures": True})
    assert_keeps_state(compiled, Stateful(step, reduce), model)


def test_torch_compile_with_one_rank_in_the_world(plugin, monkeypatch):
    """Torch-TensorRT then traces in another way."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 1)
    trt_collectives.enable(**plugin.options)
    torch.compiler.reset()
    model = Stateful(cache_at_a_counter, torch.cos)
    compiled = torch.compile(model, backend="tensorrt", options={"pass_through_build_failures": True})
    with engines_run() as engines:
        assert_keeps_state(compiled, Stateful(cache_at_a_counter, torch.cos), model)
    assert [len(engine.aliased_io) for engine in engines] == [1, 1, 1]


def test_torch_compile_keeps_state_after_a_failed_build(plugin):
    trt_collectives.enable(**plugin.options)
    torch.compiler.reset()
    model = Stateful(cache_at_a_counter, torch.cos)
    compiled = torch.compile(model, backend="tensorrt", options={"pass_through_build_failures": False})
    with mock.patch("torch_tensorrt.dynamo._compiler.convert_module", side_effect=RuntimeError) as build:
        assert_keeps_state(compiled, Stateful(cache_at_a_counter, torch.cos), model)
    assert build.called


@contextlib.contextmanager
def engines_run():
    import torch_tensorrt

    engines = []

    def note(module, _):
        if isinstance(module, torch_tensorrt.runtime.TorchTensorRTModule):
            engines.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield engines


def saved(**how):
    def reopen(compiled, folder):
        import torch_tensorrt

        torch_tensorrt.save(compiled, str(folder / "model.pt2"), arg_inputs=[data(4)], **how)
        return torch_tensorrt.load(str(folder / "model.pt2")).module()

    return reopen


def pickled(compiled, folder):
    torch.save(compiled, folder / "model.pt")
    return torch.load(folder / "model.pt", weights_only=False)


def refitted(compiled, _):
    import torch_tensorrt

    program = trt_collectives.export(Stateful(everything, compiled.reduce), (data(4),))
    return torch_tensorrt.dynamo.refit_module_weights(compiled, program)


def everything(m, x):
    m.layers[1].a += x
    m.b.mul_(0.5)
    m.plain.add_(1)
    return {"cache": cache_at_a_counter(m, x), "rest": [m.layers[1].a + m.b + m.plain, m.n]}


REOPENINGS = {
    "retraced": saved(),
    "not retraced": saved(retrace=False),
    "not retraced, new exporter": saved(retrace=False, use_legacy_exporter=False),
    "pickled": pickled,
    "copied": lambda compiled, _: copy.deepcopy(compiled),
    "refitted": refitted,
}


@pytest.mark.parametrize("how", REOPENINGS)
@with_and_without_collectives
def test_a_reopened_module_goes_on_from_the_same_state_on_its_own(plugin, tmp_path, how, reduce):
    model, eager = Stateful(everything, reduce), Stateful(everything, reduce)
    compiled = plugin.compile(model, [data(4)], settings={"immutable_weights": False})
    compiled.reduce = reduce
    assert_same(compiled(data(4)), eager(data(4)))
    model.n, eager.n = torch.tensor(1), torch.tensor(1)
    before = clones(eager.state())
    reopened = REOPENINGS[how](compiled, tmp_path)
    assert trt_collectives.explain(reopened).state == trt_collectives.explain(compiled).state
    assert_keeps_state(reopened, eager)
    assert_same(model.state(), before)
    with pytest.raises((RuntimeError, AssertionError), match=r"(shape|size\(\))\[0\]"):
        reopened(data(5))


def grown(m, x):
    m.a = torch.cat([m.a, x])
    return m.a.sum()


def widened(m, x):
    m.listed[0] = m.listed[0].double() + x
    return x


def untied(m, x):
    m.plain = m.plain + x
    return m.plain + m.twin


def parameter(m, x):
    return m.weight.add_(x) * 2


def new_parameter(m, x):
    m.weight = torch.nn.Parameter(m.weight + x, requires_grad=False)
    return m.weight * 2


def new_data(m, x):
    m.a.data = y = m.a + x
    return y * 2


def overlapping(m, x):
    return m.a.add_(x) + m.half_of_a.sum()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (grown, r"replaces a, float32 \[4\], by float32 \[8\]"),
        (widened, r"replaces listed\[0\], float32 \[4\], by float64 \[4\]"),
        (untied, "replaces plain, whose tensor it also keeps under another name"),
        (parameter, "writes to its parameter weight"),
        (new_parameter, "replaces its parameter weight"),
        (new_data, r"assignment to .data at \S*test_state.py:\d+"),
        (overlapping, "writes to a or half_of_a, which share memory"),
    ],
)
@with_and_without_collectives
def test_a_write_that_cannot_be_carried_out_is_refused_by_name(plugin, step, message, reduce):
    model = Stateful(step, reduce)
    model.twin, model.weight = model.plain, torch.nn.Parameter(data(4), requires_grad=False)
    model.register_buffer("half_of_a", model.a[:2])
    before = clones(model.state())
    with pytest.raises(CaptureError, match=message):
        plugin.compile(model, [data(4)])
    assert_same(model.state(), before)


@pytest.mark.skipif(HAS_GPU, reason="a device-side assertion ends the process")
def test_each_of_several_writes_by_position_is_checked(plugin):
    """Together their lines make a longer message than a GPU takes."""

    def step(m, x):
        at = m.n.view(1)
        m.b.index_copy_(0, at * 0, x[:1])
        m.cache.index_copy_(2, at * 0, x.view(1, 1, 1, 4))
        m.layers[0].a[at * 0] = x[1]
        m.a.scatter_add_(0, at * 2, x[:1])
        m.n += 1
        return x * 2

    compiled, eager = plugin.compile(model := Stateful(step), [data(4)]), Stateful(step)
    for _ in range(2):
        assert_same([compiled(data(4)), model.state()], [eager(data(4)), eager.state()])
    with pytest.raises(RuntimeError, match=r"the model at test_state.py:\d+ writes outside"):
        compiled(data(4))
    assert_same(model.a, eager.a)


def test_a_result_that_is_only_kept_for_a_look_is_state_too(plugin):
    def step(m, x):
        m.plain = x * 2
        return x + 1

    assert_keeps_state(plugin.compile(model := Stateful(step), [data(4)]), Stateful(step), model)
    with pytest.raises(CaptureError, match=r"replaces plain, float32 \[4\], by float32 \[4, 4\]"):
        plugin.compile(Stateful(lambda m, x: step(m, x.outer(x))), [data(4)])


@with_and_without_collectives
def test_a_python_counter_is_refused(plugin, reduce):
    def step(m, x):
        m.calls += 1
        return x * m.calls

    (model := Stateful(step, reduce)).calls = 0
    with pytest.raises(CaptureError, match=r"sets calls at \S*test_state.py:\d+ anew in each call"):
        plugin.compile(model, [data(4)])


def written_and_assigned(m, x):
    m.layers[1].a = m.layers[1].a + x
    m.plain, m.listed[0] = m.plain * 0.5 + x, m.listed[0] + 1
    return cache_at_a_counter(m, x), m.layers[1].a + m.plain + m.slotted.tensor.add_(m.listed[0])


def assert_follows_resets(module, model, eager):
    """The user puts state aside, starts again twice from the same tensors, and goes back to what was put aside."""

    def take(m):
        return [m.n, m.cache, m.layers[1].a, m.plain, m.listed, m.slotted]

    def give(m, values):
        m.n, m.cache, m.layers[1].a, m.plain, m.listed, m.slotted = values

    def use(run, m):
        results, shared = [run(data(4))], data(4, seed=20)
        aside, view = take(m), m.plain[:2]
        for seed in range(2):
            give(m, [torch.tensor(1), data(1, 1, 8, 4), shared, shared, [shared], Slotted(data(4, seed=21))])
            results += [run(data(4, seed=seed)), run(data(4)), clones(m.state())]
        give(m, aside)
        return [results, run(data(4)), view, shared, m.state()]

    assert_same(use(module, model), use(eager, eager))


@with_and_without_collectives
def test_an_assignment_between_calls_starts_again(plugin, reduce):
    model, eager = Stateful(written_and_assigned, reduce), Stateful(written_and_assigned, reduce)
    compiled = plugin.compile(model, [data(4)], settings=SMALL)
    assert_follows_resets(compiled, model, eager)
    model.n = torch.tensor([0])
    with pytest.raises(CollectiveError, match=r"the model's n is now int64 \[1\], but the module keeps int64 \[\]"):
        compiled(data(4))
    model.n, eager.n = torch.tensor(0), torch.tensor(0)
    assert_same(compiled(data(4)), eager(data(4)))


def test_a_module_with_state_is_guarded_and_has_its_buffers(plugin):
    compiled = plugin.compile(Stateful(everything), [data(4)], fused_all_reduce=True, fused_all_reduce_rule="fixed")
    with pytest.raises(CollectiveError, match=r"needs x.shape\[0\] == 4"):
        compiled.forward(data(5))
    eager = Stateful(everything)
    with taking(one_shot=3):
        assert_keeps_state(compiled, eager)
    trt_collectives.disconnect()
    with pytest.raises(CollectiveError, match="not connected"):
        compiled(data(4))


def test_explain_says_what_is_aliased_and_what_is_copied(plugin):
    compiled = plugin.compile(Stateful(cache_at_a_counter), [data(4)])
    predicted = trt_collectives.explain(trt_collectives.export(Stateful(cache_at_a_counter), (data(4),)))
    for report in (trt_collectives.explain(compiled), predicted):
        states = {each["name"]: (each["bytes"], each["is_aliased"]) for each in json.loads(report.to_json())["state"]}
        assert states == {"a": (16, False), "n": (8, False), "cache": (128, True)}
        assert re.search(r"cache +buffer +128 +aliased", str(report)) and re.search(
            r"n +buffer +8 +copied", str(report)
        )


def test_entry_points_that_would_lose_a_write_refuse(plugin, tmp_path):
    import torch_tensorrt

    model = Stateful(cache_at_a_counter, torch.cos)
    compiled = plugin.compile(model, [data(4)], settings={"immutable_weights": False})
    before = clones(model.state())
    for format in ("torchscript", "aot_inductor"):
        with pytest.raises(ValueError, match=r"cannot hold the module's writes to .*'cache'"):
            torch_tensorrt.save(compiled, str(tmp_path / "model"), arg_inputs=[data(4)], output_format=format)
    with pytest.raises(ValueError, match="would give a cache that is written in place another address"):
        torch_tensorrt.runtime.enable_output_allocator(compiled).__enter__()
    program = trt_collectives.export(model, (data(4),))
    with pytest.raises(ValueError, match="verify_output cannot be used with a model that writes to its buffers"):
        torch_tensorrt.dynamo.refit_module_weights(compiled, program, arg_inputs=[data(4)], verify_output=True)
    with pytest.raises(RuntimeError, match="cannot carry out the model's writes to its buffers"):
        torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(program, inputs=[data(4)])
    assert_same(model.state(), before)


def test_a_bare_engine_without_collectives_drops_no_write(plugin, caplog):
    import torch_tensorrt

    def convert(model):
        program = trt_collectives.export(model, (data(4),))
        torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(program, inputs=[data(4)])

    trt_collectives.enable(**plugin.options)
    convert(Program(lambda x: x.add_(1).sin()))
    assert "output1, the new value of the input x" in caplog.text
    with pytest.raises(RuntimeError, match=r"writes to its buffers \['n'\]"):
        convert(Stateful(counter, torch.cos))


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_autocast": True, "autocast_low_precision_type": torch.float16},
        {"require_full_compilation": True},
        {"use_fast_partitioner": False},
        {"offload_module_to_cpu": True},
        {"torch_executed_ops": {"torch.ops.trt_collectives.write_cache.default"}},
        {"dryrun": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings(plugin, settings):
    model, eager = Stateful(everything, torch.cos), Stateful(everything, torch.cos)
    compiled = plugin.compile(model, [data(4)], settings=settings, engines=None)
    for _ in range(2):
        results = [compiled(data(4)), model.state()], [eager(data(4)), eager.state()]
        is_exact = "enable_autocast" not in settings
        torch.testing.assert_close(*results, check_dtype=is_exact, **{} if is_exact else {"atol": 0.02, "rtol": 0.02})


def test_an_engine_from_the_cache(plugin, tmp_path):
    settings = {"cache_built_engines": True, "reuse_cached_engines": True, "engine_cache_dir": str(tmp_path)}
    for _ in range(2):
        model = Stateful(everything, torch.cos)
        compiled = plugin.compile(model, [data(4)], settings=settings | {"immutable_weights": False})
        assert_keeps_state(compiled, Stateful(everything, torch.cos), model)


def test_a_mutable_module(plugin):
    import torch_tensorrt

    trt_collectives.enable(**plugin.options)
    assert_keeps_state(
        torch_tensorrt.MutableTorchTensorRTModule(Stateful(cache_at_a_counter)), Stateful(cache_at_a_counter)
    )


@with_and_without_collectives
def test_a_norm_in_training(plugin, reduce):
    def make():
        return torch.nn.Sequential(Program(reduce), torch.nn.BatchNorm1d(4))

    model, eager = make(), make()
    with torch.enable_grad():
        compiled = plugin.compile(model, [data(3, 4)], settings=SMALL, engines=None)
    for seed in range(2):
        assert_same(compiled(data(3, 4, seed=seed)), eager(data(3, 4, seed=seed)))
        assert_same(model.state_dict(), eager.state_dict())


def test_a_buffer_that_is_a_dtensor(plugin):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def step(m, x):
        m.sharded.add_(DTensor.from_local(x, m.sharded.device_mesh, [Shard(0)]))
        return m.sharded.full_tensor()

    model, eager, mesh = Stateful(step), Stateful(step), init_device_mesh(device().type, (2,))
    for each in (model, eager):
        each.register_buffer("sharded", DTensor.from_local(data(4), mesh, [Shard(0)]))
    compiled = plugin.compile(model, [data(4)])
    for _ in range(2):
        assert_same([compiled(data(4)), model.sharded.to_local()], [eager(data(4)), eager.sharded.to_local()])
        model.sharded, eager.sharded = (DTensor.from_local(data(4, seed=1), mesh, [Shard(0)]) for _ in range(2))
