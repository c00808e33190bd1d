"""The ops around the collectives of a program. Only a token's edges matter, never its value."""

from collections.abc import Sequence

import torch

from trt_collectives.formats.versions import PROGRAM_FORMAT, require_readable
from trt_collectives.ops.library import define, new_token


def _token(anchors: Sequence[torch.Tensor], version: int) -> torch.Tensor:
    require_readable("the program", version, PROGRAM_FORMAT)
    return new_token(anchors[0]) if anchors else torch.empty(1, dtype=torch.float32)


def _empty(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device=device)


# A token that follows the anchors.
TOKEN = define("token(Tensor[] anchors, int format) -> Tensor", _token, _token)
# A copy of x that follows the token.
TIE = define(
    "tie(Tensor x, Tensor token) -> Tensor", lambda x, _: x.clone(), lambda x, _: torch.empty_like(x), foldable=True
)
# A tensor with no elements. Unlike aten's, this op has no converter.
EMPTY = define("empty(int[] size, ScalarType dtype, Device device) -> Tensor", _empty, _empty, foldable=True)
# A tensor whose values nothing may count on, such as the stand-in for a P2P receive buffer.
UNWRITTEN = define("unwritten(SymInt[] size, ScalarType dtype, Device device) -> Tensor", _empty, _empty)
# Keeps the last token alive. In a compiled module the manifest says what the engines hold.
FINISH = define("finish(Tensor token, str manifest) -> ()", lambda *_: None, lambda *_: None)
