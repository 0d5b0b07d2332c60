"""How a matrix is trained: its free coordinates, and steps in its own units.

The coordinates are a stored format. With s = squareplus(x) for the first d, and the rest in N or V:

    Diagonal   diag(s)^2
    LowRank    diag(s) (I + V V^T) diag(s)
    Cholesky   L = diag(s) (I + N), for strictly lower N
    Dense      L L^T, with its diagonal raised by a few roundings
"""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from gaussjax.core.module import Batched
from gaussjax.linalg.arrays import Square, diagonal, eps, eye_like, padded
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.product import Matrix

Free = Float[Array, "... size"]


class Coordinates(Batched):
    """The methods of a structure that training uses. The first two are enough."""

    # Whether `with_cholesky` works, as a natural gradient step needs.
    holds_any_matrix: ClassVar[bool] = False

    def unconstrained(self) -> Self:
        """A copy with free coordinates as its leaves, which are finite if it is definite."""
        raise ValueError(
            f"A `{type(self).__name__}` cannot be trained, since it has no free coordinates. Train "
            "the arrays that it is made from, or give its class `unconstrained` and `constrained`."
        )

    def constrained(self) -> Self:
        """The valid matrix whose coordinates are these leaves: the inverse of `unconstrained`."""
        raise NotImplementedError(f"`{type(self).__name__}` must define `constrained` too.")

    def zero_stretch(self) -> PyTree:
        """The argument for which `stretched` changes nothing."""
        return [jnp.zeros_like(leaf) for leaf in jax.tree.leaves(self.unconstrained())]

    def stretched(self, stretch: PyTree) -> Self:
        """The matrix after a step. At best, one of length 1 changes it by about its own size."""
        leaves, outline = jax.tree.flatten(self.unconstrained())
        return outline.unflatten(jax.tree.map(jnp.add, leaves, stretch)).constrained()

    def metric(self) -> Any:
        """A definite structure whose root sets the units of steps in a mean."""
        return self

    def free_columns(self) -> Matrix | None:
        """Columns that enter only through their Gram matrix, so that equal ones never part."""
        return None

    def with_cholesky(self, lower: Square, definite: bool = False) -> Self:
        """L L^T as this kind. Unless it must be `definite`, rounding may leave it singular."""
        raise NotImplementedError


def zero_shift(columns: Matrix, matrix: Any) -> Matrix:
    """The argument for which `shifted_by` changes nothing."""
    rows = matrix.metric().root_width if has_one_each(columns, matrix) else matrix.dim
    return jnp.zeros((*columns.shape[:-2], rows, columns.shape[-1]), columns.dtype)


def shifted_by(columns: Matrix, matrix: Any, step: Matrix) -> Matrix:
    """The columns after a step, in standard deviations of `matrix`."""
    return columns + (matrix.metric().root_matmat(step) if has_one_each(columns, matrix) else step)


def has_one_each(columns: Matrix, matrix: Batched) -> bool:
    """Whether each set of columns has one matrix to take its units from."""
    return np.broadcast_shapes(columns.shape[:-2], matrix.batch_shape) == columns.shape[:-2]


def squareplus(x: Array) -> Array:
    """(x + sqrt(x^2 + 4)) / 2. It is near x and -1 / x in the tails, so it never underflows."""
    # The value at -x is the reciprocal, which avoids cancelling.
    at_magnitude = (jnp.where(x < 0, -x, x) + jnp.sqrt(x * x + 4)) / 2
    return jnp.where(x < 0, 1 / at_magnitude, at_magnitude)


def inverse_squareplus(s: Array) -> Array:
    """s - 1 / s."""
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


def encode_lower(lower: Square) -> Free:
    """The inverse of `decode_lower`, once each column has a positive pivot."""
    dim, pivots = lower.shape[-1], diagonal(lower)
    scales = jnp.abs(pivots)
    unit = lower * jnp.sign(pivots)[..., None, :] / scales[..., None]
    strict = _flattened((jnp.tril(unit, -1) / _damping(dim, lower.dtype))[..., :-1])
    entries = (strict + strict[..., ::-1])[..., : dim * (dim - 1) // 2]
    return jnp.concatenate([inverse_squareplus(scales), entries], -1)


def margin(matrix: Square) -> Square:
    """The entrywise multiplier of L L^T that lets it be factorised again after rounding."""
    return 1 + 8 * math.sqrt(matrix.shape[-1]) * eps(matrix) * eye_like(matrix)


def _flattened(matrix: Array) -> Free:
    return matrix.reshape(*matrix.shape[:-2], matrix.shape[-2] * matrix.shape[-1])
