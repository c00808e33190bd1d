"""A call that breaks what capture assumed is refused, and every other call gives eager's result."""

import inspect
import io

import pytest
import torch
import torch.distributed as dist
from torch.export import Dim

import trt_collectives
from tests.support.compiler import Compiler, engines_of, profile
from tests.support.programs import (
    Program,
    all_gather,
    all_reduce,
    assert_same,
    data,
    lower_export,
    reduce_scatter,
    slow_but_for,
)
from trt_collectives import CaptureError, CollectiveError

pytestmark = pytest.mark.ranks(2)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


def padded(x):
    if x.shape[1] % 3:
        x = torch.cat([x, x[:, :1]], 1)
    return all_reduce(x * 2)


def by_batch(x):
    if x.shape[0] > 1:
        x = x + 1
    return all_reduce(x * 2)


def unless_single(x):
    # torch has by then asked the same of its own accord.
    x = x.t().contiguous().t()
    return all_reduce(x if x.shape[0] == 1 else x * 2)


def halves(x):
    first, second = x.view(2, -1, x.shape[1]).unbind()
    return all_reduce(first - second)


def sweep(compiled, model, shapes):
    """The shapes that are refused. All others must give eager's result."""
    refused = set()
    for shape in shapes:
        try:
            result = compiled(data(*shape))
        except CollectiveError as error:
            assert "the module needs" in str(error)
            refused.add(shape)
        else:
            assert_same(result, model(data(*shape)))
    return refused


@pytest.mark.parametrize(
    ("forward", "is_refused", "line"),
    [
        (padded, lambda rows, columns: columns % 3 == 0, "if x.shape"),
        (by_batch, lambda rows, columns: rows == 1, "if x.shape"),
        (unless_single, lambda rows, columns: rows == 1, "if x.shape"),
        (halves, lambda rows, columns: rows % 2, "x.view"),
        (lambda x: all_reduce(x.t().contiguous().flatten() * 2), lambda rows, columns: False, None),
    ],
    ids=["padded", "by_batch", "unless_single", "halves", "no branch"],
)
@pytest.mark.stock_export
def test_branches_and_divisibility(plugin, forward, is_refused, line):
    model, shapes = Program(forward), [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
    compiled = plugin.compile(model, [profile((1, 1), (4, 5), (6, 6))], engines=None)
    expected = [shape for shape in shapes if is_refused(*shape)]
    assert sweep(compiled, model, shapes) == set(expected)
    if line:
        with pytest.raises(CollectiveError, match=line_of(forward, line)):
            compiled(data(*expected[-1]))


class NamedLikeBuiltins(torch.nn.Module):
    def forward(self, max, input):
        return by_batch(input) + max


@pytest.mark.stock_export
def test_a_branch_is_known_whatever_the_argument_is_called(plugin):
    compiled = plugin.compile(NamedLikeBuiltins(), [data(3), profile((1, 3), (4, 3), (6, 3))])
    plugin.compare(compiled, NamedLikeBuiltins(), data(3), data(2, 3), orders=1)
    with pytest.raises(CollectiveError, match="only that branch of"):
        compiled(data(3), data(1, 3))


@pytest.mark.parametrize(
    ("part", "fits_from"),
    [(slice(4), 4), (slice(-3, None), 3), (slice(2, -2), 4), (slice(3, None), 3), (slice(1, None), 1)],
    ids=str,
)
@pytest.mark.stock_export
def test_a_slice_that_pytorch_would_clip(plugin, part, fits_from):
    model = Program(lambda x: torch.cat([(y := all_reduce(x * 2))[part], y]))
    compiled = plugin.compile(model, [profile((1, 3), (6, 3), (8, 3))])
    assert sweep(compiled, model, [(rows, 3) for rows in range(1, 9)]) == {(rows, 3) for rows in range(1, fits_from)}


@pytest.mark.parametrize("rows", [Dim("rows", max=8), Dim.DYNAMIC], ids=["no min", "dynamic"])
@pytest.mark.stock_export
def test_a_size_with_no_lower_bound_begins_at_one(plugin, rows):
    trt_collectives.enable(**plugin.options)
    model = Program(lambda x: all_reduce(x.softmax(0) * 2))
    program = trt_collectives.export(model, (data(4, 3),), dynamic_shapes=({0: rows},))
    compiled = compile_program(program, data(4, 3))
    assert not any(engine.requires_output_allocator for engine in engines_of(compiled))
    assert sweep(compiled, model, [(0, 3), (1, 3), (8, 3)]) == {(0, 3)}


@pytest.mark.stock_export
def test_an_input_may_ask_for_no_rows(plugin):
    model = Program(lambda x: all_reduce(x.sum(0)))
    assert sweep(plugin.compile(model, [profile((0, 3), (4, 3), (8, 3))]), model, [(0, 3), (2, 3)]) == set()


@pytest.mark.parametrize("emitter", ["plugin", "native"])
@pytest.mark.quick
def test_bounds_and_static_sizes(emitter):
    model = Program(lambda x: reduce_scatter(x * 2))
    compiled = Compiler(backend=emitter).compile(model, [profile((4, 3), (6, 3), (8, 3))])
    for shape, message in {
        (2, 3): r"x.shape\[0\] >= 4, but x has shape \[2, 3\]: the input is beyond the shapes",
        (10, 3): r"x.shape\[0\] <= 8",
        (5, 3): "reduce_scatter at .*programs.py:.* needs rows that 2 ranks divide",
        (6, 4): r"x.shape\[1\] == 3",
        (6,): "x.ndim == 2",
    }.items():
        with pytest.raises(CollectiveError, match=message):
            compiled(data(*shape))
    assert sweep(compiled, model, [(4, 3), (8, 3)]) == set()


def compile_program(program, *inputs):
    import torch_tensorrt

    return torch_tensorrt.dynamo.compile(program, inputs=list(inputs))


@pytest.mark.stock_export
def test_equal_and_derived_sizes(plugin):
    trt_collectives.enable(**plugin.options)
    model, rows = Program(lambda x, y: all_gather(x.repeat(2, 1) + y)), Dim("rows", min=2, max=6)
    program = trt_collectives.export(model, (data(3, 2), data(6, 2)), dynamic_shapes=({0: rows}, {0: 2 * rows}))
    compiled = compile_program(program, data(3, 2), data(6, 2))
    plugin.compare(compiled, model, data(4, 2), data(8, 2), orders=1)
    with pytest.raises(CollectiveError, match=r"y.shape\[0\] == 2\*x.shape\[0\], but y has shape \[6, 2\], x has"):
        compiled(data(4, 2), data(6, 2))


@pytest.mark.parametrize(
    ("traced", "other"), [(3, 4), (0.5, 0.25), (None, torch.ones(4))], ids=["int", "float", "None"]
)
@pytest.mark.stock_export
def test_an_argument_that_became_a_constant(plugin, tmp_path, traced, other):
    import torch_tensorrt

    trt_collectives.enable(**plugin.options)
    model, inputs = Program(lambda x, scale=2: all_reduce(x * scale)), (data(4), traced)
    compiled = compile_program(trt_collectives.export(model, inputs), *inputs)
    assert_same(compiled(*inputs), model(*inputs))
    with pytest.raises(CollectiveError, match=f"needs y == {traced}, but it is .*: tracing made a constant of it"):
        compiled(data(4), other)
    with pytest.raises(ValueError, match="cannot save a module that takes None or a number"):
        torch_tensorrt.save(compiled, str(tmp_path / "model.pt2"), retrace=False)
    torch.save(compiled, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert_same(loaded(*inputs), model(*inputs))
    with pytest.raises(CollectiveError, match="tracing made a constant of it"):
        loaded(data(4), other)


@pytest.mark.parametrize("export", [trt_collectives.export, torch.export.export], ids=["ours", "torch's"])
@pytest.mark.stock_export
def test_a_branch_is_known_after_the_program_was_saved(plugin, export):
    model, file = Program(padded), io.BytesIO()
    torch.export.save(export(model, (data(4, 5),), dynamic_shapes=({1: Dim.DYNAMIC},)), file)
    trt_collectives.enable(**plugin.options)
    compiled = compile_program(torch.export.load(file), profile((4, 2), (4, 5), (4, 8)))
    assert sweep(compiled, model, [(4, columns) for columns in range(2, 10)]) == {(4, 3), (4, 6), (4, 9)}


@pytest.mark.stock_export
def test_a_loaded_module_checks_too(plugin, tmp_path):
    import torch_tensorrt

    model, columns = Program(padded), profile((4, 2), (4, 5), (4, 8))
    compiled = plugin.compile(model, [columns])
    torch_tensorrt.save(compiled, str(tmp_path / "model.pt2"), arg_inputs=[columns], retrace=False)
    loaded = torch_tensorrt.load(str(tmp_path / "model.pt2")).module()
    assert sweep(loaded, model, [(4, columns) for columns in range(2, 9)]) == {(4, 3), (4, 6)}


def test_a_squeeze_of_a_dynamic_size(plugin):
    model = Program(lambda x: all_reduce(x * 2).squeeze(0))
    settings = {"torch_executed_ops": {"torch.ops.aten.squeeze.dim", "torch.ops.aten.squeeze.dims"}}
    compiled = plugin.compile(model, [profile((1, 3), (4, 3), (6, 3))], engines=None, settings=settings)
    assert sweep(compiled, model, [(1, 3), (2, 3)]) == {(1, 3)}


def writes_and_reads(x, y):
    x.add_(all_reduce(y * 2))
    return y + 1


def test_a_written_input_may_share_no_element_with_another(plugin):
    model = Program(writes_and_reads)
    compiled = plugin.compile(model, [data(4), data(4)])
    both = data(8)
    for x, y in ((both[:4], both[:4]), (both[:4], both[3:7]), (both[::2], both[4:])):
        with pytest.raises(CollectiveError, match="writes to its input x, which shares memory with y"):
            compiled(x, y)
    assert torch.equal(both, data(8))
    for split in (lambda whole: whole.chunk(2), lambda whole: whole.view(4, 2).unbind(1)):
        actual, expected = data(8), data(8)
        assert_same((compiled(*split(actual)), actual), (model(*split(expected)), expected))


@pytest.mark.stock_export
def test_one_example_for_two_arguments(plugin):
    model, x = Program(lambda x, y: all_reduce(x * 2 - y)), data(4)
    compiled = plugin.compile(model, [x, x])
    plugin.compare(compiled, model, data(4), data(4, seed=1), orders=1)
    assert_same(compiled(x, x), model(x, x))


@pytest.mark.stock_export
def test_a_transformer_takes_one_token_and_one_sequence(plugin):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    llama = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes)).eval()
    model = Program(lambda ids: all_reduce(llama(ids).last_hidden_state))
    model.llama = llama.requires_grad_(False)
    compiled = plugin.compile(model, [profile((1, 1), (2, 5), (4, 8), dtype=torch.int64)], engines=None)
    for shape in ((1, 1), (3, 1), (1, 8)):
        plugin.compare(compiled, model, data(*shape).mul(9).long().remainder(32), orders=1)


ROWS = ({0: Dim("rows", min=1, max=8)},)


def saved_and_loaded(lowered, *inputs, dynamic_shapes=None):
    torch.export.save(torch.export.export(lowered, inputs, dynamic_shapes=dynamic_shapes), file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("then", slow_but_for("loaded", ["called", "lowered", "loaded", "compiled"]))
def test_a_lowered_module_checks_what_a_compiled_one_does(plugin, then):
    model = Program(by_batch)
    module = lower_export(model, data(4, 3), dynamic_shapes=ROWS)
    if then == "lowered":
        module = trt_collectives.lower(module)
    elif then == "loaded":
        module = saved_and_loaded(module, data(4, 3), dynamic_shapes=ROWS)
    elif then == "compiled":
        module = plugin.compile(module, [profile((1, 3), (4, 3), (8, 3))])
    refused = {(1, 3)} if then == "loaded" else {(1, 3), (9, 3), (2, 4)}
    assert sweep(module, model, [*refused, (2, 3), (8, 3)]) == refused
    with pytest.raises(CollectiveError, match=line_of(by_batch, "if x.shape")):
        module(data(1, 3))


def test_a_lowered_module_checks_constants_and_written_inputs():
    model = Program(lambda x, scale=2: all_reduce(x * scale))
    lowered = trt_collectives.lower(trt_collectives.export(model, (data(4), 3)))
    with pytest.raises(CollectiveError, match="needs y == 3, but it is 4"):
        lowered(data(4), 4)
    loaded = saved_and_loaded(lowered, data(4), 3)
    assert_same(loaded(data(4), 3), model(data(4), 3))
    with pytest.raises(AssertionError, match="y == 3"):
        loaded(data(4), 4)
    with pytest.raises(CollectiveError, match="writes to its input x, which shares memory with y"):
        lower_export(writes_and_reads, data(4), data(4))(x := data(4), x)


def unless_four(x):
    return all_reduce(x if x.shape[0] != 4 else x * 2)


@pytest.mark.parametrize(
    ("forward", "refused"), [(by_batch, {(1, 3)}), pytest.param(unless_four, {(1, 3), (4, 3)}, marks=pytest.mark.slow)]
)
@pytest.mark.stock_export
def test_a_program_from_before_enable_takes_only_sizes_that_torch_has_traced_for(plugin, forward, refused):
    model = Program(forward)
    first, second = (torch.export.export(model, (data(3, 3),), dynamic_shapes=({0: Dim.DYNAMIC},)) for _ in range(2))
    trt_collectives.enable(**plugin.options)
    for module in (trt_collectives.lower(first), compile_program(second, profile((1, 3), (3, 3), (6, 3)))):
        assert sweep(module, model, [(rows, 3) for rows in range(1, 6)]) == refused


class Assigning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)

    def forward(self, x):
        if x.dtype != self.total.dtype:
            self.total = self.total.to(x.dtype)
        total = self.total + all_reduce(x)
        if x.dim() == 2:
            return total
        self.total = total
        return total * 2


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_program_from_before_enable_that_has_lost_an_assignment(plugin):
    lost, whole = (torch.export.export(Assigning(), (x,)) for x in (data(4), data(2, 4)))
    trt_collectives.enable(**plugin.options)
    for take in (trt_collectives.lower, lambda program: compile_program(program, data(4))):
        with pytest.raises(CaptureError, match=f"total at {line_of(Assigning, 'self.total = total')}, which torch"):
            take(lost)
    assert_same(trt_collectives.lower(whole)(data(2, 4)), Assigning()(data(2, 4)))


@pytest.mark.parametrize("how", ["compile", "lower"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_write_that_reaches_an_input_only_in_some_layouts(plugin, how, is_transposed):
    def forward(y, x):
        dist.all_reduce(z := x.contiguous())
        return z + y.contiguous()

    def laid_out(transposed):
        return data(4, 3).t() if transposed else data(3, 4)

    model, examples = Program(forward), (data(3, 4), laid_out(is_transposed))
    program = trt_collectives.export(model, examples)
    if how == "lower":
        module = trt_collectives.lower(program)
    else:
        import torch_tensorrt

        trt_collectives.enable(**plugin.options)
        module = torch_tensorrt.dynamo.compile(program, inputs=[x.contiguous() for x in examples])
    actual, expected = ((laid_out(True), laid_out(is_transposed)) for _ in range(2))
    assert_same([module(*actual), *actual], [model(*expected), *expected])
    with pytest.raises(CollectiveError, match=r"y\.is_contiguous, .* the contiguous at .*test_inputs.py:\d+ copies"):
        module(data(3, 4), laid_out(not is_transposed))
