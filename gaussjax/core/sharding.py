"""Lets every formula run under explicit mesh axes without naming a sharding for each step."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def with_automatic_axes(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls `function(**arguments)`, leaving shardings inside the call to the compiler.

    Under explicit axes the results need a stated sharding. Each mesh axis goes to the first axis
    of a result that is as long as the input axis it split. Only layout depends on that choice.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    # Inside `shard_map`, a value from outside still names the axes as they were out there.
    current = jax.sharding.get_abstract_mesh()
    meshes = [current] if current.manual_axes else [each.sharding.mesh for each in types]
    meshes = [mesh for mesh in meshes if mesh.explicit_axes]
    if not meshes:
        return function(**arguments)
    sizes = {
        axes if isinstance(axes, tuple) else (axes,): size
        for each in types
        for size, axes in zip(each.shape, each.sharding.spec, strict=False)
        if axes is not None
    }

    def sharding_of(result: Any) -> NamedSharding:
        free, spec = dict(sizes), []
        for size in result.shape:
            axes = next((axes for axes in free if free[axes] == size), None)
            free = {other: n for other, n in free.items() if not set(other) & set(axes or ())}
            spec.append(axes)
        return NamedSharding(meshes[0], PartitionSpec(*spec))

    def call(arguments: dict[str, Any]) -> Any:
        return function(**arguments)

    mesh, explicit = meshes[0], meshes[0].explicit_axes
    automatic = mesh.update_axis_types(dict.fromkeys(explicit, jax.sharding.AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        results = jax.eval_shape(call, shapes)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = jax.tree.map(sharding_of, results)
        return jax.sharding.auto_axes(call, axes=explicit, out_sharding=shardings)(arguments)
