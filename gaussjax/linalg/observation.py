"""A triangular factor after k linear observations, by orthogonal transformations in O(d^2 k)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.linalg import givens
from gaussjax.linalg.arrays import (
    Mask,
    Square,
    beside,
    diagonal,
    lower_blocks,
    padded,
    squared_norm,
)
from gaussjax.linalg.lanes import loop
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import (
    Conditional,
    conditional_root,
    decompose,
    lower_root,
    orthogonalize_slowly,
    overlaps,
    rotation,
)
from gaussjax.linalg.panels import is_direct, sweep
from gaussjax.linalg.primitive import Kernel, Target, redone, shortcut, with_batch_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.tangents import has_short_column, is_all_live, with_value
from gaussjax.linalg.triangular import solve_lower

# A standard deviation may shrink by this factor before a sweep over the columns is not trusted.
_MOST_SHRINKAGE = 128


def observe_root(
    lower: Square, loadings: Float[Array, "... k d"], noise_root: Float[Array, "... k m"]
) -> Conditional:
    """The conditional of x = L z given y = F z + N e, for standard normal z and e."""
    if loadings.size == 0 or noise_root.size == 0:
        return _at_once(loadings, noise_root, lower)
    return Conditional(*_observe(loadings, noise_root, lower))


def _at_once(loadings: Matrix, noise_root: Matrix, lower: Square) -> Conditional:
    return conditional_root(beside(loadings, noise_root), lower)


def _by_panels(loadings: Matrix, noise_root: Matrix, lower: Square) -> Conditional:
    cross, given = jnp.zeros_like(loadings.mT), lower_root(noise_root)
    # From the last panel to the first, so that no column gains entries above its diagonal.
    rest, cross, _, given = sweep(_explain, lower, cross, loadings, given, reverse=True)
    return Conditional(given, cross, rest)


def _by_shape(target: Target, loadings: Matrix, noise_root: Matrix, lower: Square) -> Conditional:
    k, d = loadings.shape[-2:]
    if givens.are_faster(target, lower, k):
        parts = _by_rotations(target, loadings, noise_root, lower)
    elif is_direct(d, k):
        return _at_once(loadings, noise_root, lower)
    else:
        parts = _by_panels(loadings, noise_root, lower)

    def again() -> Conditional:
        joint = lower_blocks([[loadings, noise_root], [lower]])
        return Conditional.split(orthogonalize_slowly(target, joint)[0], k)

    return redone(~_keeps_its_digits(parts).all(), again, parts)


def _keeps_its_digits(parts: Conditional) -> Mask:
    """Each row of the result holds rounding of the size that it had, and may be far shorter."""
    return ~(squared_norm(parts.cross) > _MOST_SHRINKAGE**2 * squared_norm(parts.rest))


def _by_rotations(
    target: Target, loadings: Matrix, noise_root: Matrix, lower: Square
) -> Conditional:
    k, d = loadings.shape[-2:]
    joint = lower_blocks([[loadings, lower_root(noise_root)], [lower]])
    joint = loop(k, lambda row, joint: givens.clear_row(target, row, k, joint), joint)
    signs = jnp.where(diagonal(lower) < 0, -1, 1).astype(lower.dtype)[..., None, :]
    return Conditional(jnp.tril(joint[..., :k, d:]), joint[..., k:, d:], joint[..., k:, :d] * signs)


def _observed_like(loadings: Matrix, noise_root: Matrix, lower: Square) -> list[Array]:
    cross = with_batch_of(loadings.mT, lower)
    return [matmul(loadings, cross), cross, lower]


_observe = Kernel("observe", _by_shape, _observed_like)


@_observe.differentiate_as
def _differentiably(loadings: Matrix, noise_root: Matrix, lower: Square) -> list[Array]:
    def at_once() -> list[Array]:
        return list(_at_once(loadings, noise_root, lower))

    if is_direct(*loadings.mT.shape[-2:]):
        return at_once()
    # Panels assume triangular tangents, in the factor and the result.
    parts = _by_panels(loadings, noise_root, lower)
    is_plain = is_all_live(lower) & is_all_live(parts.rest) & ~has_short_column(lower).any((-2, -1))
    return shortcut(is_plain & _keeps_its_digits(parts).all(-1), lambda: list(parts), at_once)


def _explain(
    state: list[Matrix], block: Square, cross: Matrix, start: Array | int
) -> tuple[list[Matrix], Square]:
    """Moves what y explains of the panel's columns into those of y."""
    (loadings, given), (width, k) = state, cross.shape[-2:]
    # Noise columns go first: a zero row must not take one of the panel's as its pivot.
    top = beside(given, lax.dynamic_slice_in_dim(loadings, start, width, -1))
    transform = rotation(lower_blocks([[top], [jnp.eye(width, k + width, k, dtype=top.dtype)]]))
    given = jnp.tril(matmul(top, transform[..., :k]))
    # The rotation keeps the signs of the pivots, which are to end positive.
    is_negative = padded(diagonal(block)[..., None, :], before=k) < 0
    transform = jnp.where(is_negative, -transform, transform)
    return [loadings, given], jnp.roll(transform, (-k, -k), (-2, -1))


def without_prior_rounding(
    parts: Conditional, lower: Square, matrix: Matrix, noise_root: Matrix
) -> Conditional:
    """With a second round for rows that shrank so far that they hold the rounding of L's.

    Given y, H x + N e does not vary. What the root leaves of that sum is rounding, and the gain
    times it takes that out.
    """
    if not (matrix.size and noise_root.size):
        return parts
    is_needed = (~_keeps_its_digits(lax.stop_gradient(parts))).astype(lower.dtype)[..., None]
    operands = *lax.stop_gradient((lower, matrix, noise_root)), parts.rest
    return parts._replace(rest=_second_round(is_needed, *operands)[0])


def _corrected(lower: Square, matrix: Matrix, noise_root: Matrix, rest: Square) -> Square:
    (k, d), (lower, h, n) = matrix.shape[-2:], lax.stop_gradient((lower, matrix, noise_root))
    joint, basis = decompose(lower_blocks([[matmul(h, lower), n], [lower]]), k, rare=True)
    given, cross, own = Conditional.split(joint, k)
    # The last columns of the basis are the noise's own root given y.
    of_noise = solve_lower(overlaps(basis), basis[..., d:])[..., k:, :].mT
    excess = rounded_once(matmul(h, own) + matmul(n, of_noise))
    better = own - matmul(cross, solve_lower(given, excess))
    # Under a pivot that is only rounding, two roots need not have like columns.
    is_alike = (is_all_live(own) & is_all_live(rest))[..., None, None]
    return lower_root(with_value(rest, jnp.where(is_alike, better, rest)), rare=True)


_second_round = Kernel(
    "second_round",
    lambda target, is_needed, *rest: [redone(is_needed.any(), lambda: _corrected(*rest), rest[-1])],
    lambda *matrices: [matrices[-1]],
)
_second_round.differentiate_as(
    lambda is_needed, *rest: [shortcut(is_needed == 0, lambda: rest[-1], lambda: _corrected(*rest))]
)
