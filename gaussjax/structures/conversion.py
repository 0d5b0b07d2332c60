"""Reading a matrix argument, and moving between kinds of matrix."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.inputs import check_square, keeping_known
from gaussjax.linalg.arrays import Matrix, Square, beside
from gaussjax.linalg.kinks import no_derivative
from gaussjax.linalg.orthogonal import lower_root, root_of_gram
from gaussjax.linalg.semidefinite import semidefinite_cholesky
from gaussjax.linalg.tangents import live_rows
from gaussjax.linalg.updates import add_gram
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure


def as_structure(name: str, value: Structure | Array, dim: int | None) -> Structure:
    """A scalar as that multiple of the identity, and an array of two or more axes as `Dense`."""
    if not isinstance(value, Structure):
        if not hasattr(value, "ndim"):
            got = "None" if value is None else type(value).__name__
            raise ValueError(
                f"`{name}` must be a matrix, a scalar or a structure, got {got}. For a Gaussian's "
                "matrix, pass its `covariance` or `precision`."
            )
        if value.ndim == 0:
            with keeping_known(value):
                return Diagonal.unchecked(jnp.broadcast_to(value, (1 if dim is None else dim,)))
        if value.ndim == 1:
            raise ValueError(
                f"`{name}` must be a matrix, a scalar or a structure, got a vector of shape "
                f"{value.shape}. For a diagonal, pass `Diagonal(variances)` or "
                "`Diagonal.from_stddev(stddevs)`."
            )
        check_square(name, value)
        value = Dense.unchecked(value)
    if dim not in (None, value.dim):
        raise ValueError(
            f"`{name}` must be {dim} x {dim} to match the other arguments, got {value.dim} x "
            f"{value.dim}. Coordinates go on the last axes, and batch axes before them."
        )
    return value


def as_cholesky(matrix: Structure) -> Cholesky:
    """The same semidefinite matrix, as its triangular factor."""
    if isinstance(matrix, Cholesky):
        return matrix
    if isinstance(matrix, Dense):
        return Cholesky.unchecked(semidefinite_cholesky(matrix.matrix))
    if (diagonal := as_diagonal(matrix)) is not None:
        return Cholesky.unchecked(diagonal.root())
    if isinstance(matrix, LowRank):
        return Cholesky.unchecked(add_gram(Diagonal.unchecked(matrix.diag).root(), matrix.factor))
    if isinstance(matrix, Inverse):
        return as_cholesky(matrix.inner.explicit_inverse())
    return Cholesky.from_root(matrix.root())


def as_diagonal(matrix: Structure) -> Diagonal | None:
    """The same matrix as `Diagonal`, if it is that or its inverse."""
    if isinstance(matrix, Inverse) and isinstance(matrix.inner, Diagonal):
        matrix = matrix.inner.explicit_inverse()
    return matrix if isinstance(matrix, Diagonal) else None


def is_structured(matrix: Structure) -> bool:
    """Whether this is a diagonal and a low-rank term, or the inverse of one."""
    return isinstance(matrix.inner if isinstance(matrix, Inverse) else matrix, Diagonal | LowRank)


def add_semidefinite(first: Structure, second: Structure) -> Structure:
    """The sum, in the cheapest structure that holds it."""
    first, second = ((as_diagonal(each) or each).checked() for each in (first, second))
    for one, other in ((first, second), (second, first)):
        if isinstance(one, Dense):
            return Dense.unchecked(one.matrix + other.to_dense())
        if is_structured(one) and isinstance(other, Diagonal):
            return one.plus_diagonal(other.diag)
    if isinstance(first, LowRank) and isinstance(second, LowRank):
        return first.plus_diagonal(second.diag).plus_gram(second.factor)
    lower = lower_root(beside(first.root(), second.root()))
    return Cholesky.unchecked(second.remainder().add_to(first.remainder().add_to(lower)))


def congruence(covariance: Structure, matrix: Matrix, noise: Structure | None = None) -> Cholesky:
    """A S A^T, plus `noise`."""
    root = covariance.root_multiply(matrix.mT, transpose=True).mT
    lower = root_of_gram(root if noise is None else beside(root, noise.root()))
    lower = covariance.remainder().add_to(lower, matrix)
    return Cholesky.unchecked(lower if noise is None else noise.remainder().add_to(lower))


def factorized(matrix: Structure) -> Cholesky:
    """`as_cholesky`, with its derivative in any zeros on the diagonal of a `LowRank`."""
    factor = as_cholesky(matrix)
    if isinstance(matrix, LowRank):
        return Cholesky.unchecked(matrix.remainder().add_to(factor.lower))
    return Cholesky.unchecked(factor.root()) if factor is matrix else factor


def complete_root(matrix: Structure) -> Square:
    """`square_root`, for a result that keeps it: its derivative in a zero is right, or NaN."""
    root = (matrix if matrix.root_width == matrix.dim else factorized(matrix)).root()
    if not isinstance(matrix, Diagonal | LowRank):
        return root
    is_singular = ~live_rows(lax.stop_gradient(root)).all(-1, keepdims=True)
    return root + no_derivative(is_singular & (matrix.diag == 0), matrix.diag)[..., None]


def square_root(matrix: Structure) -> Square:
    """A d x d root of a semidefinite matrix, triangularised only if it would be wider."""
    return matrix.root() if matrix.root_width == matrix.dim else lower_root(matrix.root())
