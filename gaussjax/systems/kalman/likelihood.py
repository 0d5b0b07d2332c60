"""The log-likelihood of a chain, and its derivative in closed form.

Differentiating through a square-root filter is slow, and wrong where a covariance is singular. The
score comes instead from one backward pass, and the derivative is its product with the tangents.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import Scalar, beside, gram, inner, padded, stacked
from gaussjax.linalg.product import matmul
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.diffuse import Start, fit_start, responses
from gaussjax.systems.kalman.gains import find_gains
from gaussjax.systems.kalman.means import Means, filter_means
from gaussjax.systems.kalman.perturbation import Filter, congruence, from_filter
from gaussjax.systems.kalman.recursions import TIME, Series, advanced
from gaussjax.systems.kalman.smoother import Backward, smoothed_spread


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def log_likelihood(chain: Chain, diffuse: bool, parallel: bool) -> Scalar:
    """log p(y), without the term in log 2 pi for each observation."""
    return _evaluate(chain, Filter(*find_gains(chain, 0, parallel), None), diffuse, parallel)[0]


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def with_score(chain: Chain, diffuse: bool, parallel: bool, value: Scalar) -> Scalar:
    """`log_likelihood`, for a caller that has run the filter and holds its `value`."""
    return value


def value_of(filter: Filter, means: Means, start: Start | None) -> Scalar:
    """`log_likelihood` from the filter's results, and the diffuse start's if there is one."""
    misfit = inner(means.whitened, means.whitened).sum(-1) if start is None else start.misfit
    return -(filter.gains.logdet.sum((TIME, -2, -1)) + misfit) / 2


def _evaluate(chain: Chain, filter: Filter, diffuse: bool, parallel: bool) -> tuple[Scalar, Means]:
    """The value, and means under which the score is to be averaged: one path in each column."""
    means = filter_means(chain, filter, parallel)
    if not diffuse:
        return value_of(filter, means, None), means
    # The score is quadratic in the unknown start, so its mean and the columns of its root suffice.
    unit = responses(chain, filter, parallel)
    start = fit_start(means, unit)
    paths = (
        beside(mean + matmul(response, start.mean), matmul(response, start.root))
        for mean, response in zip(means, unit, strict=True)
    )
    return value_of(filter, means, start), Means(*paths)


class _Score(NamedTuple):
    """What the tangents are multiplied by.

    `slope` and -`curvature` are the gradient and Hessian in the predicted means, and -`errors` and
    -`error_covariance` those in the data. `initial_root` is the gradient in the prior's root.
    """

    value: Scalar
    states: Series
    slope: Series
    curvature: Series
    errors: Series
    error_covariance: Series
    state_coupling: Series
    error_coupling: Series
    initial_root: Series
    second_moments: Series | None


@from_filter(backward=True)
def _score(chain: Chain, filter: Filter, diffuse: bool, parallel: bool) -> _Score:
    value, means = _evaluate(chain, filter, diffuse, parallel)
    gains, backward = filter.gains, Backward(chain, filter, parallel)
    shifts, slope, curvature = backward.shifts(means), backward.slope(means), backward.curvature
    states = backward.shifted(means, shifts)
    feedback = matmul(chain.transition, gains.gain).mT
    state_coupling = matmul(advanced(backward.coupling), gains.root.mT)
    if filter.excess is not None:
        state_coupling = state_coupling + backward.pulled(filter.excess.covariance)
    moments = None
    if chain.spill is not None:
        # These multiply a term of second order, so their own derivatives do not count.
        fixed, known = jax.tree.map(jax.lax.stop_gradient, (chain, filter._replace(excess=None)))
        root = smoothed_spread(Backward(fixed, known, parallel)).root
        paths = beside(states, root)
        last = padded(-jnp.ones_like(paths[..., :1, :1]), after=paths.shape[-1] - 1)
        moments = gram(stacked(paths, last))
    return _Score(
        value,
        states,
        slope,
        curvature,
        matmul(gains.whitener.mT, means.whitened) - matmul(feedback, advanced(slope)),
        gram(gains.whitener.mT) + congruence(feedback, advanced(curvature)),
        state_coupling,
        matmul(feedback, state_coupling) - gains.gain.mT,
        matmul(slope[..., :1, :, :], shifts[..., :1, :, :].mT) - backward.coupling[..., :1, :, :],
        moments,
    )


def _dot(score: Series, tangent: Series) -> Scalar:
    """Their inner product over all time."""
    if tangent.shape[TIME] == 1:
        score = score.sum(TIME, keepdims=True)
    return inner(score, tangent).sum(-1)


def _outer(a: Series, b: Series, tangent: Series) -> Scalar:
    """`_dot` of a b^T and the tangent, with the sum over time as one product where it can be."""
    if tangent.shape[TIME] == 1:
        a, b = (jnp.moveaxis(each, TIME, -2) for each in (a, b))
        terms = a.shape[-2] * a.shape[-1]
        a, b = (each.reshape(*each.shape[:-3], 1, each.shape[-3], terms) for each in (a, b))
    return _dot(matmul(a, b.mT), tangent)


def _log_likelihood_jvp(
    diffuse: bool, parallel: bool, primals: tuple, tangents: tuple
) -> tuple[Scalar, Scalar]:
    chain, tangent = primals[0], tangents[0]
    score = _score(chain, diffuse, parallel)
    slope, curvature, errors = advanced(score.slope), advanced(score.curvature), score.errors

    def noise_term(vectors: Series, covariance: Series, tangent: Series) -> Scalar:
        return (_outer(vectors, vectors, tangent) - _dot(covariance, tangent)) / 2

    change = (
        _dot(slope[..., :1], tangent.drift)
        + _outer(slope, score.states, tangent.transition)
        - _dot(score.state_coupling, tangent.transition)
        + noise_term(slope, curvature, tangent.process.matrix)
        - _dot(errors[..., :1], tangent.y)
        + _outer(errors, score.states, tangent.observation)
        + _dot(score.error_coupling, tangent.observation)
        + noise_term(errors, score.error_covariance, tangent.sensor.matrix)
    )
    if tangent.spill is not None:
        change -= _dot(score.second_moments, tangent.spill.information) / 2
    if not diffuse:
        first_slope, first_curvature = score.slope[..., :1, :, :], score.curvature[..., :1, :, :]
        change += _dot(first_slope, tangent.mean)
        # The curvature along a vague prior is below its own rounding, so that goes by the root.
        change += _dot(score.initial_root, tangent.initial.root)
        change += noise_term(first_slope, first_curvature, tangent.initial.excess)
    return score.value, change


log_likelihood.defjvp(_log_likelihood_jvp)
with_score.defjvp(_log_likelihood_jvp)
