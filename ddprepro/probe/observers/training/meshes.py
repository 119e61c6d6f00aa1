"""Finds the replicas of each parameter: the ranks that must hold the same values of it.

A DTensor's replicas lie along the mesh dimensions on which it is placed as `Replicate()`. A wrapper adds a dimension of
its own. DDP is the simplest case, in which that is the only dimension and it replicates every parameter.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any, Iterable, NamedTuple, Tuple

from ... import patch_table
from ...checksums import local_shard
from .object_origins import ObjectMap

Ranks = Tuple[int, ...]  # in ascending order


def own_rank() -> int:
    return int(sys.modules[patch_table.C10D].get_rank())


def ranks_of_group(group: Any) -> Ranks:
    """Return the ranks of a process group. None means the default group."""
    c10d = sys.modules[patch_table.C10D]
    return tuple(sorted(c10d.get_process_group_ranks(c10d.group.WORLD if group is None else group)))


class Mesh:
    """The ranks of a DeviceMesh, and this rank's place among them."""

    def __init__(self, device_mesh: Any) -> None:
        grid = device_mesh.mesh
        self._coordinates = dict(zip(grid.flatten().tolist(), itertools.product(*map(range, grid.shape))))
        self._slices: dict[tuple[int, ...], Ranks] = {}
        self.ranks: Ranks = tuple(sorted(self._coordinates))
        self._rank = own_rank()
        self.coordinate = self._coordinates.get(self._rank, ())  # It is empty if this rank is not in the mesh.

    def ranks_along(self, dimensions: Iterable[int]) -> Ranks:
        """Return the ranks whose coordinates differ from this rank's only in these dimensions."""
        key = tuple(dimensions)
        if key not in self._slices:
            fixed = [(index, value) for index, value in enumerate(self.coordinate) if index not in key]
            ranks = (rank for rank in self.ranks if all(self._coordinates[rank][index] == at for index, at in fixed))
            self._slices[key] = tuple(ranks) if self.coordinate else (self._rank,)
        return self._slices[key]

    def replicas(self, placements: Iterable[Any]) -> Ranks:
        return self.ranks_along(index for index, placement in enumerate(placements) if placement.is_replicate())

    def model_parallel_ranks(self, data_parallel_ranks: Ranks) -> Ranks:
        """Return the ranks along the dimensions that are not data-parallel."""
        inside = set(data_parallel_ranks)
        dimensions = range(len(self.coordinate))
        return self.ranks_along(index for index in dimensions if not inside.issuperset(self.ranks_along([index])))


_meshes: ObjectMap[Mesh] = ObjectMap()  # by DeviceMesh


def mesh_of(device_mesh: Any) -> Mesh:
    return _meshes.get(device_mesh) or _meshes.setdefault(device_mesh, Mesh(device_mesh))


def is_dtensor(tensor: Any) -> bool:
    return local_shard(tensor) is not tensor


def placements_of(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.placements) if is_dtensor(tensor) else ()


def meshes_of(tensors: Iterable[Any]) -> list[Mesh]:
    device_meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in filter(is_dtensor, tensors)}
    return list(map(mesh_of, device_meshes.values()))


class Replicas(NamedTuple):
    """A set of ranks that should hold the same values of a parameter."""

    ranks: Ranks
    source: str  # "wrapper", "placements", or "undeclared" for tensor-parallel peers


def replicas_of(parameter: Any, wrapper_replicas: Ranks, tensor_parallel_peers: Ranks) -> list[Replicas]:
    """Return each set of replicas of a parameter. The list is empty if no other rank holds this rank's values.

    Tensor parallelism leaves some layers as they are, such as a norm. Each peer then has a copy of them, although
    no placement declares that.
    """
    mesh = mesh_of(parameter.device_mesh) if is_dtensor(parameter) else None
    found = [Replicas(wrapper_replicas, "wrapper")]
    if mesh:
        found.append(Replicas(mesh.replicas(parameter.placements), "placements"))
    if not (mesh and set(mesh.ranks).issuperset(tensor_parallel_peers)):
        found.append(Replicas(tensor_parallel_peers, "undeclared"))
    return [replicas for replicas in found if len(replicas.ranks) > 1]
