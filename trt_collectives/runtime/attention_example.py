"""Seeded inputs for decode attention, and the results that are right for them.

This module imports only torch, so that ``make gpu-check`` can load it where the package does not import.
"""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

# Wide enough that a few positions decide each result, so that one wrong position shows.
_SCORE_DEVIATION = 2
# A weight, the result and, after a norm, sometimes a query are each rounded once more or less than here.
_ROUNDINGS = 3
# For sums in fp32 in another order.
_LEAST_TOLERANCE = 2e-5


class Row(NamedTuple):
    slot: int
    start: int
    past_len: int


class Example:
    """The KV cache is NaN where the kernel must not read. The reference is computed on ``source``."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        dtype: torch.dtype,
        rows: Sequence[Row],
        device: torch.device,
        *,
        source: torch.device | str = "cpu",
        holes: float = 0.1,
        seed: int = 0,
    ) -> None:
        self.fields, self.dtype, self.rows = dict(fields), dtype, list(rows)
        self._layer = layer = SimpleNamespace(**fields)
        self._generator = torch.Generator(source).manual_seed(seed)
        self._tolerance = max(_ROUNDINGS * torch.finfo(dtype).eps, _LEAST_TOLERANCE)
        self._draw_token()
        self.mask = self._uniform(layer.slots, layer.max_length) >= holes
        self.keys, self.values = (
            self._normal(layer.slots, layer.kv_heads, layer.max_length, dim).to(dtype)
            for dim in (layer.head_dim, layer.v_head_dim)
        )
        is_read = torch.zeros_like(self.mask)
        for row in rows:
            is_read[row.slot] = self.cached_positions(row)
        for cache in (self.keys, self.values):
            cache.masked_fill_(~is_read[:, None, :, None], math.nan)

        self.caches = [cache.to(device, copy=True) for cache in (self.keys, self.values)]
        self.counters = torch.zeros(layer.slots * layer.heads, dtype=torch.int32, device="cpu").to(device)
        table = [self.counters.data_ptr(), *[0, 0] * layer.cache, *(cache.data_ptr() for cache in self.caches)]
        columns = [torch.tensor(column, dtype=torch.int32, device=device) for column in zip(*rows, strict=True)]
        addresses = torch.tensor(table, dtype=torch.int64, device=device)
        inputs = [self.qkv, addresses, *columns, _words(self.mask), *self.rotation, *self.weights, *self.sinks]
        self.inputs = [x.to(device, copy=True) for x in inputs]

    def cached_positions(self, row: Row) -> torch.Tensor:
        """Whether the row sees each position of its slot, apart from the new token's."""
        layer, position = self._layer, torch.arange(self._layer.max_length, device=self.mask.device)
        sees = self.mask[row.slot] & (position >= row.start) & (position < row.past_len)
        if layer.window:
            sees &= position > row.past_len - layer.window
        if layer.chunk:
            sees &= (position - row.start) // layer.chunk == (row.past_len - row.start) // layer.chunk
        return sees

    def new_token(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries, keys and values, each as [batch, heads, head_dim], after QK norm and RoPE."""
        layer = self._layer
        sizes = [layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim, layer.kv_heads * layer.v_head_dim]
        query, key, value = self.qkv[:, 0].split(sizes, -1)
        query, key = (self._prepared(x.unflatten(-1, (-1, layer.head_dim)), i) for i, x in enumerate((query, key)))
        return query, key, value.unflatten(-1, (-1, layer.v_head_dim))

    def expected(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The output in float64, and how far each element may be from it."""
        layer, outputs, magnitudes = self._layer, [], []
        for row, query, key, value in zip(self.rows, *self.new_token(), strict=True):
            sees = self.cached_positions(row)
            keys = torch.cat([self.keys[row.slot][:, sees], key[:, None]], 1).double()
            values = torch.cat([self.values[row.slot][:, sees], value[:, None]], 1).double()
            scores = query.double().unflatten(0, (layer.kv_heads, -1)) @ keys.mT * layer.scale
            if layer.softcap:
                scores = layer.softcap * torch.tanh(scores / layer.softcap)
            sinks = [sink.double().view(layer.kv_heads, -1, 1) for sink in self.sinks]
            weights = torch.cat([scores, *sinks], -1).softmax(-1)[..., : keys.shape[1]]
            outputs.append((weights @ values).reshape(1, -1))
            magnitudes.append((weights @ values.abs()).reshape(1, -1))
        # Below the least normal number, a weight or a result has fewer bits.
        return torch.stack(outputs), self._tolerance * (torch.stack(magnitudes) + torch.finfo(self.dtype).tiny)

    def faults(self, output: torch.Tensor) -> list[str]:
        """What is wrong with the output, the caches and the counters after a launch."""
        source, (want, tolerance) = self.keys.device, self.expected()
        wrong = {"outputs": ~((output.to(source).double() - want).abs() <= tolerance)}
        slots, _, past_len = (list(column) for column in zip(*self.rows, strict=True))
        _, *news = self.new_token()
        befores = {"keys": self.keys, "values": self.values}
        for (name, before), new, cache in zip(befores.items(), news, self.caches, strict=True):
            after = cache.to(source)
            error = (after[slots, :, past_len].double() - new.double()).abs()
            wrong[f"new {name}"] = ~(error <= self._tolerance * new.abs().amax(-1, keepdim=True))
            wrong[f"other cached {name}"] = changed = (after != before) & ~(after.isnan() & before.isnan())
            changed[slots, :, past_len] = False
        wrong["counters"] = self.counters.to(source) != 0
        return [f"{int(each.sum())} of {each.numel()} {name} are wrong" for name, each in wrong.items() if each.any()]

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)

    def _uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, device=self._generator.device, dtype=torch.float32)

    def _draw_token(self) -> None:
        layer, batch = self._layer, len(self.rows)
        gain = _SCORE_DEVIATION / ((layer.scale or 1) * math.sqrt(layer.head_dim))
        queries = gain * self._normal(batch, 1, layer.heads * layer.head_dim)
        others = self._normal(batch, 1, layer.kv_heads * (layer.head_dim + layer.v_head_dim))
        self.qkv = torch.cat([queries, others], -1).to(self.dtype)
        angles = math.tau * self._uniform(batch, 1, layer.rotary_dim)
        self.rotation = [x.to(self.dtype) for x in (angles.cos(), angles.sin()) if layer.rotary_dim]
        offset = float("1+weight" in layer.norm)
        weights = [factor * (0.5 + self._uniform(layer.head_dim)) - offset for factor in (gain, 1)]
        self.weights = [weight.to(self.dtype) for weight in weights if layer.norm != "none"]
        self.sinks = [(_SCORE_DEVIATION * (1 + self._normal(layer.heads))).to(self.dtype)] * layer.has_sinks

    def _prepared(self, x: torch.Tensor, which: int) -> torch.Tensor:
        if self.weights:
            _, epsilon, *words = self._layer.norm.split()
            x = x.float() / (x.float().square().mean(-1, keepdim=True) + float(epsilon)).sqrt()
            x = x.to(self.dtype).float() if "round" in words else x
            x = (x * (self.weights[which].float() + float("1+weight" in words))).to(self.dtype)
        if not self.rotation:
            return x
        (cos, sin), rotary_dim = self.rotation, self._layer.rotary_dim
        first, second = x[..., :rotary_dim].chunk(2, -1)
        return torch.cat([x[..., :rotary_dim] * cos + torch.cat([-second, first], -1) * sin, x[..., rotary_dim:]], -1)


def _words(mask: torch.Tensor) -> torch.Tensor:
    bits: torch.Tensor = torch.nn.functional.pad(mask, (0, -mask.shape[-1] % 32)).unflatten(-1, (-1, 32)).long()
    return bits.bitwise_left_shift(torch.arange(32, device=mask.device)).sum(-1).to(torch.int32)
