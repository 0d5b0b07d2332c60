"""p(y | x) = N(A x + b, noise), and what it makes of a prior on x."""

import functools
from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, floats
from gaussjax.core.known import keeping_known
from gaussjax.core.shapes import as_mask, as_vectors, broadcast_batches, check_array, check_matrix
from gaussjax.gaussians.bayes.evidence import Evidence
from gaussjax.gaussians.bayes.joint_root import condition_on, from_conditional
from gaussjax.gaussians.bayes.rule import observe
from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.gaussians.gaussian import Gaussian, Update, check_gaussian
from gaussjax.gaussians.potential import Potential, update_natural
from gaussjax.linalg.arrays import joined, lower_blocks, matvec
from gaussjax.linalg.orthogonal import root_of_gram
from gaussjax.linalg.product import matmul
from gaussjax.linalg.triangular import solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import congruence, factorized
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.partition import Indices, Partition, columnwise, partition_of
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import Validated, as_structure

# A likelihood keeps up to this many rows for each unknown as they are.
_MOST_ROWS_KEPT = 4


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
        covariance = congruence(prior.covariance, self.matrix, self.noise)
        return MomentGaussian.unchecked(self(prior.mean).mean, covariance)

    @compiled()
    def joint(self, prior: Gaussian) -> MomentGaussian:
        """p(x, y), with x first. O((d + k)^3)."""
        prior = self._moments(prior)
        lower, noise = factorized(prior.covariance).root(), factorized(self.noise).root()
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
        if isinstance(prior, NaturalGaussian):
            return update_natural(prior, evidence, mask)
        flat = jnp.zeros(self.matrix.shape[-1], self.dtype), None
        moments = flat if prior is None else (prior.mean, prior.covariance)
        mean, covariance, log_evidence = observe(*moments, evidence, mask)
        return Update(MomentGaussian.unchecked(mean, covariance), log_evidence)

    @compiled()
    def reverse(self, prior: Gaussian) -> "LinearGaussian":
        """p(x | y) as a map from y: the gain K = S A^T (A S A^T + noise)^-1 and the posterior."""
        prior = self._moments(prior)
        parts = condition_on(prior.covariance, self.matrix, self.noise)
        gain = solve_lower(parts.given, parts.cross.mT, transpose=True).mT
        at_zero = from_conditional(
            parts, prior.mean, Evidence(self.matrix, self.noise, -self.offset)
        )
        return self.unchecked(gain, at_zero.covariance, at_zero.mean)

    @compiled()
    def likelihood(self, y: Values, mask: Values | None = None) -> NaturalGaussian:
        """p(y | x) as a function of x, with K = A^T noise^-1 A. The noise must be definite."""
        potential = Potential.of(*self._evidence(y, mask, None))
        (k, d), rows = self.matrix.shape[-2:], potential.design.mT
        zeros = jnp.zeros(d, self.dtype)
        # The rows are smooth in A at any rank, as a root of them is not. Many are worth reducing.
        is_short = k <= _MOST_ROWS_KEPT * d
        precision = (
            LowRank.unchecked(zeros, rows) if is_short else Cholesky.unchecked(root_of_gram(rows))
        )
        log_scale, shift = potential.about()
        return NaturalGaussian.unchecked(shift, precision, log_scale)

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
    regress = functools.partial(covariance.schur_complement, chosen, rest, semidefinite=True)
    units = jnp.eye(chosen.size, dtype=gaussian.dtype)
    matrix, noise = columnwise(regress, units, covariance.batch_shape)
    if isinstance(gaussian, NaturalGaussian):
        # The conditional exists even if the joint has no mean.
        offset = noise.matvec(rest.take(gaussian.shift))
    else:
        offset = rest.take(gaussian.mean) - matvec(matrix, chosen.take(gaussian.mean))
    return partition.guard(LinearGaussian.unchecked(matrix, noise, offset))
