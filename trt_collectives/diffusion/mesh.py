"""The groups that diffusers' configurations of parallelism stand for."""

import math
from typing import Any, NamedTuple

import diffusers
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trt_collectives.ops.groups import Group

_ALONE = Group((0,), 0)
# The names of a mesh's dimensions, outermost first. Tensor parallelism sends most, so it gets the nearest ranks.
_RING, _ULYSSES, _TENSOR = "ring", "ulysses", "tp"


class Mesh(NamedTuple):
    ring: Group = _ALONE
    ulysses: Group = _ALONE
    tensor: Group = _ALONE

    @property
    def context_size(self) -> int:
        """The number of ranks that share the tokens."""
        return self.ring.size * self.ulysses.size

    @property
    def context_position(self) -> int:
        return self.ring.position * self.ulysses.size + self.ulysses.position


def mesh_of(parallel: Any, device: torch.device) -> Mesh:
    """Collective over the job, unless the configurations come with a mesh."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    dims = {_ULYSSES: (world_size, None)} if parallel is None else _dimensions_of(parallel)
    degrees = {name: dims[name][0] for name in (_RING, _ULYSSES, _TENSOR) if name in dims and dims[name][0] > 1}
    given = next((mesh for _, mesh in dims.values() if mesh is not None), None)
    if given is None and (needed := math.prod(degrees.values())) != world_size:
        raise ValueError(
            f"parallel is for {needed} rank(s), but the job has {world_size}; change its degrees, or give it a mesh"
        )
    if given is None and degrees:
        given = init_device_mesh(device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
    groups = {name: _group_in(dims[name][1] or given, name, degree) for name, degree in degrees.items()}
    members = [set(group.ranks) for group in groups.values()]
    if members and len(set.union(*members)) != sum(map(len, members)) - len(members) + 1:
        raise ValueError("parallel uses the same ranks twice; give each kind a dimension of one mesh")
    return Mesh(*(groups.get(name, _ALONE) for name in (_RING, _ULYSSES, _TENSOR)))


def _dimensions_of(parallel: Any) -> dict[str, tuple[int, DeviceMesh | None]]:
    if isinstance(parallel, diffusers.ParallelConfig):
        parallel = list(filter(None, (parallel.context_parallel_config, parallel.tensor_parallel_config)))
    dims: dict[str, tuple[int, DeviceMesh | None]] = {}
    for config in parallel if isinstance(parallel, list | tuple) else [parallel]:
        if isinstance(config, diffusers.ContextParallelConfig) and _RING not in dims:
            dims |= {_RING: (config.ring_degree, config.mesh), _ULYSSES: (config.ulysses_degree, config.mesh)}
        elif isinstance(config, diffusers.TensorParallelConfig) and _TENSOR not in dims:
            mesh = config.mesh
            dims[_TENSOR] = config.tp_degree if mesh is None else _along(mesh, _TENSOR).size(), mesh
        else:
            raise TypeError(
                "parallel must be diffusers' ContextParallelConfig, its TensorParallelConfig, or a list with one of "
                f"each, not {parallel!r}"
            )
    return dims


def _along(mesh: Any, name: str) -> DeviceMesh:
    if name not in (mesh.mesh_dim_names or ()) and not (name == _TENSOR and mesh.ndim == 1):
        raise ValueError(f"the mesh of parallel needs a dimension {name!r}, but has {mesh.mesh_dim_names}")
    along: DeviceMesh = mesh if mesh.ndim == 1 else mesh[name]
    return along


def _group_in(mesh: Any, name: str, degree: int) -> Group:
    if (group := Group.of(_along(mesh, name).get_group())).size != degree:
        raise ValueError(f"parallel has a {name} degree of {degree}, but its mesh has {group.size} ranks there")
    return group
