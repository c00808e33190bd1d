"""What TensorRT's ordinary layers compute, on CPU tensors.

A ``layer`` has the attributes of its description, its ``name``, and the ``dtype`` of its output.
"""

import functools
import operator

import torch
import torch.nn.functional as F

from trt_collectives.integrations.tensorrt import bindings

trt = bindings()
DTYPES = {
    trt.float32: torch.float32,
    trt.float16: torch.float16,
    trt.bfloat16: torch.bfloat16,
    trt.fp8: torch.float8_e4m3fn,
    trt.int8: torch.int8,
    trt.uint8: torch.uint8,
    trt.int32: torch.int32,
    trt.int64: torch.int64,
    trt.bool: torch.bool,
}
TRT_DTYPES = {value: key for key, value in DTYPES.items()}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def dtype_named(name):
    """Inside a network, int4 is held unpacked."""
    return torch.int8 if name == "INT4" else DTYPES[getattr(trt.DataType, name)]


def _divide(a, b):
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


ELEMENTWISE = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "DIV": _divide,
    "FLOOR_DIV": operator.floordiv,
    "POW": operator.pow,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "EQUAL": operator.eq,
    "GREATER": operator.gt,
    "LESS": operator.lt,
}
UNARY = {"RECIP": torch.reciprocal, "NOT": torch.logical_not}
ACTIVATIONS = {"RELU": torch.relu, "SIGMOID": torch.sigmoid, "TANH": torch.tanh, "GELU_ERF": F.gelu}
ACTIVATIONS["GELU_TANH"] = functools.partial(F.gelu, approximate="tanh")
REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}


def _axes(mask):
    return [axis for axis in range(8) if mask >> axis & 1]


def _given(tensor, attribute):
    """An argument that may come as an input or as an attribute."""
    return attribute if tensor is None else tensor.tolist()


def shuffle(layer, x, shape=None):
    x = x.permute(layer.first_transpose[: x.dim()])
    if shape is not None or layer.reshape_dims is not None:
        sizes = _given(shape, layer.reshape_dims)
        x = x.reshape([x.shape[i] if size == 0 and layer.zero_is_placeholder else size for i, size in enumerate(sizes)])
    return x.permute(layer.second_transpose[: x.dim()])


def slice_(layer, x, start=None, shape=None, stride=None, fill=None):
    starts, sizes = _given(start, layer.start), _given(shape, layer.shape)
    for dim, (first, size, step) in enumerate(zip(starts, sizes, _given(stride, layer.stride), strict=True)):
        index, extent = first + step * torch.arange(size), x.shape[dim]
        inside = (index >= 0) & (index < extent)
        if layer.mode == "FILL":
            border = x.new_full([*x.shape[:dim], 1, *x.shape[dim + 1 :]], 0 if fill is None else fill.item())
            x, index = torch.cat([x, border], dim), torch.where(inside, index, extent)
        elif layer.mode == "WRAP":
            index = index % extent
        else:
            assert layer.mode == "STRICT_BOUNDS" and (0 in sizes or inside.all()), layer.name
            index = index.clamp(0, max(extent - 1, 0))
        x = x.index_select(dim, index) if extent or layer.mode == "FILL" else x
    return x.reshape(sizes)


def gather(layer, x, index):
    index = index.long()
    if layer.mode == "ELEMENT":
        return x.gather(layer.axis, index)
    assert layer.mode == "DEFAULT" and layer.num_elementwise_dims == 0
    return x[(slice(None),) * layer.axis + (index,)]


def scatter(layer, x, index, updates):
    if layer.mode == "ELEMENT":
        return x.scatter(layer.axis, index.long(), updates)
    return x.index_put(tuple(index.long().unbind(-1)), updates)


def kv_cache_update(layer, cache, update, starts):
    """Returns the cache itself. The builder allows an update with fewer sequences, but the header does not."""
    assert layer.cache_mode == "LINEAR" and layer.update_form == "PADDED_BHND"
    assert cache.dtype == update.dtype and cache.dtype in FLOATS, layer.name
    assert starts.dtype in (torch.int32, torch.int64) and starts.shape == update.shape[:1], layer.name
    assert cache.dim() == 4 and cache.shape[1::2] == update.shape[1::2] and len(update) == len(cache), layer.name
    assert update.shape[2] <= cache.shape[2], layer.name
    for sequence, start in enumerate(starts.tolist()):
        assert start >= 0, f"TensorRT does not say what {layer.name} does with a negative position"
        # "Out-of-bound updates will be ignored silently."
        if (end := start + update.shape[2]) <= cache.shape[2]:
            cache[sequence, :, start:end] = update[sequence]
    return cache


def fill(layer, shape=None, start=None, deltas=None):
    assert layer.operation == "LINSPACE"
    sizes = _given(shape, layer.shape)
    steps = [layer.beta] if deltas is None else deltas.tolist()
    grids = torch.meshgrid([torch.arange(size) * step for size, step in zip(sizes, steps, strict=True)], indexing="ij")
    return (sum(grids) + (layer.alpha if start is None else start)).to(layer.dtype)


def matrix_multiply(layer, a, b):
    a, b = (x.mT if op == "TRANSPOSE" else x for x, op in ((a, layer.op0), (b, layer.op1)))
    return a @ b


def normalization(layer, x, scale, bias):
    assert layer.num_groups == 1
    variance, mean = torch.var_mean(x.float(), _axes(layer.axes), correction=0, keepdim=True)
    return ((x - mean) * torch.rsqrt(variance + layer.epsilon) * scale + bias).to(x.dtype)


def attention(layer, query, key, value, mask=None):
    is_causal = layer.causal_kind != "NONE"
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=1.0, enable_gqa=True)
    # torch gives zeros for a row that may attend to nothing, but a softmax does not.
    is_boolean = mask is not None and mask.dtype == torch.bool
    return result.where(mask.any(-1, keepdim=True), torch.nan) if is_boolean else result


def unsqueeze(layer, x, axes):
    rank = x.dim() + axes.numel()
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.reshape(-1).tolist()), x)


def activation(layer, x):
    if layer.type == "SOFTPLUS":
        return layer.alpha * F.softplus(layer.beta * x)
    return ACTIVATIONS[layer.type](x)


def reduce(layer, x):
    return REDUCTIONS[layer.op](x, _axes(layer.axes), layer.keep_dims).to(x.dtype)


def top_k(layer, x, k=None):
    """Of equal values the one with the smaller index comes first, as in ONNX."""
    [axis] = _axes(layer.axes)
    values, indices = x.sort(dim=axis, descending=layer.op == "MAX", stable=True)
    return (indices.to(layer.dtype) if layer.output else values).narrow(axis, 0, layer.k if k is None else int(k))


def cumulative(layer, x, axis):
    assert layer.op == "SUM" and not layer.reverse
    sums = x.cumsum(int(axis), dtype=x.dtype)
    return sums - x if layer.exclusive else sums


def cast(layer, x):
    dtype = layer.dtype
    # Narrowing saturates, or is undefined, so nothing may count on it to wrap.
    if dtype in (torch.uint8, torch.int8) and x.dtype != torch.bool:
        x = x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return x.to(dtype)


# By LayerType: the layer's class, and the function of (layer, *inputs).
ORDINARY = {
    "ACTIVATION": ("IActivationLayer", activation),
    "ATTENTION_OUTPUT": ("IAttentionOutputLayer", attention),
    "CAST": ("ICastLayer", cast),
    "CONCATENATION": ("IConcatenationLayer", lambda layer, *xs: torch.cat(xs, layer.axis)),
    "CUMULATIVE": ("ICumulativeLayer", cumulative),
    "ELEMENTWISE": ("IElementWiseLayer", lambda layer, a, b: ELEMENTWISE[layer.op](a, b)),
    "FILL": ("IFillLayer", fill),
    "GATHER": ("IGatherLayer", gather),
    "IDENTITY": ("IIdentityLayer", lambda layer, x: x),
    "KV_CACHE_UPDATE": ("IKVCacheUpdateLayer", kv_cache_update),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", matrix_multiply),
    "NORMALIZATION": ("INormalizationLayer", normalization),
    "REDUCE": ("IReduceLayer", reduce),
    "SCATTER": ("IScatterLayer", scatter),
    "SELECT": ("ISelectLayer", lambda layer, condition, a, b: torch.where(condition, a, b)),
    "SHAPE": ("IShapeLayer", lambda layer, x: torch.tensor(x.shape, dtype=torch.int64)),
    "SHUFFLE": ("IShuffleLayer", shuffle),
    "SLICE": ("ISliceLayer", slice_),
    "SOFTMAX": ("ISoftMaxLayer", lambda layer, x: x.softmax(_axes(layer.axes)[0])),
    "TOPK": ("ITopKLayer", top_k),
    "UNARY": ("IUnaryLayer", lambda layer, x: (UNARY.get(layer.op) or getattr(torch, layer.op.lower()))(x)),
    "UNSQUEEZE": ("IUnsqueezeLayer", unsqueeze),
}
