"""``write_cache`` for a KV cache, and the ops by which a compiled module keeps state.

Saved programs hold these schemas: only append to them, with defaults.
"""

from collections.abc import Sequence

import torch

from trt_collectives.integrations.torch.dispatch import is_fake
from trt_collectives.integrations.torch.tensors import assert_without_waiting
from trt_collectives.ops.library import define

BATCH, HEADS, POSITIONS, HEAD_DIM = range(4)


def write_cache(cache: torch.Tensor, update: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    """Does ``cache[i, :, at[i] : at[i] + tokens] = update[i]`` for each sequence ``i``, and returns the cache.

    Args:
        cache: ``[max_batch, heads, length, head_dim]``. An engine writes in place to an input or a buffer.
        update: ``[batch, heads, tokens, head_dim]``, of the cache's dtype.
        at: ``[batch]``. A position outside the cache is an error: on a GPU, a device-side assertion.
    """
    if torch.compiler.is_compiling() or is_fake(cache):
        return cache.copy_(WRITE_CACHE(cache, update, at))
    return _write(cache, update, at)


def _write(cache: torch.Tensor, update: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    _require_fit(cache, update, at)
    tokens, length = update.shape[POSITIONS], cache.shape[POSITIONS]
    assert_without_waiting(((at >= 0) & (at <= length - tokens)).all(), f"write_cache {outside(length)}")
    positions = at.view(-1, 1, 1, 1) + torch.arange(tokens, device=at.device).view(-1, 1)
    return cache.scatter_(POSITIONS, positions.expand_as(update), update)


def outside(length: object) -> str:
    return f"writes outside the cache's {length} positions; use a longer cache, or start again at 0"


def _require_fit(cache: torch.Tensor, update: torch.Tensor, at: torch.Tensor) -> None:
    if update.dtype != cache.dtype:
        raise TypeError(f"write_cache needs an update of the cache's dtype, {cache.dtype}, not {update.dtype}")
    if at.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"write_cache needs positions of int32 or int64, not {at.dtype}")
    if (
        (cache.dim(), update.dim(), at.dim()) != (4, 4, 1)
        or any(update.shape[dim] != cache.shape[dim] for dim in (HEADS, HEAD_DIM))
        or any(update.shape[dim] > cache.shape[dim] for dim in (BATCH, POSITIONS))
        or at.shape[0] != update.shape[BATCH]
    ):
        raise ValueError(
            "write_cache needs a cache [max_batch, heads, length, width], an update [batch, heads, tokens, width] that "
            f"fits into it, and positions [batch], not {list(cache.shape)}, {list(update.shape)} and {list(at.shape)}"
        )


def _written(cache: torch.Tensor, update: torch.Tensor, at: torch.Tensor, in_place: bool = False) -> torch.Tensor:
    return _write(cache.clone(), update, at)


def _fake_written(cache: torch.Tensor, update: torch.Tensor, at: torch.Tensor, in_place: bool = False) -> torch.Tensor:
    _require_fit(cache, update, at)
    return torch.empty_like(cache)


def _keep_state(caches: Sequence[torch.Tensor], results: Sequence[torch.Tensor], description: str) -> None:
    for cache, result in zip(caches, results, strict=True):
        # The runtime gives the engine a copy of a tensor that is not contiguous, or not on its device.
        if result.data_ptr() != cache.data_ptr():
            cache.copy_(result)


# The cache's new value. ``in_place`` says that nothing needs the old one, so an engine may overwrite it.
WRITE_CACHE = define(
    "write_cache(Tensor cache, Tensor update, Tensor at, bool in_place=False) -> Tensor",
    _written,
    _fake_written,
    foldable=True,
)
# Runs after the engines. Each result is its cache, written in place. The description is for ``explain``.
KEEP_STATE = define(
    "keep_state(Tensor(a!)[] caches, Tensor[] results, str description) -> ()", _keep_state, lambda *_: None
)
# Raises unless the one element is true, as an engine cannot.
REQUIRE = define("require(Tensor condition, str message) -> ()", assert_without_waiting, lambda *_: None)
