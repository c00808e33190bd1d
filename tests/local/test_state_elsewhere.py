"""State in places other than a module's own attributes. The oracle is a copy of the model, run eagerly."""

import argparse
import copy

import pytest
import torch
from torch.export import Dim

import trt_collectives
from trt_collectives import CaptureError, CollectiveError

X = torch.ones(2)


class Model(torch.nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        vars(self).update(attributes)

    def forward(self, x, state=None):
        return self.step(self, x, state)


def lowered(model, *inputs):
    return trt_collectives.lower(trt_collectives.export(model, inputs))


def in_a_dict(_, x, state):
    state["h"] = state["h"] + x
    return x * 2


def in_a_list(_, x, state):
    state["all"].append(x + 1)
    return x * 2


@pytest.mark.parametrize("step", [in_a_dict, in_a_list])
def test_a_tensor_that_is_stored_in_an_argument_is_refused_at_its_line(step):
    with pytest.raises(CaptureError, match=rf"arguments at .*:{step.__code__.co_firstlineno + 1},"):
        lowered(Model(step), X, {"h": X.clone(), "all": []})


def test_an_argument_that_is_returned_with_its_new_tensor_is_not():
    def step(_, x, state):
        state["h"] = state["h"] + x
        return state

    assert lowered(Model(step), X, {"h": X.clone()})(X, {"h": X * 2})["h"].tolist() == [3, 3]


def test_state_in_a_namespace_and_in_a_class():
    class Shared:
        total = torch.zeros(2)

    def step(self, x, _):
        self.arguments.h = self.arguments.h + x
        Shared.total = Shared.total + 2 * x
        return self.arguments.h + Shared.total

    model = Model(step, arguments=argparse.Namespace(h=torch.zeros(2)), shared=Shared())
    module = lowered(model, X)
    assert [module(X)[0].item() for _ in range(3)] == [3, 6, 9]
    assert (model.arguments.h.tolist(), Shared.total.tolist()) == ([3, 3], [6, 6])


def test_a_count_in_a_large_table():
    def step(self, x, _):
        self.counts[7] += 1
        return x * self.counts[7]

    model = Model(step, counts=dict.fromkeys(range(1000), 0))
    with pytest.raises(CaptureError, match="the model sets counts at"):
        lowered(model, X)
    assert model.counts[7] == 0


def test_a_lowered_module_reads_what_another_assigns():
    def step(self, x, writes):
        if writes:
            self.h = self.h + x
        return self.h * x

    (model := Model(step)).register_buffer("h", torch.zeros(2))
    eager, writer, reader = copy.deepcopy(model), lowered(model, X, True), lowered(model, X, False)
    for writes in (True, True, False, True, False):
        assert torch.equal((writer if writes else reader)(X, writes), eager(X, writes))


class Counting(Model):
    def forward(self, x):
        self.n = self.n + 1
        return x * self.n


class SummingInAList(Model):
    def forward(self, x):
        self.k[0] = self.k[0] + x
        return self.k[0] * 2


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(("kind", "name"), [(Counting, "n"), (SummingInAList, "k")])
def test_an_accumulation_that_torchs_export_has_dropped(kind, name):
    program = torch.export.export(kind(None, n=0, k=[torch.zeros(2)]), (X,))
    with pytest.raises(CaptureError, match=f"assigns to {name} at"):
        trt_collectives.lower(program)


def test_the_module_of_a_program_that_torch_exported_refuses_one_row():
    model = Model(lambda _, x, __: x.cumsum(0) if x.shape[0] > 1 else x * 7)
    module = trt_collectives.lower(
        torch.export.export(model, (torch.ones(3),), dynamic_shapes=[{0: Dim.AUTO}]).module()
    )
    assert module(X).tolist() == [1, 2]
    with pytest.raises(CollectiveError, match="export with trt_collectives"):
        module(torch.ones(1))
