"""Any pytree of arrays, Gaussians and models as one vector without constraints, and back."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.known import is_traced
from gaussjax.core.layout import Shape
from gaussjax.core.promotion import standard_promotion
from gaussjax.core.pytree import Node, aligned
from gaussjax.structures.structure import Structure
from gaussjax.training.parameters import as_parameters


class _Constant(NamedTuple):
    """An integer or boolean array that compares and hashes by value."""

    data: bytes
    dtype: str
    shape: Shape


@final
class Builder(eqx.Module):
    """The map from vectors of length `size` to valid trees. It has no leaves."""

    outline: Any = eqx.field(static=True)
    # For each leaf, its coordinates' shape, or None if it is the matching entry of `constants`.
    shapes: tuple[Shape | None, ...] = eqx.field(static=True)
    constants: tuple[Any, ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for shape in self.shapes if shape is not None)

    def __call__(self, vector: Values) -> PyTree:
        """The tree at `vector`, of shape (..., size). Its leading axes become batch axes."""
        (vector,) = float_arrays(vector=vector)
        if vector.shape[-1:] != (self.size,):
            raise ValueError(
                f"`vector` must have shape (..., {self.size}), got {vector.shape}. Give the layer "
                "that emits it `build.size` outputs."
            )
        leaves = jax.tree.leaves(_decode(self, vector))
        found = iter(leaves)
        return self.outline.unflatten(
            _thaw(constant) if shape is None else next(found)
            for shape, constant in zip(self.shapes, self.constants, strict=True)
        )

    def __reduce__(self) -> tuple:
        # A pickled outline would hold copies of Equinox's sentinels, and so compare unequal.
        return _restore, (
            self.outline.unflatten([0] * len(self.shapes)),
            self.shapes,
            self.constants,
        )


def _restore(skeleton: PyTree, shapes: tuple, constants: tuple) -> Builder:
    return Builder(jax.tree.structure(skeleton), shapes, constants)


def unconstrain(tree: PyTree) -> tuple[Float[Array, " size"], Builder]:
    """A vector of free parameters, and a function `build` with `build(vector)` equal to `tree`.

    `build` maps any real array of shape (..., `build.size`) to a tree with the same forms and
    structures whose matrices are definite, so it also serves as the last layer of a network.
    It costs O(size), and O(d^3) more for each `Dense`.
    """
    return flattened(to_free("tree", as_parameters("tree", tree)))


def flattened(free: PyTree) -> tuple[Float[Array, " size"], Builder]:
    """The vector and builder of a tree that `to_free` made."""
    leaves = jax.tree.leaves(free)
    outline = jax.tree.structure(_rebuilt(jax.tree.map(lambda leaf: 0, free)))
    shapes = tuple(leaf.shape if eqx.is_inexact_array(leaf) else None for leaf in leaves)
    constants = tuple(None if eqx.is_inexact_array(leaf) else _freeze(leaf) for leaf in leaves)
    vector = _concatenate(eqx.filter(leaves, eqx.is_inexact_array))
    return vector, Builder(outline, shapes, constants)


def to_free(name: str, tree: PyTree) -> PyTree:
    """`tree` with coordinates in place of each matrix's leaves. Raises if known ones are bad."""
    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    free, is_finite = _encode(arrays)
    if not is_traced(is_finite) and not is_finite:
        _explain(name, arrays, free)
    return eqx.combine(free, rest)


@jax.jit
@standard_promotion()
def _encode(arrays: PyTree) -> tuple[PyTree, Bool[Array, ""]]:
    free = _map_matrices("unconstrained", arrays)
    return free, jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(free)]).all()


def _is_matrix(node: Any) -> bool:
    return isinstance(node, Structure)


def _map_matrices(method: str, tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: getattr(node, method)() if _is_matrix(node) else node, tree, is_leaf=_is_matrix
    )


def _explain(name: str, arrays: PyTree, free: PyTree) -> None:
    def is_finite(node: PyTree) -> bool:
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(node))

    nodes = jax.tree.leaves_with_path(arrays, is_leaf=_is_matrix)
    for (path, node), encoded in zip(nodes, jax.tree.leaves(free, _is_matrix), strict=True):
        label = name + jax.tree_util.keystr(path)
        if not is_finite(node):
            raise ValueError(f"`{label}` must be finite, but holds NaN or infinity.")
        if not is_finite(encoded):
            raise ValueError(
                f"`{label}` must be positive definite, with a positive `diag` if it has one, but "
                "is singular or indefinite to rounding. Start from a definite matrix, such as "
                "`matrix.add_diagonal(small)`; to hold it fixed, leave it out and close over it."
            )


@jax.jit
@standard_promotion()
def _concatenate(leaves: list[Array | None]) -> Float[Array, " size"]:
    return jnp.concatenate([leaf.ravel() for leaf in leaves if leaf is not None])


@jax.jit
@standard_promotion()
def _decode(build: Builder, vector: Float[Array, "... size"]) -> PyTree:
    batch = vector.shape[:-1]
    sizes = [math.prod(shape) for shape in build.shapes if shape is not None]
    pieces = iter(jnp.split(vector, list(itertools.accumulate(sizes[:-1])), -1))

    def single(*pieces: Array) -> PyTree:
        found = iter(pieces)
        leaves = [None if shape is None else next(found).reshape(shape) for shape in build.shapes]
        return _rebuilt(_map_matrices("constrained", build.outline.unflatten(leaves)))

    # The caller rebuilds the tree from these leaves alone, so they must broadcast as they are.
    return aligned(functools.reduce(lambda function, _: jax.vmap(function), batch, single)(*pieces))


def _rebuilt(tree: PyTree) -> PyTree:
    """`tree` with no memory of its shapes, since a triangle's coordinates lack one of its axes."""

    def rebuild(node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        return node.unchecked(*(_rebuilt(getattr(node, f.name)) for f in dataclasses.fields(node)))

    return jax.tree.map(rebuild, tree, is_leaf=lambda node: isinstance(node, Node))


def _freeze(leaf: Any) -> Any:
    if not eqx.is_array(leaf):
        return leaf
    if is_traced(leaf) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise ValueError(
            f"`tree` holds a {leaf.dtype} array that is neither a parameter nor a constant. "
            "Leave it out, with `eqx.filter(tree, eqx.is_inexact_array)`."
        )
    return _Constant(np.asarray(leaf).tobytes(), leaf.dtype.name, leaf.shape)


def _thaw(constant: Any) -> Any:
    if not isinstance(constant, _Constant):
        return constant
    return jnp.asarray(np.frombuffer(constant.data, constant.dtype).reshape(constant.shape))
