"""Roots and images of any structure, as triangular factors or arrays."""

from jax import lax

from gaussjax.linalg.arrays import Square, beside
from gaussjax.linalg.orthogonal import lower_root, root_of_gram
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.tangents import live_rows
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.protocol import late
from gaussjax.structures.structure import Structure


def congruence(covariance: Structure, matrix: Matrix, noise: Structure | None = None) -> Structure:
    """A S A^T, plus `noise`. It is low rank for a tall A, if the noise is."""
    k, d = matrix.shape[-2:]
    terms = noise and noise.as_low_rank()
    if k > d and (terms or not noise):
        factor = matmul(matrix, complete_root(covariance))
        return terms.updated(factor) if terms else late.Gram.unchecked(factor)
    root = covariance.root_matmat(matrix.mT, transpose=True).mT
    lower = root_of_gram(root if noise is None else beside(root, noise.root()))
    lower = covariance.add_remainder(lower, matrix)
    return Cholesky.unchecked(lower if noise is None else noise.remainder().add_to(lower))


def factorized(matrix: Structure) -> Cholesky:
    """`to_cholesky`, with its derivative in those variances of zero that a wide root fills in."""
    factor = matrix.to_cholesky()
    if matrix.root_width > matrix.dim:
        return Cholesky.unchecked(matrix.remainder().add_to(factor.lower))
    return Cholesky.unchecked(factor.root()) if factor is matrix else factor


def densified(matrix: Structure) -> Structure:
    """The fallback of a matrix that is made of others, which keeps the digits of their roots."""
    if matrix.holds_entries:
        return late.Dense.unchecked(matrix.to_dense())
    return Cholesky.unchecked(matrix.remainder().add_to(lower_root(matrix.root())))


def complete_root(matrix: Structure) -> Matrix:
    """A root at most d wide, for a result that keeps it: its slope in a zero is right, or NaN."""
    if matrix.root_width <= matrix.dim:
        return matrix.root() + matrix.root_kinks()[..., None]
    root = factorized(matrix).root()
    is_singular = ~live_rows(lax.stop_gradient(root)).all(-1, keepdims=True)
    return root + matrix.root_kinks(is_singular)[..., None]


def square_root(matrix: Structure) -> Square:
    """A d x d root of a semidefinite matrix, triangularised only if it has another width."""
    return matrix.root() if matrix.root_width == matrix.dim else lower_root(matrix.root())
