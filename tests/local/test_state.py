"""State in a process that has no process group."""

import pytest
import torch

import trt_collectives
from tests.engine.test_state import STEPS, Stateful, assert_keeps_state
from tests.support.programs import assert_same, data
from trt_collectives import write_cache


@pytest.mark.parametrize("step", STEPS)
def test_a_lowered_module_keeps_state(step):
    model = Stateful(step, torch.cos)
    lowered = trt_collectives.lower(trt_collectives.export(model, (data(4),)))
    assert_keeps_state(lowered, Stateful(step, torch.cos), model)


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
