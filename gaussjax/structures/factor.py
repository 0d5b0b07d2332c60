"""A definite matrix, factorised for the length of one call."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    Vector,
    beside,
    diagonal,
    inner,
    squared_norm,
    total,
)
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import inverse_of_gram, invert_lower, solve_lower


class Expansion(NamedTuple):
    """The matrix diag(diag) + plus plus^T - minus minus^T."""

    diag: Vector
    plus: Matrix
    minus: Matrix

    @classmethod
    def of(cls, diag: Vector, plus: Matrix | None = None) -> "Expansion":
        """An expansion with nothing subtracted."""
        nothing = jnp.zeros((diag.shape[-1], 0), diag.dtype)
        return cls(diag, nothing if plus is None else plus, nothing)


class Factor(abc.ABC):
    """A square root R of a matrix A = R R^T."""

    @abc.abstractmethod
    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        """R X, or R^T X."""

    @abc.abstractmethod
    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        """R^-1 X, or R^-T X."""

    @abc.abstractmethod
    def pivots(self) -> Vector:
        """One positive number for each coordinate, on the scale of A, with product det A."""

    @abc.abstractmethod
    def inverse_diagonal(self) -> Vector:
        """The diagonal of A^-1."""

    def logdet(self) -> Scalar:
        """log det A."""
        return total(jnp.log(self.pivots()))

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        """A^-1 X."""
        return self.solve(self.solve(columns), transpose=True)

    def inverse_matrix(self) -> Square:
        """A^-1."""
        pivots = self.pivots()
        return self.inverse_matmat(jnp.eye(pivots.shape[-1], dtype=pivots.dtype))

    def quick_inverse_diagonal(self) -> tuple[Vector, Bool[Array, "..."] | bool]:
        """`inverse_diagonal` by a formula that may cancel, and whether it is sound."""
        return self.inverse_diagonal(), True

    def careful_inverse_diagonal(self) -> Vector:
        """`inverse_diagonal`, without first trying the quick formula."""
        return self.inverse_diagonal()

    def trace_of_difference(self, a: Matrix, b: Matrix) -> Scalar:
        """tr(A^-1 (X X^T - Y Y^T)), which keeps its relative accuracy when X is near Y."""
        return inner(*jnp.split(self.solve(beside(a - b, a + b)), 2, -1))

    def quick_trace_of_difference(self, a: Matrix, b: Matrix) -> tuple[Scalar, Scalar | float]:
        """The same by a formula that may cancel, and the size of the terms that do."""
        return inner(self.solve(a - b), self.solve(a + b)), 0.0

    def inverse_quadratic(self, x: Vector) -> Scalar:
        """x^T A^-1 x."""
        return squared_norm(self.solve(x[..., None])[..., 0])

    def misfit(self, x: Vector) -> Scalar:
        """x^T A^-1 x + log det A."""
        return self.inverse_quadratic(x) + self.logdet()

    def inverse_expansion(self) -> Expansion:
        """A^-1 as a diagonal and low-rank terms, if it is of that kind."""
        raise NotImplementedError

    def whitened_square(self, columns: Matrix) -> Scalar:
        """tr(X^T A^-1 X)."""
        whitened = self.solve(columns)
        return inner(whitened, whitened)


class TriangularFactor(Factor):
    """R = L, lower triangular with any signs on its diagonal."""

    def __init__(self, lower: Square):
        self.lower = lower

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        lower = jnp.tril(self.lower)
        return matmul(lower.mT if transpose else lower, columns)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return solve_lower(self.lower, columns, transpose)

    def pivots(self) -> Vector:
        return diagonal(self.lower) ** 2

    def logdet(self) -> Scalar:
        # Squares of the diagonal can leave the floating-point range.
        return 2 * total(jnp.log(jnp.abs(diagonal(self.lower))))

    def inverse_diagonal(self) -> Vector:
        return squared_norm(invert_lower(self.lower).mT)

    def inverse_matrix(self) -> Square:
        return inverse_of_gram(self.lower)


class CompositeFactor(Factor):
    """A root that is made of its parts' roots."""

    @abc.abstractmethod
    def _each(self, name: str, columns: Matrix, **options: bool) -> Matrix:
        """The linear map that the parts' methods of that `name` make together."""

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self._each("dot", columns, transpose=transpose)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self._each("solve", columns, transpose=transpose)

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        return self._each("inverse_matmat", columns)
