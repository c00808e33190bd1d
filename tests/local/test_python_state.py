"""What forward keeps outside its tensors is refused unless it changes nothing, and tracing leaves it as it was."""

import functools
import inspect
import random
import time
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import is_fake

import trt_collectives
from tests.support.programs import all_reduce, assert_same, data, lower_export
from trt_collectives import CaptureError

Pair = namedtuple("Pair", "first second")
ROWS = ({0: torch.export.Dim("rows", min=1, max=8)},)


class Keeping(torch.nn.Module):
    calls = 0

    def __init__(self, step):
        super().__init__()
        self.step, self.linear = step, torch.nn.Linear(2, 2).requires_grad_(False)
        self.linear.load_state_dict({"weight": data(2, 2), "bias": data(2)})
        self.register_buffer("cache", torch.zeros(8, 2))
        self.n, self.scalar, self.array, self.is_first, self.kept = 0, np.int64(0), np.zeros(2), True, None
        self.log, self.seen, self.counts, self.draw = [], set(), Counter(a=1), random.Random(0)
        self.k = [[torch.zeros(3, 2)], {"in": (deque([torch.ones(3, 2)]), Pair(0, torch.ones(3, 2)))}]
        self.objects = defaultdict(list, a=[SimpleNamespace(inner=OrderedDict(h=torch.zeros(3, 2), n=[0]))])

    def forward(self, x):
        return self.step(self, x * 2)

    def tensors(self):
        queue, pair = self.k[1]["in"]
        return [self.cache, self.k[0][0], *queue, pair.second, self.objects["a"][0].inner["h"]]

    def containers(self):
        return [self.k, *self.k, *self.k[1]["in"], self.log, self.seen, self.array, self.objects, *self.objects["a"]]

    def described(self):
        assert not any(map(is_fake, self.tensors()))
        return repr(vars(self)), self.calls, self.draw.getstate(), list(map(id, [*self.tensors(), *self.containers()]))


def counter(m, x):
    m.n += 1
    return x * m.n


def unread_counter(m, x):
    m.scalar += 1
    return x


def in_the_class(m, x):
    Keeping.calls += 1
    return x * m.calls


def array(m, x):
    m.array[1] += 1
    return x * m.array[1]


def position(m, x):
    m.n += len(x)
    m.cache[m.n : m.n + len(x)] = x
    return m.cache.sum(0)


def first_call(m, x):
    m.is_first, was_first = False, m.is_first
    return x * 2 if was_first else x


def first_call_clears(m, x):
    m.is_first, _ = False, m.is_first and m.cache.zero_()
    return m.cache.add_(x[0]) * 1


def growing_list(m, x):
    m.log.append(x)
    return sum(m.log)


def growing_set(m, x):
    m.seen.add(len(m.seen))
    return x


def counts(m, x):
    m.counts["a"] += 1
    return x


def deep_counter(m, x):
    m.objects["a"][0].inner["n"][0] += 1
    return x


def for_a_look(m, x):
    m.kept = x.sum()
    return x


def first_input(m, x):
    m.kept = x.clone() if m.kept is None else m.kept
    return x - m.kept


def lazy_state(m, x):
    m.kept = torch.zeros(2) if m.kept is None else m.kept
    return x + m.kept.add_(1)


def lazy_noise(m, x):
    m.kept = torch.randn(2) if m.kept is None else m.kept
    return x + m.kept


def first_state(m, x):
    m.kept = m.cache * 2 if m.kept is None else m.kept
    return m.cache.add_(x[0]) + m.kept


def clock(m, x):
    m.kept = time.perf_counter()
    return x


def draws(m, x):
    scale = m.draw.random()
    return x * scale


def first_size(m, x):
    m.kept = x.shape[0] if m.kept is None else m.kept
    return x / m.kept


FROZEN = [
    *(counter, unread_counter, array, position, first_call, first_call_clears, growing_list, growing_set, counts),
    *(deep_counter, for_a_look, first_input, lazy_state, lazy_noise, first_state, clock, draws, first_size),
    in_the_class,
]


@pytest.mark.parametrize("step", FROZEN)
def test_a_change_that_a_graph_would_freeze_is_refused_at_its_line(step):
    before = (model := Keeping(step)).described()
    line = inspect.getsourcelines(step)[1] + 1
    with pytest.raises(CaptureError, match=rf"the model sets \S+ at {__file__}:{line}\b.*; \w+"):
        trt_collectives.export(model, (data(3, 2),), dynamic_shapes=ROWS if step is first_size else None)
    assert model.described() == before


def in_place(x):
    dist.all_reduce(x)
    return x


@pytest.mark.parametrize("reduce", [all_reduce, in_place])
@pytest.mark.parametrize(
    "export", [trt_collectives.export, torch.export.export, functools.partial(torch.export.export, strict=True)]
)
def test_so_it_is_with_collectives(world, export, reduce):
    before = (model := Keeping(lambda m, x: counter(m, reduce(x)))).described()
    with trt_collectives.offline(), pytest.raises(CaptureError, match="the model sets n at"):
        export(model, (data(3, 2),))
    assert model.described() == before


def lazy_mask(m, x):
    if m.is_first:
        m.kept, m.is_first = x.new_zeros(2, 2), False
        m.kept[0] = m.linear.weight.t()[1]
    return x @ m.kept


def table_for_each_size(m, x):
    if m.n < x.shape[0]:
        m.n, m.kept = x.shape[0], torch.arange(x.shape[0]).to(x)
    return x * m.kept[: x.shape[0], None]


def table_that_is_replaced(m, x):
    if m.is_first:
        m.is_first, m.k[0][0] = False, torch.arange(8.0)
    m.cache = m.cache + x[0]
    return x * m.k[0][0][2] + m.cache[0]


def same_each_time(m, x):
    m.n, m.kept = 5, {"scale": torch.ones(2), "act": lambda x: x.sin()}
    m.seen.add("called")
    return m.kept["act"](x) * m.n + m.cache.add_(x[0])[0]


def put_back(m, x):
    m.log.append(x)
    m.n += 1
    y = m.log.pop() * m.n
    m.n -= 1
    return y


def hook_on_first_call(m, x):
    if m.is_first:
        m.linear.register_forward_hook(lambda _module, _inputs, y: y + 1)
        m.is_first = False
    return m.linear(x) * x.sum().item()


@pytest.mark.parametrize(
    "step", [lazy_mask, table_for_each_size, table_that_is_replaced, same_each_time, put_back, hook_on_first_call]
)
def test_a_change_that_alters_no_later_call_is_taken(step):
    model, eager = Keeping(step), Keeping(step)
    before = model.described()
    lowered = lower_export(model, data(3, 2), dynamic_shapes=ROWS)
    assert model.described() == before
    for rows in (3, 5, 2):
        assert_same(lowered(data(rows, 2)), eager(data(rows, 2)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_computes_in_each_call_is_no_state():
    model = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))
    lowered = lower_export(model, data(3, 2))
    assert "copy_" not in lowered.code
    assert_same(lowered(data(3, 2)), model(data(3, 2)))


def nested(m, x):
    queue, pair = m.k[1]["in"]
    m.k[0][0] = m.k[0][0] + x
    queue.append(queue.pop() * 0.5 + x)
    m.k[1]["in"] = queue, pair._replace(second=pair.second + queue[0])
    return m.objects["a"][0].inner["h"].add_(m.k[0][0] + pair.second) * 2


def test_state_in_nested_containers():
    model, eager = Keeping(nested), Keeping(nested)
    before = model.described()
    lowered = lower_export(model, data(3, 2))
    assert model.described() == before
    for seed in range(3):
        assert_same([lowered(data(3, 2, seed=seed)), model.tensors()], [eager(data(3, 2, seed=seed)), eager.tensors()])


@pytest.mark.parametrize("has_process_group", [False, True])
def test_a_failed_trace_leaves_the_model_as_it_was(request, has_process_group):
    def failing(m, x):
        for step in (array, growing_list, growing_set, counts, deep_counter, draws):
            step(m, x)
        m.k[0][0] = all_reduce(x) if has_process_group else x
        m.objects["b"].append(m.k[1]["in"][0].pop().mul_(2))
        raise ZeroDivisionError

    if has_process_group:
        request.getfixturevalue("world")
    before = (model := Keeping(failing)).described()
    with pytest.raises(ZeroDivisionError):
        trt_collectives.export(model, (data(3, 2),))
    assert model.described() == before
