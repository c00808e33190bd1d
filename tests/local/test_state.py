"""State in a process that has no process group."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

import trt_collectives
from tests.engine.test_state import (
    STEPS,
    Stateful,
    assert_follows_resets,
    assert_keeps_state,
    attributes,
    written_and_assigned,
)
from tests.support.programs import assert_same, clones, data, lower_export
from trt_collectives import CollectiveError, write_cache


@pytest.mark.parametrize("step", STEPS)
def test_a_lowered_module_keeps_state(step):
    model = Stateful(step, torch.cos)
    lowered = trt_collectives.lower(trt_collectives.export(model, (data(4),)))
    assert_keeps_state(lowered, Stateful(step, torch.cos), model)


def lowered_and_eager(step=written_and_assigned):
    return lower_export(model := Stateful(step, torch.cos), data(4)), model, Stateful(step, torch.cos)


@pytest.mark.parametrize(
    "called_as",
    [
        lambda lowered: lowered.forward,
        trt_collectives.lower,
        lambda lowered: lower_export(lowered, data(4)),
        lambda lowered: torch.compile(lowered, backend="eager"),
    ],
    ids=["forward", "lowered twice", "exported again", "torch.compile"],
)
def test_a_lowered_module_follows_assignments_between_calls(called_as):
    lowered, model, eager = lowered_and_eager()
    assert_follows_resets(called_as(lowered), model, eager)


def test_state_that_nobody_else_holds_stays_where_it_is():
    lowered, model, eager = lowered_and_eager()
    with torch.inference_mode():
        lowered(data(4)), eager(data(4))
    addresses = [each.data_ptr() for each in model.state()]
    assert_same(lowered(data(4)), eager(data(4)))
    assert [each.data_ptr() for each in model.state()] == addresses


def test_state_stays_where_a_cuda_graph_has_captured_it():
    lowered, model, eager = lowered_and_eager()
    with mock.patch("trt_collectives.capture.shared_state.is_being_captured", return_value=True):
        lowered(data(4)), eager(data(4))
    captured = model.state()
    assert_same([lowered(data(4)), captured], [eager(data(4)), eager.state()])


def test_two_modules_of_one_model_share_its_state():
    first, model, eager = lowered_and_eager()
    for module in (first, lower_export(model, data(4)), first):
        assert_same([module(data(4)), model.state()], [eager(data(4)), eager.state()])


def test_a_module_follows_what_is_left_of_its_model_and_keeps_none_of_it_alive():
    model, eager = Stateful(written_and_assigned, torch.cos), Stateful(written_and_assigned, torch.cos)
    lowered, gone = lower_export(torch.nn.Sequential(model), data(4)), weakref.ref(model)
    gc.collect()
    model.n, eager.n = torch.tensor(2), torch.tensor(2)
    assert_same(lowered(data(4)), eager(data(4)))
    del model
    gc.collect()
    assert gone() is None
    assert_same(lowered(data(4)), eager(data(4)))


def test_a_copy_begins_with_what_was_assigned_and_then_goes_its_own_way():
    lowered, model, eager = lowered_and_eager(attributes)
    model.plain, eager.plain = data(4, seed=20), data(4, seed=20)
    own = copy.deepcopy(lowered)
    model.plain = data(4, seed=21)
    before = clones(model.state())
    assert_keeps_state(own, eager)
    assert_same(model.state(), before)


def test_what_a_module_cannot_follow_is_refused():
    lowered, model, eager = lowered_and_eager(attributes)
    for value, message in ((None, "now a NoneType"), (data(4).half(), "now float16"), (model.listed[0], "shares mem")):
        model.plain = value
        with pytest.raises(CollectiveError, match=message):
            lowered(data(4))
    model.plain = eager.plain.clone()
    assert_same(lowered(data(4)), eager(data(4)))


def test_a_model_may_give_up_its_memory():
    lowered, model, eager = lowered_and_eager()
    model.to("meta")
    assert_keeps_state(lowered, eager)


def test_write_cache_in_eager():
    cache, update = data(3, 2, 8, 4), data(2, 2, 3, 4, seed=1)
    expected = cache.clone()
    expected[0, :, 5:], expected[1, :, :3] = update
    assert write_cache(cache, update, torch.tensor([5, 0])) is cache
    assert_same(cache, expected)


@pytest.mark.parametrize(
    ("update", "at", "message"),
    [
        (data(1, 2, 3, 4), [6], "outside the cache's 8 positions"),
        (data(1, 2, 3, 4), [-1], "outside the cache's 8 positions"),
        (data(1, 2, 3, 4).half(), [0], "an update of the cache's dtype"),
        (data(1, 2, 3, 4), [0.0], "positions of int32 or int64"),
        (data(1, 1, 3, 4), [0], r"not \[3, 2, 8, 4\], \[1, 1, 3, 4\] and \[1\]"),
        (data(2, 2, 3, 4), [0], r"not \[3, 2, 8, 4\], \[2, 2, 3, 4\] and \[1\]"),
    ],
)
def test_what_write_cache_refuses(update, at, message):
    cache = torch.zeros(3, 2, 8, 4)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        write_cache(cache, update, torch.tensor(at))
    assert not cache.any()
