"""A symmetric matrix as given, factorised only as far as each call needs."""

import functools
from typing import ClassVar, Self, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.promotion import custom_jvp
from gaussjax.core.shapes import check_square
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    diagonal,
    diagonal_matrix,
    eps,
    eye_like,
    gram,
    inner,
    matvec,
    nan_unless,
    outer,
    squared_norm,
    symmetric_part,
    total,
)
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.rank import is_definite_gram
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.selection import descending, take_rows
from gaussjax.linalg.semidefinite import clear_rounding, semidefinite_cholesky, semidefinite_root
from gaussjax.linalg.spectral import Spectrum, spectrum
from gaussjax.linalg.triangular import cholesky, inverse_of_gram, solve_lower, symmetrized
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.coordinates import decode_lower, encode_lower, margin
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import Defects, late
from gaussjax.structures.structure import Structure


@final
class Dense(Structure):
    """The symmetric matrix `matrix`."""

    matrix: Float[Array, "... d d"]
    event_ndims: ClassVar = {"matrix": 2}
    holds_any_matrix: ClassVar = True

    def __init__(self, matrix: Values):
        (matrix,) = float_arrays(matrix=matrix)
        self.matrix = matrix.reshape(1, 1) if matrix.ndim == 0 else matrix
        check_square("matrix", self.matrix)

    @property
    def dim(self) -> int:
        return self.matrix.shape[-1]

    @property
    def root_width(self) -> int:
        return self.dim

    def to_dense(self) -> Float[Array, "... d d"]:
        return self.matrix

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return diagonal(self.matrix)

    def explicit_inverse(self) -> Structure:
        return Cholesky.of_inverse(cholesky(self.matrix[..., ::-1, ::-1]))

    def matmat(self, columns: Matrix) -> Matrix:
        return matmul(symmetric_part(self.matrix), columns)

    def remainder(self) -> Remainder:
        return Remainder.of_matrix(self.matrix)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(diagonal(self.matrix)[..., None] >= 0, self.matrix))

    def factorization(self) -> Factor:
        return DenseFactor(self.matrix)

    def is_definite(self) -> Bool[Array, "..."]:
        return is_definite_gram(cholesky(self.matrix))

    def exact_rows(self) -> Mask:
        matrix = lax.stop_gradient(self.matrix)
        return ~(diagonal(cholesky(matrix)) ** 2 > 16 * eps(matrix) * diagonal(matrix))

    def to_cholesky(self) -> Cholesky:
        return Cholesky.unchecked(semidefinite_cholesky(self.matrix))

    def sorted_root(self, inverse: bool = False) -> Square:
        # In a triangular root, a small coordinate would swing the large rows that came after it.
        order, places = descending(self.diagonal())
        matrix = self.unchecked(take_rows(take_rows(self.matrix, order).mT, order).mT)
        return take_rows((matrix.inverse() if inverse else matrix).root(), places)

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        return spectrum(symmetrized(self.matrix), None, k, smallest)

    def root(self) -> Square:
        return semidefinite_root(self.matrix)

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return matmul(self.root().mT if transpose else self.root(), columns)

    def submatrix(self, index: Index, others: Index) -> Structure:
        return self.unchecked(_block(self.matrix, index, index))

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        matrix = symmetrized(self.matrix)
        pairs = (given, given), (given, rest), (rest, rest)
        shift, schur = _regress(semidefinite, *(_block(matrix, *pair) for pair in pairs), x)
        return shift, self.unchecked(schur)

    def masked_submatrix(self, mask: Mask) -> "Dense":
        return self.unchecked(jnp.where(outer(mask, mask), self.matrix, eye_like(self.matrix)))

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        matrix = symmetrized(self.matrix)
        cross, rest = (jnp.where(outer(rows, ~mask), matrix, 0) for rows in (mask, ~mask))
        shift, schur = _regress(
            True, self.unchecked(matrix).masked_submatrix(mask).matrix, cross, rest, x
        )
        # These rows are zero already. Selecting that stops the NaN in their `stddev`'s slope.
        return shift, self.unchecked(schur).zero_rows(mask)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.matrix * multiple[..., None, None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.matrix + diagonal_matrix(diag))

    def updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.matrix + gram(vectors))

    def downdated(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.matrix - gram(vectors))

    def defects(self, semidefinite: bool) -> Defects:
        matrix = self.matrix
        is_asymmetric = jnp.isnan(symmetrized(matrix)).any((-2, -1))
        is_lower, is_upper = ((jnp.triu(m, 1) == 0).all((-2, -1)) for m in (matrix, matrix.mT))
        found = {
            "is triangular, not symmetric. For a Cholesky factor L, pass `Cholesky(L)`; for an "
            "upper one, `Cholesky(U.T)`": is_asymmetric & (is_lower | is_upper),
            "is not symmetric. If that is only error in computing it, pass `(A + A.T) / 2`; for "
            "a root R of R R^T, pass `Cholesky(triangularize(R))`": is_asymmetric,
        }
        if semidefinite:
            message = (
                "is indefinite: it must be positive semidefinite. Build it from a root, with "
                "`Cholesky` or `LowRank`, or add to its diagonal"
            )
            found[message] = jnp.isnan(self.root()).any((-2, -1))
        return found

    def unconstrained(self) -> Self:
        return self.unchecked(encode_lower(cholesky(self.matrix / margin(self.matrix))))

    def constrained(self) -> Self:
        lower = decode_lower(self.matrix)
        return self.unchecked(symmetric_part(gram(lower)) * margin(lower))

    def stretched(self, stretch: PyTree) -> Self:
        return self.with_cholesky(matmul(cholesky(self.matrix), decode_lower(*stretch)))

    def with_cholesky(self, lower: Square, definite: bool = False) -> Self:
        matrix, room = symmetric_part(gram(lower)), margin(lower) ** 2
        if definite:
            is_definite = jnp.isfinite(cholesky(matrix / room)).all((-2, -1), keepdims=True)
            matrix = jnp.where(is_definite, matrix, matrix * room)
        return self.unchecked(matrix)


late.Dense = Dense


def _block(matrix: Square, rows: Index, columns: Index) -> Matrix:
    return columns.take(rows.take(matrix, -2))


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _regress(
    semidefinite: bool, given: Square, cross: Matrix, rest: Square, x: Vector
) -> tuple[Vector, Square]:
    """B^T A^-1 x and C - B^T A^-1 B, for the blocks of [[A, B], [B^T, C]]."""
    return _eliminated(semidefinite, given, cross, rest, x)[:2]


def _eliminated(
    semidefinite: bool, given: Square, cross: Matrix, rest: Square, x: Vector
) -> tuple[Vector, Square, Square, Matrix, Matrix]:
    """The results of `_regress`, then L with L L^T = A, L^-1 B and L^-1 x."""
    lower = cholesky(given, symmetric=True)
    weights, whitened = (
        solve_lower(lower, each, column_major=True) for each in (cross, x[..., None])
    )
    schur = rest - gram(weights.mT)
    if semidefinite:
        schur = clear_rounding(schur, diagonal(rest), diagonal(lower) ** 2 / diagonal(given))
    return matvec(weights.mT, whitened[..., 0]), schur, lower, weights, whitened


@_regress.defjvp
def _regress_jvp(semidefinite: bool, primals: tuple, tangents: tuple) -> tuple:
    shift, schur, lower, *halfway = _eliminated(semidefinite, *primals)
    gain, solved = (solve_lower(lower, each, transpose=True, column_major=True) for each in halfway)
    dgiven, dcross, drest, dx = tangents
    moved = matmul(dgiven, gain)
    dshift = matvec((dcross - moved).mT, solved[..., 0]) + matvec(gain.mT, dx)
    dschur = drest - symmetric_part(matmul(gain.mT, 2 * dcross - moved))
    return (shift, schur), (dshift, dschur)


class DenseFactor(TriangularFactor):
    """A Cholesky factor whose density is differentiated in the matrix, which is much cheaper."""

    def __init__(self, matrix: Square):
        super().__init__(cholesky(matrix))
        self.matrix = matrix

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return solve_lower(self.lower, columns, transpose, column_major=True)

    def logdet(self) -> Scalar:
        return _logdet(self.matrix, self.lower)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        return _inverse_quadratic(self.matrix, self.lower, x)


@custom_jvp
def _logdet(matrix: Square, lower: Square) -> Scalar:
    return TriangularFactor(lower).logdet()


@_logdet.defjvp
def _logdet_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Scalar, Scalar]:
    matrix, lower = primals
    return _logdet(matrix, lower), inner(inverse_of_gram(lower), tangents[0])


@custom_jvp
def _inverse_quadratic(matrix: Square, lower: Square, x: Vector) -> Scalar:
    return squared_norm(solve_lower(lower, x[..., None], column_major=True)[..., 0])


@_inverse_quadratic.defjvp
def _inverse_quadratic_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (_, lower, x), (dmatrix, _, dx) = primals, tangents
    whitened = solve_lower(lower, x[..., None], column_major=True)
    solved = solve_lower(lower, whitened, transpose=True, column_major=True)[..., 0]
    return squared_norm(whitened[..., 0]), total(solved * (2 * dx - matvec(dmatrix, solved)))
