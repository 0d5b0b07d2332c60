"""The exact diffuse start.

Every mean is affine in the unknown initial mean, and no gain depends on it. So the filter also runs
on the d unit vectors with no data, and the unknown is a least-squares fit to the innovations.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.gaussians.density import LOG_TWO_PI
from gaussjax.linalg.arrays import Scalar, beside, eye_like, nan_unless
from gaussjax.linalg.least_squares import least_squares
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import matmul
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.structures.factor import TriangularFactor
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.means import Means, filter_means
from gaussjax.systems.kalman.perturbation import Filter
from gaussjax.systems.kalman.recursions import TIME, Series, root_recursion
from gaussjax.systems.kalman.sequential import LONG_MEMORY


class Start(NamedTuple):
    """The unknown's posterior, and what it leaves of -2 log p(y), log dets of innovations aside."""

    mean: Series
    root: Series
    misfit: Scalar


def responses(chain: Chain, filter: Filter, parallel: bool) -> Means:
    """The derivatives of the filter's means in the initial mean, one in each column."""
    d, k = chain.mean.shape[-2], chain.y.shape[-2]
    silent = chain._replace(
        mean=eye_like(chain.mean)[None],
        drift=jnp.zeros((1, d, 1), chain.y.dtype),
        y=jnp.zeros((chain.length, k, 1), chain.y.dtype),
    )
    return filter_means(silent, filter, parallel)


def fit_start(means: Means, unit: Means) -> Start:
    """The unknown given all the data, or NaN if they do not identify it."""

    def rows(x: Series) -> Array:
        return x.reshape(*x.shape[:TIME], x.shape[TIME] * x.shape[-2], x.shape[-1])

    design = rows(unit.whitened)
    mean, quadratic, lower = least_squares(design, -rows(means.whitened)[..., 0])
    is_identified = has_full_rank(lower)
    misfit = quadratic + TriangularFactor(lower).logdet() - design.shape[-1] * LOG_TWO_PI
    mean, root = (
        nan_unless(is_identified[..., None, None], each)[..., None, :, :]
        for each in (mean[..., None], invert_lower(lower).mT)
    )
    return Start(mean, root, nan_unless(is_identified, misfit))


def filtered_states(
    means: Means, unit: Means, roots: Series, parallel: bool
) -> tuple[Series, Series, Array]:
    """Filtered means and roots with the unknown integrated out, and whether it is identified."""
    d = roots.shape[-1]
    rows = lower_root(beside(unit.whitened, -means.whitened).mT)
    # A long sum taken in order would round its later terms away.
    as_tree = parallel or rows.shape[TIME] > LONG_MEMORY
    so_far = root_recursion(eye_like(rows)[None], rows, parallel=as_tree)
    lower, scores = so_far[..., :d, :d], so_far[..., d:, :d].mT
    is_identified = has_full_rank(lower)[..., None, None]
    # An identity stands in until then, so that no NaN reaches the later states' gradients.
    spread = solve_lower(jnp.where(is_identified, lower, eye_like(lower)), unit.filtered.mT).mT
    mean = means.filtered + matmul(spread, scores)
    return mean, lower_root(beside(roots, spread)), is_identified
