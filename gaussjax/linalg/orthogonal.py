"""Triangular roots by orthogonal transformations, which never form or subtract covariances."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gaussjax.inputs import Values, check_matrix, compiled
from gaussjax.linalg import lanes, loops
from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Square,
    beside,
    diagonal,
    eps,
    eye_like,
    gram,
    lower_blocks,
    matmul,
    padded,
    squared_norm,
    symmetric_part,
)
from gaussjax.linalg.memory import computed_once, materialize
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.schedule import avoids_library, batch_size, in_lanes, in_library
from gaussjax.linalg.triangular import cholesky_tangent, factorize, solve_lower


@compiled()
def triangularize(root: Values) -> Float[Array, "... d d"]:
    """The lower triangular L with L L^T = R R^T and a non-negative diagonal.

    `root` is d x m, of any rank. Functions of L L^T get right gradients at any rank. O(d^2 m).
    """
    check_matrix("root", root)
    return lower_root(root)


def lower_root(root: Matrix) -> Square:
    """`triangularize`, for arrays that need no check."""
    return decompose(root)[0]


def decompose(root: Matrix, regular: int | Array = 0) -> tuple[Square, Matrix]:
    """L, and Q with orthonormal rows, for which R = L Q.

    The first `regular` rows are known to be independent.
    """
    if root.size == 0:
        return matmul(root, root.mT), root
    lower, basis = _decompose(jnp.asarray(regular, root.dtype)[..., None, None], root)
    return lower, basis


class Conditional(NamedTuple):
    """The blocks of the triangular root of a joint covariance of (y, x).

    With u = given^-1 (y - E y), x given y has mean E x + cross u and covariance rest rest^T.
    """

    given: Float[Array, "... k k"]
    cross: Float[Array, "... d k"]
    rest: Float[Array, "... d d"]

    @classmethod
    def split(cls, lower: Square, k: int) -> "Conditional":
        """Cuts a joint root after its first `k` coordinates."""
        return cls(lower[..., :k, :k], lower[..., k:, :k], lower[..., k:, k:])


def conditional_root(given: Matrix, other: Matrix) -> Conditional:
    """Triangularises the joint root [given; other], whose `given` rows are independent."""
    k = given.shape[-2]
    return Conditional.split(decompose(lower_blocks([[given], [other]]), regular=k)[0], k)


def capacitance_root(rows: Matrix) -> Square:
    """The triangular root of I + R R^T, for a very wide R."""
    return _capacitance_root(rows)[0] if rows.size else eye_like(rows) + gram(rows)


def rotation(root: Matrix) -> Square:
    """An orthogonal T for which R T is lower triangular with a non-negative diagonal."""
    return _rotation(root)[0]


def live_rows(lower: Square, regular: int | Array = 0) -> Mask:
    """Rows whose pivot is more than rounding, each judged against its own row.

    Keeping a tangent triangular divides by the pivots, so the other rows are left as they come.
    """
    pivots = jnp.abs(diagonal(lower))
    is_regular = np.arange(lower.shape[-1]) < regular
    ratios = (
        jnp.where(is_regular[..., None, :], 0, lower) / jnp.where(pivots == 0, 1, pivots)[..., None]
    )
    is_live = (pivots > 0) & (computed_once(squared_norm(ratios)) < eps(lower) ** (-4 / 3))
    return is_live | is_regular


def _regularized(lower: Square, live: Mask) -> Square:
    return jnp.where(live[..., None], lower, jnp.eye(lower.shape[-1], dtype=lower.dtype))


def _spin(lower: Square, change: Matrix, live: Mask) -> Square:
    """The skew W for which live rows of `change - [L, 0] W` are lower triangular."""
    upper = jnp.triu(
        solve_lower(_regularized(lower, live), jnp.where(live[..., None], change, 0)), 1
    )
    upper = padded(upper.mT, after=change.shape[-1] - change.shape[-2]).mT
    return upper - upper.mT


def straightened(lower: Square, change: Square) -> Square:
    """A change to L with the same effect on L L^T, and triangular on live rows."""
    return change - matmul(lower, _spin(lower, change, live_rows(lower)))


def orthogonalize(target: Target, root: Matrix) -> list[Array]:
    """The implementation of `decompose`."""
    d = root.shape[-2]

    def large(root: Matrix) -> list[Array]:
        # Householder QR of [0; R^T] is Gram-Schmidt on R: small entries keep their relative
        # accuracy in any column order, and the reflectors are the basis.
        packed, _ = jnp.linalg.qr(padded(root, before=d).mT, mode="raw")
        lower = jnp.tril(packed[..., :d])
        signs = jnp.sign(diagonal(lower))
        return [lower * signs[..., None, :], -signs[..., None] * packed[..., d:]]

    unrolls = root.shape[-1] <= 32 and (
        d <= 4 or not target.cpu or (d <= 12 and batch_size(root) >= 256)
    )
    unrolled = functools.partial(
        lanes.gram_schmidt_unrolled, keep=functools.partial(materialize, target)
    )
    if target.cpu and batch_size(root) == 1 and 4 < d <= 12 and root.shape[-1] <= 20:
        return list(loops.gram_schmidt(root))
    small = unrolled if unrolls else lanes.gram_schmidt
    if avoids_library(target, root, 16, 12) and (target.partitioned or root.shape[-1] <= 256):
        return list(in_lanes(target, small, root))
    return list(in_library(target, large, root))


def _rotate(target: Target, root: Matrix) -> list[Array]:
    if target.cpu and avoids_library(target, root, 0, 0):
        (transform,) = in_lanes(target, lambda root: [lanes.householder(root)], root)
    else:
        (transform,) = in_library(target, lambda root: [jnp.linalg.qr(root.mT, "complete").Q], root)
    d, width = root.shape[-2:]
    pivots = (root * transform[..., :d].mT).sum(-1)[..., None, :]
    return [jnp.where(padded(pivots, after=width - d) < 0, -transform, transform)]


def _find_capacitance_root(target: Target, rows: Matrix) -> list[Array]:
    matrix = eye_like(rows) + gram(rows)
    lower = factorize(target, matrix)
    # Beside long rows that are nearly parallel, the product rounds the identity away.
    is_sound = (diagonal(lower) ** 2 > eps(rows) ** 0.5 * diagonal(matrix)).all(-1)

    def without_the_product(lower: Square) -> Square:
        # In two steps, since appending to a sharded axis would gather it.
        careful = orthogonalize(target, beside(orthogonalize(target, rows)[0], eye_like(rows)))[0]
        return jnp.where(is_sound[..., None, None], lower, careful)

    return [lax.cond(is_sound.all(), lambda lower: lower, without_the_product, lower)]


def _square_like(root: Matrix, size: int) -> Square:
    return jnp.broadcast_to(root[..., :1, :1], (*root.shape[:-2], size, size))


_decompose = Kernel(
    "decompose",
    lambda target, regular, root: orthogonalize(target, root),
    lambda regular, root: [_square_like(root, root.shape[-2]), root],
)
_rotation = Kernel("rotation", _rotate, lambda root: [_square_like(root, root.shape[-1])])
_capacitance_root = Kernel(
    "capacitance_root", _find_capacitance_root, lambda rows: [_square_like(rows, rows.shape[-2])]
)


@_capacitance_root.defjvp
def _capacitance_root_jvp(rows: Matrix, tangent: Matrix) -> tuple[list[Array], list[Array]]:
    lower = capacitance_root(rows)
    return [lower], [cholesky_tangent(lower, 2 * symmetric_part(matmul(tangent, rows.mT)))]


@_decompose.defjvp
def _decompose_jvp(regular: Array, root: Matrix, _: None, tangent: Matrix) -> tuple:
    lower, basis = _decompose(regular, root)
    live = live_rows(lower, regular[..., 0])
    # The basis is orthonormal only to eps * cond, so project out one row after another.
    overlaps = jnp.tril(gram(basis), -1) + eye_like(lower)
    change = solve_lower(overlaps, matmul(basis, tangent.mT)).mT
    dlower = change - matmul(lower, _spin(lower, change, live))
    unexplained = jnp.where(live[..., None], tangent - matmul(dlower, basis), 0)
    return [lower, basis], [dlower, solve_lower(_regularized(lower, live), unexplained)]


@_rotation.defjvp
def _rotation_jvp(root: Matrix, tangent: Matrix) -> tuple[list[Array], list[Array]]:
    transform = rotation(root)
    lower = jnp.tril(matmul(root, transform[..., : root.shape[-2]]))
    spin = _spin(lower, matmul(tangent, transform), live_rows(lower))
    return [transform], [-matmul(transform, spin)]
