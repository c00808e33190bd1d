"""Spells out the RMSNorm that torch keeps whole on a GPU, in float32 as its kernel computes it.

Torch-TensorRT would square in the input's dtype, which overflows float16 from 256, and take another default epsilon.

Before::

    y, _ = aten._fused_rms_norm(x, [n], weight, eps)

After::

    wide = x.float();  y = (wide * rsqrt(mean(wide ** 2) + eps) * weight).to(x.dtype)
"""

import torch
from torch import fx

from trt_collectives.graph import editor, queries
from trt_collectives.graph.editor import Editor
from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import result_index
from trt_collectives.passes.context import Context

aten = torch.ops.aten


def rms_norms(module: fx.GraphModule, context: Context) -> None:
    if context.target.emitter is None:
        return
    for node in [node for node in module.graph.nodes if queries.name_of(node) == "aten::_fused_rms_norm"]:
        x, shape, weight, epsilon = queries.named_arguments(node).values()
        edit, dtype = Editor(node), value_of(x).dtype
        wide_dtype = torch.promote_types(dtype, torch.float32)
        wide = edit.call(aten._to_copy.default, x, dtype=wide_dtype)
        mean = edit.call(aten.mean.dim, edit.call(aten.pow.Tensor_Scalar, wide, 2), list(range(-len(shape), 0)), True)
        epsilon = torch.finfo(wide_dtype).eps if epsilon is None else epsilon
        factor = edit.call(aten.rsqrt.default, edit.call(aten.add.Tensor, mean, epsilon))
        y = edit.call(aten.mul.Tensor, wide, factor)
        if weight is not None:
            y = edit.call(aten.mul.Tensor, y, weight)
        results = edit.call(aten._to_copy.default, y, dtype=dtype), factor
        for user in list(node.users):
            editor.replace(user, results[result_index(user)])
        context.changed("RMSNorms spelled out in float32")
