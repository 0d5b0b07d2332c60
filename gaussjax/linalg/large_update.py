"""X = (A + U V^T)^-1 from B = A^-1, where Woodbury's formula cancels. O(d^2 k).

With C = I + V^T B U, that formula fails twice under a large update. Columns that are nearly
parallel round the identity out of C; so U V^T is first replaced by its SVD. And X = B - B U C^-1
V^T B cancels in the rows and columns that the update pins down; so it is corrected until
X U = B U C^-1 and V^T X = C^-1 V^T B. That is Joseph's form, with orthogonal projections in place
of its oblique ones, which would magnify the error of a downdate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gaussjax.linalg.arrays import Scalar, Square, eps, eye_like, nan_unless
from gaussjax.linalg.elimination import amplification, invert, power_of_two
from gaussjax.linalg.graded import product_svd
from gaussjax.linalg.product import Matrix, matmul

# Each pass regains as many digits as the type holds.
_PASSES = 5


class _Products(NamedTuple):
    """X, X U and V^T X. The last two are far smaller than the rounding in such a product."""

    x: Square
    x_u: Matrix
    v_x: Matrix


def updated(inverse: Square, u: Matrix, v: Matrix) -> tuple[Square, Scalar, Scalar]:
    """X, and the sign and log of det(A + U V^T) / det A."""
    fixed_u, fixed_v = lax.stop_gradient((u, v))
    (x, x_u, v_x), sign, logdet = _by_fixed_vectors(inverse, fixed_u, fixed_v)
    # An SVD has no derivative at ties. Two further updates, of size zero, carry those of U and V.
    du, dv_t, identity = u - fixed_u, (v - fixed_v).mT, eye_like(u.mT)
    v_x = v_x + matmul(dv_t, x)
    reciprocal, _, first = invert(identity + matmul(v_x, du))
    gain = matmul(matmul(x, du), reciprocal)
    x, x_u = x - matmul(gain, v_x), x_u - matmul(gain, matmul(v_x, fixed_u))
    reciprocal, _, second = invert(identity + matmul(dv_t, x_u))
    x = x - matmul(x_u, matmul(reciprocal, matmul(dv_t, x)))
    return x, sign, jnp.where(sign == 0, logdet, logdet + first + second)


def _by_fixed_vectors(inverse: Square, u: Matrix, v: Matrix) -> tuple[_Products, Scalar, Scalar]:
    shift = power_of_two(jnp.sqrt(_sizes(v.mT)) / jnp.sqrt(_sizes(u.mT))).mT
    even_u, even_v, fixed = u * shift, v * (1 / shift), lax.stop_gradient(inverse)
    u_weights = _weights(even_u, matmul(fixed.mT, even_v))
    v_weights = _weights(even_v, matmul(fixed, even_u))
    left, values, right = product_svd(even_u * u_weights, even_v * v_weights)
    # From here on the update is `left` diag(`values`) `right`^T. The duals undo those two.
    left_dual, right_dual = (left * u_weights).mT, right * v_weights
    left, right_t = left * (1 / u_weights), (right * (1 / v_weights)).mT

    solved, weighted = matmul(inverse, left), matmul(right_t, inverse)
    core, identity = matmul(right_t, solved), eye_like(right_t)
    by_columns, sign, logdet = invert(identity + core * values)
    by_rows = invert(identity + values.mT * core)[0]
    # V^T X U. Beside a large value the product would cancel, and that value gives a quotient.
    strengths = jnp.where(values * jnp.maximum(_sizes(core), _sizes(core.mT)).mT > 1, values, 0)
    divisors = jnp.maximum(strengths, strengths.mT) * (1 - identity)
    quotients = -jnp.where(strengths.mT >= strengths, by_rows, by_columns)
    quotients = quotients / jnp.where(divisors > 0, divisors, 1)
    corner = jnp.where(divisors > 0, quotients, matmul(core, by_rows))

    def improve(state: _Products, _: None) -> tuple[_Products, None]:
        x, x_u, v_x = state
        x_u = x_u + matmul(right_dual, corner - matmul(right_t, x_u))
        v_x = v_x + matmul(corner - matmul(v_x, left), left_dual)
        x = x + matmul(x_u - matmul(x, left), left_dual)
        return _Products(x + matmul(right_dual, v_x - matmul(right_t, x)), x_u, v_x), None

    v_x = matmul(by_columns, weighted)
    start = _Products(inverse - matmul(solved, values.mT * v_x), matmul(solved, by_rows), v_x)
    # A loop's state is computed once, so a pass sees the very rounding that it must remove.
    x, x_u, v_x = lax.scan(improve, start, length=_PASSES)[0]
    has_digits = eps(u) * amplification(identity + jnp.abs(core * values), by_columns) < 0.5
    x = nan_unless(has_digits[..., None, None], x)
    x_u, v_x = matmul(x_u, matmul(left_dual, u)), matmul(matmul(v.mT, right_dual), v_x)
    return _Products(x, x_u, v_x), sign, logdet


def _sizes(rows: Matrix) -> Matrix:
    return jnp.abs(rows).max(-1, keepdims=True)


def _weights(rows: Matrix, partners: Matrix) -> Matrix:
    """Scales that free `rows` of their units, as `partners` has the reciprocal ones."""
    sizes = jnp.sqrt(_sizes(rows)) * jnp.sqrt(_sizes(partners))
    largest = sizes.max(-2, keepdims=True)
    sizes = jnp.where(sizes > eps(rows) * largest, sizes, largest)
    return power_of_two(jnp.where(_sizes(rows) > 0, sizes / _sizes(rows), _sizes(partners) / sizes))
