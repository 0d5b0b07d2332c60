"""The states of a chain given its data, from a proper or a diffuse start."""

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.linalg.arrays import Scalar, beside
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import matmul
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.diffuse import filtered_states, fit_start, responses
from gaussjax.systems.kalman.gains import find_gains
from gaussjax.systems.kalman.likelihood import value_of
from gaussjax.systems.kalman.means import filter_means
from gaussjax.systems.kalman.perturbation import (
    Filter,
    at_zero_variances,
    from_filter,
    root_with_excess,
)
from gaussjax.systems.kalman.recursions import Series, advanced
from gaussjax.systems.kalman.smoother import Backward, smoothed_spread


@from_filter(backward=False)
def filtered(
    chain: Chain, filter: Filter, diffuse: bool, parallel: bool
) -> tuple[Series, Series, Scalar]:
    """The filtered means and roots, and the log-likelihood."""
    means = filter_means(chain, filter, parallel)
    mean, root, is_known, start = means.filtered, filter.gains.root, True, None
    if diffuse:
        unit = responses(chain, filter, parallel)
        start = fit_start(means, unit)
        mean, root, is_known = filtered_states(means, unit, root, parallel)
    if filter.excess is not None:
        root = root_with_excess(root, filter.excess.covariance, chain)
    if diffuse:
        mean, root = (jnp.where(is_known, each, jnp.nan) for each in (mean, root))
    return mean, root, value_of(filter, means, start)


@from_filter(backward=True)
def smoothed(
    chain: Chain, filter: Filter, diffuse: bool, parallel: bool
) -> tuple[Series, Series, Series, Scalar]:
    """The smoothed means and roots, each state's covariance with the next, and log p(y)."""
    means, backward = filter_means(chain, filter, parallel), Backward(chain, filter, parallel)
    mean, (root, excess, cross), start = backward.means(means), smoothed_spread(backward), None
    if diffuse:
        unit = responses(chain, filter, parallel)
        start, response = fit_start(means, unit), backward.means(unit)
        mean, spread = mean + matmul(response, start.mean), matmul(response, start.root)
        root, cross = lower_root(beside(root, spread)), cross + matmul(spread, advanced(spread).mT)
    if excess is not None:
        root = root_with_excess(root, excess, chain)
    return mean, root, cross, value_of(filter, means, start)


def drawn(chain: Chain, diffuse: bool, noise: Array) -> Series:
    """Paths given the data, from T + 1 steps of standard normal `noise`."""
    filter = Filter(*find_gains(chain, chain.mean.shape[-2], False), None)
    means, backward = filter_means(chain, filter, False), Backward(chain, filter, False)
    paths = backward.path(means, noise[..., 1:, :, :])
    if diffuse:
        unit = responses(chain, filter, False)
        start = fit_start(means, unit)
        first = start.mean + matmul(start.root, noise[..., :1, :, :])
        paths = paths + matmul(backward.means(unit), first)
    # A draw moves as the square root of a variance that leaves zero.
    return paths + at_zero_variances(jnp.ones((1, 1, 1), paths.dtype), chain)
