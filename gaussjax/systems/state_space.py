"""A linear-Gaussian chain: the Kalman filter and smoother, in square-root form."""

from collections.abc import Sequence
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, floats
from gaussjax.core.module import Batched
from gaussjax.core.shapes import as_mask, broadcast_batches, check_array
from gaussjax.gaussians.forms import MomentGaussian
from gaussjax.gaussians.gaussian import Gaussian, check_gaussian
from gaussjax.linalg.arrays import Scalar
from gaussjax.linalg.sampling import standard_normal
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.diagonal import Diagonal
from gaussjax.systems.kalman import posterior
from gaussjax.systems.kalman.chain import Chain, build_chain, with_time_axis
from gaussjax.systems.kalman.likelihood import log_likelihood, with_score
from gaussjax.systems.kalman.means import defect
from gaussjax.systems.kalman.narrowing import refusing_drowned_data
from gaussjax.systems.kalman.recursions import Series, delayed, lasting, linear_recursion
from gaussjax.systems.kalman.sequential import SHORT_MEMORY
from gaussjax.systems.linear import LinearGaussian


class Filtered(NamedTuple):
    """p(x[t] | y[0..t]) with time as its last batch axis, and log p(y)."""

    states: MomentGaussian
    log_likelihood: Float[Array, "..."]


class Smoothed(NamedTuple):
    """p(x[t] | y) with time as its last batch axis, log p(y), and Cov(x[t], x[t + 1] | y)."""

    states: MomentGaussian
    log_likelihood: Float[Array, "..."]
    cross_covariance: Float[Array, "... T-1 d d"]


@final
class StateSpaceModel(Batched):
    """x[0] ~ `initial`, x[t + 1] ~ `transition`(x[t]) and y[t] ~ `observation`(x[t]).

    Data `y` have shape (..., T, k); `mask` is True where an entry is observed. Every call is linear
    in T, and with diagonal noise in k too. Any covariance may be singular, as long as no entry of y
    is determined by those before it. `parallel=True` runs in depth log T, and in
    sequence where that would lose accuracy.

    Args:
        initial: the Gaussian of the state that y[0] sees. None is the exact diffuse start: the
            likelihood is the integral of p(y | x[0]), and states are NaN until identified.
        transition: a `LinearGaussian` with a d x d matrix.
        observation: a `LinearGaussian` with a k x d matrix.
        time_varying: whether the last batch axis of `transition` and `observation` is time, of
            length T - 1 and T. An array with no such axis, or one of length 1, is constant.
    """

    initial: Gaussian | None
    transition: LinearGaussian
    observation: LinearGaussian
    time_varying: bool = eqx.field(static=True)

    def __init__(
        self,
        initial: Gaussian | None,
        transition: LinearGaussian,
        observation: LinearGaussian,
        *,
        time_varying: bool = False,
    ):
        for name, value in (("transition", transition), ("observation", observation)):
            if not isinstance(value, LinearGaussian):
                raise ValueError(
                    f"`{name}` must be a `LinearGaussian`, got {type(value).__name__}. Build one "
                    "with `LinearGaussian(matrix, noise)`."
                )
        d = transition.matrix.shape[-1]
        if (transition.noise.dim, observation.matrix.shape[-1]) != (d, d):
            raise ValueError(
                "`transition` must have a d x d matrix and `observation` a k x d one, got "
                f"{transition.matrix.shape} and {observation.matrix.shape}. Check their order."
            )
        if initial is not None:
            check_gaussian("initial", initial, d, ())
        self.initial, *maps = floats(
            initial=initial, transition=transition, observation=observation
        )
        if time_varying:
            # Every leaf gets its time axis now, so that `vmap` can put a batch axis before it.
            maps = [
                each.map_leaves(lambda x, ndim: x[None] if x.ndim == ndim else x) for each in maps
            ]
        (self.transition, self.observation), self.time_varying = maps, time_varying
        broadcast_batches(
            initial=() if initial is None else initial.batch_shape,
            transition=maps[0].batch_shape[: -1 if time_varying else None],
            observation=maps[1].batch_shape[: -1 if time_varying else None],
        )
        if 1 not in self._lengths:
            self._check_length("transition", self._lengths[1])

    @property
    def observation_dim(self) -> int:
        """The number of entries in each y[t], k."""
        return self.observation.noise.dim

    @property
    def event_ndims(self) -> dict[str, int]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return dict.fromkeys(("transition", "observation"), int(self.time_varying))

    def event_sizes(self) -> list[tuple[str, str, int]]:
        sizes = [("transition", "d", size) for size in self.transition.matrix.shape[-2:]]
        sizes.append(("observation", "d", self.observation.matrix.shape[-1]))
        return sizes if self.initial is None else [*sizes, ("initial", "d", self.initial.dim)]

    @refusing_drowned_data
    @compiled("parallel")
    def log_likelihood(
        self, y: Values, mask: Values | None = None, *, parallel: bool = False
    ) -> Float[Array, "..."]:
        """log p(y), for each sequence. Its derivatives are in closed form."""
        chain, constant = self._chain(y, mask, for_score=True)
        return constant + log_likelihood(chain, self.initial is None, parallel)

    @refusing_drowned_data
    @compiled("parallel")
    def filter(self, y: Values, mask: Values | None = None, *, parallel: bool = False) -> Filtered:
        """Each state given the data up to its time."""
        chain, _ = self._chain(y, mask)
        mean, root, value = posterior.filtered(chain, self.initial is None, parallel)
        return Filtered(_states(mean, root), self._scored(value, y, mask, parallel))

    @refusing_drowned_data
    @compiled("parallel")
    def smooth(self, y: Values, mask: Values | None = None, *, parallel: bool = False) -> Smoothed:
        """Each state given all the data, and its covariance with the next."""
        chain, _ = self._chain(y, mask)
        mean, root, cross, value = posterior.smoothed(chain, self.initial is None, parallel)
        value = self._scored(value, y, mask, parallel)
        cross = jnp.broadcast_to(cross, (*value.shape, *cross.shape[-3:]))
        return Smoothed(_states(mean, root), value, cross[..., :-1, :, :])

    @refusing_drowned_data
    @compiled("sample_shape")
    def sample_posterior(
        self,
        key: PRNGKeyArray,
        y: Values,
        mask: Values | None = None,
        sample_shape: int | Sequence[int] = (),
    ) -> Float[Array, "... T d"]:
        """Whole paths of states given the data, with `sample_shape` as their first axes."""
        chain, constant = self._chain(y, mask)
        batch = jnp.broadcast_shapes(self.batch_shape, constant.shape)
        shape = (*sample_shape, *batch, chain.length + 1, chain.mean.shape[-2], 1)  # pyright: ignore
        noise = standard_normal(key, shape, self.dtype)
        return posterior.drawn(chain, self.initial is None, noise)[..., 0]

    @compiled("steps")
    def sample(
        self, key: PRNGKeyArray, steps: int
    ) -> tuple[Float[Array, "... T d"], Float[Array, "... T k"]]:
        """Draws `steps` states and their observations, for each model of the batch."""
        self._check_length("steps", steps)
        initial, transition, observation = self._parts()
        if initial is None:
            raise ValueError(
                "A diffuse start cannot be sampled. Give the model an `initial` state."
            )
        first_key, process_key, sensor_key = jax.random.split(key, 3)

        def draw(gaussian: MomentGaussian, key: PRNGKeyArray, length: int) -> Series:
            mean = jnp.broadcast_to(gaussian.mean, (*self.batch_shape, length, gaussian.dim))
            return gaussian.unchecked(mean, gaussian.covariance).sample(key)[..., None]

        shocks = draw(transition(0.0), process_key, steps - 1)
        terms = jnp.concatenate([draw(initial, first_key, 1), shocks], -3)
        matrices = lasting(transition.matrix, steps - 1)
        matrices = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 3) + [(1, 0), (0, 0), (0, 0)])
        states = linear_recursion(matrices, terms)
        if steps > SHORT_MEMORY:
            # Shocks that are small beside the state round away, and a second pass restores them.
            lost = defect(matrices, delayed(terms[..., :1, :, :], states, steps), terms, states)
            states = states + linear_recursion(matrices, jax.lax.stop_gradient(lost))
        states = states[..., 0]
        return states, draw(observation(states), sensor_key, steps)[..., 0]

    @compiled("steps")
    def forecast(self, state: Gaussian, steps: int) -> tuple[MomentGaussian, MomentGaussian]:
        """The Gaussians of the next `steps` states after `state`, and of their observations."""
        if self._lengths != (1, 1):
            raise ValueError(
                "`forecast` needs a model that is constant in time. Otherwise extend the model and "
                "`y` over the horizon, and call `filter` with `mask` False there."
            )
        self._check_length("steps", steps)
        check_gaussian("state", state, self.transition.noise.dim, self.batch_shape)
        _, transition, observation = self._parts()
        # It is the filter with a sensor that sees nothing, from the time of `state` on.
        blank = jnp.zeros((1, 1, state.dim), self.dtype)
        unit = Diagonal.unchecked(jnp.ones((1, 1), self.dtype))
        blind = LinearGaussian.unchecked(blank, unit, blank[..., 0])
        y = jnp.zeros((steps + 1, 1), self.dtype)
        chain, _ = build_chain(with_time_axis(state.to_moment()), transition, blind, y, None)
        mean, root, _ = posterior.filtered(chain, False, False)
        states = _states(mean[..., 1:, :, :], root[..., 1:, :, :])
        return states, observation.marginal(states)

    def _parts(self) -> tuple[MomentGaussian | None, LinearGaussian, LinearGaussian]:
        """The initial moments and the two maps, each with time as its last batch axis."""
        initial = None if self.initial is None else with_time_axis(self.initial.to_moment())
        if self.time_varying:
            return initial, self.transition, self.observation
        return initial, with_time_axis(self.transition), with_time_axis(self.observation)

    @property
    def _lengths(self) -> tuple[int, int]:
        """The numbers of transitions and of observations, with 1 for constant."""
        if not self.time_varying:
            return 1, 1
        return self.transition.batch_shape[-1], self.observation.batch_shape[-1]

    def _check_length(self, name: str, steps: int) -> None:
        if steps < 1:
            raise ValueError(f"`{name}` must have at least one time step, got {steps}.")
        transitions, observations = self._lengths
        if transitions not in (1, steps - 1) or observations not in (1, steps):
            raise ValueError(
                f"`{name}` does not fit: {steps} time steps need {steps - 1} transitions and "
                f"{steps} observations, got {transitions} and {observations}. With "
                "`time_varying`, time is the last batch axis of each."
            )

    def _chain(self, y: Array, mask: Array | None, for_score: bool = False) -> tuple[Chain, Scalar]:
        check_array("y", y)
        if y.ndim < 2 or y.shape[-1] != self.observation_dim:
            raise ValueError(
                f"`y` must have shape (..., T, {self.observation_dim}), got {y.shape}. Write a "
                "series of scalars as `y[:, None]`."
            )
        self._check_length("y", y.shape[-2])
        broadcast_batches(self=self.batch_shape, y=y.shape[:-2])
        if mask is not None:
            if mask.ndim > 1 and mask.shape[-2] not in (1, y.shape[-2]):
                raise ValueError(
                    f"`mask` must have the {y.shape[-2]} time steps of `y`, got {mask.shape[-2]}. "
                    "Time does not broadcast: give `y` a row for every step, and mask those that "
                    "are missing."
                )
            mask = as_mask(mask, y, (*self.batch_shape, 1))
            mask = mask if mask.ndim > 1 else mask[None]
        return build_chain(*self._parts(), y, mask, for_score)

    def _scored(self, value: Scalar, y: Array, mask: Array | None, parallel: bool) -> Scalar:
        """The log-likelihood from a filter's `value`, with its derivative in closed form."""
        chain, constant = self._chain(y, mask, for_score=True)
        return constant + with_score(chain, self.initial is None, parallel, value)


def _states(mean: Series, root: Series) -> MomentGaussian:
    return MomentGaussian.unchecked(mean[..., 0], Cholesky.unchecked(root))
