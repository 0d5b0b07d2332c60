"""A state-space model and its data as plain arrays, masked and cut down to few rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.core.module import Batched
from gaussjax.gaussians.bayes.evidence import Evidence, is_tall
from gaussjax.gaussians.density import count, log_density
from gaussjax.gaussians.forms import MomentGaussian
from gaussjax.linalg.arrays import Mask, Scalar, Square, Vector, diagonal_matrix, gram, matvec
from gaussjax.linalg.tangents import variation
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.structure import Structure
from gaussjax.systems.kalman.compression import Spill, compress
from gaussjax.systems.kalman.recursions import TIME, Series
from gaussjax.systems.linear import LinearGaussian


class Noise(NamedTuple):
    """A covariance twice over: the filter runs on the root, and the score is in the matrix.

    `excess` is zero. It has the derivatives that the root lacks, as of a variance at zero.
    """

    root: Series
    matrix: Series
    excess: Series

    @classmethod
    def of(cls, structure: Structure) -> "Noise":
        """The arrays of a structure."""
        matrix = structure.to_dense()
        if diagonal := structure.as_diagonal():
            excess = jnp.where(diagonal.diag == 0, diagonal.diag, 0)
            return cls(diagonal.root(), matrix, diagonal_matrix(excess))
        root = structure.to_cholesky().root()
        if structure.remainder().matrix is None:
            return cls(root, matrix, jnp.zeros_like(matrix))
        is_singular = structure.exact_rows().any(-1)[..., None, None]
        return cls(root, matrix, jnp.where(is_singular, variation(matrix - gram(root)), 0))


class Chain(NamedTuple):
    """x[0] ~ N(mean, initial), x[t + 1] = F x[t] + drift + process, y[t] = H x[t] + sensor.

    Vectors are columns. Time axes have length T or 1, and the last transition is never used.
    """

    mean: Series
    initial: Noise
    transition: Series
    drift: Series
    process: Noise
    observation: Series
    sensor: Noise
    y: Series
    spill: Spill | None = None

    @property
    def length(self) -> int:
        """T."""
        return self.y.shape[TIME]


def with_time_axis[Module: Batched](module: Module) -> Module:
    """The module with a last batch axis of length 1."""
    return module.map_leaves(lambda leaf, ndim: jnp.expand_dims(leaf, -1 - ndim))


def build_chain(
    initial: MomentGaussian | None,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Vector,
    mask: Mask | None,
    for_score: bool = False,
) -> tuple[Chain, Scalar]:
    """The chain, and the part of the log-likelihood that does not involve the states.

    The last batch axis of each argument is time. Say `for_score` if only the log-likelihood is
    wanted of it, which changes no value but lets it be differentiated better.
    """
    evidence = Evidence(observation.matrix, observation.noise, y - observation.offset).masked(mask)
    observed, logdet = count(y, mask), jnp.zeros((), y.dtype)
    spill = None
    if is_tall(evidence):
        evidence, logdet, spill = compress(evidence, for_score)
    y = evidence.y
    constant = jnp.broadcast_to(log_density(0, logdet, observed), y.shape[:-1]).sum(-1)

    transition = transition.map_leaves(_with_last_step)
    process = Noise.of(transition.noise)
    if initial is None:
        initial = _stand_in_for_flat(transition.matrix, process.matrix)
    chain = Chain(
        initial.mean[..., None],
        Noise.of(initial.covariance),
        transition.matrix,
        transition.offset[..., None],
        process,
        evidence.matrix,
        Noise.of(evidence.noise),
        y[..., None],
        spill,
    )
    return chain, constant


def _with_last_step(leaf: Array, ndim: int) -> Array:
    axis = leaf.ndim - 1 - ndim
    if leaf.shape[axis] == 1:
        return leaf
    padding = [(0, int(each == axis)) for each in range(leaf.ndim)]
    return jnp.pad(leaf, padding, mode="edge" if leaf.size else "constant")


def _stand_in_for_flat(transition: Series, process: Series) -> MomentGaussian:
    """Any Gaussian with an unknown mean is flat. This one has variance wherever noise can reach.

    That keeps the first innovation regular when the sensors have no noise.
    """
    first: list[Square] = [jax.lax.stop_gradient(x[..., :1, :, :]) for x in (transition, process)]
    variances = jnp.diagonal(first[1], axis1=-2, axis2=-1) + jnp.zeros_like(first[0][..., 0])

    def spread(_: Array, variances: Vector) -> Vector:
        return jnp.where(variances > 0, variances, matvec(first[0] ** 2, variances))

    variances = jax.lax.fori_loop(1, variances.shape[-1], spread, variances)
    mean = jnp.zeros((1, variances.shape[-1]), variances.dtype)
    return MomentGaussian.unchecked(mean, Diagonal.unchecked(variances))
