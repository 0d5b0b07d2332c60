"""Factorisations of a matrix whose rows and columns differ greatly in scale.

Sorting the rows and pivoting the columns puts the large entries first. Reflections then leave the
small ones their relative accuracy, and so does an SVD by QR iteration or by rotations; that by
divide and conquer does not. None of these has a derivative.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import (
    Square,
    Vector,
    broadcast_matrices,
    diagonal,
    diagonal_matrix,
    padded,
    squared_norm,
)
from gaussjax.linalg.jacobi import jacobi_svd
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import solve_lower

_FAR = 2.0**6
# Up to this size LAPACK's SVD is QR iteration. Any other serves while the pivots lie within the
# second number of each other.
_NEVER_DIVIDED = 25
_SPREAD = 2.0**8


def graded_svd(target: Target, root: Matrix) -> tuple[Square, Vector, Matrix]:
    """U, s and V with R = U diag(s) V^T, for a wide R. Even the least s has relative accuracy."""
    lower, places, basis = _pivoted(root)

    def by_library(lower: Square) -> list[Array]:
        left, values, right_t = jnp.linalg.svd(lower.mT)
        # An exact zero stays one.
        return [right_t.mT, jnp.where(pivots == 0, 0, values)[..., None, :], left]

    pivots = lax.cummin(jnp.abs(diagonal(lower)), lower.ndim - 2)
    if target.cpu and pivots.shape[-1] <= _NEVER_DIVIDED:
        left, values, right = by_library(lower)
    else:
        is_even = (pivots == 0) | (_SPREAD * pivots >= pivots[..., :1])
        left, values, right = lax.cond(is_even.all(), by_library, jacobi_svd, lower)
    # The SVD drops tiny entries of the vectors, which large pivots multiply in a derivative.
    # Against pivots far above s they follow from L v = s u and L^T u = s v.
    is_above = pivots[..., None] > _FAR * values
    regular = lower + diagonal_matrix((diagonal(lower) == 0).astype(lower.dtype))
    right = jnp.where(is_above, solve_lower(regular, jnp.where(is_above, values * left, 0)), right)
    left = jnp.where(is_above, 0, left)
    wanted = jnp.where(is_above, values * right - matmul(lower.mT, left), 0)
    left = left + solve_lower(regular, wanted, transpose=True)
    return _rows(left, places), values[..., 0, :], matmul(basis.mT, right)


def product_svd(u: Matrix, v: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The thin SVD of U V^T, from its factors: left vectors, a row of values, right vectors."""
    left, values, right = _product_svd(lax.stop_gradient(u), lax.stop_gradient(v))
    rank = min(u.shape[-2:])
    return left[..., :rank], values[..., :rank], right[..., :rank]


def svd_of_product(target: Target, p: Matrix, q: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """`graded_svd` of P^T Q, for wide P and Q. Forming that product would lose its small part."""
    (p_lower, p_basis), (q_lower, q_basis) = (_pivoted_root(each) for each in (p, q))
    left, values, right = graded_svd(target, matmul(p_lower.mT, q_lower))
    return matmul(p_basis.mT, left), values, matmul(q_basis.mT, right)


def _find_product_svd(target: Target, u: Matrix, v: Matrix) -> list[Array]:
    (d, k), (u, v) = u.shape[-2:], broadcast_matrices(u, v)
    if k == 1:
        sizes = [jnp.sqrt(squared_norm(each.mT))[..., None] for each in (u, v)]
        left, right = (x / jnp.where(n > 0, n, 1) for x, n in zip((u, v), sizes, strict=True))
        return [left, sizes[0] * sizes[1], right]
    wide = (padded(each.mT, after=max(k - d, 0)) for each in (u, v))
    left, values, right = svd_of_product(target, *wide)
    return [left[..., :d, :], values[..., None, :], right[..., :d, :]]


_product_svd = Kernel("product_svd", _find_product_svd, lambda u, v: [v, v[..., :1, :], v])


def _rows(matrix: Matrix, order: Array) -> Matrix:
    return jnp.take_along_axis(matrix, order[..., None], -2, mode="promise_in_bounds")


def _pivoted_root(root: Matrix) -> tuple[Square, Matrix]:
    """L and Q with R = L Q, for a wide R. L's columns shrink in turn; Q has orthonormal rows."""
    lower, places, basis = _pivoted(root)
    return _rows(lower, places), basis


def _pivoted(root: Matrix) -> tuple[Square, Array, Matrix]:
    """A triangular L, the place in it of each row of R, and Q.

    It is written out since LAPACK's pivoted QR cannot be exported, and has no twin on a TPU.
    """
    # An SVD's iterations need not end on NaN. Callers restore it.
    root = jnp.where(jnp.isfinite(root), root, 0)
    (d, width), columns = root.shape[-2:], jnp.argsort(-jnp.abs(root).max(-2))
    positions = lax.broadcasted_iota(jnp.int32, (*[1] * (root.ndim - 1), width), root.ndim - 1)

    def reflected(rows: Matrix, normal: Matrix) -> Matrix:
        # The normal is scaled to a first entry of 1, so that a reflection along an axis is exact.
        weight = 2 / jnp.maximum((normal * normal).sum(-1, keepdims=True), 1)
        return rows - (rows * normal).sum(-1, keepdims=True) * (weight * normal)

    def eliminate(j: Array, state: tuple[Matrix, Matrix, Array]) -> tuple[Matrix, Matrix, Array]:
        rows, normals, places = state
        sizes = jnp.where(positions >= j, jnp.abs(rows), 0).max(-1)
        best = jnp.where(places < d, -1, sizes).argmax(-1, keepdims=True)
        is_best = positions[..., 0, :d] == best.astype(jnp.int32)
        row = jnp.where(positions >= j, _rows(rows, best), 0)
        row = row / jnp.maximum(sizes.max(-1)[..., None, None], jnp.finfo(row.dtype).tiny)
        size = jnp.sqrt((row * row).sum(-1, keepdims=True))
        first = lax.dynamic_index_in_dim(row, j, row.ndim - 1)
        divisor = jnp.where(size > 0, first + jnp.where(first < 0, -size, size), 1)
        # XLA may multiply by a reciprocal, which would spoil an exact swap of two axes.
        normal = jnp.where(abs(row) == abs(divisor), jnp.sign(row * divisor), row / divisor)
        normal = jnp.where(positions == j, 1, normal)
        rows = jnp.where(is_best[..., None] & (positions > j), 0, reflected(rows, normal))
        normals = lax.dynamic_update_index_in_dim(normals, normal, j, rows.ndim - 2)
        return rows, normals, jnp.where(is_best, j, places)

    start = (
        _rows(root.mT, columns).mT,
        jnp.zeros_like(root),
        jnp.full_like(root[..., 0], d, jnp.int32),
    )
    rows, normals, places = lax.fori_loop(jnp.int32(0), jnp.int32(d), eliminate, start)

    def accumulate(i: Array, basis: Matrix) -> Matrix:
        return reflected(basis, lax.dynamic_index_in_dim(normals, d - 1 - i, root.ndim - 2))

    identity = jnp.eye(d, width, dtype=root.dtype) + jnp.zeros_like(root)
    basis = lax.fori_loop(0, d, accumulate, identity)
    return (
        _rows(rows[..., :d], jnp.argsort(places)),
        places,
        _rows(basis.mT, jnp.argsort(columns)).mT,
    )
