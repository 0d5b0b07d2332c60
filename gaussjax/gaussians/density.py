"""The log density of a centred Gaussian."""

import functools
import math
import operator

import jax.numpy as jnp

from gaussjax.linalg.arrays import Mask, Scalar, Vector, eps
from gaussjax.structures.factor import Factor

LOG_TWO_PI = math.log(2 * math.pi)


def count(x: Vector, mask: Mask | None) -> Scalar | int:
    """The number of observed entries of `x`."""
    return x.shape[-1] if mask is None else mask.sum(-1).astype(x.dtype)


def deviation(x: Vector, mean: Vector, mask: Mask | None) -> Vector:
    """x - mean where observed, and zero elsewhere."""
    return x - mean if mask is None else jnp.where(mask, x - mean, 0)


def log_density(quadratic: Scalar | float, logdet: Scalar, dim: Scalar | int) -> Scalar:
    """-(quadratic + logdet + dim log 2 pi) / 2."""
    return -(quadratic + (logdet + dim * LOG_TWO_PI)) / 2


def log_sum(*terms: Scalar) -> Scalar:
    """A sum of logs, or NaN if the rounding of its terms leaves no digit of it or its exponential.

    Its derivatives do not cancel in that way, and stay.
    """
    result = functools.reduce(operator.add, terms)
    rounding = eps(result) * functools.reduce(operator.add, map(jnp.abs, terms))
    is_lost = rounding > jnp.maximum(jnp.abs(result), 1) / 4
    return result + jnp.where(is_lost, jnp.nan, 0).astype(result.dtype)


def centred_log_prob(x: Vector, covariance: Factor, dim: Scalar | int) -> Scalar:
    """log N(x; 0, covariance), of which `dim` coordinates count."""
    return -(covariance.misfit(x) + dim * LOG_TWO_PI) / 2
