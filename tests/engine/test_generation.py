"""Requests to one sharded model from ``compile_causal_lm``. The oracle is the unsharded model's own ``generate``."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import trt_collectives
from tests.support import causal_lms, cuda_graphs, fake_gpu
from tests.support.causal_lms import VOCABULARY, Collected, assert_generates_alike, prompts
from tests.support.compiler import (
    engines_of,
    needs_fake_gpu,
    on_the_device,
    require_plugins,
    running_engines,
)
from tests.support.programs import rank
from tests.support.trt_runtime import CudaEngine, ExecutionContext
from trt_collectives import CollectiveError
from trt_collectives.llm import layout, runner
from trt_collectives.runtime import connection
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(scope="module", autouse=True)
def engines():
    require_plugins()
    with running_engines(), on_the_device():
        yield


@pytest.fixture(scope="module")
def whole():
    return causal_lms.tiny(num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(whole):
    trt_collectives.enable(backend="plugin", timeout=120)
    with mock.patch.object(layout, "PREFILL_TOKENS", 12):
        return causal_lms.compiled(causal_lms.sharded(whole))


def launches():
    return cpp.launches_in((0, 1))


def test_two_engines_hold_everything_with_both_kernels_by_default(model):
    report = trt_collectives.explain(model)
    assert (report.engines, report.in_pytorch) == (2, {})
    assert [(c.strategy, c.epilogue) for c in report.collectives] == [("fused", "residual+rms_norm")] * 8
    assert [(state.is_aliased, state.bytes) for state in report.state] == [(True, 3 * 20 * 8 * 4)] * 4
    assert "2 layer(s) decode with our kernel" in str(report) and "2 heads of 8 on 1 KV head(s), RoPE" in str(report)
    [prefill], [decode] = engines_of(model.prefill), engines_of(model.decode)
    assert model.layout.prefill_profiles == [(3, 4), (1, 12)] and prefill.cuda_engine.num_optimization_profiles == 2
    assert set(model.weights) <= {*prefill.bindings.inputs} & {*decode.bindings.inputs}
    # Only for this compilation.
    assert not trt_collectives.options.with_defaults({}).fused_all_reduce


@pytest.mark.parametrize("lengths", [(5,), (1,), (1, 1), (4, 4, 4), (6, 1, 3), (14,), (9, 2), (3, 14)], ids=str)
def test_greedy_tokens_and_logits(model, whole, lengths):
    """Past 12 tokens of one row, or 4 of several, a prompt takes further calls. The longest fill the cache."""
    assert_generates_alike(model, whole, prompts(*lengths))


@pytest.mark.parametrize(
    "mask",
    [
        [[1, 0, 1, 1, 0, 0, 1], [0, 0, 1, 0, 1, 1, 1]],
        [[0, 0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 1, 1, 1]],
    ],
    ids=["holes", "nearly all hidden"],
)
def test_a_mask_with_holes_and_positions_of_ones_own(model, whole, mask):
    request = prompts(*[7] * len(mask)) | {"attention_mask": torch.tensor(mask)}
    assert_generates_alike(model, whole, request)
    assert_generates_alike(model, whole, request | {"position_ids": torch.arange(5, 19, 2).expand(len(mask), -1)})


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
    # The row that has ended is padded, also on a rank without the criterion.
    request = prompts(4, 4) | {"max_new_tokens": 6}
    expected = whole.generate(**request, stopping_criteria=[Stop()])
    assert expected[0, -1] == causal_lms.PAD
    assert torch.equal(model.generate(**request, stopping_criteria=[Stop()] * rank()), expected)


def test_the_stop_check_that_transformers_defers_on_a_gpu(model, whole, monkeypatch):
    """It runs a step too many, and takes that back."""
    causal_lms.defer_stops(monkeypatch)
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


@needs_fake_gpu
def test_decode_is_captured_once_for_each_batch_size_and_no_profile_is_switched(model, whole, monkeypatch):
    def spy(owner, name):
        monkeypatch.setattr(owner, name, mock.create_autospec(method := getattr(owner, name), side_effect=method))
        return getattr(owner, name)

    model.runner.free()
    captures, replays = (spy(cuda_graphs.CUDAGraph, name) for name in ("capture_begin", "replay"))
    switches = spy(ExecutionContext, "set_optimization_profile_async")
    assert_generates_alike(model, whole, prompts(4, 2), max_new_tokens=2)
    assert (captures.call_count, replays.call_count, switches.call_count) == (1, 0, 1)

    before = launches()
    assert_generates_alike(model, whole, prompts(3, 4, seed=1), max_new_tokens=16)
    # The host launches prefill's collectives, and one for each token.
    assert (launches() - before, captures.call_count, replays.call_count) == (4 + 16, 1, 15)
    for lengths in ((13,), (2, 4), (1,), (4, 4)):
        assert_generates_alike(model, whole, prompts(*lengths), max_new_tokens=3)
    assert (captures.call_count, switches.call_count) == (2, 1)


def test_its_graphs_do_not_stand_in_the_way_of_disconnecting(model, whole):
    assert_generates_alike(model, whole, prompts(4))
    trt_collectives.disconnect()
    trt_collectives.connect(model)
    assert_generates_alike(model, whole, prompts(4))


def test_a_cache_that_one_rank_cannot_allocate_raises_on_all(model, whole, monkeypatch):
    model.runner.free()
    with monkeypatch.context() as patch:
        if rank() == 1:
            patch.setattr(runner, "KVCache", mock.Mock(side_effect=torch.OutOfMemoryError("out of memory")))
        with pytest.raises((CollectiveError, torch.OutOfMemoryError), match="out of memory"):
            model.generate(**prompts(3), max_new_tokens=2)
    assert (model.runner.cache is None) == (rank() == 1)
    assert_generates_alike(model, whole, prompts(3))


@needs_fake_gpu
def test_a_context_that_one_rank_cannot_make_raises_on_all(model, whole, monkeypatch):
    model.runner.free()
    assert_generates_alike(model, whole, prompts(3))
    with monkeypatch.context() as patch:
        if rank() == 1:
            patch.setattr(CudaEngine, "create_execution_context", lambda *_: None)
        with pytest.raises(CollectiveError, match="execution context"):
            model.generate(**prompts(3, 2), max_new_tokens=2)
    assert_generates_alike(model, whole, prompts(3, 2))


@needs_fake_gpu
def test_releasing_its_graphs_waits_for_no_collective(model, whole):
    """After a failure one may be stuck, which only the abort in ``disconnect`` ends."""
    assert_generates_alike(model, whole, prompts(3))
    with mock.patch.object(fake_gpu, "synchronize") as synchronize:
        connection.current().release_graphs()
    synchronize.assert_not_called()
    assert_generates_alike(model, whole, prompts(3))


@needs_fake_gpu
def test_a_call_that_tensorrt_refuses_raises(model, whole):
    refusing = mock.patch.object(ExecutionContext, "execute_async_v3", return_value=False)
    with refusing, pytest.raises(CollectiveError, match="TensorRT refused to run the engine"):
        model.generate(**prompts(3), max_new_tokens=2)
    assert_generates_alike(model, whole, prompts(3))


def test_a_request_that_fails_leaves_nothing_to_the_next(model, whole):
    def spoil_and_fail(tokens, _scores):
        if tokens.shape[1] == 12:
            for cache in model.runner.cache.tensors:
                cache[cache != 0] = torch.nan
            model.generate(**prompts(2), max_new_tokens=1)
        return torch.zeros(3, dtype=torch.bool)

    with pytest.raises(CollectiveError, match="generating already"):
        model.generate(**prompts(7, 7, 5), max_new_tokens=10, stopping_criteria=[spoil_and_fail])
    assert not any(cache.any() for cache in model.runner.cache.tensors)
    assert_generates_alike(model, whole, prompts(2, 1))
