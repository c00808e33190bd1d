"""Traces a transformer with its tokens split among ranks, as Ulysses and ring attention do.

Each sequence's share has a symbolic length of its own. So a tensor's shape tells which sequences it holds, also after
the model has joined text and image, and thus which of its tokens are padding. Attention drops those from the keys
instead of masking them, which keeps TensorRT's fused kernel.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trt_collectives.capture.interception import users_line
from trt_collectives.diffusion.mesh import Mesh
from trt_collectives.diffusion.support import refuse
from trt_collectives.graph.assumptions import expression_of
from trt_collectives.graph.shapes import same_size
from trt_collectives.integrations.torch.sizes import size_hint
from trt_collectives.integrations.torch.tensors import tree_leaves
from trt_collectives.ops import library
from trt_collectives.ops.attention import ATTEND
from trt_collectives.ops.groups import Group
from trt_collectives.ops.kinds import ALL_GATHER, ALL_TO_ALL, Collective, Kind, Size

# These keep a sequence's length, but each token's result depends on where it stands.
_BY_POSITION = re.compile(r"conv\d|pool|interpolate|cum|flip|roll|arange|linspace|fft|(group|instance|batch)_norm")
_ALONG_A_DIMENSION = re.compile("softmax|normalize")


@dataclasses.dataclass(eq=False)
class _Sequence:
    # The indices of this rank's tokens.
    rows: Tensor
    # Without the padding. Known from the first split.
    length: Size = None

    @property
    def share(self) -> Size:
        return self.rows.shape[0]


# The sequences whose shares a dimension holds, in order.
_Layout = tuple[_Sequence, ...]


class ContextParallel(TorchFunctionMode):
    """For one call of the model. ``rows`` has the indices for each place in the plan, shared within a sequence."""

    def __init__(self, model: torch.nn.Module, mesh: Mesh, rows: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._model, self._mesh = model, mesh
        by_tensor = {id(each): _Sequence(each) for each in rows.values()}
        self._sequences = {place: by_tensor[id(each)] for place, each in rows.items()}
        self._layouts: list[_Layout] = [(each,) for each in by_tensor.values()]
        self._real_tokens: dict[_Layout, Tensor] = {}
        self._is_ours = False

    def split(self, place: str, tensor: Tensor, dim: int) -> Tensor:
        sequence = self._sequences[place]
        if self.is_split(tensor.shape[dim]):
            return tensor
        if sequence.length is None:
            sequence.length = tensor.shape[dim]
        return self._unwatched(_select, tensor, dim, sequence.rows)

    def split_like(self, table: Tensor, source: Tensor) -> Tensor:
        """A table of all tokens, for a model that would have made it from ``source``, which has only a share."""
        for dim, size in enumerate(source.shape):
            if self.is_split(size):
                layout = self._layout_of(size, "a position table")
                starts = [sum(each.length for each in layout[:index]) for index in range(len(layout) + 1)]
                if dim >= table.dim() or size_hint(table.shape[dim]) != size_hint(starts[-1]):
                    self._refuse("makes a position table from a share of the tokens")
                rows = [each.rows + start for each, start in zip(layout, starts, strict=False)]
                return self._unwatched(lambda dim=dim, rows=rows: _select(table, dim, torch.cat(rows)))
        return table

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        layout = self._layout_of(tensor.shape[dim], "a gather")
        return self._unwatched(lambda: self._of_all_ranks(tensor.movedim(dim, 0), layout).movedim(0, dim).contiguous())

    def is_split(self, size: Any) -> bool:
        symbols = expression_of(size).free_symbols if isinstance(size, torch.SymInt) else None
        return bool(symbols) and any(expression_of(x.share).free_symbols & symbols for x in self._sequences.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_ours:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], torch.SymInt):
            # These would fix the size.
            return torch.full((), args[0], dtype=kwargs.get("dtype") or torch.int64, device=kwargs.get("device"))
        result = func(*args, **kwargs)
        if self._sequences and isinstance(result, Tensor):
            if func in (torch.cat, torch.concat, torch.concatenate):
                self._note_joined(*args, **kwargs)
            self._require_each_token_alone(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        mask = attn_mask
        if dropout_p or is_causal or query.dim() != 4:
            if any(map(self.is_split, (*query.shape, *key.shape))):
                self._refuse("has causal attention, dropout, or attention without heads")
            return F.scaled_dot_product_attention(
                query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())]
            mask = mask if mask.dtype == torch.bool else mask.to(query.dtype)
        scale = int(query.shape[3]) ** -0.5 if scale is None else scale
        if not self.is_split(key.shape[2]):
            attended: Tensor = ATTEND(query, key, value, mask, scale, 0.0)
            return attended

        layout, heads = self._layout_of(key.shape[2], "attention"), int(query.shape[1])
        query = self._with_own_heads(query, heads)
        key, value = (self._of_the_ring(self._with_own_heads(x, heads), layout) for x in (key, value))
        mask = None if mask is None else self._mask_of_all_keys(mask, layout, heads)
        attended = ATTEND(*(x.permute(1, 2, 0, 3) for x in (query, key, value)), mask, scale, 0.0)
        return self._with_own_tokens(attended, heads)

    def _with_own_heads(self, x: Tensor, heads: int) -> Tensor:
        """Ulysses: from [batch, heads, share, head_dim] to [the group's shares, batch, own heads, head_dim]."""
        group = self._mesh.ulysses
        if group.size == 1:
            return x.permute(2, 0, 1, 3)
        pieces = self._with_padded_heads(x, heads).unflatten(1, (group.size, -1)).permute(1, 3, 0, 2, 4)
        return _run(ALL_TO_ALL, group, pieces).flatten(0, 1)

    def _with_own_tokens(self, x: Tensor, heads: int) -> Tensor:
        """The way back, from [batch, own heads, the group's shares, head_dim]."""
        group = self._mesh.ulysses
        if group.size == 1:
            return x
        pieces = _run(ALL_TO_ALL, group, x.unflatten(2, (group.size, -1)).permute(2, 3, 0, 1, 4))
        return pieces.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :heads].contiguous().transpose(1, 2)

    def _with_padded_heads(self, x: Tensor, heads: int) -> Tensor:
        """One for each query head, and then the last again until the ranks divide them."""
        ranks = self._mesh.ulysses.size
        if (padded := -(-heads // ranks) * ranks) == x.shape[1]:
            return x
        return _select(x, 1, torch.tensor([min(head, heads - 1) * x.shape[1] // heads for head in range(padded)]))

    def _of_the_ring(self, x: Tensor, layout: _Layout) -> Tensor:
        """All keys at once, as diffusers gathers them too. One fused attention then needs no merging of blocks."""
        return _select(_run(ALL_GATHER, self._mesh.ring, x), 0, self._real(layout))

    def _of_all_ranks(self, x: Tensor, layout: _Layout) -> Tensor:
        return self._of_the_ring(_run(ALL_GATHER, self._mesh.ulysses, x), layout)

    def _mask_of_all_keys(self, mask: Tensor, layout: _Layout, heads: int) -> Tensor:
        if not same_size(mask.shape[2], 1):
            self._refuse("has an attention mask that differs between queries")
        if self.is_split(mask.shape[3]):
            mask = self._of_all_ranks(mask.movedim(3, 0), layout).movedim(0, 3)
        if same_size(mask.shape[1], 1):
            return mask
        group = self._mesh.ulysses
        return self._with_padded_heads(mask, heads).chunk(group.size, 1)[group.position]

    def _real(self, layout: _Layout) -> Tensor:
        """Where the tokens are among all ranks' shares: one sequence after another, and without their padding."""
        if layout not in self._real_tokens:
            pieces, joint = [], _share_of(layout)
            for index, each in enumerate(layout):
                tokens = torch.arange(each.length, device=each.rows.device)
                if len(layout) > 1:
                    owners = torch.div(tokens, each.share, rounding_mode="floor")
                    tokens = tokens + owners * (joint - each.share) + _share_of(layout[:index])
                pieces.append(tokens)
            self._real_tokens[layout] = torch.cat(pieces)
        return self._real_tokens[layout]

    def _layout_of(self, size: Size, user: str) -> _Layout:
        found = {layout for layout in self._layouts if same_size(_share_of(layout), size)}
        if len(found) != 1:
            self._refuse(f"has {user} over tokens whose order its plan does not tell")
        return found.pop()

    def _note_joined(self, tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> None:
        sizes = [tensor.shape[others.get("axis", dim)] for tensor in tensors]
        if all(map(self.is_split, sizes)):
            layout = tuple(each for size in sizes for each in self._layout_of(size, "a concatenation"))
            self._layouts += [layout] * (layout not in self._layouts)

    def _require_each_token_alone(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
    ) -> None:
        """Anything but attention that mixed the tokens would see only a share of them, and the padding."""
        before = sum(map(self.is_split, args[0].shape)) if args and isinstance(args[0], Tensor) else 0
        after = sum(map(self.is_split, result.shape))
        is_lost = before and not after and not name.startswith("new_")
        is_along = False
        if after and _ALONG_A_DIMENSION.search(name):
            dims = [x for x in tree_leaves([*args[1:], kwargs]) if type(x) is int and -result.dim() <= x < result.dim()]
            is_along = any(self.is_split(result.shape[dim]) for dim in dims)
        if is_lost or is_along or after > 1 or (after and _BY_POSITION.search(name)):
            self._refuse(f"mixes the tokens that its plan splits, in {name}")

    def _unwatched(self, work: Any, *args: Any) -> Tensor:
        self._is_ours = True
        try:
            result: Tensor = work(*args)
        finally:
            self._is_ours = False
        return result

    def _refuse(self, what: str) -> NoReturn:
        refuse(self._model, f"it {what}, at {users_line()}")

    def require_gathered(self, output: Any) -> None:
        if any(self.is_split(size) for leaf in tree_leaves(output) for size in leaf.shape):
            refuse(self._model, "its plan leaves an output split among the ranks")


def _share_of(layout: _Layout) -> Size:
    return sum(each.share for each in layout)


def _select(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_complex(_select(torch.view_as_real(tensor), dim % tensor.dim(), indices))
    return tensor.index_select(dim, indices.to(tensor.device))


def _run(kind: Kind, group: Group, tensor: Tensor) -> Tensor:
    if group.size == 1:
        return tensor
    op, args = library.pack(Collective(kind, group), [tensor.contiguous()])
    result: Tensor = op(*args)[0]
    return result
