"""Which tensors a torch function reads and writes. Version counters cannot tell, as inference mode has none."""

import operator
from typing import Any

import torch

from trt_collectives.capture.interception import C10D
from trt_collectives.integrations.torch.graphs import OpOverload, schema_of
from trt_collectives.integrations.torch.tensors import tree_leaves

_READS_OF_METADATA = ("__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "untyped_storage")


def tensors_among(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def name_of(func: Any) -> str:
    return str(getattr(func, "__name__", "")).partition(".")[0]


def read_by(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """Those whose elements matter, and not only their shape, dtype or device."""
    name = name_of(func)
    if name in _READS_OF_METADATA and not isinstance(result, torch.Tensor):
        return []
    if name.startswith("new_") or name.endswith("_like"):
        return tensors_among(args[1:], kwargs)
    return tensors_among(args[:1]) if name == "to" or name.endswith("_as") else tensors_among(args, kwargs)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    name = name_of(func)
    if isinstance(func, OpOverload):
        declared = schema_of(func).arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        return tensors_among([given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write])
    if getattr(func, "__module__", None) == C10D and not name.endswith("send"):
        return tensors_among(args[1:2], kwargs.get("gather_list")) if name == "gather" else tensors_among(args[:1])
    if name.startswith("__"):
        is_in_place = name == "__setitem__" or (name.startswith("__i") and hasattr(operator, f"__{name[3:]}"))
    else:
        is_in_place = name.endswith("_") or bool(kwargs.get("inplace"))
    return tensors_among((args or list(kwargs.values()))[:1] if is_in_place else kwargs.get("out"))
