"""The two forms of a Gaussian. A marginal in one is a conditional in the other."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.core.calls import compiled, method
from gaussjax.core.inputs import Values, floats
from gaussjax.core.known import keeping_known
from gaussjax.core.shapes import as_size, as_vectors, broadcast_batches, check_array, check_matrix
from gaussjax.gaussians import products
from gaussjax.gaussians.density import centred_log_prob, log_density, log_sum
from gaussjax.gaussians.gaussian import Gaussian, Update
from gaussjax.gaussians.moments import sample_moments
from gaussjax.linalg.arrays import Scalar, Vector, matvec, nan_unless, total
from gaussjax.structures.conversion import congruence, factorized
from gaussjax.structures.dense import Dense
from gaussjax.structures.partition import Indices, Partition, partition_of
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import as_structure


def _read_parameters(names: tuple[str, str], vector: Array, matrix: Structure | Array) -> tuple:
    check_array(names[0], vector)
    matrix = as_structure(names[1], matrix, vector.shape[-1] if vector.ndim else None)
    if vector.ndim == 0:
        with keeping_known(vector):
            vector = jnp.broadcast_to(vector, (matrix.dim,))
    broadcast_batches(**{names[0]: vector.shape[:-1], names[1]: matrix.batch_shape})
    return vector, matrix


@final
class MomentGaussian(Gaussian):
    """N(mean, covariance).

    Args:
        mean: shape (..., d), or a scalar for every coordinate.
        covariance: a structure, an array (..., d, d), or a scalar multiple of the identity. It
            may be singular. For a precision K, pass `Dense(K).inverse()`.
        validate: whether to check known values: finite, symmetric and semidefinite.
    """

    mean: Float[Array, "... d"]
    covariance: Structure
    event_ndims: ClassVar = {"mean": 1}

    def __init__(self, mean: Values, covariance: Structure | Values, *, validate: bool = True):
        parameters = floats(mean=mean, covariance=covariance)
        self.mean, self.covariance = _read_parameters(("mean", "covariance"), *parameters)
        if validate:
            self.check_values()

    @classmethod
    def from_samples(
        cls, x: Values, weights: Values | None = None, *, ddof: float = 0
    ) -> "MomentGaussian":
        """The mean and covariance of data `x` of shape (..., n, d). O(n d^2).

        Non-negative `weights`, (..., n), count each row that many times, and their batch axes
        broadcast with those of `x`. The sum of squares is divided by their total minus `ddof`.
        """
        mean, covariance = sample_moments(x, weights, ddof)
        return cls.unchecked(mean, Dense.unchecked(covariance))

    @property
    def precision(self) -> Structure:
        return self.covariance.inverse()

    def to_moment(self) -> "MomentGaussian":
        return self

    @compiled()
    def to_natural(self) -> "NaturalGaussian":
        factor = self.covariance.factorization()
        shift = factor.inverse_matmat(self.mean[..., None])[..., 0]
        log_scale = centred_log_prob(self.mean, factor, self.dim)
        return NaturalGaussian.unchecked(shift, self.precision, log_scale)

    @compiled()
    def factorize(self) -> Self:
        return self.unchecked(self.mean, factorized(self.covariance))

    def _select(self, partition: Partition) -> Self:
        chosen, rest = partition.chosen, partition.rest
        return self.unchecked(chosen.take(self.mean), self.covariance.submatrix(chosen, rest))

    def _substitute(self, partition: Partition, values: Vector) -> Self:
        chosen, rest = partition.chosen, partition.rest
        offset = values - chosen.take(self.mean)
        shift, covariance = self.covariance.schur_complement(
            chosen, rest, offset, semidefinite=True
        )
        return self.unchecked(rest.take(self.mean) + shift, covariance)

    def _affine(self, matrix: Array, offset: Array | float) -> Self:
        check_array("matrix", matrix)
        if matrix.ndim == 0:
            mean, covariance = matrix * self.mean, self.covariance.scaled(matrix**2, matrix)
        else:
            check_matrix("matrix", matrix, columns=self.dim)
            broadcast_batches(self=self.batch_shape, matrix=matrix.shape[:-2])
            mean, covariance = matvec(matrix, self.mean), congruence(self.covariance, matrix)
        batch_shape = broadcast_batches(self=self.batch_shape, matrix=matrix.shape[:-2])
        offset = as_vectors("offset", offset, mean.shape[-1], batch_shape)
        return self.unchecked(mean + offset, covariance)

    def _add(self, other: "MomentGaussian") -> Self:
        covariance = self.covariance.checked().plus(other.covariance.checked())
        return self.unchecked(self.mean + other.mean, covariance)

    def _product(self, other: Gaussian) -> Update:
        if isinstance(other, NaturalGaussian):
            # Working about this mean keeps large means from cancelling.
            slope = other.shift - other.precision.matvec(self.mean)
            shift, covariance, evidence = products.tilt(self.covariance, slope, other.precision)
            mean, evidence = (
                self.mean + shift,
                log_sum(evidence, *other._potential_terms(self.mean)),
            )
        else:
            mean, covariance, evidence = products.fuse(
                self.mean, self.covariance, other.mean, other.covariance
            )
        return Update(self.unchecked(mean, covariance), evidence)


@final
class NaturalGaussian(Gaussian):
    """The function exp(g + h.x - x^T K x / 2), which need not have a finite integral.

    Moments, draws and densities are those of the normalised function, and NaN if there is none.
    `condition` substitutes into the function and `marginal` integrates it, so both carry g.

    Args:
        shift: h, of shape (..., d), or a scalar for every coordinate.
        precision: K, as a structure, an array (..., d, d) or a scalar multiple of the identity.
            It may be singular or indefinite.
        log_scale: g, of shape (...).
        validate: whether to check known values: finite and symmetric.
    """

    shift: Float[Array, "... d"]
    precision: Structure
    log_scale: Float[Array, "..."]
    event_ndims: ClassVar = {"shift": 1, "log_scale": 0}
    semidefinite: ClassVar = False

    def __init__(
        self,
        shift: Values,
        precision: Structure | Values,
        log_scale: Values = 0.0,
        *,
        validate: bool = True,
    ):
        check_array("log_scale", log_scale)
        *parameters, self.log_scale = floats(shift=shift, precision=precision, log_scale=log_scale)
        self.shift, self.precision = _read_parameters(("shift", "precision"), *parameters)
        broadcast_batches(
            shift=self.shift.shape[:-1],
            precision=self.precision.batch_shape,
            log_scale=self.log_scale.shape,
        )
        if validate:
            self.check_values()

    @classmethod
    def flat(cls, dim: int) -> "NaturalGaussian":
        """The constant function 1 in `dim` dimensions."""
        # The narrowest width, so that it takes on that of whatever it multiplies.
        zeros = jnp.zeros((as_size("dim", dim),) * 2, jnp.float32)
        return cls(0.0, zeros, validate=False)

    @property
    @compiled()
    def mean(self) -> Float[Array, "... d"]:
        mean = self.precision.solve(self.shift)
        if self.precision.rounds_entries:
            # A sum of likelihoods rounds K, and that can leave no digit in the mean.
            mean = nan_unless(self.precision.is_definite()[..., None], mean)
        return self._batched(mean, 1)

    @property
    def covariance(self) -> Structure:
        return self.precision.inverse()

    @compiled()
    def to_moment(self) -> MomentGaussian:
        return MomentGaussian.unchecked(self.mean, self.covariance)

    def to_natural(self) -> "NaturalGaussian":
        return self

    @compiled()
    def factorize(self) -> Self:
        return self.unchecked(self.shift, factorized(self.precision), self.log_scale)

    @compiled()
    def log_potential(self, x: Values) -> Float[Array, "..."]:
        """g + h.x - x^T K x / 2."""
        return log_sum(*self._potential_terms(self._vectors("x", x)))

    @compiled()
    def log_integral(self) -> Float[Array, "..."]:
        """g + (h^T K^-1 h - log det K + d log 2 pi) / 2, or NaN unless K is definite."""
        return log_sum(self.log_scale, _log_volume(self.shift, self.precision))

    @compiled()
    def normalize(self) -> Self:
        """The same function, scaled to integrate to 1."""
        return self.unchecked(self.shift, self.precision, -_log_volume(self.shift, self.precision))

    @method
    def embed(self, indices: Indices, dim: int) -> Self:
        """This function of x[`indices`], as a function of an x with `dim` coordinates."""
        partition = partition_of(indices, as_size("dim", dim))
        if partition.chosen.size != self.dim:
            raise ValueError(
                f"`indices` must name {self.dim} coordinates, got {partition.chosen.size}. Give "
                "the new position of each coordinate."
            )
        return self._embed(partition)

    @compiled()
    def __mul__(self, other: "NaturalGaussian") -> Self:
        """The product of the functions: g, h and K add."""
        if not isinstance(other, NaturalGaussian):
            raise TypeError(
                f"Only two `NaturalGaussian`s multiply or divide, got {type(other).__name__}. "
                "Call `to_natural()` on a `MomentGaussian`, and `affine` to scale a variable."
            )
        self._check_partner(other)
        precision = products.add_precisions(self.precision, other.precision)
        log_scale = log_sum(self.log_scale, other.log_scale)
        return self.unchecked(self.shift + other.shift, precision, log_scale)

    @compiled()
    def __truediv__(self, other: "NaturalGaussian") -> Self:
        """The quotient of the functions: g, h and K subtract."""
        if not isinstance(other, NaturalGaussian):
            return self * other
        # A low rank could not hold a diagonal that goes negative.
        return self**1 * other**-1

    @compiled()
    def __pow__(self, power: Values) -> Self:
        """The function to any real power: g, h and K are multiplied by it."""
        check_array("power", power)
        broadcast_batches(self=self.batch_shape, power=power.shape)
        precision = products.entrywise(self.precision).map_leaves(
            lambda leaf, ndim: leaf * power.reshape(power.shape + (1,) * ndim)
        )
        return self.unchecked(power[..., None] * self.shift, precision, power * self.log_scale)

    @compiled()
    def _embed(self, partition: Partition) -> Self:
        dim = partition.chosen.size + partition.rest.size

        def spread(leaf: Array, ndim: int) -> Array:
            for _ in range(ndim):
                leaf = jnp.moveaxis(partition.chosen.embed(leaf, dim), -1, -ndim)
            return leaf

        explicit = self.unchecked(self.shift, products.entrywise(self.precision), self.log_scale)
        return partition.guard(explicit.map_leaves(spread))

    def _select(self, partition: Partition) -> Self:
        chosen, rest = partition.chosen, partition.rest
        dropped = rest.take(self.shift)
        moved, precision = self.precision.schur_complement(
            rest, chosen, dropped, semidefinite=False
        )
        volume = _log_volume(dropped, self.precision.submatrix(rest, chosen))
        log_scale = log_sum(self.log_scale, volume)
        return self.unchecked(chosen.take(self.shift) - moved, precision, log_scale)

    def _substitute(self, partition: Partition, values: Vector) -> Self:
        chosen, rest = partition.chosen, partition.rest
        x = chosen.embed(values, self.dim)
        shift = rest.take(self.shift - self.precision.matvec(x))
        return self.unchecked(shift, self.precision.submatrix(rest, chosen), self.log_potential(x))

    def _potential_terms(self, x: Vector) -> tuple[Scalar, Scalar, Scalar]:
        return self.log_scale, total(x * self.shift), -self.precision.quadratic_form(x) / 2

    def _product(self, other: Gaussian) -> Update:
        if isinstance(other, NaturalGaussian):
            product = self * other
            return Update(product.normalize(), product.log_integral())
        posterior, log_evidence = other._product(self)
        return Update(posterior.to_natural(), log_evidence)


def _log_volume(shift: Vector, precision: Structure) -> Scalar:
    """The log of the integral of exp(h.x - x^T K x / 2)."""
    factor = precision.factorization()
    return -log_density(factor.inverse_quadratic(shift), -factor.logdet(), precision.dim)
