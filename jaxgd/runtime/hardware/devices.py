"""Decides which devices a run uses, and puts its arrays there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgd.core.tuning import tuning
from jaxgd.runtime.hardware.processes import Processes

BY_LANE, WHOLE = PartitionSpec("lanes"), PartitionSpec()


@dataclass(frozen=True)
class Layout:
    """One device by default. With a mesh, the devices share out the lanes or else the data."""

    mesh: Mesh | None = None
    spread: bool = False  # each device has some lanes and all the data, not the other way round
    processes: Processes = Processes()  # noqa: RUF009

    @property
    def width(self) -> int:
        """A batch of lanes is a multiple of this."""
        return self.mesh.size if self.mesh is not None and self.spread else 1

    @property
    def is_one_device(self) -> bool:
        alone = self.mesh is None or (self.mesh.size == 1 and not _mesh_is_set())
        return alone and not self.processes.together

    @property
    def on_one_cpu(self) -> bool:
        return self.is_one_device and jax.default_backend() == "cpu"

    def device(self, inputs: Any) -> Any:
        """The one that runs these inputs, or None if there are several."""
        if self.mesh is None and jax.device_count() == 1 and jax.default_backend() == "cpu":
            return jax.devices()[0]
        pinned = {device for a in _arrays(inputs) if a.committed for device in a.devices()}
        devices = set(self.mesh.devices.flat) if self.mesh else pinned
        device, *others = devices or jax.device_put(0).devices()
        return device if self.is_one_device and not others else None

    def put(self, tree: Any, spec: PartitionSpec = WHOLE) -> Any:
        """Only lanes are ever cut up, and what the user has sharded stays as it is."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, spec if self.spread else WHOLE)
        return jax.tree.map(lambda leaf: _put(leaf, sharding), tree)

    def keep(self, tree: Any, copies: dict[Any, Any]) -> Any:
        """Puts on the devices what many calls will read. Groups of lanes share their `copies`."""
        if self.mesh is None:  # one call is far quicker than one for each array
            (leaves, structure), small = jax.tree.flatten(tree), tuning().copied_bytes
            moved = {
                i: x
                for i, x in enumerate(leaves)
                if not isinstance(x, jax.Array) and x.nbytes > small
            }
            moved = moved and jax.device_put(moved)
            return structure.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves))

        def copy(leaf: Any) -> Any:
            if (id(leaf), self) not in copies:
                copies[id(leaf), self] = self.put(leaf), leaf
            return copies[id(leaf), self][0]

        return jax.tree.map(copy, tree)


def layout_of(inputs: Any, lanes: int | None, devices: Any, saving: bool) -> Layout:
    """Lanes spread over the devices, unless the user has placed the data on some of them.

    A single run has None for `lanes`, and goes where its data are.
    """
    if devices is None and jax.device_count() == 1:
        return Layout()
    processes, arrays = processes_of(devices), _arrays(inputs)
    if lanes is None:  # processes that share a folder must keep in step
        shared = (mesh := _mesh(arrays)) is not None and mesh.is_multi_process
        return Layout(mesh, processes=Processes(processes.together and (saving or shared)))
    if (mesh := _mesh([a for a in arrays if not a.is_fully_replicated])) is not None:
        if devices is not None and set(devices) != set(mesh.devices.flat):
            raise ValueError(
                "The data are sharded or a mesh is set, so the sweep runs there: leave out devices="
            )
        return Layout(mesh, processes=processes)
    if devices is None:
        pinned = any(a.committed and len(a.sharding.device_set) == 1 for a in arrays)
        if pinned or jax.config.jax_default_device is not None:  # pyright: ignore
            return Layout(_mesh(arrays), processes=processes)
        devices = jax.devices()
    chosen = sorted(devices, key=lambda device: device.process_index)
    chosen = chosen if processes.together else chosen[:lanes]
    return Layout(Mesh(np.array(chosen), ("lanes",)), len(chosen) > 1, processes)


def processes_of(devices: Sequence[Any] | None) -> Processes:
    """The processes that own `devices`, which by default are all there are."""
    if devices is None:
        return Processes(jax.process_count() > 1)
    known = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
    if not known or not devices or len(set(devices)) < len(devices):
        raise TypeError(
            f"devices is a list of distinct devices, as in jax.devices()[:2], not {devices!r:.60}."
        )
    if others := {device.platform for device in devices} - {jax.default_backend()}:
        raise ValueError(
            f"devices must be of JAX's default platform, {jax.default_backend()}. To run on a "
            f"{others.pop()}, set JAX_PLATFORMS or use jax.default_device."
        )
    together = any(device.process_index != jax.process_index() for device in devices)
    counts = np.bincount([d.process_index for d in devices], minlength=jax.process_count())
    if together and counts.min() != counts.max():
        raise ValueError("devices must be this process's own, or as many from every process.")
    return Processes(together)


def automatic(tree: Any) -> Any:
    """The same shards on a mesh whose axes are not explicit, so the compiler plans the traffic.

    `jax.make_mesh` gives explicit axes, over which JAX differentiates only under `jax.set_mesh`.
    """

    def is_explicit(leaf: Any) -> bool:
        return _is_concrete(leaf) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)

    def convert(leaf: Any) -> Any:
        if not is_explicit(leaf):
            return leaf
        mesh, spec = leaf.sharding.mesh, leaf.sharding.spec
        mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    needed = any(map(is_explicit, jax.tree.leaves(tree))) and not _mesh_is_set()
    return jax.tree.map(convert, tree) if needed else tree


def _mesh_is_set() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer)


def _arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_concrete(leaf)]


def _mesh(arrays: list[jax.Array]) -> Any:
    """The mesh that the user has set, or else the one that the arrays are on, or None."""
    if _mesh_is_set():
        return jax.sharding.get_mesh()
    meshes: set[Any] = {getattr(array.sharding, "mesh", None) for array in arrays}
    meshes = {mesh for mesh in meshes if mesh is not None and mesh.axis_names}
    if len(meshes) > 1 and any(mesh.explicit_axes for mesh in meshes):
        raise ValueError(
            "A function closes over an array whose sharding is explicit. Make the call inside "
            "`with jax.set_mesh(mesh):`, or make the mesh with axis_types of AxisType.Auto."
        )
    return min(meshes, key=str, default=None)


def _put(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(leaf, jax.Array):
        if leaf.sharding == sharding or not leaf.is_fully_replicated:
            return leaf
        leaf = leaf if len(leaf.sharding.device_set) == 1 else leaf.addressable_data(0)
    if sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    # `device_put` would send the array to every process, to check that all have the same.
    places = sharding.addressable_devices_indices_map(np.shape(leaf))
    whole = sharding.is_fully_replicated
    shards = [jax.device_put(leaf if whole else leaf[at], d) for d, at in places.items()]
    return jax.make_array_from_single_device_arrays(np.shape(leaf), sharding, shards)
