"""The steps of ``torch.export.load`` that unpickle nothing."""

import json
from typing import Any

import torch
from torch._custom_class_base import CustomClassBase
from torch._export.serde import schema, serialize
from torch._library.opaque_object import register_custom_class
from torch.export import ExportedProgram
from torch.utils._pytree import tree_structure, treespec_dumps


class Opaque(CustomClassBase):
    """What a program may have as a constant, besides a tensor."""


register_custom_class(Opaque, typ="symbolic")


def tensor_from(content: bytes, entry: dict[str, Any]) -> torch.Tensor:
    """``entry`` is from the archive's list of weights or of constants."""
    meta = serialize._dict_to_dataclass(schema.TensorMeta, entry["tensor_meta"])
    dtype, sizes = serialize.deserialize_scalar_type(meta.dtype), serialize.deserialize_size(meta.sizes)
    device = serialize.deserialize_device(meta.device)
    if content:
        layout = serialize.deserialize_stride(meta.strides), serialize.deserialize_storage_offset(meta.storage_offset)
        tensor = torch.frombuffer(bytearray(content), dtype=dtype).to(device).as_strided(sizes, *layout)
    else:
        tensor = torch.zeros(sizes, dtype=dtype, device=device)
    return torch.nn.Parameter(tensor, meta.requires_grad) if entry["is_param"] else tensor


def program_from(plain: dict[str, Any], weights: dict[str, Any], constants: dict[str, Any]) -> ExportedProgram:
    """Here ``in_spec`` and ``out_spec`` are the numbers of the inputs and outputs. There are no example inputs."""
    signature = plain["graph_module"]["module_call_graph"][0]["signature"]
    signature["in_spec"] = treespec_dumps(tree_structure(((0,) * signature["in_spec"], {})))
    signature["out_spec"] = treespec_dumps(tree_structure((0,) * signature["out_spec"]))
    stored = serialize._bytes_to_dataclass(schema.ExportedProgram, json.dumps(plain).encode())
    program: ExportedProgram = serialize.ExportedProgramDeserializer().deserialize(stored, weights, constants)
    return program
