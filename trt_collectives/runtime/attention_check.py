"""The self-test of the decode attention kernel, on the GPU that is about to use it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.ops.dtypes import dtype_name
from trt_collectives.runtime import attention
from trt_collectives.runtime.attention_example import Example, Row

DEADLINE_SECONDS = 2.0
# The kernel treats all KV heads alike, so more would only take longer.
_MOST_KV_HEADS = 2
# Lengths to try until the kernel would split a row. A large GQA group needs a longer one.
_KV_LENS = (448, 896, 1792, 3584, 7168)
# So that long rows are split on a GPU of any size.
_MULTIPROCESSORS = 256
# A model's own soft cap would hardly change scores of the example's size.
_SOFTCAP = 3.0


def check(fields: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> str:
    """Runs the kernel with a layer's GQA group size, head_dim and options. Returns a line for a report, or raises."""
    try:
        return _check(tuple(sorted(_shrunk(fields, dtype).items())), dtype, torch.device(device))
    except RuntimeError as error:
        raise CollectiveError(
            f"the decode attention kernel failed its self-test on {device}: {error}. To do without it, compile with "
            "`trt_collectives.enable(attention_kernel=False)`"
        ) from error


def _shrunk(fields: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Layers that differ only in their limits become the same."""
    kv_heads = min(fields["kv_heads"], _MOST_KV_HEADS)
    small = {**fields, "cache": 1, "slots": 3, "window": 0, "chunk": 0, "softcap": _SOFTCAP * bool(fields["softcap"])}
    small |= {"heads": fields["heads"] // fields["kv_heads"] * kv_heads, "kv_heads": kv_heads}
    splits = (n for n in _KV_LENS if attention.workspace_bytes(small | {"max_length": n - 32}, dtype, 1))
    kv_len = next(splits, _KV_LENS[0])
    limits = {"window": (kv_len - 9) * bool(fields["window"]), "chunk": kv_len * bool(fields["chunk"])}
    return small | limits | {"max_length": kv_len + 32}


@functools.cache
def _check(items: tuple[tuple[str, Any], ...], dtype: torch.dtype, device: torch.device) -> str:
    fields = dict(items)
    kv_len = fields["max_length"] - 32
    # The first row fills most of a chunk, the second is past one, and the third is short.
    rows = [Row(slot=2, start=5, past_len=kv_len + 3), Row(0, 2, kv_len + 22), Row(1, 3, 9)]
    with torch.no_grad(), _own_stream(device) as is_idle:
        example = Example(fields, dtype, rows, device)
        # The second launch finds the counters and the KV cache as the first left them.
        outputs = [attention.launch(example.inputs, multiprocessors=_MULTIPROCESSORS, **fields) for _ in range(2)]
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not is_idle():
            if time.monotonic() > deadline:
                raise CollectiveError(f"it did not finish within {DEADLINE_SECONDS:g} s")
            time.sleep(0.0005)
        first, second = (output.cpu() for output in outputs)
        if faults := example.faults(first):
            raise CollectiveError(", and ".join(faults))
        if not torch.equal(first, second):
            raise CollectiveError("a second launch gave other results")
    head_dims = "/".join(map(str, dict.fromkeys([fields["head_dim"], fields["v_head_dim"]])))
    kind = f"{dtype_name(dtype)}, groups of {fields['heads'] // fields['kv_heads']}, head_dim {head_dims}"
    return f"decode attention ({kind}) matches PyTorch on {device}"


@contextlib.contextmanager
def _own_stream(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether a new stream's work is done. The caller's streams neither delay nor await it."""
    if device.type != "cuda":
        yield lambda: True
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream()):
        yield stream.query
