"""Seeded random programs, compiled and compared with eager PyTorch."""

import os
import zlib

import pytest

from tests.support.compiler import profile
from tests.support.programs import size
from tests.support.random_programs import random_program
from tests.support.reshaping_programs import reshaping_input, reshaping_program

SEEDS = int(os.environ.get("TRT_COLLECTIVES_TEST_SEEDS", 0))


@pytest.fixture
def own_seed(request):
    """Another program for each number of ranks, emitter and fast path, at no further cost."""
    return zlib.crc32(f"{request.node.name} on {size()}".encode())


@pytest.mark.parametrize("seed", range(SEEDS or 3))
def test_writes_aliases_and_ranks_that_compute_differently(compiler, seed, own_seed):
    model, inputs = random_program(own_seed, in_place=seed % 3 > 0, diverge=seed % 3 != 1)
    compiler.check(model, *inputs)


@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_changing_shapes_and_dtypes_with_a_dynamic_size(compiler, seed, own_seed):
    model, inputs = reshaping_program(own_seed), [reshaping_input(rows) for rows in (1, 3, 5)]
    compiled = compiler.compile(model, [profile(*(x.shape for x in inputs))])
    for x in inputs:
        compiler.compare(compiled, model, x, orders=1)
