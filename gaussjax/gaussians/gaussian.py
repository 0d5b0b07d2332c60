"""The calls that both forms of a Gaussian share, written once in terms of mean and covariance."""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.core.calls import compiled, method
from gaussjax.core.inputs import Values
from gaussjax.core.layout import Shape
from gaussjax.core.shapes import as_mask, as_size, as_vectors, broadcast_batches, check_array
from gaussjax.gaussians import chi
from gaussjax.gaussians.density import LOG_TWO_PI, centred_log_prob, count, deviation, log_density
from gaussjax.linalg.arrays import Vector, nan_unless, squared_norm, total
from gaussjax.linalg.kinks import length
from gaussjax.linalg.sampling import standard_normal
from gaussjax.structures.divergence import trace_of_solve, twice_kl
from gaussjax.structures.partition import Indices, Partition, partition_of
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import Validated
from gaussjax.structures.wasserstein import bures_squared

if TYPE_CHECKING:
    from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian


class Update(NamedTuple):
    """The result of Bayes' rule: a normalised Gaussian, and the log of what normalised it."""

    posterior: "Gaussian"
    log_evidence: Float[Array, "..."]


class Gaussian(Validated):
    """A batch of Gaussians in d dimensions, as `MomentGaussian` or `NaturalGaussian`.

    Attributes:
        mean: an array of shape (..., d).
        covariance: a structure.
        precision: a structure, the inverse of `covariance`.
    """

    mean: eqx.AbstractVar[Float[Array, "... d"]]
    covariance: eqx.AbstractVar[Structure]
    precision: eqx.AbstractVar[Structure]

    @property
    def dim(self) -> int:
        """The number of coordinates, d."""
        return self.covariance.dim

    @property
    def event_shape(self) -> Shape:
        """(d,)."""
        return (self.dim,)

    @property
    @compiled()
    def variance(self) -> Float[Array, "... d"]:
        """The variance of each coordinate."""
        return self._batched(self.covariance.diagonal(), 1)

    @property
    @compiled()
    def stddev(self) -> Float[Array, "... d"]:
        """The standard deviation of each coordinate."""
        return self._batched(self.covariance.diagonal_root(), 1)

    @property
    @compiled()
    def covariance_matrix(self) -> Float[Array, "... d d"]:
        """The covariance as an array."""
        return self._batched(self.covariance.to_dense(), 2)

    @property
    @compiled()
    def precision_matrix(self) -> Float[Array, "... d d"]:
        """The inverse covariance as an array."""
        return self._batched(self.precision.to_dense(), 2)

    @compiled()
    def log_prob(self, x: Values, mask: Values | None = None) -> Float[Array, "..."]:
        """log N(x; m, S) = -((x - m)^T S^-1 (x - m) + log det S + d log 2 pi) / 2.

        With `mask`, it is the density of the observed entries under their marginal.
        """
        x, covariance = self._vectors("x", x), self.covariance
        if mask is not None:
            mask = as_mask(mask, x, self.batch_shape)
            covariance = covariance.masked_submatrix(mask)
        offset = deviation(x, self.mean, mask)
        return centred_log_prob(offset, covariance.factorization(), count(x, mask))

    @compiled("sample_shape")
    def sample(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Float[Array, "... d"]:
        """Reparameterised draws m + R z, of shape `sample_shape + batch_shape + (d,)`."""
        shape = (*sample_shape, *self.batch_shape, self.covariance.root_width)  # pyright: ignore
        noise = standard_normal(key, shape, self.dtype)
        return self._centre + self.covariance.root_matmat(noise[..., None])[..., 0]

    @compiled()
    def whiten(self, x: Values) -> Float[Array, "... d"]:
        """R^-1 (x - m) for a root R R^T = S, which maps draws to standard normal ones."""
        offset = self._vectors("x", x) - self.mean
        return self.covariance.factorization().solve(offset[..., None])[..., 0]

    @compiled()
    def unwhiten(self, z: Values) -> Float[Array, "... d"]:
        """m + R z, the inverse of `whiten`."""
        z, covariance = self._vectors("z", z)[..., None], self.covariance
        if covariance.root_width == self.dim:
            return self._centre + covariance.root_matmat(z)[..., 0]
        return self.mean + covariance.factorization().dot(z)[..., 0]

    @compiled()
    def entropy(self) -> Float[Array, "..."]:
        """(log det S + d (1 + log 2 pi)) / 2."""
        return self._batched((self.covariance.logdet() + self.dim * (1 + LOG_TWO_PI)) / 2, 0)

    @compiled()
    def mahalanobis(self, x: Values) -> Float[Array, "..."]:
        """The distance sqrt((x - m)^T S^-1 (x - m)). At m its gradient is 0, its Hessian NaN."""
        offset = self._vectors("x", x) - self.mean
        return length(self.covariance.factorization().inverse_quadratic(offset), offset)

    @compiled()
    def log_mgf(self, t: Values) -> Float[Array, "..."]:
        """log E exp(t.x) = t.m + t^T S t / 2."""
        t = self._vectors("t", t)
        return total(t * self.mean) + self.covariance.quadratic_form(t) / 2

    @method
    def marginal(self, indices: Indices) -> Self:
        """The Gaussian of the coordinates `indices`, in that order, in the same form."""
        return self._marginal(partition_of(indices, self.dim))

    @method
    def condition(self, indices: Indices, values: Values) -> Self:
        """The Gaussian of the other coordinates, ascending, given x[`indices`] = `values`.

        Its mean is m_r + S_rg S_gg^-1 (values - m_g), and its covariance S_rr - S_rg S_gg^-1 S_gr.
        """
        return self._condition(partition_of(indices, self.dim), values)

    @compiled()
    def impute(self, x: Values, mask: Values) -> "MomentGaussian":
        """The Gaussian of all coordinates given the entries of `x` where `mask` is True.

        Observed coordinates get mean x and variance zero. The mask may differ by row.
        """
        x = self._vectors("x", x)
        mask, moments = as_mask(mask, x, self.batch_shape), self.to_moment()
        shift, covariance = moments.covariance.masked_schur_complement(
            mask, deviation(x, moments.mean, mask)
        )
        return moments.unchecked(jnp.where(mask, x, moments.mean + shift), covariance)

    @compiled()
    def affine(self, matrix: Values, offset: Values = 0.0) -> "MomentGaussian":
        """The law of A x + b, which is N(A m + b, A S A^T). A scalar A keeps the structure."""
        return self.to_moment()._affine(matrix, offset)

    @compiled()
    def add_independent(self, other: "Gaussian") -> "MomentGaussian":
        """The law of x + y for independent x and y: means add, and covariances add."""
        self._check_partner(other)
        return self.to_moment()._add(other.to_moment())

    @compiled()
    def product(self, other: "Gaussian") -> Update:
        """The normalised product of two densities, in this form, and the log of its integral.

        A `NaturalGaussian` counts as its function, log scale included, so that
        `prior.product(likelihood)` is Bayes' rule.
        """
        self._check_partner(other)
        return self._product(other)

    @compiled()
    def kl_divergence(self, other: "Gaussian") -> Float[Array, "..."]:
        """KL(self, other) = E log(self / other) under self. It is never negative."""
        self._check_partner(other)
        return twice_kl(self.mean - other.mean, self.covariance, other.covariance) / 2

    @compiled()
    def cross_entropy(self, other: "Gaussian") -> Float[Array, "..."]:
        """-E log other, under self."""
        self._check_partner(other)
        factor = other.covariance.factorization()
        spread = trace_of_solve(self.covariance, other.covariance)
        quadratic = spread + factor.inverse_quadratic(self.mean - other.mean)
        return -log_density(quadratic, factor.logdet(), self.dim)

    @compiled()
    def wasserstein2_squared(self, other: "Gaussian") -> Float[Array, "..."]:
        """|a - b|^2 + tr(P + Q - 2 (P^1/2 Q P^1/2)^1/2), for singular P and Q too. It is FID."""
        self._check_partner(other)
        return squared_norm(self.mean - other.mean) + bures_squared(
            self.covariance, other.covariance
        )

    @compiled("k")
    def principal_axes(
        self, k: int | None = None
    ) -> tuple[Float[Array, "... k"], Float[Array, "... d k"]]:
        """The k largest variances, descending, and their unit directions as columns.

        Equal variances have no axes of their own, and derivatives of those are NaN. Choose a `k`
        that leaves them out.
        """
        if (k := self.dim if k is None else as_size("k", k)) > self.dim:
            raise ValueError(f"`k` must lie in [0, {self.dim}], got {k}. Omit it for all axes.")
        if k == 0:
            nothing = jnp.zeros((*self.batch_shape, self.dim, 0), self.dtype)
            return nothing.sum(-2), nothing
        variances, directions = self.covariance.spectrum(k)
        # An eigensolver succeeds on any matrix, and would make a bad one look plausible.
        is_valid = jax.lax.stop_gradient(self.to_moment()).is_valid()[..., None]
        return nan_unless(is_valid, variances), nan_unless(is_valid[..., None], directions)

    @compiled()
    def mass_within(self, radius: Values) -> Float[Array, "..."]:
        """The probability that a draw's Mahalanobis distance is at most `radius`."""
        return self._for_each("radius", radius, chi.mass_within)

    @compiled()
    def radius_of(self, mass: Values) -> Float[Array, "..."]:
        """The Mahalanobis radius that holds probability `mass`."""
        return self._for_each("mass", mass, chi.radius_of)

    @abc.abstractmethod
    def to_moment(self) -> "MomentGaussian":
        """The same Gaussian as a mean and a covariance."""

    @abc.abstractmethod
    def to_natural(self) -> "NaturalGaussian":
        """The same Gaussian as a shift and a precision. From moments, it integrates to 1."""

    @abc.abstractmethod
    def factorize(self) -> Self:
        """The same Gaussian holding `Cholesky`, as the carry of a `scan` of updates must."""

    @abc.abstractmethod
    def _select(self, partition: Partition) -> Self: ...

    @abc.abstractmethod
    def _substitute(self, partition: Partition, values: Vector) -> Self: ...

    @abc.abstractmethod
    def _product(self, other: "Gaussian") -> Update: ...

    @compiled()
    def _marginal(self, partition: Partition) -> Self:
        return partition.guard(self._select(partition))

    @compiled()
    def _condition(self, partition: Partition, values: Values) -> Self:
        values = as_vectors("values", values, partition.chosen.size, self.batch_shape)
        return partition.guard(self._substitute(partition, values))

    @property
    def _centre(self) -> Vector:
        """The mean, for a draw, whose slope in a variance of zero is infinite."""
        return self.mean + self.covariance.root_kinks()

    def _vectors(self, name: str, x: Array) -> Vector:
        return as_vectors(name, x, self.dim, self.batch_shape)

    def _for_each(self, name: str, x: Array, function: Callable[[Array, int], Array]) -> Array:
        check_array(name, x)
        shape = broadcast_batches(**{"self": self.batch_shape, name: x.shape})
        return jnp.broadcast_to(function(x, self.dim), shape)

    def _batched(self, x: Array, event_ndim: int) -> Array:
        return jnp.broadcast_to(x, self.batch_shape + x.shape[x.ndim - event_ndim :])

    def _check_partner(self, other: "Gaussian") -> None:
        check_gaussian("other", other, self.dim, self.batch_shape)


def check_gaussian(name: str, value: object, dim: int, batch_shape: Shape) -> None:
    """Raises unless `value` is a Gaussian of dimension `dim` whose batch fits `batch_shape`."""
    if not isinstance(value, Gaussian):
        raise ValueError(
            f"`{name}` must be a Gaussian, got {type(value).__name__}. Build one with "
            "`MomentGaussian(mean, covariance)`."
        )
    if value.dim != dim:
        raise ValueError(
            f"`{name}` must have dimension {dim}, got {value.dim}. Use `marginal` or `embed` to "
            "bring both to the same coordinates."
        )
    broadcast_batches(**{"self": batch_shape, name: value.batch_shape})
