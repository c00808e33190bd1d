"""Requests to one sharded model from ``compile_causal_lm``. The oracle is the unsharded model's own ``generate``."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import causal_lms, cuda_graphs
from tests.support.causal_lms import VOCABULARY, assert_generates_alike, prompts
from tests.support.compiler import HAS_GPU, device, engines_of, needs_double, require_plugins, running_engines
from tests.support.fast_export import fast_export
from tests.support.programs import rank
from trt_collectives import CollectiveError
from trt_collectives.generation import layout, runner
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(scope="module", autouse=True)
def engines():
    require_plugins()
    with running_engines(), torch.device(device()):
        yield


@pytest.fixture(scope="module")
def whole():
    return causal_lms.tiny(num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(whole):
    trt_collectives.enable(backend="plugin", fused_all_reduce=True, timeout=120)
    with mock.patch.object(layout, "_LONGEST_CALL", 8), fast_export():
        return causal_lms.compiled(causal_lms.sharded(whole))


class Collected(transformers.generation.BaseStreamer):
    def __init__(self):
        self.items = []

    def put(self, tokens):
        self.items.append(tokens.tolist())

    def end(self):
        self.items.append("end")


def launches():
    return cpp.launches_in((0, 1))


def test_one_engine_holds_everything_and_writes_this_ranks_heads_in_place(model):
    report = trt_collectives.explain(model)
    assert (report.engines, report.in_pytorch) == (1, {})
    assert [(c.strategy, c.epilogue) for c in report.collectives] == [("fused", "residual+rms_norm")] * 4
    [engine] = engines_of(model.step)
    assert len(engine.aliased_io) == 4 and engine.engine.num_optimization_profiles == 2
    assert [cache.shape for cache in model.runner.caches] == [(3, 1, 20, 8)] * 4


@pytest.mark.parametrize("lengths", [(5,), (1,), (1, 1), (4, 4, 4), (6, 1, 3), (14,), (9, 2), (3, 14)], ids=str)
def test_greedy_tokens_and_logits(model, whole, lengths):
    """Past 8 tokens, a prompt takes two calls. The longest fill the cache."""
    assert_generates_alike(model, whole, prompts(*lengths))


def test_the_first_ranks_seed_decides_what_all_sample(model, whole):
    arguments = prompts(5, 3) | {"max_new_tokens": 10, "do_sample": True, "temperature": 3.0, "top_p": 0.9}
    arguments |= {"repetition_penalty": 1.3, "output_scores": True, "return_dict_in_generate": True}
    streamed, expected_stream = Collected(), Collected()
    torch.manual_seed(7 + rank())
    actual = model.generate(**arguments, streamer=streamed)
    torch.manual_seed(7)
    expected = whole.generate(**arguments, streamer=expected_stream)
    assert torch.equal(actual.sequences, expected.sequences) and streamed.items == expected_stream.items
    torch.testing.assert_close(actual.scores, expected.scores, rtol=0, atol=2e-4)
    assert not torch.equal(whole.generate(**arguments).sequences, expected.sequences)


def test_greedy_tokens_are_the_first_ranks_even_if_the_logits_differ(model, whole):
    bias = [lambda _, scores: scores + 100 * rank() * (torch.arange(VOCABULARY) == 9)]
    tokens = model.generate(**prompts(4), max_new_tokens=5, logits_processor=bias)
    assert torch.equal(tokens, whole.generate(**prompts(4), max_new_tokens=5))


def test_rows_end_at_their_own_end_tokens(model, whole):
    plain = whole.generate(**prompts(5, 3), max_new_tokens=8)
    ends = [int(plain[0, 6]), int(plain[1, 9])]
    assert whole.generate(**prompts(5, 3), max_new_tokens=8, eos_token_id=ends).shape[1] < plain.shape[1]
    assert_generates_alike(model, whole, prompts(5, 3), max_new_tokens=8, eos_token_id=ends)


@pytest.mark.parametrize("stopping_rank", [0, 1])
def test_all_ranks_stop_when_one_does(model, whole, stopping_rank):
    criteria = [lambda tokens, _: torch.tensor([tokens.shape[1] >= 7])] if rank() == stopping_rank else []
    tokens = model.generate(**prompts(4), max_new_tokens=10, stopping_criteria=criteria)
    assert torch.equal(tokens, whole.generate(**prompts(4), max_new_tokens=3))


def test_a_criterion_with_an_end_token_of_its_own(model, whole):
    class Stop(transformers.StoppingCriteria):
        eos_token_id = int(whole.generate(**prompts(4), max_new_tokens=3)[0, -1])

        def __call__(self, tokens, _scores):
            return tokens[:, -1] == self.eos_token_id

    assert_generates_alike(model, whole, prompts(4), stopping_criteria=[Stop()])


def test_the_stop_check_that_transformers_defers_on_a_gpu(model, whole, monkeypatch):
    """It runs a step too many, and takes that back."""
    if not HAS_GPU:
        deferred = transformers.generation.utils.DeferredStopCheck
        monkeypatch.setattr(deferred, "is_supported", lambda _, cache, *args, **kwargs: cache is None)
        monkeypatch.setattr(torch, "Event", mock.Mock())
    arguments = prompts(4) | {"max_new_tokens": 16, "output_scores": True, "return_dict_in_generate": True}
    plain = whole.generate(**arguments).sequences[0]
    for end in (None, int(plain[7])):
        streamed, expected_stream = Collected(), Collected()
        actual = model.generate(**arguments, eos_token_id=end, streamer=streamed)
        expected = whole.generate(**arguments, eos_token_id=end, streamer=expected_stream)
        assert torch.equal(actual.sequences, expected.sequences) and streamed.items == expected_stream.items
        torch.testing.assert_close(actual.scores, expected.scores, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "arguments", [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 2}], ids=str
)
def test_settings_of_the_cache_that_change_no_token_are_taken(model, whole, arguments):
    tokens = model.generate(**prompts(5, 3), max_new_tokens=4, **arguments)
    assert torch.equal(tokens, whole.generate(**prompts(5, 3), max_new_tokens=4))


def test_a_prompt_on_the_cpu_without_a_mask(model, whole):
    input_ids = prompts(4)["input_ids"]
    tokens = model.generate(input_ids.cpu(), max_new_tokens=4, max_time=600.0)
    assert tokens.is_cpu and tokens.tolist() == whole.generate(input_ids, max_new_tokens=4).tolist()


def test_a_request_in_inference_mode_and_one_on_another_thread(model, whole):
    with torch.inference_mode():
        assert_generates_alike(model, whole, prompts(4))
    with ThreadPoolExecutor() as threads:
        threads.submit(assert_generates_alike, model, whole, prompts(5)).result()


@needs_double
def test_decode_replays_one_graph_for_each_span_and_reads_no_more_of_the_cache(model, whole, monkeypatch):
    monkeypatch.setattr(runner, "SPAN_STEP", 8)
    attention = next(step for step in engines_of(model.step)[0].executor.steps if step.kind == "ATTENTION_OUTPUT")
    seen, replays = [], mock.create_autospec(cuda_graphs.CUDAGraph.replay, side_effect=cuda_graphs.CUDAGraph.replay)

    def watch(query, keys, *others, stock=attention.function):
        seen.append((tuple(query.shape[:3]), tuple(keys.shape[:3])))
        return stock(query, keys, *others)

    assert_generates_alike(model, whole, prompts(4, 2), max_new_tokens=16)
    monkeypatch.setattr(attention, "function", watch)
    monkeypatch.setattr(cuda_graphs.CUDAGraph, "replay", replays)
    before = launches()
    assert_generates_alike(model, whole, prompts(4, 2), max_new_tokens=16)
    spans = [8] * 4 + [16] * 8 + [20] * 3
    assert seen == [((2, 2, 4), (2, 1, 4)), *(((2, 2, 1), (2, 1, span)) for span in spans)]
    # The host runs prefill, and for each span a first step and a capture.
    assert launches() - before == 4 * (1 + 3 * 2) and replays.call_count == len(spans) - 3


REFUSED = [
    (lambda: prompts(2, 2, 2, 2), "4 sequences, but .* max_batch=3"),
    (lambda: prompts(2, 2) | {"do_sample": True, "num_return_sequences": 2}, "4 sequences"),
    (lambda: prompts(17), "17 tokens of prompt and 4 new .* max_new_tokens=3 or less"),
    (lambda: prompts(25), "max_length=20; shorten the prompt"),
    (lambda: {"input_ids": torch.tensor([[1, VOCABULARY]])}, "the token 64, but the model has 64"),
    (lambda: {"input_ids": torch.tensor([[1, -1]])}, "the token -1"),
    (lambda: {"input_ids": torch.ones(1, 2)}, "must be integers"),
    (lambda: {"input_ids": torch.ones(1, 0, dtype=torch.int64)}, "one token at least"),
    (lambda: prompts(3) | {"attention_mask": torch.tensor([[0, 1]])}, "attention_mask has shape"),
    (lambda: prompts(3) | {"attention_mask": torch.tensor([[1, 1]])}, r"attention_mask or .* has shape \[1, 2\]"),
    (lambda: prompts(3) | {"position_ids": torch.tensor([[0, 1]])}, "position_ids has shape"),
    (lambda: prompts(3) | {"num_beams": 2}, "beam search is not supported"),
    (lambda: prompts(3) | {"penalty_alpha": 0.5, "top_k": 3}, "contrastive search is not supported"),
    (lambda: prompts(3) | {"prompt_lookup_num_tokens": 2}, "assisted generation is not supported"),
    (lambda: prompts(3) | {"guidance_scale": 2.0}, "guidance_scale is not supported"),
    (lambda: prompts(3) | {"output_hidden_states": True}, "output_hidden_states is not supported"),
    (lambda: prompts(3) | {"past_key_values": transformers.DynamicCache()}, "cache is not supported"),
    (lambda: prompts(3) | {"cache_implementation": "quantized"}, "'quantized' is not supported"),
    (lambda: prompts(3) | {"cache_implementation": "paged"}, "'paged' is not supported"),
    (lambda: prompts(3) | {"custom_generate": print}, "custom_generate is not supported"),
    (lambda: {"inputs_embeds": torch.ones(1, 3, 24)}, "inputs_embeds is not supported"),
]


def test_what_cannot_be_done_is_refused_before_any_collective(model, whole):
    """Only one rank asks, so a collective would never end."""
    before = launches()
    for request, message in REFUSED if rank() == 1 else []:
        with pytest.raises(ValueError, match=message):
            model.generate(**request(), max_new_tokens=4)
    with pytest.raises(TypeError, match="only by its generate"):
        model(**prompts(3))
    assert launches() == before
    assert_generates_alike(model, whole, prompts(3))


@pytest.mark.parametrize(
    ("request_of", "part"),
    [
        (lambda: prompts(4, seed=rank()), "prompts"),
        (lambda: prompts(4 + rank()), "prompts"),
        (lambda: prompts(4) | {"max_new_tokens": 3 + rank()}, "lengths to generate"),
        (lambda: prompts(4) | {"eos_token_id": 3 + rank()}, "end or padding tokens"),
    ],
)
def test_ranks_with_different_requests_all_hear_of_it(model, whole, request_of, part):
    with pytest.raises(CollectiveError, match=f"different {part}"):
        model.generate(**{"max_new_tokens": 3} | request_of())
    assert_generates_alike(model, whole, prompts(3), max_new_tokens=2)


def test_a_request_that_fails_leaves_nothing_to_the_next(model, whole):
    def spoil_and_fail(tokens, _scores):
        if tokens.shape[1] == 12:
            for cache in model.runner.caches:
                cache[cache != 0] = torch.nan
            model.generate(**prompts(2), max_new_tokens=1)
        return torch.zeros(3, dtype=torch.bool)

    with pytest.raises(CollectiveError, match="generating already"):
        model.generate(**prompts(7, 7, 5), max_new_tokens=10, stopping_criteria=[spoil_and_fail])
    assert not any(cache.any() for cache in model.runner.caches)
    assert_generates_alike(model, whole, prompts(2, 1))


@pytest.mark.stock_export
def test_it_is_saved_and_loaded(model, whole, tmp_path, monkeypatch):
    folders = [tmp_path / "new"]
    dist.broadcast_object_list(folders)
    monkeypatch.setattr(model, "generation_config", transformers.GenerationConfig(max_new_tokens=3, pad_token_id=0))
    model.save(folders[0])
    dist.barrier()
    assert sorted(path.name for path in folders[0].iterdir()) == ["rank0.pt2", "rank1.pt2"]
    # No graph of an earlier request is left to stand in the way.
    trt_collectives.disconnect()
    loaded = trt_collectives.load_causal_lm(folders[0])
    trt_collectives.connect(model)
    assert type(loaded.config) is type(whole.config) and loaded.generate(**prompts(2)).shape == (1, 5)
    for lengths in ((9, 2, 5), (1,)):
        assert_generates_alike(loaded, whole, prompts(*lengths))
    assert trt_collectives.explain(loaded).in_pytorch == {}
