"""Gaussians and state-space models as NumPyro distributions, and back. Needs `numpyro`."""

import math
from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro.distributions import constraints
from numpyro.distributions.kl import kl_divergence

from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.layout import Shape
from gaussjax.core.missing import check_observed
from gaussjax.core.shapes import as_size, broadcast_batches
from gaussjax.gaussians.forms import MomentGaussian
from gaussjax.gaussians.gaussian import Gaussian
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.low_rank import LowRank
from gaussjax.systems.state_space import StateSpaceModel


@final
class GaussianDistribution(dist.Distribution):
    """A NumPyro distribution over vectors that leaves every computation to `gaussian`."""

    support = constraints.real_vector  # pyright: ignore
    pytree_data_fields = ("gaussian",)

    def __init__(self, gaussian: Gaussian):
        self.gaussian = gaussian
        super().__init__(gaussian.batch_shape, gaussian.event_shape)

    @property
    def batch_shape(self) -> Shape:
        # Read afresh, since `vmap` and `scan` add and remove axes.
        return self.gaussian.batch_shape

    def expand(self, batch_shape: Sequence[int]) -> "GaussianDistribution":
        # NumPyro's own expansion counts on a batch shape that `scan` leaves as it was.
        return GaussianDistribution(_over_batch(self.gaussian, _expanded(self, batch_shape)))

    def sample(self, key: Any, sample_shape: Shape = ()) -> Float[Array, "... d"]:
        return self.gaussian.sample(key, sample_shape)

    def log_prob(self, value: Values, intermediates: Any = None) -> Float[Array, "..."]:
        return self.gaussian.log_prob(_complete(value, "gaussian.log_prob"))

    def entropy(self) -> Float[Array, "..."]:
        return self.gaussian.entropy()

    @property
    def mean(self) -> Float[Array, "... d"]:
        return jnp.broadcast_to(self.gaussian.aligned().mean, self.shape())

    @property
    def mode(self) -> Float[Array, "... d"]:
        return self.mean

    @property
    def variance(self) -> Float[Array, "... d"]:
        return self.gaussian.variance

    @property
    def covariance_matrix(self) -> Float[Array, "... d d"]:
        return self.gaussian.covariance_matrix


@final
class SequenceDistribution(dist.Distribution):
    """A NumPyro distribution over the (T, k) observations of `model`, its states integrated out."""

    support = constraints.real_matrix  # pyright: ignore
    pytree_data_fields = ("model",)

    def __init__(self, model: StateSpaceModel, steps: int):
        self.model = model
        super().__init__(model.batch_shape, (steps, model.observation_dim))

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    def expand(self, batch_shape: Sequence[int]) -> "SequenceDistribution":
        # Only the offset takes the batch, so that the covariances stay shared.
        model = self.model.aligned()
        offset = model.observation.offset
        shape = _expanded(self, batch_shape) + offset.shape[-1 - model.time_varying :]
        model = eqx.tree_at(lambda x: x.observation.offset, model, jnp.broadcast_to(offset, shape))
        return SequenceDistribution(model, self.event_shape[0])

    def sample(self, key: Any, sample_shape: Shape = ()) -> Float[Array, "... T k"]:
        keys = jax.random.split(key, math.prod(sample_shape))
        draws = jax.vmap(lambda key: self.model.sample(key, self.event_shape[0])[1])(keys)
        return draws.reshape(self.shape(tuple(sample_shape)))

    def log_prob(self, value: Values, intermediates: Any = None) -> Float[Array, "..."]:
        value = _complete(value, "model.log_likelihood")
        if np.shape(value)[-2:] != self.event_shape:
            raise ValueError(
                f"`value` must end in the shape (steps, k) = {self.event_shape}, got "
                f"{np.shape(value)}. Pass its length as `steps`, and one series as `y[:, None]`."
            )
        return self.model.log_likelihood(value)


def _complete(value: Values, call: str) -> Values:
    remedy = (
        "A site needs every entry. Integrate the missing ones out with "
        f"`numpyro.factor(name, {call}(value, mask=~np.isnan(value)))`."
    )
    check_observed("value", float_arrays(value=value)[0], None, remedy)
    return value


def _expanded(distribution: dist.Distribution, batch_shape: Sequence[int]) -> Shape:
    return broadcast_batches(self=distribution.batch_shape, batch_shape=tuple(batch_shape))


def to_numpyro(
    gaussian: Gaussian | StateSpaceModel, *, steps: int | None = None
) -> GaussianDistribution | SequenceDistribution:
    """A distribution for `numpyro.sample`, latent or observed, at the cost of its structure.

    A `StateSpaceModel` needs `steps`, and gives the distribution of its (steps, k) observations.
    """
    if isinstance(gaussian, StateSpaceModel):
        if steps is None:
            raise ValueError("A `StateSpaceModel` needs `steps`, the length of each sequence.")
        return SequenceDistribution(gaussian, as_size("steps", steps))
    if not isinstance(gaussian, Gaussian):
        raise ValueError(
            f"`gaussian` must be a Gaussian or a `StateSpaceModel`, got {type(gaussian).__name__}. "
            "For a `LinearGaussian`, pass `model(x)` or `model.marginal(prior)`."
        )
    if steps is not None:
        raise ValueError("`steps` is for a `StateSpaceModel`. Repeat a Gaussian with a plate.")
    return GaussianDistribution(gaussian)


def from_numpyro(distribution: dist.Distribution) -> Gaussian:
    """The same Gaussian, with its structure.

    It reads `MultivariateNormal`, `LowRankMultivariateNormal`, `Normal(...).to_event(1)`, and
    their expansions. A bare `Normal` is a batch of one-dimensional Gaussians.
    """
    if (gaussian := _read(distribution)) is None:
        raise ValueError(
            "`distribution` must be a `MultivariateNormal`, a `LowRankMultivariateNormal`, or a "
            f"`Normal` with at most one event axis; got {type(distribution).__name__}. To match "
            "the moments of another, use `MomentGaussian.from_samples`."
        )
    return gaussian


def _read(source: Any) -> Gaussian | None:
    if isinstance(source, GaussianDistribution):
        return source.gaussian
    if isinstance(source, dist.ExpandedDistribution):
        base = _read(source.base_dist)
        return None if base is None else _over_batch(base, source.batch_shape)
    if isinstance(source, dist.MultivariateNormal):
        return MomentGaussian(source.mean, Cholesky(source.scale_tril))
    if isinstance(source, dist.LowRankMultivariateNormal):
        return MomentGaussian(source.mean, LowRank(source.cov_diag, source.cov_factor))
    if isinstance(source, dist.Normal):
        return MomentGaussian(source.mean[..., None], Diagonal(source.variance[..., None]))
    if isinstance(source, dist.Independent) and len(source.event_shape) == 1:
        base = source.base_dist
        base = base.base_dist if isinstance(base, dist.ExpandedDistribution) else base
        if isinstance(base, dist.Normal):
            return MomentGaussian(source.mean, Diagonal(source.variance))
    return None


def _over_batch(gaussian: Gaussian, batch_shape: Shape) -> Gaussian:
    """Broadcasts the vector alone, so that the matrix stays shared."""
    (vector, *rest), outline = jax.tree.flatten(gaussian.aligned())
    vector = jnp.broadcast_to(vector, batch_shape + gaussian.event_shape)
    return outline.unflatten([vector, *rest])


def _kl_divergence(p: dist.Distribution, q: dist.Distribution) -> Float[Array, "..."]:
    first, second = _read(p), _read(q)
    if first is None or second is None:
        # NumPyro's signal to estimate the divergence from draws.
        raise NotImplementedError
    return first.kl_divergence(second)


_THEIRS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.Independent)
_dispatcher: Any = kl_divergence
_dispatcher.add((GaussianDistribution, (GaussianDistribution, *_THEIRS)), _kl_divergence)
_dispatcher.add((_THEIRS, GaussianDistribution), _kl_divergence)
