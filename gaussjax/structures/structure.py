"""What every kind of matrix offers to users, and what it must supply to the Gaussians."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gaussjax.inputs import Values, as_vectors, broadcast_batches, check_matrix, compiled
from gaussjax.linalg.arrays import Mask, Matrix, Scalar, Vector, squared_norm
from gaussjax.linalg.remainder import Remainder
from gaussjax.module import Batched
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.partition import Index

# Each message, if its flag is set, says what is wrong with a batch element and how to mend it.
Defects = dict[str, Bool[Array, "..."]]


class Structure(Batched):
    """A batch of symmetric d x d matrices A."""

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The number of rows, d."""

    @abc.abstractmethod
    def to_dense(self) -> Float[Array, "... d d"]:
        """A as an array."""

    @abc.abstractmethod
    def diagonal(self) -> Float[Array, "... d"]:
        """The diagonal of A."""

    @abc.abstractmethod
    def inverse(self) -> "Structure":
        """A^-1, with nothing computed. Inverting twice gives this matrix back."""

    @compiled()
    def logdet(self) -> Float[Array, "..."]:
        """log det A, for positive definite A."""
        return jnp.broadcast_to(self.factor_out().logdet(), self.batch_shape)

    @compiled()
    def matvec(self, x: Values) -> Float[Array, "... d"]:
        """A x."""
        return self.multiply(as_vectors("x", x, self.dim, self.batch_shape)[..., None])[..., 0]

    @compiled()
    def solve(self, x: Values) -> Float[Array, "... d"]:
        """A^-1 x, for positive definite A."""
        x = as_vectors("x", x, self.dim, self.batch_shape)
        return self.factor_out().inverse_multiply(x[..., None])[..., 0]

    @compiled()
    def add_diagonal(self, diag: Values) -> "Structure":
        """A + diag(`diag`); a scalar adds that multiple of the identity."""
        return self.plus_diagonal(as_vectors("diag", diag, self.dim, self.batch_shape))

    @compiled("downdate")
    def rank_update(self, vectors: Values, downdate: bool = False) -> "Structure":
        """A + V V^T, or A - V V^T, for `vectors` V of shape (..., d, k)."""
        check_matrix("vectors", vectors, rows=self.dim)
        broadcast_batches(self=self.batch_shape, vectors=vectors.shape[:-2])
        return self.minus_gram(vectors) if downdate else self.plus_gram(vectors)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A, for `np.asarray`."""
        return np.array(self.to_dense(), dtype, copy=copy)

    # The rest is for the library's own use: arguments are clean, and nothing is checked.

    @abc.abstractmethod
    def multiply(self, columns: Matrix) -> Matrix:
        """A X."""

    @abc.abstractmethod
    def factor_out(self) -> Factor:
        """A square root of a definite A."""

    @abc.abstractmethod
    def explicit_inverse(self) -> "Structure":
        """A^-1, computed. The first event axis of each of its leaves runs over the rows."""

    @abc.abstractmethod
    def block(self, index: Index, others: Index) -> "Structure":
        """The principal block A[index, index], of the same kind; `others` is the complement."""

    @abc.abstractmethod
    def eliminate(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, "Structure"]:
        """A_rg A_gg^-1 x, and the Schur complement A_rr - A_rg A_gg^-1 A_gr of the same kind.

        If A is `semidefinite`, rounding must not make the complement less so.
        """

    @abc.abstractmethod
    def restrict(self, mask: Mask) -> "Structure":
        """The block under `mask`, continued by the identity to full size."""

    @abc.abstractmethod
    def eliminate_masked(self, mask: Mask, x: Vector) -> tuple[Vector, "Structure"]:
        """`eliminate` at full size, for a semidefinite A and an x that is zero outside `mask`.

        The complement has zero rows under `mask`, and the vector's entries there mean nothing.
        """

    @abc.abstractmethod
    def scaled(self, factor: Scalar) -> Self:
        """`factor`^2 A."""

    @abc.abstractmethod
    def plus_diagonal(self, diag: Vector) -> "Structure":
        """A + diag(d)."""

    @abc.abstractmethod
    def plus_gram(self, vectors: Matrix) -> "Structure":
        """A + V V^T."""

    @abc.abstractmethod
    def minus_gram(self, vectors: Matrix) -> "Structure":
        """A - V V^T."""

    @abc.abstractmethod
    def defects(self, semidefinite: bool) -> Defects:
        """What, besides entries that are not finite, can make this matrix invalid."""

    @property
    def root_width(self) -> int:
        """The number of columns of the root in `root_multiply`."""
        return self.dim

    def root_multiply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        """R X or R^T X, for a root R R^T = A that exists when A is singular too."""
        return self.factor_out().apply(columns, transpose)

    def root(self) -> Matrix:
        """The root in `root_multiply`, as an array."""
        return self.root_multiply(jnp.eye(self.root_width, dtype=self.dtype))

    def inverse_plus_diagonal(self, diag: Vector) -> "Structure":
        """A^-1 + diag(d)."""
        return self.explicit_inverse().plus_diagonal(diag)

    def expansion(self) -> Expansion:
        """A as a diagonal and low-rank terms, if it is of that kind."""
        raise NotImplementedError

    def remainder(self) -> Remainder:
        """What the root in `root_multiply` leaves out of the derivative."""
        return Remainder()

    def quadratic(self, x: Vector) -> Scalar:
        """x^T A x. As a sum of squares, it keeps its digits along directions where A is small."""
        return squared_norm(self.root_multiply(x[..., None], transpose=True)[..., 0])

    def checked(self) -> Self:
        """A covariance with NaN for a negative variance, which a sum could hide."""
        return self

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, "Structure"]:
        """-A_rr^-1 A_rg x, the rest of the v with v[given] = x and least v^T A v; and A_rr."""
        block = self.block(rest, given)
        return -block.solve(rest.take(self.matvec(given.embed(x, self.dim)))), block

    def minimize_masked(self, mask: Mask, x: Vector) -> tuple[Vector, "Structure"]:
        """`minimize` at full size, for an x that is zero outside `mask`."""
        block = self.restrict(~mask)
        return -block.solve(jnp.where(mask, 0, self.matvec(x))), block
