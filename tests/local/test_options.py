import copy
import dataclasses
import pickle
from datetime import timedelta

import pytest
import torch

import trt_collectives
from trt_collectives import Options
from trt_collectives.options import to_plain

pytestmark = pytest.mark.quick


def test_an_unknown_name_lists_the_valid_ones():
    with pytest.raises(TypeError, match=r"unknown option 'overlapp'; the options are backend, verify, .*overlap"):
        trt_collectives.lower(torch.fx.symbolic_trace(torch.nn.ReLU()), overlapp=True)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("backend", "nccl", "one of auto, plugin, native"),
        ("verify", "no", "True or False"),
        ("merge_reductions", 1, "True, False or None"),
        ("bucket_bytes", -1, "a whole number of bytes"),
        ("prefetch_bytes", True, "a whole number of bytes"),
        *(
            ("fused_all_reduce_rule", x, "'measured', 'fixed', or")
            for x in ("fast", 1, (1,), (2, 1), (-1, 0), (0, 1.0))
        ),
        ("dump_dir", True, "the path of a folder"),
        ("timeout", 0, "a timedelta or a number of seconds"),
        ("timeout", float("nan"), "a timedelta or a number of seconds"),
        ("skip_passes", "bucket", "a list of names from functionalize"),
        ("skip_passes", ["order"], "a list of names from functionalize"),
    ],
)
def test_a_bad_value_says_what_is_valid(name, value, expected):
    with pytest.raises(ValueError, match=f"option {name} must be {expected}"):
        Options(**{name: value})


def test_options_are_frozen_values():
    options = Options(timeout=90, skip_passes={"bucket"}, fused_all_reduce_rule=[0, 64])
    assert options.fused_all_reduce_rule == (0, 64)
    assert options.timeout == timedelta(seconds=90)
    assert Options(**to_plain(options)) == copy.deepcopy(options) == options
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.overlap = True


@pytest.mark.parametrize("size", [None, 0, 1 << 20])
def test_a_pickle_tells_a_given_bucket_size_from_the_default(size):
    assert pickle.loads(pickle.dumps(Options(bucket_bytes=size))).bucket_bytes == size


def test_the_names_that_skip_passes_has_taken_stay_valid():
    released = "functionalize keepdim masked_writes bound_slices remove_copies any_dimension merge_reductions"
    names = [*released.split(), "sink_views", "bucket", "overlap", "copy_engine", "symmetric"]
    assert Options(skip_passes=names).skip_passes == tuple(sorted(names))
