"""The covariance half of the Kalman filter, which does not depend on the data."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import nan_unless, padded
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.parallel import in_parallel
from gaussjax.systems.kalman.recursions import TIME, Series, scan_time
from gaussjax.systems.kalman.sequential import gains_like, in_sequence
from gaussjax.systems.kalman.steps import Gains, Step, advance


def steps_of(chain: Chain) -> tuple[Series, Step]:
    """The first predicted root, and all else that the covariances depend on."""
    steps = Step(chain.observation, chain.sensor.root, chain.transition, chain.process.root)
    return padded(chain.initial.root, after=chain.process.root.shape[-1]), steps


def find_gains(chain: Chain, carried: int, parallel: bool) -> tuple[Gains, Array]:
    """The gains with `carried` backward rows, and whether the filter's memory is known short."""
    initial, steps = steps_of(chain)
    *gains, is_short = _gains(
        initial, *steps, length=chain.length, carried=carried, parallel=parallel
    )
    return Gains(*gains), is_short > 0


def _find_gains(
    target: Target, initial: Series, *arrays: Series, length: int, carried: int, parallel: bool
) -> list[Array]:
    # The compiler may regroup sums of constants, which would undo sums of two words.
    initial, steps = lax.optimization_barrier((initial, Step(*arrays)))
    sequential = functools.partial(in_sequence, initial[..., 0, :, :], steps, length, carried)
    if parallel:
        attempt, is_accurate = in_parallel(initial, steps, length, carried)
        gains, is_short = lax.cond(is_accurate, lambda: attempt, lambda: sequential()[0]), False
    else:
        gains, is_short = sequential()
    return [*gains, jnp.where(is_short, 1, jnp.zeros_like(gains.logdet[..., :1, :, :]))]


def _results_like(
    initial: Series, *steps: Series, length: int, carried: int, parallel: bool
) -> list[Array]:
    gains = gains_like(initial, Step(*steps), length, carried)
    return [*gains, gains.logdet[..., :1, :, :]]


def _differentiable(
    initial: Series, *arrays: Series, length: int, carried: int, parallel: bool
) -> list[Array]:
    """The plain recursion, for draws, whose derivatives must follow the triangular roots.

    It is NaN where it has lost the digits that the guarded one keeps.
    """
    steps, step = Step(*arrays), functools.partial(advance, carried=carried)
    gains = Gains.of(scan_time(step, initial[..., 0, :, :], steps, length)[1], steps)
    known = jax.tree.map(lax.stop_gradient, (initial, *arrays))
    _, logdet, *_, is_short = _gains(*known, length=length, carried=0, parallel=False)
    agrees = (jnp.abs(gains.logdet - logdet) < 2**-9).all(TIME, keepdims=True)
    return [*(nan_unless(agrees, each) for each in gains), is_short]


_gains = Kernel("gains", _find_gains, _results_like, spread=False)
_gains.differentiate_as(_differentiable)
