"""The mean half of the Kalman filter: linear recursions, given the gains."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.primitive import Kernel, Target, of_one_type, shortcut, with_batch_of
from gaussjax.linalg.product import matmul
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.double_word import Double
from gaussjax.systems.kalman.perturbation import Filter
from gaussjax.systems.kalman.recursions import (
    TIME,
    Series,
    advanced,
    delayed,
    linear_recursion,
    scan_time,
)
from gaussjax.systems.kalman.sequential import SHORT_MEMORY
from gaussjax.systems.kalman.steps import closed_loop

# Data may lie this many standard deviations from zero before the means need a second pass.
_MAX_LEVEL = 1024


class Means(NamedTuple):
    """The filtered means, and the whitened innovations."""

    filtered: Series
    whitened: Series


def filter_means(chain: Chain, filter: Filter, parallel: bool) -> Means:
    """Runs the filter over the data.

    Updates that are small beside a mean round away, and a long memory keeps that loss. The filter
    then runs again, on the deviations from its first answer.
    """
    gain, whitener = filter.gains.gain, filter.gains.whitener
    is_brief = chain.length <= SHORT_MEMORY
    if parallel:
        # This scan rounds relative to the means whatever the memory, and rounds I - K H too.
        filtered, innovations = _in_rounds(_in_parallel, chain, gain, 2 if is_brief else 3)
    elif is_brief:
        filtered, innovations = _in_sequence(chain, gain)
    else:
        # A level matters only if it lasts, so some of the steps suffice.
        samples = (jnp.abs(each[..., :: SHORT_MEMORY // 2, :, :]) for each in (whitener, chain.y))
        is_far = (matmul(*samples) > _MAX_LEVEL).any()
        chain, gain = of_one_type((chain, gain))
        # Time stays first across the branch, as the scan leaves it, which saves a transpose.
        results = shortcut(
            filter.has_short_memory & ~is_far,
            lambda: [jnp.moveaxis(x, TIME, 0) for x in _in_sequence(chain, gain)],
            lambda: [jnp.moveaxis(x, TIME, 0) for x in _in_rounds(_in_sequence, chain, gain, 2)],
        )
        filtered, innovations = (jnp.moveaxis(x, 0, TIME) for x in results)
    return Means(filtered, matmul(whitener, innovations))


def _in_rounds(
    run: Callable[[Chain, Series], tuple[Series, Series]], chain: Chain, gain: Series, count: int
) -> tuple[Series, Series]:
    """Calls `run` `count` times, each on the deviations from the last filtered means."""

    def refine(_: Array, last: tuple[Series, Series]) -> tuple[Series, Series]:
        guess = lax.stop_gradient(last[0])
        deviations, innovations = run(_centred(chain, guess), gain)
        return guess + deviations, innovations

    corner = with_batch_of(*(x[..., :1, :1, :1] for x in (gain, chain.mean, chain.drift, chain.y)))
    shapes = jax.eval_shape(lambda: _in_sequence(chain, gain))
    zeros = tuple(jnp.zeros_like(corner, shape=each.shape) for each in shapes)
    return lax.fori_loop(0, count, refine, zeros)


def _in_sequence(chain: Chain, gain: Series) -> tuple[Series, Series]:
    def step(predicted: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        y, observation, gain, transition, drift = inputs
        innovation = y - matmul(observation, predicted)
        filtered = predicted + matmul(gain, innovation)
        return matmul(transition, filtered) + drift, (filtered, innovation)

    inputs = chain.y, chain.observation, gain, chain.transition, chain.drift
    return scan_time(step, chain.mean[..., 0, :, :], inputs, chain.length)[1]


def _in_parallel(chain: Chain, gain: Series) -> tuple[Series, Series]:
    maps = closed_loop(chain.transition, gain, chain.observation)
    terms = matmul(chain.transition, matmul(gain, chain.y)) + chain.drift
    predicted = linear_recursion(
        delayed(jnp.zeros_like(chain.transition), maps, chain.length),
        delayed(chain.mean, terms, chain.length),
        parallel=True,
    )
    innovations = chain.y - matmul(chain.observation, predicted)
    return predicted + matmul(gain, innovations), innovations


def _centred(chain: Chain, guess: Series) -> Chain:
    """The chain of x - `guess`."""
    return chain._replace(
        mean=chain.mean - guess[..., :1, :, :],
        drift=defect(chain.transition, guess, chain.drift, advanced(guess)),
        y=-defect(chain.observation, guess, jnp.zeros_like(chain.y), chain.y),
    )


def defect(matrix: Series, x: Series, offset: Series, target: Series) -> Series:
    """`matrix` x + `offset` - `target`, rounded only at the end."""
    return _defect(matrix, x, offset, target)[0]


def _plain_defect(matrix: Series, x: Series, offset: Series, target: Series) -> list[Array]:
    return [matmul(matrix, x) + offset - target]


def _find_defect(_: Target, *arrays: Series) -> list[Array]:
    # The compiler may regroup sums of constants, which would undo sums of two words.
    matrix, x, offset, target = lax.optimization_barrier(arrays)
    return [Double.of(x).after(matrix).minus(Double.of(target)).plus(Double.of(offset)).high]


_defect = Kernel("defect", _find_defect, _plain_defect, spread=False)


@_defect.defjvp
def _defect_jvp(
    matrix: Series, x: Series, offset: Series, target: Series, *changes: Array
) -> tuple:
    result, (dmatrix, dx, doffset, dtarget) = defect(matrix, x, offset, target), changes
    terms = [
        matmul(a, b) for a, b in ((dmatrix, x), (matrix, dx)) if a is not None and b is not None
    ]
    terms += [sign * each for sign, each in ((1, doffset), (-1, dtarget)) if each is not None]
    return [result], [jnp.broadcast_to(sum(terms[1:], terms[0]), result.shape)]
