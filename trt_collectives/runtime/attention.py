"""Launches the decode attention kernel outside an engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trt_collectives.errors import CollectiveError
from trt_collectives.integrations import device
from trt_collectives.ops.dtypes import dtype_name
from trt_collectives.runtime.core import cpp

# As kMaxHeadDim in csrc/kernels/attention/layer.h.
MAX_HEAD_DIM = 512


def workspace_bytes(fields: Mapping[str, Any], dtype: torch.dtype, greatest_batch: int) -> int:
    """The workspace that the plugin asks TensorRT for, the same on every GPU."""
    return cpp.attention_workspace_bytes(cpp.AttentionLayer(**fields), dtype_name(dtype), greatest_batch)


def launch(inputs: Sequence[torch.Tensor], *, multiprocessors: int = 0, **fields: Any) -> torch.Tensor:
    """Takes the plugin's inputs and its fields but ``format``. Plans for ``multiprocessors``, or else this GPU."""
    layer, qkv = cpp.AttentionLayer(**fields), inputs[0]
    if not all(device.holds(x) and x.device == qkv.device for x in inputs):
        raise CollectiveError("the inputs of decode attention must be on one GPU")
    if qkv.dim() < 2 or any(size != 1 for size in qkv.shape[1:-1]):
        raise CollectiveError(f"decode attention takes one token for each row, not qkv of shape {list(qkv.shape)}")
    inputs = [x.resolve_neg().contiguous() for x in inputs]
    batch = qkv.shape[0]
    output = qkv.new_empty(*qkv.shape[:-1], fields["heads"] * fields["v_head_dim"])
    workspace = qkv.new_empty(cpp.attention_workspace_bytes(layer, dtype_name(qkv.dtype), batch), dtype=torch.uint8)
    tensors = [(x.data_ptr(), dtype_name(x.dtype), x.numel()) for x in inputs]
    stream = device.stream_for(qkv)
    cpp.decode_attention(layer, batch, tensors, output.data_ptr(), workspace.data_ptr(), stream, multiprocessors)
    return output
