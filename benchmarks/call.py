"""Host time that a compiled module adds around its engine on each call: the guard, the input check and the effects.

The engine is built offline and replaced by a module that returns at once, so the rest is ours and torch's.
"""

import timeit

import torch

import trt_collectives
from tests.support.compiler import engines_of, profile
from tests.support.programs import Program, all_reduce, data, fake_world

CALLS, ROUNDS = 2000, 25


class Instant(torch.nn.Module):
    def __init__(self, results):
        super().__init__()
        self.results = results

    def forward(self, *_):
        return self.results


def microseconds(forward, results):
    x = data(4, 8)
    with trt_collectives.offline():
        import torch_tensorrt

        rows = profile((1, 8), (4, 8), (8, 8))
        compiled = torch_tensorrt.compile(Program(forward), ir="dynamo", inputs=[rows], min_block_size=1)
    assert len(engines_of(compiled)) == 1
    [(name, _)] = compiled.named_children()
    setattr(compiled, name, Instant(results))
    return min(timeit.repeat(lambda: compiled(x), number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


if __name__ == "__main__":
    with fake_world(2):
        stock = microseconds(lambda x: x * 2, data(4, 8))
        ours = microseconds(lambda x: all_reduce(x * 2), (data(4, 8), data(1)))
    print(f"{stock:.1f} µs without collectives, {ours:.1f} µs with")
