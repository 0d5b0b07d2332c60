"""What every kind of matrix offers to users. `protocol` has what it supplies to the Gaussians."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gaussjax.core.calls import compiled, method
from gaussjax.core.containers import to_array
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.known import are_known
from gaussjax.core.shapes import as_size, as_vectors, broadcast_batches, check_array, check_matrix
from gaussjax.linalg.arrays import nan_unless, safe_sqrt
from gaussjax.linalg.kinks import no_derivative
from gaussjax.structures.protocol import Protocol


class Structure(Protocol):
    """A batch of symmetric d x d matrices A.

    A subclass needs only `event_ndims`, `dim` and `to_dense`. All else has a dense default.
    """

    # NumPy then leaves its operators to this class's.
    __array_ufunc__ = None

    @compiled()
    def logdet(self) -> Float[Array, "..."]:
        """log det A, for positive definite A."""
        return jnp.broadcast_to(self.factorization().logdet(), self.batch_shape)

    @compiled()
    def matvec(self, x: Values) -> Float[Array, "... d"]:
        """A x."""
        return self.matmat(as_vectors("x", x, self.dim, self.batch_shape)[..., None])[..., 0]

    @compiled()
    def solve(self, x: Values) -> Float[Array, "... d"]:
        """A^-1 x, for positive definite A."""
        x = as_vectors("x", x, self.dim, self.batch_shape)
        return self.factorization().inverse_matmat(x[..., None])[..., 0]

    @compiled()
    def add_diagonal(self, diag: Values) -> "Structure":
        """A + diag(`diag`); a scalar adds that multiple of the identity."""
        entries = as_vectors("diag", diag, self.dim, self.batch_shape)
        return self.plus_diagonal(entries) if diag.ndim else self.shifted(diag)

    @compiled("downdate")
    def rank_update(self, vectors: Values, downdate: bool = False) -> "Structure":
        """A + V V^T, or A - V V^T, for `vectors` V of shape (..., d, k)."""
        self._check_columns("vectors", vectors)
        return self.downdated(vectors) if downdate else self.updated(vectors)

    @compiled("rank")
    def compress(self, rank: int) -> "Structure":
        """Keeps the `rank` strongest directions, and moves the rest onto the diagonal. O(d r^2).

        Strength is measured after whitening by the diagonal. An inverse or a posterior compresses
        its precision's term, so that what was observed stays known.
        """
        return self.compressed(as_size("rank", rank))

    @method
    def __mul__(self, multiple: Values) -> "Structure":
        """c A, of the same kind, for a non-negative c or a batch of them."""
        check_array("multiple", multiple)
        if are_known(multiple) and (np.asarray(to_array("multiple", multiple)) < 0).any():
            raise ValueError(
                "`multiple` must not be negative. For an indefinite matrix, use "
                "`Dense(multiple * matrix.to_dense())`."
            )
        return self._times(multiple)

    __rmul__ = __mul__

    @compiled()
    def __add__(self, other: "Structure") -> "Structure":
        """A + B, in the cheapest structure that holds it."""
        if not isinstance(other, Structure):
            raise TypeError(
                "Only a structure can be added to a structure. Wrap an array in `Dense` or "
                "`Diagonal`, and add a multiple of the identity with `add_diagonal`."
            )
        if other.dim != self.dim:
            raise ValueError(f"`other` must have dimension {self.dim}, got {other.dim}.")
        broadcast_batches(self=self.batch_shape, other=other.batch_shape)
        return self.plus(other)

    __radd__ = __add__

    @compiled()
    def __matmul__(self, x: Values) -> Array:
        """A x for one vector, or A X for matrices (..., d, k), as for arrays."""
        if x.ndim == 1:
            return self.matvec(x)
        self._check_columns("x", x)
        return self.matmat(x)

    @compiled()
    def __rmatmul__(self, x: Values) -> Array:
        """x A, or X A for matrices (..., k, d)."""
        return self @ x if x.ndim < 2 else (self @ x.mT).mT

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A, for `np.asarray`."""
        return np.array(self.to_dense(), dtype, copy=copy)

    def __check_init__(self) -> None:
        # A subclass with no constructor of its own takes lists and integers too.
        given = {name: getattr(self, name) for name in self.event_ndims}
        if not all(isinstance(value, jax.Array) for value in given.values()):
            vars(self).update(zip(given, float_arrays(**given), strict=True))

    @compiled()
    def _times(self, multiple: Values) -> "Structure":
        broadcast_batches(self=self.batch_shape, multiple=multiple.shape)
        multiple = nan_unless(multiple >= 0, multiple)
        # A root has no slope at zero.
        return self.scaled(multiple, safe_sqrt(multiple) + no_derivative(multiple == 0, multiple))

    def _check_columns(self, name: str, x: Array) -> None:
        check_matrix(name, x, rows=self.dim)
        broadcast_batches(**{"self": self.batch_shape, name: x.shape[:-2]})
