"""Both forms of a Gaussian, and Bayes' rule for a linear observation."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from sweep import jet
from sweep.jet import Jet, concatenate, matvec, total, where
from sweep.oracle.matrices import Matrix, dot, gram, outer

LOG_TWO_PI = np.log(2 * np.pi)
# Beyond this many rows, Bayes' rule goes through the precision and makes no k x k matrix.
_MANY_ROWS = 150
# A standard deviation that has shrunk to this share is zero, but for the rounding of float64.
_PINNED = 1e-9


class Update(NamedTuple):
    posterior: "Gaussian"
    log_evidence: Jet


def log_density(quadratic, logdet, count):
    minus_twice = total(quadratic, logdet, count * LOG_TWO_PI)
    return (minus_twice * -0.5).against(minus_twice.scale / 2)


def others(indices, dim):
    return [i for i in range(dim) if i not in indices]


class Gaussian:
    """The calls of both forms, in terms of the mean m and the covariance."""

    @property
    def dim(self):
        return self.covariance.dim

    @property
    def mean(self):
        return self.m.against(abs(self.m.value) + self.covariance.spread)

    @property
    def variance(self):
        return self.covariance.diagonal()

    @property
    def stddev(self):
        return self.variance.sqrt()

    @property
    def covariance_matrix(self):
        return self.covariance.to_dense()

    @property
    def precision_matrix(self):
        return self.precision.to_dense()

    def to_moment(self):
        return MomentGaussian(self.m, self.covariance)

    def log_prob(self, x, mask=None):
        offset, covariance, count = x - self.m, self.covariance, self.dim
        if mask is not None:
            offset, covariance = where(mask, offset, 0), covariance.restrict(mask)
            count = mask.sum(-1)
        return log_density(covariance.distance_squared(offset), covariance.logdet(), count)

    def mahalanobis(self, x):
        return self.covariance.distance_squared(x - self.m).sqrt()

    def whiten(self, x):
        return self.covariance.whiten((x - self.m)[..., None])[..., 0]

    def unwhiten(self, z):
        length = np.linalg.norm(z.value, axis=-1, keepdims=True)
        x = self.m + matvec(self.covariance.lower, z)
        return x.against(self.mean.scale + self.covariance.spread * length)

    def entropy(self):
        value = log_density(self.dim, self.covariance.logdet(), self.dim)
        return (-value).against(value.scale)

    def log_mgf(self, t):
        return total(dot(t, self.m), dot(t, self.covariance.matvec(t)) / 2)

    def impute(self, x, mask):
        exact = LinearGaussian(Jet(np.eye(self.dim)), Matrix(Jet(np.zeros((self.dim,) * 2))))
        exact, seen, _ = exact.masked(x, mask)
        posterior = exact.invert(self)(seen)
        covariance = where(outer(~mask, ~mask), posterior.covariance.dense, 0)
        return MomentGaussian(where(mask, x, posterior.m), Matrix(covariance))

    def affine(self, matrix, offset=0.0):
        if isinstance(matrix, float):
            matrix = Jet(matrix * np.eye(self.dim))
        covariance = Matrix(matrix @ self.covariance.dense @ matrix.mT)
        return MomentGaussian(matvec(matrix, self.m) + offset, covariance)

    def add_independent(self, other):
        covariance = Matrix(self.covariance.dense + other.covariance.dense)
        return MomentGaussian(self.m + other.m, covariance)

    def product(self, other):
        if isinstance(self, MomentGaussian) and isinstance(other, MomentGaussian):
            return LinearGaussian(Jet(np.eye(self.dim)), other.covariance).update(self, other.m)
        function = self.to_natural() * other.to_natural()
        posterior = function.normalize() if self.is_natural else function.to_moment()
        return Update(posterior, function.log_integral())

    def kl_divergence(self, other):
        value = self.cross_entropy(other) - self.entropy()
        # It is half a squared distance, and a distance is rounded to the size of its d terms.
        size = abs(value.value) + self.dim * np.finfo(np.float32).eps ** 2
        return value.against(size + np.sqrt(self.dim * size))

    def cross_entropy(self, other):
        ratio = other.covariance.whiten(self.covariance.lower)
        spread = dot(ratio, ratio).sum(-1) + other.covariance.distance_squared(self.m - other.m)
        value = log_density(spread, other.covariance.logdet(), self.dim)
        return (-value).against(value.scale)

    def wasserstein2_squared(self, other):
        lower, offset = self.covariance.lower, self.m - other.m
        overlap = jet.trace_of_root(lower.mT @ other.covariance.dense @ lower)
        return total(dot(offset, offset), (self.variance + other.variance).sum(-1), -2 * overlap)

    def principal_axes(self, k=None):
        variances, axes = jet.eigh(self.covariance.dense)
        return variances[..., :k], axes[..., :k]

    def mass_within(self, radius):
        return radius.through(stats.chi.cdf(radius.value, self.dim), *self._chi(radius.value))

    def radius_of(self, mass):
        radius = stats.chi.ppf(mass.value, self.dim)
        slope, curvature = self._chi(radius)
        return mass.through(radius, 1 / slope, -curvature / slope**3)

    def factorize(self):
        return self

    def _chi(self, radius):
        density = stats.chi.pdf(radius, self.dim)
        return density, density * ((self.dim - 1) / radius - radius)


class MomentGaussian(Gaussian):
    is_natural = False

    def __init__(self, mean, covariance, validate=False):
        self.m, self.covariance, self.precision = mean, covariance, covariance.inverse()

    @classmethod
    def from_samples(cls, x, weights=None, ddof=0):
        weights = Jet(np.ones(x.shape[-2])) if weights is None else weights
        count = weights.sum(-1)[..., None]
        mean = matvec(x.mT, weights) / count
        centred = x - mean[..., None, :]
        return cls(mean, Matrix(centred.mT @ (centred * (weights / (count - ddof))[..., None])))

    def to_natural(self):
        return NaturalGaussian(self.precision.matvec(self.m), self.precision).normalize()

    def marginal(self, indices):
        return MomentGaussian(self.m[..., indices], Matrix(self.covariance.block(indices, indices)))

    def condition(self, indices, values):
        return LinearGaussian.from_joint(self, indices)(values)


class NaturalGaussian(Gaussian):
    is_natural, is_flat = True, False

    def __init__(self, shift, precision, log_scale=0.0, validate=False):
        self.h, self.precision, self.log_scale = shift, precision, jet.lift(log_scale)
        self.covariance = precision.inverse()

    @classmethod
    def flat(cls, dim):
        function = cls(Jet(np.zeros(dim)), Matrix(Jet(np.zeros((dim, dim)))))
        function.is_flat = True
        return function

    @property
    def m(self):
        return self.precision.divide(self.h[..., None])[..., 0]

    @property
    def shift(self):
        return self.h.against(abs(self.h.value) + self.precision.spread)

    def to_natural(self):
        return self

    def log_potential(self, x):
        return total(self.log_scale, dot(self.h, x), -dot(x, self.precision.matvec(x)) / 2)

    def log_integral(self):
        peak = self.normalize().log_scale
        return total(self.log_scale, (-peak).against(peak.scale))

    def normalize(self):
        quadratic = self.precision.distance_squared(self.h)
        log_scale = log_density(quadratic, self.covariance.logdet(), self.dim)
        return NaturalGaussian(self.h, self.precision, log_scale)

    def marginal(self, indices):
        rest = others(indices, self.dim)
        if not rest:
            return self._transformed(np.eye(self.dim)[indices])
        dropped = NaturalGaussian(self.h[..., rest], Matrix(self.precision.block(rest, rest)))
        link = self.precision.block(indices, rest)
        lost = gram(dropped.precision.whiten(link.mT).mT)
        precision = Matrix(self.precision.block(indices, indices) - lost)
        shift = self.h[..., indices] - matvec(link, dropped.m)
        return NaturalGaussian(shift, precision, total(self.log_scale, dropped.log_integral()))

    def condition(self, indices, values):
        rest, point = others(indices, self.dim), matvec(np.eye(self.dim)[:, indices], values)
        shift = (self.h - self.precision.matvec(point))[..., rest]
        precision = Matrix(self.precision.block(rest, rest))
        return NaturalGaussian(shift, precision, self.log_potential(point))

    def embed(self, indices, dim):
        return self._transformed(np.eye(dim)[:, indices])

    def __mul__(self, other):
        precision = Matrix(self.precision.dense + other.precision.dense)
        return NaturalGaussian(self.h + other.h, precision, total(self.log_scale, other.log_scale))

    def __truediv__(self, other):
        return self * other ** Jet(-1)

    def __pow__(self, power):
        precision = Matrix(power[..., None, None] * self.precision.dense)
        return NaturalGaussian(power[..., None] * self.h, precision, power * self.log_scale)

    def _transformed(self, units):
        precision = Matrix(units @ self.precision.dense @ units.T)
        return NaturalGaussian(matvec(units, self.h), precision, self.log_scale)


class LinearGaussian:
    def __init__(self, matrix, noise, offset=0.0, validate=False):
        self.matrix, self.noise, self.b = matrix, noise, offset + Jet(np.zeros(noise.dim))

    @classmethod
    def from_joint(cls, gaussian, indices):
        rest, joint = others(indices, gaussian.dim), gaussian.to_moment()
        given, wanted = joint.marginal(indices), joint.marginal(rest)
        link = given.covariance.whiten(joint.covariance.block(indices, rest))
        gain = given.covariance.divide(joint.covariance.block(indices, rest)).mT
        return cls._between(given, wanted, gain, Matrix(wanted.covariance.dense - gram(link.mT)))

    @classmethod
    def _between(cls, given, wanted, gain, noise):
        scale = abs(gain.value) + outer(wanted.covariance.spread, 1 / given.covariance.spread)
        return cls(gain.against(scale), noise, wanted.m - matvec(gain, given.m))

    @property
    def offset(self):
        return self.b.against(abs(self.b.value) + self.noise.spread)

    def __call__(self, x):
        return MomentGaussian(matvec(self.matrix, x) + self.b, self.noise)

    def marginal(self, prior):
        signal = prior.affine(self.matrix, self.b)
        return MomentGaussian(signal.m, Matrix(signal.covariance.dense + self.noise.dense))

    def joint(self, prior):
        seen, cross = self.marginal(prior), self.matrix @ prior.covariance.dense
        rows = [prior.covariance.dense, cross.mT], [cross, seen.covariance.dense]
        covariance = concatenate([concatenate(row, -1) for row in rows], -2)
        return MomentGaussian(concatenate([prior.m, seen.m], -1, 1), Matrix(covariance))

    def reverse(self, prior):
        """NaN if exact rows pin a coordinate, which leaves it no scale to be measured against."""
        back = self.invert(prior)
        is_pinned = back.noise.spread < _PINNED * prior.covariance.spread
        factor = np.where(is_pinned.any(-1), np.nan, 1)[..., None, None]
        return LinearGaussian(back.matrix, Matrix(back.noise.dense * factor), back.b)

    def invert(self, prior):
        """`reverse`, however singular its noise is."""
        seen = self.marginal(prior)
        gain = seen.covariance.divide(self.matrix @ prior.covariance.dense).mT
        # Joseph's form adds two semidefinite terms, where the textbook's subtracts.
        kept = prior.affine(np.eye(prior.dim) - gain @ self.matrix).covariance.dense
        return self._between(seen, prior, gain, Matrix(kept + gain @ self.noise.dense @ gain.mT))

    def then(self, other):
        at_zero = other.marginal(MomentGaussian(self.b, self.noise))
        return LinearGaussian(other.matrix @ self.matrix, at_zero.covariance, at_zero.m)

    def masked(self, y, mask):
        """The model and the data with 0 = 0 + unit noise for each missing row, and their number."""
        if mask is None:
            return self, y, 0
        matrix, offset = where(mask[..., None], self.matrix, 0), where(mask, self.b, 0)
        model = LinearGaussian(matrix, self.noise.restrict(mask), offset)
        return model, where(mask, y, 0), (~mask).sum(-1)

    def likelihood(self, y, mask=None):
        model, y, missing = self.masked(y, mask)
        design = model.noise.whiten(model.matrix)
        shift = (design.mT @ model.noise.whiten((y - model.b)[..., None]))[..., 0]
        at_zero = MomentGaussian(model.b, model.noise).log_prob(y)
        log_scale = total(at_zero, missing * LOG_TWO_PI / 2)
        return NaturalGaussian(shift, Matrix(gram(design.mT)), log_scale)

    def update(self, prior, y, mask=None):
        model, y, missing = self.masked(y, mask)
        if prior is None or prior.is_natural or self.noise.dim > _MANY_ROWS:
            posterior, evidence = model._update_precision(prior, y)
        else:
            posterior, evidence = model.reverse(prior)(y), model.marginal(prior).log_prob(y)
        return Update(posterior, total(evidence, missing * LOG_TWO_PI / 2))

    def _update_precision(self, prior, y):
        function = self.likelihood(y)
        is_flat = prior is None or (prior.is_natural and prior.is_flat)
        function = function if is_flat else function * prior.to_natural()
        posterior = function.to_moment()
        # p(y) = p(x) p(y | x) / p(x | y) at any x. At the mode, large means do not cancel.
        mode, peak = posterior.m, log_density(0, posterior.covariance.logdet(), posterior.dim)
        before = 0 if is_flat else prior.log_prob(mode)
        evidence = total(before, self(mode).log_prob(y), (-peak).against(peak.scale))
        if prior is not None and prior.is_natural:
            posterior = function.normalize()
        return posterior, evidence
