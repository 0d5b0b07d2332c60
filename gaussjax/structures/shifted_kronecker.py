"""Q = A (x) B + s I, in the eigenvectors of A and B, where it is diagonal: q_ij = a_i b_j + s.

Eigenvectors have no derivative at a repeated eigenvalue, and a poor one near it. So the basis is
held fixed, and a change in the matrices appears in it as

    E = E_a (x) diag(b) + diag(a) (x) E_b + E_a (x) E_b + e I.

Each result is a series in W E, for W = diag(1 / q), which divides by no gap between eigenvalues.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import (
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
from gaussjax.linalg.curvature import curvature_of
from gaussjax.linalg.kinks import undefined_product
from gaussjax.linalg.kronecker import both_sides, kron, squares_of_points
from gaussjax.linalg.primitive import of_one_type, shortcut, with_batch_of, with_type_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.ratios import excess, log_ratio
from gaussjax.linalg.tangents import variation, with_value
from gaussjax.linalg.triangular import cholesky, inverse_of_gram
from gaussjax.structures.factor import Factor
from gaussjax.structures.structure import Structure

# Under this divergence for each coordinate, its two sums cancel too far.
_NEAR = 1 / 64


class _Side:
    """One factor, with its fixed eigenvalues and eigenvectors."""

    def __init__(self, matrix: Structure):
        fixed, self.matrix = lax.stop_gradient(matrix), matrix
        values, self.vectors = fixed.spectrum(matrix.dim)
        # `spectrum` clamps what is negative, and beyond rounding that shows in the trace.
        trace = total(fixed.diagonal())
        is_valid = jnp.abs(total(values) - trace) <= 128 * matrix.dim**0.5 * eps(trace) * trace
        self.values = nan_unless(is_valid[..., None] & (values >= 0), values)

    def rotated(self, matrix: Square) -> Square:
        return matmul(self.vectors.mT, matmul(symmetric_part(matrix), self.vectors))

    def change(self) -> Square:
        """E_a or E_b, which is zero."""
        return self.rotated(variation(self.matrix.to_dense()))


class ShiftedKronecker(Factor):
    """The symmetric root of Q."""

    def __init__(self, a: Structure, b: Structure, shift: Scalar):
        a, b, shift = of_one_type((a, b, shift))
        self._a, self._b, self._shift = _Side(a), _Side(b), shift[..., None, None]
        values = outer(self._a.values, self._b.values) + lax.stop_gradient(self._shift)
        self._values = nan_unless((values > 0).all((-2, -1), keepdims=True), values)
        self._weights, self._sizes = 1 / self._values, (a.dim, b.dim)

    def _sides(self) -> tuple[tuple[_Side, _Side, Matrix], ...]:
        """Each factor, the other, and W with the first along its rows."""
        return (self._a, self._b, self._weights), (self._b, self._a, self._weights.mT)

    def _arrays(self) -> list[Matrix]:
        return [self._a.matrix.to_dense(), self._b.matrix.to_dense(), self._shift]

    def _turned(self, columns: Matrix, back: bool = False) -> Matrix:
        a, b = (side.vectors if back else side.vectors.mT for side in (self._a, self._b))
        return both_sides(lambda x: matmul(a, x), lambda x: matmul(b, x), *self._sizes, columns)

    def _filtered(self, gains: Matrix, columns: Matrix) -> Matrix:
        """f(Q) X, from f of each eigenvalue."""
        return self._turned(_as_column(gains) * self._turned(columns), back=True)

    def _matmat(self, columns: Matrix) -> Matrix:
        product = both_sides(self._a.matrix.matmat, self._b.matrix.matmat, *self._sizes, columns)
        return product + self._shift * columns

    def _resolvent(self, extra: Matrix, columns: Matrix) -> Matrix:
        """(Q + `extra` I)^-1 X, differentiated as the solution of its equation."""
        extra = with_type_of(extra, self._values)
        return lax.custom_linear_solve(
            lambda x: self._matmat(x) + extra * x,
            with_batch_of(columns, self._values),
            lambda _, x: self._filtered(1 / (self._values + extra), x),
            symmetric=True,
        )

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        return self._resolvent(jnp.zeros((1, 1), columns.dtype), columns)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        column = x[..., None]
        if self._weights.ndim == 2:
            a, b = (functools.partial(matmul, side.vectors.mT) for side in (self._a, self._b))
            value = squares_of_points(a, b, self._weights, x)
        else:
            value = inner(self._turned(column) ** 2, _as_column(self._weights))
        return with_value(inner(column, self.inverse_matmat(column)), value)

    def _by_quadrature(self, columns: Matrix) -> Matrix:
        """Q^-1/2 X = 2 / pi times the integral of (Q + t^2 I)^-1 X, by trapezoids in log t."""
        digits = -math.log(eps(columns))
        step, logs = math.pi**2 / (digits + 2), jnp.log(self._values)
        extremes = (f(logs, (-2, -1), keepdims=True, initial=v) for f, v in _EXTREMES)
        centre, half = jnp.exp(sum(extremes) / 4), math.ceil(1.5 * digits / step)

        @jax.checkpoint
        def add(result: Matrix, node: Array) -> tuple[Matrix, None]:
            t = centre * jnp.exp(step * node)
            return result + 2 / math.pi * step * t * self._resolvent(t * t, columns), None

        nodes = jnp.arange(-half, half + 1, dtype=columns.dtype)
        return lax.scan(add, jnp.zeros_like(with_batch_of(columns, logs)), nodes)[0]

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        value = self._filtered(lax.rsqrt(self._values), columns)
        return with_value(self._by_quadrature(columns), value)

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        value = self._filtered(jnp.sqrt(self._values), columns)
        return with_value(self._by_quadrature(self._matmat(columns)), value)

    def _logdet_change(self) -> Scalar:
        """tr(W E) - tr(W E W E) / 2, with NaN for the third derivative that it lacks."""
        (a, b), e = (side.change() for side in (self._a, self._b)), variation(self._shift)
        own = diagonal(a)[..., None], diagonal(b)[..., None, :]
        first = own[0] * self._b.values[..., None, :] + self._a.values[..., None] * own[1] + e
        first = self._weights * first
        change = inner(first, 1 - first / 2) + inner(self._weights, own[0] * own[1])
        for (_, other, weights), part in zip(self._sides(), (a, b), strict=True):
            pairs = gram(weights * other.values[..., None, :]) * (1 - eye_like(part))
            change = change - inner(part * pairs, part) / 2
        moved = sum(x.sum((-2, -1), keepdims=True) for x in (a, b, e))
        return change + undefined_product(undefined_product(moved, moved), moved)[..., 0, 0]  # pyright: ignore

    def logdet(self) -> Scalar:
        return with_value(self._logdet_change(), jnp.log(self._values).sum((-2, -1)))

    def pivots(self) -> Vector:
        # Only their product has a derivative, so each takes an equal share of it.
        values = _as_column(self._values)[..., 0]
        return values * jnp.exp(
            variation(self._logdet_change()[..., None, None])[..., 0] / values.shape[-1]
        )

    def inverse_diagonal(self) -> Vector:
        def spread(x: Matrix) -> Matrix:
            return matmul(self._a.vectors**2, matmul(x, (self._b.vectors**2).mT))

        def change(side: _Side, other: _Side, weights: Matrix) -> Matrix:
            moved = side.change()

            @jax.checkpoint
            def column(weights: Vector) -> Vector:
                rows = side.vectors * weights[..., None, :]
                return total(matmul(rows, moved) * rows)

            parts = jnp.moveaxis(lax.map(column, jnp.moveaxis(weights, -1, 0)), 0, -1)
            return matmul(parts * other.values[..., None, :], (other.vectors**2).mT)

        rows, columns = (change(*each) for each in self._sides())
        linear = rows + columns.mT + variation(self._shift) * spread(self._weights**2)
        value = _as_column(spread(self._weights))
        curvature = _inverse_diagonal_curvature(value, *self._arrays())
        return with_value(curvature - _as_column(linear), value)[..., 0]

    def trace_of_solve(self, x: Structure, y: Structure, shift: Scalar) -> Scalar:
        """tr(Q^-1 (X (x) Y + `shift` I))."""
        arrays = [x.to_dense(), y.to_dense(), shift[..., None, None]]
        *fixed, c = lax.stop_gradient(arrays)
        pairs = (self._a, lax.stop_gradient(x)), (self._b, lax.stop_gradient(y))
        spreads = [squared_norm(m.root_matmat(s.vectors, transpose=True).mT) for s, m in pairs]
        terms = self._weights * (outer(*spreads) + c)
        linear = (self._weights * (variation(arrays[2]) - terms * variation(self._shift))).sum(
            (-2, -1)
        )
        for i, (side, other, weights) in enumerate(self._sides()):
            own = diagonal(side.rotated(variation(arrays[i])))
            pulls = weights * other.values[..., None, :]
            pairs = matmul(pulls * spreads[1 - i][..., None, :], weights.mT)
            pairs = side.rotated(fixed[i]) * pairs + c * diagonal_matrix(total(pulls * weights))
            linear = linear + total(own * matvec(weights, spreads[1 - i]))
            linear = linear - inner(side.change(), pairs)
        value = terms.sum((-2, -1))
        curvature = _trace_curvature(value[..., None, None], *self._arrays(), *arrays)
        return with_value(linear + curvature[..., 0, 0], value)

    def divergence_from(self, other: "ShiftedKronecker") -> Scalar:
        """The value of the log det divergence, for eigenpairs (p, u) here and (q, v) of `other`.

        It is the sum of (u.v)^2 excess(p, q), taken one factor at a time through the means of p.
        """
        sides = (self._a, other._a), (self._b, other._b)
        a, b = (matmul(p.vectors.mT, q.vectors) ** 2 for p, q in sides)
        p, q = self._values, other._values
        between = matmul(a.mT, p)
        means = matmul(between, b)
        quick = (excess(means, q) + log_ratio(means, p)).sum((-2, -1))

        def careful() -> Scalar:
            def rows(overlaps: Matrix, first: Matrix, second: Matrix) -> Scalar:
                def row(pair: tuple[Vector, Vector]) -> Scalar:
                    return total(pair[0] * total(excess(pair[1][..., None, :], second)))

                pairs = tuple(jnp.moveaxis(each, -2, 0) for each in (overlaps, first))
                return lax.map(row, pairs).sum(0)

            return rows(a, p, between) + rows(b, between.mT, q.mT)

        return shortcut(quick > _NEAR * math.prod(self._sizes), lambda: quick, careful)

    def regress(self, cross: Matrix, own: Square, x: Vector) -> tuple[Vector, Square]:
        """Z^T Q^-1 x and `own` (x) B + s I - Z^T Q^-1 Z, for Z = `cross` (x) B."""
        (_, n), count, b = self._sizes, cross.shape[-1], self._b.matrix

        def explained(columns: Matrix) -> Matrix:
            solved = self.inverse_matmat(columns)
            return both_sides(lambda x: matmul(cross.mT, x), b.matmat, *self._sizes, solved)

        # For derivatives, by the columns of one row at a time.
        rows = lax.map(
            jax.checkpoint(lambda column: explained(kron(column[..., None], b.to_dense())).mT),
            jnp.moveaxis(cross, -1, 0),
        )
        rows = jnp.moveaxis(rows, 0, -3).reshape(*rows.shape[1:-2], count * n, count * n)
        shift = self._shift * jnp.eye(count * n, dtype=x.dtype)
        schur = kron(own, b.to_dense()) + shift - symmetric_part(rows)

        # In the eigenvectors of B, the value is n matrices of the size of `own`.
        values, vectors = self._b.values[..., None, None], self._b.vectors[..., None, None, :, :]
        turned = matmul(cross.mT, self._a.vectors)[..., None, :, :] * values
        taken = matmul(turned * self._weights.mT[..., None, :], turned.mT)
        blocks = jnp.moveaxis(values * own[..., None, :, :] - taken, -3, -1)
        value = matmul(vectors * blocks[..., None, :], vectors.mT).swapaxes(-2, -3)
        value = value.reshape(*value.shape[:-4], count * n, count * n)
        return explained(x[..., None])[..., 0], with_value(schur, symmetric_part(value) + shift)


_EXTREMES = (jnp.min, jnp.inf), (jnp.max, -jnp.inf)


def _as_column(grid: Matrix) -> Matrix:
    return grid.reshape(*grid.shape[:-2], grid.shape[-2] * grid.shape[-1], 1)


def _dense(a: Square, b: Square, shift: Matrix) -> Square:
    product = kron(symmetric_part(a), symmetric_part(b))
    return product + shift * eye_like(product)


def _dense_inverse(*arrays: Matrix) -> Square:
    return inverse_of_gram(cholesky(_dense(*arrays), symmetric=True))


_inverse_diagonal_curvature = curvature_of(
    "inverse_diagonal", lambda *arrays: diagonal(_dense_inverse(*arrays))[..., None]
)
_trace_curvature = curvature_of(
    "trace", lambda *x: inner(_dense_inverse(*x[:3]), _dense(*x[3:]))[..., None, None]
)
