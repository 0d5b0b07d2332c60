"""Gaussians and linear maps by the covariance formulas, with the names that gaussjax gives them.

A result stays in whatever form is cheapest, which is often a covariance that is not factorised.
"""

from functools import cached_property

import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaln, ndtri

from benchmarks.textbook import matvec, regress
from benchmarks.textbook.matrices import (
    Cholesky,
    Dense,
    Diagonal,
    Inverse,
    LowRank,
    Matrix,
    on_vector,
    pytree,
)

LOG_TWO_PI = 1.8378770664093453


def _others(half, dim):
    return slice(half.stop, dim) if half.start == 0 else slice(0, half.start)


class Gaussian:
    dim = property(lambda self: jax.tree.leaves(self)[0].shape[-1])
    variance = property(lambda self: self.covariance.diagonal())
    stddev = property(lambda self: jnp.sqrt(self.variance))
    covariance_matrix = property(lambda self: self.covariance.to_dense())
    precision_matrix = property(lambda self: self.precision.to_dense())

    def expand(self, shape):
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape[:1] + leaf.shape), self)

    def is_valid(self):
        vector, *arrays = jax.tree.leaves(self)
        axes = [tuple(range(vector.ndim - 1, x.ndim)) for x in (vector, *arrays)]
        flags = [jnp.isfinite(x).all(at) for x, at in zip((vector, *arrays), axes, strict=True)]
        if isinstance(stored := getattr(self.covariance, "inner", self.covariance), Dense):
            flags.append(jnp.isclose(stored.matrix, stored.matrix.mT, atol=1e-4).all((-2, -1)))
            flags.append(jnp.isfinite(stored.logdet()) if isinstance(self, Moments) else flags[0])
        return jnp.stack(flags).all(0)

    def log_prob(self, x, mask=None):
        covariance, offset, count = self.covariance, x - self.mean, self.dim
        if mask is not None:
            covariance, offset, count = covariance.restrict(mask), mask * offset, mask.sum(-1)
        return -(covariance.quadratic(offset) + covariance.logdet() + count * LOG_TWO_PI) / 2

    def sample(self, key):
        return self.covariance.sample(key, self.mean)

    def whiten(self, x):
        return on_vector(self.covariance.unroot, x - self.mean)

    def unwhiten(self, z):
        return self.mean + on_vector(self.covariance.root, z)

    def entropy(self):
        return (self.covariance.logdet() + self.dim * (1 + LOG_TWO_PI)) / 2

    def mahalanobis(self, x):
        return jnp.sqrt(self.covariance.quadratic(x - self.mean))

    def log_mgf(self, t):
        return (t * (self.mean + self.covariance.matvec(t) / 2)).sum(-1)

    def impute(self, x, mask):
        shift, covariance = self.covariance.impute(mask, mask * (x - self.mean))
        return Moments(jnp.where(mask, x, self.mean + shift), covariance)

    def affine(self, a):
        if jnp.ndim(a) == 0:
            return Moments(a * self.mean, self.covariance.scaled(a))
        return Moments(matvec(a, self.mean), Dense(self.covariance.sandwich(a)))

    def add_independent(self, other):
        return Moments(self.mean + other.mean, self.covariance.plus(other.covariance))

    def cross_entropy(self, other):
        if isinstance(self.covariance, Diagonal):
            spread = (other.covariance.inverse_diagonal() * self.covariance.diag).sum(-1)
        else:
            spread = other.covariance.trace_of_solve(self.covariance)
        return spread / 2 - other.log_prob(self.mean)

    def kl_divergence(self, other):
        return self.cross_entropy(other) - self.entropy()

    def wasserstein2_squared(self, other):
        distance = ((self.mean - other.mean) ** 2).sum(-1)
        if isinstance(self.covariance, Diagonal):
            return distance + ((self.stddev - other.stddev) ** 2).sum(-1)
        product = other.covariance.sandwich(self.covariance.factorize().lower.mT)
        shared = jnp.sqrt(jnp.linalg.eigvalsh(product)).sum(-1)
        return distance + (self.variance + other.variance).sum(-1) - 2 * shared

    def principal_axes(self):
        if isinstance(self.covariance, Diagonal):
            values, order = jax.lax.top_k(self.variance, self.dim)
            return values, jax.nn.one_hot(order, self.dim, dtype=values.dtype).mT
        return tuple(part[..., ::-1] for part in jnp.linalg.eigh(self.covariance_matrix))

    def mass_within(self, radius):
        return gammainc(self.dim / 2, radius**2 / 2)

    def radius_of(self, mass):
        """Newton's method, from the approximation of Wilson and Hilferty."""
        shape = self.dim / 2
        x = shape * (1 - 1 / (9 * shape) + ndtri(mass) / (3 * shape**0.5)) ** 3
        for _ in range(3):
            density = jnp.exp((shape - 1) * jnp.log(x) - x - gammaln(shape))
            x -= (gammainc(shape, x) - mass) / density
        return jnp.sqrt(2 * x)

    def to_moment(self):
        return Moments(self.mean, self.covariance)


@pytree
class Moments(Gaussian):
    mean: jax.Array
    covariance: Matrix

    precision = property(lambda self: self.covariance.inverse())

    def to_natural(self):
        shift = self.covariance.solve(self.mean)
        log_scale = (shift * self.mean).sum(-1) + self.covariance.logdet() + self.dim * LOG_TWO_PI
        return Natural(shift, self.precision, -log_scale / 2)

    def factorize(self):
        return Moments(self.mean, self.covariance.factorize())

    def marginal(self, kept):
        return Moments(self.mean[..., kept], self.covariance.block(kept, _others(kept, self.dim)))

    def condition(self, given, values):
        rest = _others(given, self.dim)
        shift, covariance = self.covariance.schur(given, rest, values - self.mean[..., given])
        return Moments(self.mean[..., rest] + shift, covariance)

    def product(self, other):
        if isinstance(self.covariance, Diagonal):
            both = Moments(self.mean, self.covariance.plus(other.covariance))
            gain = self.variance / both.variance
            mean = self.mean + gain * (other.mean - self.mean)
            return Moments(mean, Diagonal(gain * other.variance)), both.log_prob(other.mean)
        p, offset = self.covariance_matrix, other.mean - self.mean
        shift, covariance, log_evidence = regress(p + other.covariance_matrix, p, p, offset)
        return Moments(self.mean + shift, Dense(covariance)), log_evidence


@pytree
class Natural(Gaussian):
    shift: jax.Array
    precision: Matrix
    log_scale: jax.Array

    covariance = property(lambda self: self.precision.inverse())

    @cached_property
    def mean(self):
        return self.precision.solve(self.shift)

    def to_natural(self):
        return self

    def factorize(self):
        return Natural(self.shift, self.precision.factorize(), self.log_scale)

    def log_potential(self, x):
        return self.log_scale + (x * (self.shift - self.precision.matvec(x) / 2)).sum(-1)

    def _log_volume(self):
        volume = self.precision.quadratic(self.shift) - self.precision.logdet()
        return (volume + self.dim * LOG_TWO_PI) / 2

    def log_integral(self):
        return self.log_scale + self._log_volume()

    def normalize(self):
        return Natural(self.shift, self.precision, -self._log_volume())

    def marginal(self, kept):
        gone = _others(kept, self.dim)
        moved, precision = self.precision.schur(gone, kept, self.shift[..., gone])
        part = Natural(self.shift[..., gone], self.precision.block(gone, kept), self.log_scale)
        return Natural(self.shift[..., kept] - moved, precision, part.log_integral())

    def condition(self, given, values):
        rest = _others(given, self.dim)
        part = Natural(self.shift[..., given], self.precision.block(given, rest), self.log_scale)
        shift = self.shift[..., rest] - self.precision.pull(rest, given, values)
        return Natural(shift, self.precision.block(rest, given), part.log_potential(values))

    def product(self, other):
        product = self * other
        return product.normalize(), product.log_integral()

    def _entrywise(self):
        is_diagonal = isinstance(self.precision, Diagonal)
        precision = self.precision if is_diagonal else Dense(self.precision.to_dense())
        return Natural(self.shift, precision, self.log_scale)

    def __mul__(self, other):
        return jax.tree.map(jnp.add, self._entrywise(), other._entrywise())

    def __truediv__(self, other):
        return jax.tree.map(jnp.subtract, self._entrywise(), other._entrywise())

    def __pow__(self, power):
        return jax.tree.map(lambda leaf: power * leaf, self._entrywise())

    def embed(self, leading, dim):
        def pad(leaf):
            batch = [(0, 0)] * self.log_scale.ndim
            return jnp.pad(leaf, batch + [(0, dim - leading.stop)] * (leaf.ndim - len(batch)))

        return Natural(
            *jax.tree.map(pad, (self.shift, self._entrywise().precision)), self.log_scale
        )


@pytree
class Linear:
    """With diagonal noise, except where it is a result."""

    matrix: jax.Array
    noise: Matrix
    offset: jax.Array

    @staticmethod
    def from_joint(gaussian, given):
        rest, covariance = _others(given, gaussian.dim), gaussian.covariance
        if isinstance(covariance, Diagonal):
            noise = covariance.block(rest, given)
            matrix = jnp.zeros((*noise.diag.shape, given.stop), noise.diag.dtype)
        elif isinstance(covariance, Inverse):
            noise = covariance.inner.block(rest, given).inverse()
            matrix = -noise.times(covariance.inner.to_dense()[..., rest, given])
        elif isinstance(covariance, Cholesky):
            noise, cross = (
                Cholesky(covariance.lower[..., rest, rest]),
                covariance.lower[..., rest, given],
            )
            matrix = covariance.block(given, rest).unroot(cross.mT, True).mT
        else:
            noise = covariance.schur(given, rest, gaussian.mean[..., given])[1]
            if isinstance(covariance, LowRank):
                cross = covariance.factor[..., given, :] @ covariance.factor[..., rest, :].mT
            else:
                cross = covariance.matrix[..., given, rest]
            matrix = covariance.block(given, rest).divide(cross).mT
        offset = gaussian.mean[..., rest] - matvec(matrix, gaussian.mean[..., given])
        return Linear(matrix, noise, offset)

    def __call__(self, x):
        return Moments(matvec(self.matrix, x) + self.offset, self.noise)

    def marginal(self, prior):
        spread = Dense(prior.covariance.sandwich(self.matrix))
        return Moments(self(prior.mean).mean, spread.plus(self.noise))

    def joint(self, prior):
        cross, y = prior.covariance.times(self.matrix.mT), self.marginal(prior)
        blocks = [[prior.covariance_matrix, cross], [cross.mT, y.covariance_matrix]]
        return Moments(jnp.concatenate([prior.mean, y.mean], -1), Dense(jnp.block(blocks)))

    def _innovation(self, prior):
        cross = prior.covariance.times(self.matrix.mT).mT
        return cross, Dense(cross @ self.matrix.mT).plus(self.noise)

    def update(self, prior, y):
        if isinstance(prior, Natural):
            new = self.likelihood(y)
            precision = prior.precision.rank_update(new.precision.factor)
            product = Natural(prior.shift + new.shift, precision, new.log_scale)
            return product.normalize(), product.log_integral() - prior._log_volume()
        cross, innovation = self._innovation(prior)
        residual = y - self(prior.mean).mean
        shift, covariance, log_evidence = regress(
            innovation.matrix, cross, prior.covariance_matrix, residual
        )
        if isinstance(prior.covariance, Diagonal) or isinstance(prior.precision, LowRank):
            covariance = prior.precision.rank_update(self.noise.unroot(self.matrix).mT).inverse()
            return Moments(prior.mean + shift, covariance), log_evidence
        return Moments(prior.mean + shift, Dense(covariance)), log_evidence

    def reverse(self, prior):
        cross, innovation = self._innovation(prior)
        gain = innovation.divide(cross).mT
        offset = prior.mean - matvec(gain, self(prior.mean).mean)
        return Linear(gain, Dense(prior.covariance_matrix - gain @ cross), offset)

    def likelihood(self, y):
        root = self.noise.unroot(self.matrix).mT
        shift = matvec(self.matrix.mT, self.noise.solve(y - self.offset))
        log_scale = Moments(self.offset, self.noise).log_prob(y)
        return Natural(shift, LowRank(jnp.zeros_like(shift), root), log_scale)

    def then(self, other):
        at_zero = other.marginal(Moments(self.offset, self.noise))
        return Linear(other.matrix @ self.matrix, at_zero.covariance, at_zero.mean)


def natural_gradient_step(loss, gaussian, rate):
    """Differentiates in the covariance, which the loss has to factorise."""
    is_diagonal = isinstance(gaussian.covariance, Diagonal)
    kind, entries = (Diagonal, "diagonal") if is_diagonal else (Dense, "to_dense")
    value, (slope, curvature) = jax.value_and_grad(lambda m, s: loss(Moments(m, kind(s))), (0, 1))(
        gaussian.mean, getattr(gaussian.covariance, entries)()
    )
    curvature = 2 * curvature if is_diagonal else curvature + curvature.mT
    precision = kind(getattr(gaussian.precision, entries)() + rate * curvature)
    result = Moments(gaussian.mean - rate * precision.solve(slope), precision.inverse())
    return (result.to_natural() if isinstance(gaussian, Natural) else result), value
