"""The backward pass: what later data say about each state."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from gaussjax.linalg.arrays import eye_like, gram
from gaussjax.linalg.product import matmul
from gaussjax.linalg.tangents import variation
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.means import Means
from gaussjax.systems.kalman.perturbation import Filter, root_with_excess
from gaussjax.systems.kalman.recursions import Series, advanced, linear_recursion, root_recursion
from gaussjax.systems.kalman.steps import Gains, closed_loop


class Backward:
    """Derivatives of the log-likelihood in the predicted mean at each time, found on demand."""

    def __init__(self, chain: Chain, filter: Filter, parallel: bool):
        self.chain, self.gains, self.excess = chain, filter.gains, filter.excess
        self.parallel = parallel
        self._run = functools.partial(linear_recursion, parallel=parallel, reverse=True)

    @functools.cached_property
    def _loop(self) -> Series:
        return closed_loop(self.chain.transition, self.gains.gain, self.chain.observation).mT

    @functools.cached_property
    def _loadings(self) -> Series:
        return matmul(self.gains.whitener, self.chain.observation).mT

    def slope(self, means: Means) -> Series:
        """The gradient."""
        return self._run(self._loop, matmul(self._loadings, means.whitened))

    @functools.cached_property
    def curvature(self) -> Series:
        """Minus the Hessian."""
        return self._run(self._loop, gram(self._loadings), self._loop)

    @functools.cached_property
    def coupling(self) -> Series:
        """The curvature times F W[t - 1], but not as that product, which cancels if W is vague."""
        terms = matmul(self._loadings, self.gains.from_innovation.mT)
        if self.excess is not None:
            terms = terms + matmul(self._loop, self.pulled(self.excess.link))
        return self._run(self._loop, terms, self.gains.from_state)

    def pulled(self, x: Series) -> Series:
        """The next curvature times F x."""
        return matmul(advanced(self.curvature), matmul(self.chain.transition, x))

    def shifts(self, means: Means) -> Series:
        """At time t, the mean of e[t - 1] given all the data."""
        terms = matmul(self.gains.from_innovation, means.whitened)
        if self.excess is not None:
            terms = terms + matmul(self.excess.link.mT, self._filtered_slope(means))
        return self._run(self.gains.from_state, terms)

    def means(self, means: Means) -> Series:
        """The means given all the data."""
        return self.shifted(means, self.shifts(means))

    def shifted(self, means: Means, shifts: Series) -> Series:
        """The filtered means, moved by `shifts` of e."""
        result = means.filtered + matmul(self.gains.root, advanced(shifts))
        if self.excess is None:
            return result
        return result + matmul(self.excess.covariance, self._filtered_slope(means))

    def path(self, means: Means, noise: Series) -> Series:
        """A path drawn given all the data, from standard normal `noise`."""
        terms = advanced(matmul(self.gains.from_innovation, means.whitened))
        terms = terms + matmul(_residual_roots(self.gains), noise)
        whitened = self._run(advanced(self.gains.from_state), terms)
        return means.filtered + matmul(self.gains.root, whitened)

    def _filtered_slope(self, means: Means) -> Series:
        return matmul(self.chain.transition.mT, advanced(self.slope(means)))


def _residual_roots(gains: Gains) -> Series:
    """At time t, a root of the covariance of e[t] given e[t + 1] and the data."""
    last = jnp.eye(*gains.residual.shape[-2:], dtype=gains.root.dtype)
    return advanced(gains.residual, lax.broadcast_to_rank(last, gains.residual.ndim))


class Spread(NamedTuple):
    """The smoothed covariance, `root` `root`^T + `excess`, and that with the next state."""

    root: Series
    excess: Series | None
    cross: Series


def smoothed_spread(backward: Backward) -> Spread:
    """The covariances given all the data."""
    chain, gains, excess = backward.chain, backward.gains, backward.excess
    links, options = advanced(gains.from_state), {"parallel": backward.parallel, "reverse": True}
    if excess is None:
        whitened = root_recursion(links, _residual_roots(gains), **options)
        root = matmul(gains.root, whitened)
        before_next = matmul(gains.root, matmul(links, advanced(whitened)))
        return Spread(root, None, matmul(before_next, advanced(root).mT))

    # In the filtered mean, the curvature is N and the coupling is G = N W. With P = W W^T + E,
    # the smoothed covariance P - P N P is expanded so that I - W^T N W is never a subtraction.
    def through(x: Series) -> Series:
        return matmul(chain.transition.mT, x)

    coupling, added = through(advanced(backward.coupling)), excess.covariance
    mixed = matmul(gains.from_state, matmul(coupling.mT, excess.link))
    terms = excess.backward - mixed - mixed.mT
    terms = terms - matmul(excess.link.mT, through(backward.pulled(excess.link)))
    terms = advanced(terms) + gram(_residual_roots(gains))
    inner = linear_recursion(links, terms, links, **options)
    known = (lax.stop_gradient(each) for each in (links, _residual_roots(gains)))
    whitened = root_recursion(*known, **options)
    root = matmul(gains.root, root_with_excess(whitened, variation(inner), chain))

    state_coupling = matmul(coupling, gains.root.mT)
    identity = lax.broadcast_to_rank(eye_like(added), added.ndim)
    kept = identity - state_coupling - through(backward.pulled(added))
    extra = matmul(added, kept) - matmul(state_coupling.mT, added)
    ahead = advanced(matmul(inner, gains.root.mT) - matmul(coupling.mT, added))
    updates = advanced(identity - matmul(gains.gain, chain.observation))
    leaked = matmul(gains.root, advanced(excess.link).mT) + matmul(added, through(updates.mT))
    cross = matmul(gains.root, matmul(links, ahead)) + matmul(leaked, advanced(kept))
    return Spread(root, extra, cross)
