"""Requests that go wrong on one rank, and serving from the first. The oracle is the unsharded model."""

import itertools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import trt_collectives
from tests.support import causal_lms
from tests.support.causal_lms import PAD, VOCABULARY, Collected, assert_generates_alike, prompts
from tests.support.compiler import on_the_device, require_plugins, running_engines
from tests.support.programs import rank
from trt_collectives import CollectiveError
from trt_collectives.integrations.torch.distributed import default_store
from trt_collectives.llm import runner
from trt_collectives.runtime.core import cpp

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(scope="module", autouse=True)
def engines():
    require_plugins()
    with running_engines(), on_the_device():
        yield


@pytest.fixture(scope="module")
def whole():
    return causal_lms.tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=30)


@pytest.fixture(scope="module")
def original(whole):
    return causal_lms.sharded(whole)


@pytest.fixture(scope="module")
def model(original):
    trt_collectives.enable(backend="plugin", timeout=120)
    return causal_lms.compiled(original)


@pytest.fixture(params=["at once", "deferred"])
def stops(request, monkeypatch):
    if request.param == "deferred":
        causal_lms.defer_stops(monkeypatch)


@pytest.fixture
def short_timeout(model):
    model.generate(**prompts(2), max_new_tokens=2)
    trt_collectives.connect(model, timeout=2)
    yield
    trt_collectives.connect(model, timeout=120)


def launches():
    return cpp.launches_in((0, 1))


def assert_in_step(model, whole):
    """A rank that is a request behind would get the tokens of the last one's seed."""
    arguments = prompts(3) | {"max_new_tokens": 3, "do_sample": True, "temperature": 5.0}
    for seed in (1, 2):
        torch.manual_seed(seed)
        expected = whole.generate(**arguments)
        torch.manual_seed(seed)
        assert torch.equal(model.generate(**arguments), expected)


def failing_at(call, error):
    """For any of generate's callbacks."""
    calls = itertools.count()

    def tick():
        if next(calls) == call:
            if error is not KeyboardInterrupt:
                raise error
            signal.raise_signal(signal.SIGINT)

    class Streamer(Collected):
        def put(self, tokens):
            tick()
            super().put(tokens)

    return {
        "streamer": Streamer(),
        "logits_processor": [lambda _, scores: tick() or scores],
        "stopping_criteria": [lambda tokens, _: tick() or tokens[:, 0] < 0],
    }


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
    (lambda: prompts(5, 5) | {"attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}, "row 1 .* pad on the left"),
    (lambda: prompts(2, 2) | {"attention_mask": torch.tensor([[0, 0], [1, 1]])}, "row 0 .* pad on the left"),
    (lambda: {"input_ids": torch.tensor([[5, PAD]])}, "pad on the left"),
    (lambda: prompts(2) | {"position_ids": torch.tensor([[0.5, 1.5]])}, "position_ids must be integers"),
    (lambda: prompts(2) | {"position_ids": torch.tensor([[30, 1]])}, "dynamic rotary embedding .* after 30"),
    (lambda: prompts(2) | {"position_ids": torch.tensor([[0, 27]])}, "from 0 to 30, but"),
    (lambda: prompts(2, 2) | {"pad_token_id": VOCABULARY}, "pad_token_id is 64"),
    (lambda: prompts(2, 2) | {"pad_token_id": None, "eos_token_id": [-1, 5]}, "pad_token_id is -1"),
    (lambda: prompts(3) | {"temprature": 2.0}, "temprature"),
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


@pytest.mark.parametrize("refusing", [(0,), (1,), (0, 1)], ids=str)
def test_what_one_rank_refuses_ends_on_all_before_any_collective(model, whole, refusing):
    before = launches()
    for request, message in REFUSED:
        with pytest.raises(ValueError if rank() in refusing else CollectiveError, match=message):
            model.generate(**request() if rank() in refusing else prompts(3), max_new_tokens=4)
    with pytest.raises(ValueError, match="inputs_embeds is not supported"):
        model(inputs_embeds=torch.ones(1, 3, 24))
    assert launches() == before
    assert_in_step(model, whole)


def test_the_last_position_and_an_end_token_that_never_comes_are_taken(model, whole):
    assert_generates_alike(model, whole, prompts(2), position_ids=torch.tensor([[0, 26]]), max_new_tokens=4)
    assert_generates_alike(model, whole, prompts(2, 2), pad_token_id=None, eos_token_id=-1)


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


@pytest.mark.parametrize("error", [BrokenPipeError, KeyboardInterrupt])
@pytest.mark.parametrize("callback", ["streamer", "logits_processor", "stopping_criteria"])
@pytest.mark.parametrize(("failing", "call"), [(0, 0), (0, 3), (1, 1)])
def test_a_callback_that_fails_on_one_rank_ends_the_request_on_all(model, whole, stops, error, callback, failing, call):
    arguments, expected = {"streamer": Collected()}, Collected()
    whole.generate(**prompts(3), max_new_tokens=7, streamer=expected)
    if rank() == failing:
        arguments[callback] = failing_at(call, error)[callback]
    message = None if rank() == failing else rf"rank {failing} of group \[0, 1\] failed in generate: {error.__name__}"
    before = launches()
    with pytest.raises(error if rank() == failing else CollectiveError, match=message):
        model.generate(**prompts(3), max_new_tokens=16, **arguments)
    *streamed, last = arguments["streamer"].items
    assert last == "end" and streamed == expected.items[: len(streamed)] and launches() - before < 16
    assert_generates_alike(model, whole, prompts(2), max_new_tokens=2)


def test_an_interrupt_at_any_line_of_a_request_and_at_another_on_each_rank(model, whole, stops):
    def generate(interrupted_at):
        """Returns how many lines ran from the reading of the arguments on, without the polls, whose number varies."""
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += event == "line" and (lines > 0 or frame.f_code.co_name == "_prepare")
            if event == "line" and lines == interrupted_at:
                signal.raise_signal(signal.SIGINT)
            name = frame.f_globals.get("__name__", "")
            return trace if name.startswith("trt_collectives") and not name.endswith("requests") else None

        sys.settrace(trace)
        try:
            model.generate(**prompts(3), max_new_tokens=4, streamer=Collected())
        finally:
            sys.settrace(None)
        return lines

    total, handler = min(generate(-1) for _ in range(2)), signal.getsignal(signal.SIGINT)
    for share in torch.rand(12, 2, generator=torch.Generator().manual_seed(0), device="cpu")[:, rank()].tolist():
        with pytest.raises((KeyboardInterrupt, CollectiveError)) as raised:
            generate(1 + int(share * total * 0.9))
        assert "KeyboardInterrupt" in repr(raised.value) and signal.getsignal(signal.SIGINT) is handler
        assert_generates_alike(model, whole, prompts(3), max_new_tokens=2)


def test_a_streamer_that_fails_after_the_last_token_costs_its_peers_nothing(model, whole):
    if rank() == 0:
        with pytest.raises(BrokenPipeError):
            model.generate(**prompts(3), max_new_tokens=2, streamer=failing_at(2, BrokenPipeError)["streamer"])
    else:
        assert_generates_alike(model, whole, prompts(3), max_new_tokens=2)
    assert_in_step(model, whole)


def test_a_second_request_that_only_one_rank_gets_too_early(model, whole):
    def ask_again(tokens, _scores):
        if tokens.shape[1] == 4:
            with pytest.raises(CollectiveError, match="generating already"):
                model.generate(**prompts(2), max_new_tokens=2)
        return tokens[:, 0] < 0

    model.generate(**prompts(3), max_new_tokens=3, stopping_criteria=[ask_again] * (rank() == 0))
    if rank() == 1:
        with pytest.raises(CollectiveError, match=r"rank 0 .* generating already"):
            model.generate(**prompts(2), max_new_tokens=2)
    assert_in_step(model, whole)


def test_the_reader_of_a_streamer_in_a_thread_is_not_left_waiting(model, tmp_path):
    tokenizer = causal_lms.save_checkpoint(causal_lms.tiny(), tmp_path)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(model.generate, **prompts(3), max_new_tokens=30 * rank() + 1, streamer=streamer)
        assert "".join(streamer) == ""
    assert "max_length=20" in str(result.exception())


@pytest.mark.parametrize("comes_with", ["the same", "the next"])
def test_a_rank_that_is_late_or_leaves_a_request_out(model, whole, short_timeout, comes_with):
    message = r"rank 1 of group \[0, 1\] did not arrive at generate within 2 s"
    if rank() == 0:
        with pytest.raises(TimeoutError, match=message):
            model.generate(**prompts(4), max_new_tokens=2)
    dist.barrier()
    if rank() == 1 and comes_with == "the same":
        with pytest.raises(TimeoutError, match=message):
            model.generate(**prompts(4), max_new_tokens=2)
    assert_in_step(model, whole)


def test_a_follower_serves_whatever_the_first_rank_asks_for(model, whole, stops):
    if rank() == 1:
        model.follow()
    else:
        assert_generates_alike(model, whole, prompts(5, 2, 3))
        assert_generates_alike(model, whole, prompts(2), position_ids=torch.tensor([[4, 9]]))
        plain = whole.generate(**prompts(5, 3), max_new_tokens=8)
        ends = [int(plain[0, 6]), int(plain[1, 9])]
        assert_generates_alike(model, whole, prompts(5, 3), max_new_tokens=8, eos_token_id=ends)
        assert_generates_alike(model, whole, prompts(4), stopping_criteria=[lambda x, _: x[:, 0] * 0 + x.shape[1] > 6])
        for request, message in REFUSED:
            with pytest.raises(ValueError, match=message):
                model.generate(**request(), max_new_tokens=4)
        for error in (BrokenPipeError, KeyboardInterrupt):
            with pytest.raises(error):
                model.generate(**prompts(3), max_new_tokens=9, streamer=failing_at(3, error)["streamer"])
        assert_generates_alike(model, whole, prompts(1))
        model.release()
    assert_in_step(model, whole)


@pytest.mark.parametrize("is_first_request", [False, True])
def test_a_follower_idles_past_the_timeout(model, whole, short_timeout, is_first_request):
    if is_first_request:
        trt_collectives.disconnect()
        trt_collectives.connect(model, timeout=120)
        trt_collectives.connect(model, timeout=2)
    if rank() == 1:
        model.follow()
    else:
        time.sleep(2.5)
        assert_generates_alike(model, whole, prompts(3))
        model.release()


def test_a_follower_that_is_short_of_memory_fails_that_request_and_serves_the_next(model, whole, monkeypatch):
    model.runner.free()
    if rank() == 1:
        errors = [torch.OutOfMemoryError("out of memory"), mock.DEFAULT]
        monkeypatch.setattr(runner, "KVCache", mock.Mock(wraps=runner.KVCache, side_effect=errors))
        model.follow()
    else:
        with pytest.raises(CollectiveError, match=r"rank 1 .* failed in follow: OutOfMemoryError"):
            model.generate(**prompts(3), max_new_tokens=2)
        assert_generates_alike(model, whole, prompts(3))
        model.release()


def test_follow_and_release_in_the_wrong_place(model, whole):
    with pytest.raises(ValueError, match=("follow is for the model's other", "release is for the model's")[rank()]):
        (model.follow, model.release)[rank()]()
    with pytest.raises(CollectiveError, match="rank 0 is in release, but rank 1 is in generate"):
        model.generate(**prompts(3), max_new_tokens=2) if rank() else model.release()
    assert_in_step(model, whole)


def test_a_peer_hears_of_a_refusal_after_the_first_rank_has_disconnected(model, whole):
    assert_in_step(model, whole)
    if rank() == 0:
        with pytest.raises(ValueError, match="beam search"):
            model.generate(**prompts(3), num_beams=2)
        trt_collectives.disconnect()
    dist.barrier()
    if rank() == 1:
        with pytest.raises(CollectiveError, match="beam search"):
            model.generate(**prompts(3), max_new_tokens=2)
        trt_collectives.disconnect()
    trt_collectives.connect(model)
    assert_in_step(model, whole)


def test_requests_leave_nothing_behind(model):
    """Under mpirun the job's store is a file, which never shrinks."""
    store, file, sizes = model._peers.team("generate")._find_store(), default_store()._underlying_non_prefix_store, []
    for _ in range(3):
        for _ in range(3):
            model.generate(**prompts(3), max_new_tokens=1)
        dist.barrier()
        sizes.append((store.num_keys(), os.path.getsize(file.path) if isinstance(file, dist.FileStore) else 0))
        dist.barrier()
    assert len(set(sizes)) == 1


def test_a_release_that_is_refused_releases_no_one(model, whole):
    def release(tokens, _scores):
        with pytest.raises(CollectiveError, match="generating already"):
            model.release()
        return tokens[:, 0] >= 0

    if rank() == 1:
        model.follow()
    else:
        model.generate(**prompts(3), max_new_tokens=3, stopping_criteria=[release])
        assert_generates_alike(model, whole, prompts(3))
        model.release()


def test_an_original_whose_weights_are_overwritten_on_one_rank(model, whole, original, tmp_path):
    weight = original.model.norm.weight.data
    weight *= 1 + rank()
    try:
        with pytest.raises(CollectiveError, match="weights have been overwritten"):
            model.generate(**prompts(3), max_new_tokens=2)
        with pytest.raises(CollectiveError, match="weights have been overwritten"):
            model.save(tmp_path)
    finally:
        weight /= 1 + rank()
    assert_in_step(model, whole)
