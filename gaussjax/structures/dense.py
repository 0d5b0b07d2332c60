"""A symmetric matrix as given, factorised only as far as each call needs."""

import functools
from typing import ClassVar, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gaussjax.inputs import Values, check_square, compiled, float_arrays
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Square,
    Vector,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    inner,
    matmul,
    matvec,
    nan_unless,
    outer,
    squared_norm,
    symmetric_part,
    total,
)
from gaussjax.linalg.rank import is_definite_gram
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.semidefinite import clear_rounding, semidefinite_root
from gaussjax.linalg.triangular import cholesky, inverse_of_gram, solve_lower, symmetrized
from gaussjax.promotion import custom_jvp
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.partition import Index
from gaussjax.structures.structure import Defects, Structure


@final
class Dense(Structure):
    """The symmetric matrix `matrix`."""

    matrix: Float[Array, "... d d"]
    event_ndims: ClassVar = {"matrix": 2}

    def __init__(self, matrix: Values):
        (matrix,) = float_arrays(matrix=matrix)
        self.matrix = matrix.reshape(1, 1) if matrix.ndim == 0 else matrix
        check_square("matrix", self.matrix)

    @property
    def dim(self) -> int:
        return self.matrix.shape[-1]

    def to_dense(self) -> Float[Array, "... d d"]:
        return self.matrix

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return diagonal(self.matrix)

    def inverse(self) -> Structure:
        return Inverse(self)

    def explicit_inverse(self) -> Structure:
        return Cholesky.of_inverse(cholesky(self.matrix[..., ::-1, ::-1]))

    def multiply(self, columns: Matrix) -> Matrix:
        return matmul(symmetric_part(self.matrix), columns)

    def quadratic(self, x: Vector) -> Scalar:
        return total(x * self.multiply(x[..., None])[..., 0])

    def remainder(self) -> Remainder:
        return Remainder.of_matrix(self.matrix)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(diagonal(self.matrix)[..., None] >= 0, self.matrix))

    def factor_out(self) -> Factor:
        return DenseFactor(self.matrix)

    def is_definite(self) -> Bool[Array, "..."]:
        """Whether the matrix is positive definite beyond its rounding."""
        return is_definite_gram(cholesky(self.matrix))

    def root(self) -> Square:
        return semidefinite_root(self.matrix)

    def root_multiply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return matmul(self.root().mT if transpose else self.root(), columns)

    def block(self, index: Index, others: Index) -> Structure:
        return self.unchecked(_block(self.matrix, index, index))

    def eliminate(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        matrix = symmetrized(self.matrix)
        pairs = (given, given), (given, rest), (rest, rest)
        shift, schur = _regress(semidefinite, *(_block(matrix, *pair) for pair in pairs), x)
        return shift, self.unchecked(schur)

    def restrict(self, mask: Mask) -> "Dense":
        return self.unchecked(jnp.where(outer(mask, mask), self.matrix, eye_like(self.matrix)))

    def eliminate_masked(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        matrix = symmetrized(self.matrix)
        cross, rest = (jnp.where(outer(rows, ~mask), matrix, 0) for rows in (mask, ~mask))
        shift, schur = _regress(True, self.unchecked(matrix).restrict(mask).matrix, cross, rest, x)
        return shift, self.unchecked(schur)

    def scaled(self, factor: Scalar) -> Self:
        return self.unchecked(self.matrix * (factor**2)[..., None, None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.matrix + diagonal_matrix(diag))

    def plus_gram(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.matrix + gram(vectors))

    def minus_gram(self, vectors: Matrix) -> Structure:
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
    weights, whitened = (solve_lower(lower, each, fresh=True) for each in (cross, x[..., None]))
    schur = rest - gram(weights.mT)
    if semidefinite:
        schur = clear_rounding(schur, diagonal(rest), diagonal(lower) ** 2 / diagonal(given))
    return matvec(weights.mT, whitened[..., 0]), schur, lower, weights, whitened


@_regress.defjvp
def _regress_jvp(semidefinite: bool, primals: tuple, tangents: tuple) -> tuple:
    shift, schur, lower, *halfway = _eliminated(semidefinite, *primals)
    gain, solved = (solve_lower(lower, each, transpose=True, fresh=True) for each in halfway)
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
        return solve_lower(self.lower, columns, transpose, fresh=True)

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
    return squared_norm(solve_lower(lower, x[..., None], fresh=True)[..., 0])


@_inverse_quadratic.defjvp
def _inverse_quadratic_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (_, lower, x), (dmatrix, _, dx) = primals, tangents
    whitened = solve_lower(lower, x[..., None], fresh=True)
    solved = solve_lower(lower, whitened, transpose=True, fresh=True)[..., 0]
    return squared_norm(whitened[..., 0]), total(solved * (2 * dx - matvec(dmatrix, solved)))
