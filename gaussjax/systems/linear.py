"""p(y | x) = N(A x + b, noise), and what it makes of a prior on x."""

from typing import ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.gaussians.bayes import observe
from gaussjax.gaussians.density import count, log_density
from gaussjax.gaussians.evidence import Evidence, nan_if_redundant
from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.gaussians.gaussian import Gaussian, Update, check_gaussian
from gaussjax.inputs import (
    Values,
    as_mask,
    as_vectors,
    broadcast_batches,
    check_array,
    check_matrix,
    compiled,
    floats,
    keeping_known,
)
from gaussjax.linalg.arrays import (
    Matrix,
    Scalar,
    Vector,
    beside,
    eye_like,
    joined,
    lower_blocks,
    matmul,
    matvec,
    squared_norm,
)
from gaussjax.linalg.least_squares import has_full_rank
from gaussjax.linalg.observation import observe_root
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, as_diagonal, as_structure, square_root
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.partition import Indices, Partition, partition_of
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import Validated


@final
class LinearGaussian(Validated):
    """p(y | x) = N(A x + b, noise), for x with d coordinates and y with k.

    Args:
        matrix: A, of shape (..., k, d). A scalar is that multiple of the identity.
        noise: a structure, an array (..., k, k), or a scalar variance. It may be singular or zero.
        offset: b, of shape (..., k), or a scalar for every coordinate.
        validate: whether to check known values: finite, symmetric and semidefinite.
    """

    matrix: Float[Array, "... k d"]
    noise: Structure
    offset: Float[Array, "... k"]
    event_ndims: ClassVar = {"matrix": 2, "offset": 1}

    def __init__(
        self,
        matrix: Values,
        noise: Structure | Values,
        offset: Values = 0.0,
        *,
        validate: bool = True,
    ):
        check_array("matrix", matrix)
        matrix, noise, offset = floats(matrix=matrix, noise=noise, offset=offset)
        with keeping_known(matrix, noise, offset):
            if matrix.ndim == 0:
                self.noise = as_structure("noise", noise, offset.shape[-1] if offset.ndim else None)
                self.matrix = matrix * jnp.eye(self.noise.dim, dtype=matrix.dtype)
            else:
                check_matrix("matrix", matrix)
                self.matrix, self.noise = matrix, as_structure("noise", noise, matrix.shape[-2])
            batch_shape = broadcast_batches(matrix=matrix.shape[:-2], noise=self.noise.batch_shape)
            self.offset = as_vectors("offset", offset, self.noise.dim, batch_shape)
        if validate:
            self.check_values()

    @classmethod
    def from_joint(cls, gaussian: Gaussian, indices: Indices) -> "LinearGaussian":
        """The map from the coordinates `indices` of a joint Gaussian to the others.

        A = S_rg S_gg^-1, b = m_r - A m_g, and the noise is the covariance that `condition` gives.
        """
        check_gaussian("gaussian", gaussian, getattr(gaussian, "dim", 0), ())
        return _from_joint(gaussian, partition_of(indices, gaussian.dim))

    @compiled()
    def __call__(self, x: Values) -> MomentGaussian:
        """p(y | x) for a known x."""
        x = as_vectors("x", x, self.matrix.shape[-1], self.batch_shape)
        return MomentGaussian.unchecked(matvec(self.matrix, x) + self.offset, self.noise)

    @compiled()
    def marginal(self, prior: Gaussian) -> MomentGaussian:
        """p(y) = N(A m + b, A S A^T + noise). It is `LowRank` for tall A and diagonal noise."""
        prior = self._moments(prior)
        k, d = self.matrix.shape[-2:]
        noise = as_diagonal(self.noise) or self.noise
        if k > d and isinstance(noise, Diagonal | LowRank):
            covariance = noise.plus_gram(matmul(self.matrix, square_root(prior.covariance)))
        else:
            loadings = prior.covariance.root_multiply(self.matrix.mT, transpose=True).mT
            covariance = Cholesky.from_root(beside(loadings, noise.root()))
        return MomentGaussian.unchecked(self(prior.mean).mean, covariance)

    @compiled()
    def joint(self, prior: Gaussian) -> MomentGaussian:
        """p(x, y), with x first. O((d + k)^3)."""
        prior = self._moments(prior)
        lower, noise = as_cholesky(prior.covariance).root(), as_cholesky(self.noise).root()
        root = lower_blocks([[lower], [matmul(self.matrix, lower), noise]])
        mean = joined(prior.mean, self(prior.mean).mean)
        return MomentGaussian.unchecked(mean, Cholesky.unchecked(root))

    @compiled()
    def update(self, prior: Gaussian | None, y: Values, mask: Values | None = None) -> Update:
        """Bayes' rule: p(x | y) in the prior's form, and log p(y).

        O(d^2 k) on a factored prior, and with no k x k array for tall A and diagonal noise.
        `prior=None` is the flat prior, which makes this least squares; the result is NaN if y
        does not identify x. With `mask`, only the entries of y where it is True are observed.
        Rows with no noise must be independent, and a `NaturalGaussian` prior allows none.
        """
        if prior is not None:
            check_gaussian("prior", prior, self.matrix.shape[-1], self.batch_shape)
        evidence, mask = self._evidence(y, mask, prior)
        if prior is None:
            mean, covariance, log_evidence = observe(None, evidence, mask)
            return Update(MomentGaussian.unchecked(mean, covariance), log_evidence)
        if isinstance(prior, NaturalGaussian):
            return _update_natural(prior, _Potential.of(evidence, mask))
        # A missing row of the matrix may be NaN, which would reach the mean's gradient.
        matrix = evidence.masked(mask).matrix
        evidence = evidence._replace(y=evidence.y - matvec(matrix, prior.mean))
        shift, covariance, log_evidence = observe(prior.covariance, evidence, mask)
        return Update(MomentGaussian.unchecked(prior.mean + shift, covariance), log_evidence)

    @compiled()
    def reverse(self, prior: Gaussian) -> "LinearGaussian":
        """p(x | y) as a map from y: the gain K = S A^T (A S A^T + noise)^-1 and the posterior."""
        prior = self._moments(prior)
        lower = as_cholesky(prior.covariance).root()
        parts = observe_root(lower, matmul(self.matrix, lower), self.noise.root())
        parts = nan_if_redundant(parts, self.noise)
        gain = solve_lower(parts.given, parts.cross.mT, transpose=True).mT
        offset = prior.mean - matvec(gain, self(prior.mean).mean)
        return self.unchecked(gain, Cholesky.unchecked(parts.rest), offset)

    @compiled()
    def likelihood(self, y: Values, mask: Values | None = None) -> NaturalGaussian:
        """p(y | x) as a function of x, with K = A^T noise^-1 A. The noise must be definite."""
        zeros = jnp.zeros(self.matrix.shape[-1], self.dtype)
        flat = NaturalGaussian.unchecked(
            zeros, Diagonal.unchecked(zeros), jnp.zeros((), self.dtype)
        )
        return _Potential.of(*self._evidence(y, mask, None)).times(flat)

    @compiled()
    def then(self, other: "LinearGaussian") -> "LinearGaussian":
        """p(z | x), where this is p(y | x) and `other` is p(z | y)."""
        if not isinstance(other, LinearGaussian) or other.matrix.shape[-1] != self.noise.dim:
            got = other.matrix.shape if isinstance(other, LinearGaussian) else type(other).__name__
            raise ValueError(
                f"`other` must be a `LinearGaussian` whose matrix has {self.noise.dim} columns, "
                f"got {got}. In `first.then(second)`, `second` takes the output of `first`."
            )
        at_zero = other.marginal(MomentGaussian.unchecked(self.offset, self.noise))
        return self.unchecked(matmul(other.matrix, self.matrix), at_zero.covariance, at_zero.mean)

    def _moments(self, prior: Gaussian) -> MomentGaussian:
        check_gaussian("prior", prior, self.matrix.shape[-1], self.batch_shape)
        return prior.to_moment()

    def _evidence(
        self, y: Array, mask: Array | None, prior: Gaussian | None
    ) -> tuple[Evidence, Array | None]:
        batch_shape = broadcast_batches(
            self=self.batch_shape, prior=prior.batch_shape if prior else ()
        )
        y = as_vectors("y", y, self.noise.dim, batch_shape)
        mask = None if mask is None else as_mask(mask, y, batch_shape)
        return Evidence(self.matrix, self.noise, y - self.offset), mask


@compiled()
def _from_joint(gaussian: Gaussian, partition: Partition) -> LinearGaussian:
    chosen, rest = partition.chosen, partition.rest
    covariance = gaussian.covariance
    # Column j of A is the shift that a unit change in coordinate j causes.
    units = jnp.eye(chosen.size, dtype=gaussian.dtype)
    units = units.reshape(chosen.size, *[1] * len(covariance.batch_shape), chosen.size)
    shifts, noise = covariance.eliminate(chosen, rest, units, semidefinite=True)
    matrix = jnp.moveaxis(shifts, 0, -1)
    if isinstance(gaussian, NaturalGaussian):
        # The conditional exists even if the joint has no mean.
        offset = noise.matvec(rest.take(gaussian.shift))
    else:
        offset = rest.take(gaussian.mean) - matvec(matrix, chosen.take(gaussian.mean))
    return partition.guard(LinearGaussian.unchecked(matrix, noise, offset))


class _Potential(NamedTuple):
    """A likelihood, as exp(`log_peak` - |`targets` - `design` x|^2 / 2)."""

    design: Matrix
    targets: Vector
    log_peak: Scalar

    @classmethod
    def of(cls, evidence: Evidence, mask: Array | None) -> "_Potential":
        evidence = evidence.masked(mask)
        noise = evidence.noise.factor_out()
        design, targets = evidence.whitened(noise)
        return cls(design, targets, log_density(0, noise.logdet(), count(targets, mask)))

    def log_value(self, x: Vector) -> Scalar:
        return self.log_peak - squared_norm(self.targets - matvec(self.design, x)) / 2

    def times(self, function: NaturalGaussian) -> NaturalGaussian:
        shift = function.shift + matvec(self.design.mT, self.targets)
        log_scale = function.log_scale + self.log_peak - squared_norm(self.targets) / 2
        return function.unchecked(shift, _plus_gram(function.precision, self.design.mT), log_scale)


def _plus_gram(precision: Structure, vectors: Matrix) -> Structure:
    """K + V V^T, at a rank that does not outgrow the dimension."""
    precision = as_diagonal(precision) or precision
    if isinstance(precision, Diagonal | LowRank) and vectors.shape[-1] >= precision.dim:
        return Cholesky.from_root(beside(precision.root(), vectors))
    return precision.plus_gram(vectors)


def _update_natural(prior: NaturalGaussian, likelihood: _Potential) -> Update:
    """Functions that have an integral are normalised. Others keep their scale for later rows."""
    product = likelihood.times(prior)
    (before, was_proper), (after, is_proper) = _proper_part(prior), _proper_part(product)
    # p(y) = p(x) p(y | x) / p(x | y) at any x. At the mode, large means do not cancel.
    mode = after.mean
    log_prior = jnp.where(was_proper, before.log_prob(mode), prior.log_potential(mode))
    log_evidence = log_prior + likelihood.log_value(mode) - after.log_prob(mode)
    log_scale = jnp.where(is_proper, after.normalize().log_scale, product.log_scale)
    posterior = product.unchecked(product.shift, product.precision, log_scale)
    return Update(posterior, jnp.where(is_proper, log_evidence, jnp.nan))


def _proper_part(function: NaturalGaussian) -> tuple[NaturalGaussian, Array]:
    """The function, and whether it has an integral. If not, K = I keeps NaN from the gradient."""
    is_proper = _is_definite(jax.lax.stop_gradient(function.precision))
    everywhere = jnp.broadcast_to(is_proper[..., None], (*is_proper.shape, function.dim))
    precision = function.precision.restrict(everywhere)
    return function.unchecked(function.shift, precision, function.log_scale), is_proper


def _is_definite(precision: Structure) -> Array:
    """Whether K is positive definite beyond its rounding."""
    if isinstance(precision, Dense):
        return has_full_rank(cholesky(precision.matrix), precision.dim, squared=True)
    if isinstance(precision, Cholesky):
        return has_full_rank(precision.lower, precision.dim)
    if not isinstance(precision, LowRank):
        return jnp.isfinite(precision.logdet())
    is_finite = jnp.isfinite(precision.diagonal()).all(-1)

    def with_zeros() -> Array:
        # Rows with nothing on the diagonal must be independent in the factor.
        is_bare = (precision.diag == 0).astype(precision.dtype)
        rows = Rows(is_bare, min(precision.factor.shape[-2:]))
        flags = rows.take(is_bare[..., None])
        root = beside(flags * rows.take(precision.factor), (1 - flags) * eye_like(flags))
        are_few = (precision.diag <= 0).sum(-1) == flags.sum((-2, -1))
        return are_few & is_finite & has_full_rank(lower_root(root), root.shape[-1])

    return shortcut(precision.diag > 0, lambda: is_finite, with_zeros)
