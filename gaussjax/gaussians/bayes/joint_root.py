"""Bayes' rule by triangularising the joint root of (y, x), for x = m + L z and noise N e.

[H L  N]     [given    0 ]
[ L   0] T = [cross  rest]     for an orthogonal T
"""

import jax.numpy as jnp
from jax import lax

from gaussjax.gaussians.bayes.evidence import Evidence, Posterior, has_density
from gaussjax.linalg.arrays import (
    Square,
    Vector,
    beside,
    eye_like,
    lower_blocks,
    nan_unless,
    squared_norm,
    stacked,
)
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.observation import keeps_its_digits, observe_root
from gaussjax.linalg.orthogonal import (
    Conditional,
    conditional_root,
    decompose,
    lower_root,
    overlaps,
)
from gaussjax.linalg.primitive import of_one_type, shortcut
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.tangents import for_multiplying, is_all_live, with_value
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import TriangularFactor
from gaussjax.structures.structure import Structure


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def condition_on(prior: Structure, matrix: Matrix, noise: Structure) -> Conditional:
    """The conditional of x ~ N(0, `prior`) given y, in O(d^2 k) from a triangular root."""
    lower = for_multiplying(prior.to_cholesky().root())
    # A sensor of one coordinate then repeats that row of the root exactly, and cancels it exactly.
    sizes = lax.stop_gradient(jnp.abs(matrix).max(-1, keepdims=True, initial=0))
    sizes = jnp.where(sizes == 0, 1, sizes)
    rows = lower, matrix / sizes, noise.root() / sizes
    parts = _corrected(observe_root(lower, matmul(rows[1], lower), rows[2]), *rows)
    parts = parts._replace(given=sizes * parts.given)
    return nan_if_redundant(with_remainders(parts, prior.remainder(), matrix, noise), noise)


def _corrected(parts: Conditional, root: Square, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """With a second round for rows that shrank so far that they hold the rounding of the prior's.

    Given y, H x + N e does not vary. What the root leaves of that sum is rounding, and the gain
    times it takes that out.
    """
    if not (matrix.size and noise_root.size):
        return parts
    (k, d), rest = matrix.shape[-2:], of_one_type((parts.rest, root, matrix, noise_root))[0]

    def corrected() -> Square:
        lower, h, n = lax.stop_gradient((root, matrix, noise_root))
        joint, basis = decompose(lower_blocks([[matmul(h, lower), n], [lower]]), regular=k)
        given, cross, own = Conditional.split(joint, k)
        # The last columns of the basis are the noise's own root given y.
        of_noise = solve_lower(overlaps(basis), basis[..., d:])[..., k:, :].mT
        excess = rounded_once(matmul(h, own) + matmul(n, of_noise))
        better = own - matmul(cross, solve_lower(given, excess))
        # Under a pivot that is only rounding, two roots need not have like columns.
        is_alike = (is_all_live(own) & is_all_live(rest))[..., None, None]
        return lower_root(with_value(rest, jnp.where(is_alike, better, rest)))

    return parts._replace(rest=shortcut(keeps_its_digits(parts), lambda: rest, corrected))


def with_remainders(
    parts: Conditional, prior: Remainder, matrix: Matrix, noise: Structure
) -> Conditional:
    """With derivatives in those variances of the prior and the noise that are zero."""
    k, d = matrix.shape[-2:]
    parts = noise.remainder().add_to_parts(parts, jnp.eye(k + d, k, dtype=matrix.dtype))
    return prior.add_to_parts(parts, stacked(matrix, eye_like(matrix.mT)))


def nan_if_redundant(parts: Conditional, noise: Structure) -> Conditional:
    """NaN where y has a singular covariance, whose last pivots would be only rounding."""
    is_regular = has_density(parts.given, noise)[..., None, None]
    return Conditional(*(nan_unless(is_regular, part) for part in parts))


def from_conditional(parts: Conditional, mean: Vector, evidence: Evidence) -> Posterior:
    """The posterior, for a prior with that `mean`."""
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(evidence.residual(mean)[..., None])
    mean = mean + matmul(parts.cross, whitened)[..., 0]
    misfit = evidence.misfit(mean, innovation.solve(whitened, transpose=True))
    given, cross = lax.stop_gradient(parts[:2])
    mean = mean + matmul(cross, solve_lower(given, misfit))[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(mean, covariance, squared_norm(whitened[..., 0]), innovation.logdet())
