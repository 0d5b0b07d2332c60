"""Free coordinates for each kind of definite matrix. These maps are a stored format.

With s = squareplus(x) for the first d coordinates, and the rest in N or V:

    Diagonal   diag(s)^2
    LowRank    diag(s) (I + V V^T) diag(s)
    Cholesky   L = diag(s) (I + N), for strictly lower N
    Dense      L L^T, with its diagonal raised by a few roundings
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from gaussjax.linalg.arrays import Square, diagonal, eps, eye_like, gram, padded, symmetric_part
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.triangular import cholesky
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.low_rank import LowRank

Stored = Dense | Cholesky | Diagonal | LowRank
Free = Float[Array, "... size"]


def squareplus(x: Array) -> Array:
    """(x + sqrt(x^2 + 4)) / 2. It is near x and -1 / x in the tails, so it never underflows."""
    # The value at -x is the reciprocal, which avoids cancelling.
    at_magnitude = (jnp.where(x < 0, -x, x) + jnp.sqrt(x * x + 4)) / 2
    return jnp.where(x < 0, 1 / at_magnitude, at_magnitude)


def _inverse_squareplus(s: Array) -> Array:
    return s - 1 / s


def _damping(dim: int, dtype: np.dtype) -> np.ndarray:
    """1 / sqrt(i) for row i: undamped, a random triangle is exponentially ill conditioned."""
    return (np.maximum(np.arange(dim), 1) ** -0.5).astype(dtype)[:, None]


def decode_lower(x: Free) -> Square:
    """diag(s) (I + N), from d (d + 1) / 2 coordinates. O(d^2)."""
    dim = math.isqrt(2 * x.shape[-1])
    scales = computed_once(squareplus(x[..., :dim]))[..., None]
    if dim < 2:
        return scales * eye_like(scales)
    # One of the two copies of each entry lands below the diagonal. Unlike a gather, this has
    # no scatter in its gradient.
    entries = x[..., dim:]
    folded = computed_once(jnp.concatenate([entries, entries[..., ::-1]], -1))
    strict = padded(folded.reshape(*x.shape[:-1], dim, dim - 1), after=1) * _damping(dim, x.dtype)
    unit = jnp.where(jnp.tri(dim, k=-1, dtype=bool), strict, eye_like(strict))
    return computed_once(scales * unit)


def _encode_lower(lower: Square) -> Free:
    dim, pivots = lower.shape[-1], diagonal(lower)
    scales = jnp.abs(pivots)
    unit = lower * jnp.sign(pivots)[..., None, :] / scales[..., None]
    strict = _flattened((jnp.tril(unit, -1) / _damping(dim, lower.dtype))[..., :-1])
    entries = (strict + strict[..., ::-1])[..., : dim * (dim - 1) // 2]
    return jnp.concatenate([_inverse_squareplus(scales), entries], -1)


def margin(matrix: Square) -> Square:
    """The entrywise multiplier of L L^T that lets it be factorised again after rounding."""
    return 1 + 8 * math.sqrt(matrix.shape[-1]) * eps(matrix) * eye_like(matrix)


def _flattened(matrix: Array) -> Free:
    return matrix.reshape(*matrix.shape[:-2], matrix.shape[-2] * matrix.shape[-1])


def decode(free: Stored) -> Stored:
    """The definite matrix whose coordinates are the leaves of `free`."""
    if isinstance(free, Diagonal):
        return free.unchecked(squareplus(free.diag) ** 2)
    if isinstance(free, LowRank):
        stddev = squareplus(free.diag)
        return free.unchecked(stddev**2, _row_scales(stddev, free.factor) * free.factor)
    lower = decode_lower(free.lower if isinstance(free, Cholesky) else free.matrix)
    if isinstance(free, Cholesky):
        return free.unchecked(lower)
    return free.unchecked(symmetric_part(gram(lower)) * margin(lower))


def encode(matrix: Stored) -> Stored:
    """`matrix` with coordinates in place of its leaves. They are finite if it is definite."""
    if isinstance(matrix, Cholesky):
        return matrix.unchecked(_encode_lower(matrix.lower))
    if isinstance(matrix, Dense):
        return matrix.unchecked(_encode_lower(cholesky(matrix.matrix / margin(matrix.matrix))))
    stddev = jnp.sqrt(matrix.diag)
    if isinstance(matrix, Diagonal):
        return matrix.unchecked(_inverse_squareplus(stddev))
    loadings = matrix.factor / _row_scales(stddev, matrix.factor)
    return matrix.unchecked(_inverse_squareplus(stddev), loadings)


def _row_scales(stddev: Array, factor: Array) -> Array | float:
    """The scale of each row of `factor`, or 1 if it is shared by diagonals that differ."""
    fits = np.broadcast_shapes(stddev.shape, factor.shape[:-1]) == factor.shape[:-1]
    return stddev[..., None] if fits else 1.0


def is_stored(node: Any) -> bool:
    """Whether `node` is a structure that holds arrays, as an `Inverse` does not."""
    return isinstance(node, Stored)


def map_matrices(function: Callable[[Stored], Stored], tree: PyTree) -> PyTree:
    """`tree` with `function` applied to each matrix in it."""
    return jax.tree.map(lambda x: function(x) if is_stored(x) else x, tree, is_leaf=is_stored)
