"""Which derivative a triangular root carries. No function here changes a value.

L and L O are roots of one matrix for any orthogonal O, so dL is free up to L W for a skew W.
Results of the library carry the dL that is triangular, which is the derivative of the entries that
users see. It divides by the pivots, so a row whose pivot is near rounding keeps its tangent as it
came. Each reader turns the tangent to what it needs, and pays only if some row calls for that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import (
    Mask,
    Square,
    diagonal,
    eps,
    eye_like,
    gram,
    padded,
    squared_norm,
    total,
)
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.primitive import Kernel, of_one_type, shortcut, with_batch_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import cholesky, solve_lower

# A column this many times shorter than a later one magnifies rounding by the square of that.
_SHORT_COLUMN = 8


def live_rows(lower: Square, regular: int | Array = 0) -> Mask:
    """Rows whose tangent is triangular: their pivot is over eps^(2/3) of their length.

    The first `regular` rows are known to be independent, and count whatever their pivots.
    """
    pivots = jnp.abs(diagonal(lower))
    is_regular = np.arange(lower.shape[-1]) < regular
    ratios = (
        jnp.where(is_regular[..., None, :], 0, jnp.tril(lower))
        / jnp.where(pivots == 0, 1, pivots)[..., None]
    )
    is_live = (pivots > 0) & (computed_once(squared_norm(ratios)) < eps(lower) ** (-4 / 3))
    return is_live | is_regular


def is_all_live(lower: Square) -> Bool[Array, "..."]:
    """Whether the whole tangent is surely triangular, from one pass over the factor."""
    lower, d = lax.stop_gradient(lower), lower.shape[-1]
    share = eps(lower) ** (2 / 3) * d**0.5
    if d <= 4:
        # The last row has nothing above the diagonal.
        entries = [(i, j) for i in range(d - 1) for j in range(i + 1)]
        tests = (jnp.abs(lower[..., i, i]) > share * jnp.abs(lower[..., i, j]) for i, j in entries)
        return functools.reduce(jnp.logical_and, tests, jnp.ones(lower.shape[:-2], bool))
    largest = jnp.abs(jnp.tril(lower)).max(-1)
    return (jnp.abs(diagonal(lower)) > share * largest)[..., :-1].all(-1)


def steady_rows(lower: Square, live: Mask) -> Mask:
    """Rows whose direction in the basis has a derivative that can be computed.

    It is divided by the pivot and multiplied by the column, so one may be tiny if both are.
    """
    unit = jnp.abs(lax.stop_gradient(lower)) / _row_sizes(lax.stop_gradient(lower))
    return live | (diagonal(unit) > eps(lower) ** (2 / 3) * unit.max(-2))


def solve_live(lower: Square, columns: Matrix, live: Mask) -> Matrix:
    """G X, for the generalised inverse G of L that reads only its `live` rows."""
    regular = jnp.where(live[..., None], lower, eye_like(lower))
    return solve_lower(regular, jnp.where(live[..., None], columns, 0))


def straightening_turn(lower: Square, change: Matrix, live: Mask) -> Square:
    """The skew W for which live rows of `change - [L, 0] W` are lower triangular.

    L^-1 times those rows is triangular too, so W has the strict upper triangle of L^-1 `change`.
    """
    upper = jnp.triu(solve_live(lower, change, live), 1)
    upper = padded(upper.mT, after=change.shape[-1] - change.shape[-2]).mT
    return upper - upper.mT


def straightened(lower: Square, change: Square) -> Square:
    """A change to L with the same effect on L L^T, and triangular on live rows."""
    return change - matmul(lower, straightening_turn(lower, change, live_rows(lower)))


def variation(x: Matrix) -> Matrix:
    """Zeros, with the derivatives of `x`. Two copies of `x` need not round alike, or cancel."""
    return _variation(x)[0]


_variation = Kernel("variation", lambda target, x: [jnp.zeros_like(x)], lambda x: [x])
_variation.defjvp(lambda x, tangent: (_variation(x), [tangent]))


def with_value(x: Array, value: Array) -> Array:
    """`value`, which is `x` with less rounding, and the derivatives of `x`."""
    return lax.stop_gradient(value) + variation(x[..., None, None])[..., 0, 0]


def in_derivatives(
    name: str, count: int, is_needed: Callable[..., Array], function: Callable[..., Sequence[Array]]
) -> Callable[..., Sequence[Array]]:
    """The first `count` arguments, differentiated as `function` of them all if it `is_needed`.

    `function` must leave their values as they are. A program with no derivative never sees it.
    """

    def unchanged(*matrices: Matrix) -> list[Array]:
        return [with_batch_of(each, *matrices) for each in matrices[:count]]

    def guarded(*matrices: Matrix) -> Sequence[Array]:
        return shortcut(
            ~is_needed(*lax.stop_gradient(matrices)),
            lambda: unchanged(*matrices),
            lambda: unchanged(*function(*matrices), *matrices),
        )

    kernel = Kernel(name, lambda target, *matrices: unchanged(*matrices), unchanged, spread=False)

    @kernel.defjvp
    def rule(*arguments: Any) -> tuple:
        matrices, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        moving = {i: each for i, each in enumerate(tangents) if each is not None}

        def of_moving(moved: dict[int, Array]) -> Sequence[Array]:
            return guarded(*(dict(enumerate(matrices)) | moved).values())

        changes = jax.jvp(of_moving, ({i: matrices[i] for i in moving},), (moving,))[1]
        return kernel(*matrices), changes

    return lambda *matrices: kernel(*of_one_type(matrices))


def read_lower(lower: Square) -> Square:
    """The lower triangle. Only rows that are not live have a derivative above the diagonal."""
    return _read_lower(lower)[0]


_read_lower = Kernel("read_lower", lambda target, lower: [jnp.tril(lower)], lambda lower: [lower])


@_read_lower.defjvp
def _read_lower_jvp(lower: Square, tangent: Square) -> tuple:
    keep = jnp.tri(lower.shape[-1], dtype=bool) | ~live_rows(lower)[..., None]
    return _read_lower(lower), [jnp.where(keep, tangent, 0)]


def for_solving(lower: Square) -> Square:
    """L with a triangular tangent in every row, as substitution and determinants assume."""
    return _for_solving(lower)[0] if lower.shape[-1] > 1 and lower.size else lower


def _retriangularized(lower: Square) -> list[Array]:
    """L chol(N N^T), where N = L^-1 (L + dL)."""
    fixed = jnp.tril(lax.stop_gradient(lower))
    relative = solve_live(fixed, variation(read_lower(lower)), diagonal(fixed) != 0)
    return [matmul(fixed, cholesky(gram(eye_like(lower) + relative), symmetric=True))]


_for_solving = in_derivatives(
    "for_solving", 1, lambda lower: ~is_all_live(lower), _retriangularized
)


def for_multiplying(root: Square) -> Square:
    """R with a tangent near the shortest, for a function of R R^T alone.

    Under a short column the triangular tangent is huge, and the rounding of a product with it can
    swamp the derivative.
    """
    return _for_multiplying(root)[0] if root.shape[-1] > 1 and root.size else root


def _row_sizes(root: Matrix) -> Matrix:
    sizes = total(jnp.abs(root))[..., None]
    return jnp.where(sizes == 0, 1, sizes)


def has_short_column(root: Square) -> Bool[Array, "... d d"]:
    """Whether column j is far shorter than a later column i, in the units of the rows."""
    root = lax.stop_gradient(root)
    squares = ((root / _row_sizes(root)) ** 2).sum(-2)
    is_shorter = squares[..., None] > _SHORT_COLUMN**2 * squares[..., None, :]
    return is_shorter & jnp.tri(root.shape[-1], dtype=bool)


def _shortened(root: Square) -> list[Array]:
    """R exp(W), for the W that minimises |dR + R W| if the columns of R are orthogonal."""
    sizes = _row_sizes(lax.stop_gradient(root))
    unit = lax.stop_gradient(root) / sizes
    overlaps, squares = matmul(unit.mT, variation(root) / sizes), squared_norm(unit.mT)
    sums = squares[..., None] + squares[..., None, :]
    # Two short columns have nothing to gain from each other.
    least = jnp.maximum(sums.max((-2, -1), keepdims=True) / 1024, eps(root))
    turn = (overlaps.mT - overlaps) / jnp.maximum(sums, least)
    return [root + matmul(root, turn + matmul(turn, turn) / 2)]


_for_multiplying = in_derivatives("for_multiplying", 1, has_short_column, _shortened)
