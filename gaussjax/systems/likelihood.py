"""The log-likelihood of a chain, and its derivative in closed form.

Differentiating through a square-root filter is slow, and wrong where a covariance is singular. The
score comes instead from one backward pass, and the derivative is its product with the tangents.
"""

import functools

import jax
import jax.numpy as jnp

from gaussjax.linalg.arrays import Scalar, beside, gram, inner, matmul
from gaussjax.systems.chain import Chain
from gaussjax.systems.diffuse import fit_start, responses
from gaussjax.systems.gains import Gains, find_gains
from gaussjax.systems.means import Means, closed_loop, filter_means, smooth_means
from gaussjax.systems.recursions import TIME, Series, advanced, linear_recursion


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def log_likelihood(chain: Chain, diffuse: bool, parallel: bool) -> Scalar:
    """log p(y), without the term in log 2 pi for each observation."""
    return _evaluate(chain, find_gains(chain, False, parallel), diffuse, parallel)[0]


def _evaluate(chain: Chain, gains: Gains, diffuse: bool, parallel: bool) -> tuple[Scalar, Means]:
    """The value, and means under which the score is to be averaged: one path in each column."""
    means = filter_means(chain, gains, parallel)
    logdet = gains.logdet.sum((TIME, -2, -1))
    if not diffuse:
        return -(logdet + inner(means.whitened, means.whitened).sum(-1)) / 2, means
    # The score is quadratic in the unknown start, so its mean and the columns of its root suffice.
    unit = responses(chain, gains, parallel)
    start = fit_start(means, unit)
    paths = (
        beside(mean + matmul(response, start.mean), matmul(response, start.root))
        for mean, response in zip(means, unit, strict=True)
    )
    return -(logdet + start.misfit) / 2, Means(*paths)


def _dot(score: Series, tangent: Series) -> Scalar:
    """Their inner product over all time."""
    if tangent.shape[TIME] == 1:
        score = score.sum(TIME, keepdims=True)
    return inner(score, tangent).sum(-1)


def _outer(a: Series, b: Series, tangent: Series) -> Scalar:
    """`_dot` of a b^T and the tangent, with the sum over time as one product where it can be."""
    if tangent.shape[TIME] == 1:
        a, b = (jnp.moveaxis(each, TIME, -2) for each in (a, b))
        a, b = (each.reshape(*each.shape[:-3], 1, each.shape[-3], -1) for each in (a, b))
    return _dot(matmul(a, b.mT), tangent)


@log_likelihood.defjvp
def _log_likelihood_jvp(
    diffuse: bool, parallel: bool, primals: tuple[Chain], tangents: tuple[Chain]
) -> tuple[Scalar, Scalar]:
    (chain,), (tangent,) = primals, tangents
    gains = find_gains(chain, True, parallel)
    value, means = _evaluate(chain, gains, diffuse, parallel)
    states = smooth_means(gains, means, parallel)

    # In the predicted mean at each time, the log-likelihood has gradient `slope` and Hessian
    # -`curvature`. `coupling` is the curvature times F W, formed without that product, which
    # cancels under a vague prior.
    backwards = functools.partial(linear_recursion, parallel=parallel, reverse=True)
    loop, loadings = closed_loop(chain, gains).mT, matmul(gains.whitener, chain.observation).mT
    slope = backwards(loop, matmul(loadings, means.whitened))
    curvature = backwards(loop, gram(loadings), loop)
    coupling = backwards(loop, matmul(loadings, gains.from_innovation.mT), gains.from_state)
    first_slope, first_curvature = slope[..., :1, :, :], curvature[..., :1, :, :]
    slope, curvature, coupling = advanced(slope), advanced(curvature), advanced(coupling)

    feedback = matmul(chain.transition, gains.gain).mT
    errors = matmul(gains.whitener.mT, means.whitened) - matmul(feedback, slope)
    error_covariance = gram(gains.whitener.mT) + matmul(matmul(feedback, curvature), feedback.mT)
    state_coupling = matmul(coupling, gains.root.mT)

    def noise_term(vectors: Series, covariance: Series, tangent: Series) -> Scalar:
        return (_outer(vectors, vectors, tangent) - _dot(covariance, tangent)) / 2

    change = (
        _dot(slope[..., :1], tangent.drift)
        + _outer(slope, states, tangent.transition)
        - _dot(state_coupling, tangent.transition)
        + noise_term(slope, curvature, tangent.process.matrix)
        - _dot(errors[..., :1], tangent.y)
        + _outer(errors, states, tangent.observation)
        + _dot(matmul(feedback, state_coupling) - gains.gain.mT, tangent.observation)
        + noise_term(errors, error_covariance, tangent.sensor.matrix)
    )
    if not diffuse:
        change += _dot(first_slope, tangent.mean)
        change += noise_term(first_slope, first_curvature, tangent.initial.matrix)
    return value, change
