"""Models as people write them, each in one engine."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

import trt_collectives
from tests.support import models
from tests.support.compiler import device, profile
from tests.support.dtensor_plans import shard
from tests.support.models import Logits
from tests.support.programs import Program, all_reduce, assert_same, data, rank, size
from trt_collectives.cli.demo import small_llama
from trt_collectives.runtime.core import cpp


def tokens(*shape, vocabulary=256):
    return (data(*shape, of_rank=0).abs() * 1000).long() % vocabulary


def llama_and_its_shards():
    whole = Logits(small_llama(size(), layers=1))
    sharded = copy.deepcopy(whole)
    shard(sharded.model, device())
    return whole, sharded


@pytest.mark.ranks(2, 4)
@pytest.mark.quick
def test_tensor_parallel_llama(compiler):
    whole, sharded = llama_and_its_shards()
    compiled = compiler.compile(sharded, [tokens(2, 5)])
    assert len(trt_collectives.explain(compiled).collectives) == 2
    compiler.compare(compiled, whole, tokens(2, 5))


@pytest.mark.ranks(3)
def test_tensor_parallel_llama_with_dynamic_length(plugin):
    whole, sharded = llama_and_its_shards()
    compiled = plugin.compile(sharded, [profile((1, 1), (1, 5), (1, 9), dtype=torch.int64)], symmetric=True)
    for length in (1, 5, 9):
        plugin.compare(compiled, whole, tokens(1, length), orders=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_hugging_face_with_its_own_plan(plugin, tmp_path, is_dynamic):
    import transformers

    whole = Logits(small_llama(size(), layers=1))
    whole.model.config.tie_word_embeddings = True
    whole.model.lm_head.weight = whole.model.model.embed_tokens.weight
    # Only rank 0 saves.
    folder = [str(tmp_path)]
    dist.broadcast_object_list(folder)
    whole.model.save_pretrained(folder[0])
    dist.barrier()
    sharded = Logits(transformers.AutoModelForCausalLM.from_pretrained(folder[0], tp_plan="auto").eval())
    inputs = profile((1, 2), (1, 5), (1, 9), dtype=torch.int64) if is_dynamic else tokens(1, 7)
    compiled = plugin.compile(sharded, [inputs])
    assert len(trt_collectives.explain(compiled).collectives) >= 3
    plugin.compare(compiled, whole, tokens(1, 7), orders=1)


def test_sequence_parallel_block(compiler):
    whole = models.Block()
    sharded = models.sequence_parallel(copy.deepcopy(whole), models.mesh(device().type))
    x = data(2, 3 * size(), 12, of_rank=0)
    own = x.chunk(size(), 1)[rank()].contiguous()
    assert_same(compiler.compile(sharded, [own])(own), whole(x).chunk(size(), 1)[rank()])


@pytest.mark.ranks(2, 3)
@pytest.mark.stock_export
def test_sequence_parallel_block_with_dynamic_length(plugin):
    sharded = models.sequence_parallel(models.Block(), models.mesh(device().type))
    compiled = plugin.compile(sharded, [profile((2, 2, 12), (2, 3, 12), (2, 7, 12))])
    for length in (2, 7):
        plugin.compare(compiled, sharded, data(2, length, 12))


def test_all_to_all_attention(compiler):
    model, width = models.all_to_all_attention()
    compiler.check(model, data(3, width))


@pytest.mark.ranks(2, 3)
def test_vocabulary_sharded_unevenly(plugin):
    plugin.check(models.vocabulary_parallel(models.mesh(device().type)), tokens(2, 5, vocabulary=23))


@pytest.mark.ranks(4)
def test_dtensor_on_a_two_dimensional_mesh(plugin):
    mesh = models.mesh(device().type, (2, 2))
    block = models.tensor_parallel(models.Block(), mesh["tp"])
    model = Program(lambda x: DTensor.from_local(model.block(x), mesh["dp"], [Shard(0)]).full_tensor())
    model.block = block
    compiled = plugin.check(model, data(3, 12, of_rank=rank() // 2))
    assert len({collective.ranks for collective in trt_collectives.explain(compiled).collectives}) == 2


@pytest.mark.ranks(3)
def test_shard_dim_alltoall(compiler):
    def forward(x):
        return torch.ops._dtensor.shard_dim_alltoall(x, 2, 1, dist.group.WORLD.group_name) + 1

    whole = torch.cat([data(2, 6, 4, of_rank=peer) for peer in range(size())], 2)
    compiled = compiler.compile(Program(forward), [data(2, 6, 4)])
    assert_same(compiled(data(2, 6, 4)), whole.chunk(size(), 1)[rank()] + 1)


@pytest.mark.ranks(2)
def test_megatron_block_with_dynamic_shapes(compiler):
    model = models.megatron()
    compiled = compiler.compile(model, [profile((2, 2, 12), (2, 3, 12), (2, 7, 12))])
    compiler.compare(compiled, model, data(2, 7, 12))


@pytest.mark.ranks(3)
def test_asynchronous_and_list_collectives(compiler):
    def forward(x):
        y, pieces, mine = x * 2, [torch.empty_like(x) for _ in range(size())], x.new_empty(6, 2)
        handles = [dist.all_reduce(y, async_op=True), dist.all_gather(pieces, x, async_op=True)]
        z = x.cos()
        for handle in reversed(handles):
            handle.wait()
        dist.reduce_scatter(mine, [piece.contiguous() for piece in y.chunk(size(), 1)])
        dist.broadcast(z, src=2)
        return torch.cat(pieces, 1), mine, z

    compiler.check(Program(forward), data(6, 6))


@pytest.mark.ranks(2)
def test_a_graph_of_raw_c10d_ops(plugin):
    from tests.support.programs import trace

    def forward(x):
        dist.all_reduce(x)
        return x.sin()

    plugin.compare(plugin.compile(trace(forward, data(4)), [data(4)]), forward, data(4))


@pytest.mark.ranks(2)
@pytest.mark.stock_export
def test_variance_with_dynamic_shapes_stays_in_one_engine(plugin):
    def forward(x):
        variance, mean = torch.var_mean(x, 1, keepdim=True)
        return all_reduce((x - mean) / x.std(2, keepdim=True) + variance + x.var((1, 2), keepdim=True))

    compiled = plugin.compile(Program(forward), [profile((2, 4, 5), (3, 4, 5), (6, 4, 5))])
    plugin.compare(compiled, forward, data(6, 4, 5))


@pytest.mark.ranks(2)
def test_torch_compile_recompiles_on_one_rank_alone(plugin):
    plugins, launches = {}, 0

    def note(module, *_):
        nonlocal launches
        if hasattr(module, "serialized_engine"):
            before, launches = launches, cpp.launches_in((0, 1))
            plugins.setdefault(module, set()).add(launches - before)

    trt_collectives.enable(**plugin.options, symmetric=True)
    model = Program(lambda x, weight: all_reduce((x @ weight).sum(0)) + all_reduce(x.sum(0)), data(8, 8))
    compiled = torch.compile(model, backend="tensorrt", dynamic=False)
    with torch.nn.modules.module.register_module_forward_hook(note):
        for rows in (3, 3 + rank(), 3):
            assert_same(compiled(data(rows, 8)), model(data(rows, 8)))
    torch.compiler.reset()
    assert list(plugins.values()) == [{2}] * (1 + rank())
