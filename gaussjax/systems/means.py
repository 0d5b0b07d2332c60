"""The mean half of the Kalman filter and smoother: linear recursions, given the gains."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.linalg.arrays import matmul
from gaussjax.systems.chain import Chain
from gaussjax.systems.gains import Gains
from gaussjax.systems.recursions import (
    Series,
    advanced,
    delayed,
    linear_recursion,
    scan_time,
)


class Means(NamedTuple):
    """The filtered means, and the whitened innovations."""

    filtered: Series
    whitened: Series


def closed_loop(chain: Chain, gains: Gains) -> Series:
    """F (I - K H), which takes one predicted mean to the next."""
    return chain.transition - matmul(matmul(chain.transition, gains.gain), chain.observation)


def filter_means(chain: Chain, gains: Gains, parallel: bool) -> Means:
    """Runs the filter over the data."""
    inputs = chain.y, chain.observation, gains.gain, chain.transition, chain.drift

    def step(predicted: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        y, observation, gain, transition, drift = inputs
        innovation = y - matmul(observation, predicted)
        filtered = predicted + matmul(gain, innovation)
        return matmul(transition, filtered) + drift, (filtered, innovation)

    if parallel:
        # The scan solves for the error in a guess. A second round removes the rounding of the
        # first, which is relative to the means and not to their spread.
        maps = delayed(jnp.zeros_like(chain.transition), closed_loop(chain, gains), chain.length)
        predicted = chain.mean
        for _ in range(2):
            errors = delayed(chain.mean, step(predicted, inputs)[0], chain.length) - predicted
            predicted = predicted + linear_recursion(maps, errors, parallel=True)
        filtered, innovations = step(predicted, inputs)[1]
    else:
        filtered, innovations = scan_time(step, chain.mean[..., 0, :, :], inputs, chain.length)[1]
    return Means(filtered, matmul(gains.whitener, innovations))


def smooth_means(gains: Gains, means: Means, parallel: bool, noise: Series | None = None) -> Series:
    """The means given all the data; or, given standard normal `noise`, a path drawn from them."""
    terms = advanced(matmul(gains.from_innovation, means.whitened))
    if noise is not None:
        terms = terms + matmul(backward_roots(gains), noise)
    whitened = linear_recursion(advanced(gains.from_state), terms, parallel=parallel, reverse=True)
    return means.filtered + matmul(gains.root, whitened)


def backward_roots(gains: Gains) -> Series:
    """At time t, a root of the covariance of e[t] given e[t + 1] and the data."""
    return advanced(gains.residual, jnp.eye(gains.root.shape[-1], dtype=gains.root.dtype))
