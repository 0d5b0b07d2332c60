"""Calls on Gaussians of either form."""

import numpy as np

from sweep import invariants
from sweep.calls.compositions import gaussian, pair
from sweep.calls.registry import covers, of
from sweep.operands import MANY_ROWS
from sweep.terms import attribute, function, method

# One Gaussian


@covers(
    *of("Gaussian", "mean variance stddev covariance precision covariance_matrix precision_matrix")
)
def moments(o, name):
    return attribute(name, gaussian(o))


@covers(*of("Gaussian", "entropy to_moment to_natural factorize"))
def whole_gaussian(o, name):
    return method(name, gaussian(o))


@covers("Gaussian.log_prob", weight=8)
def log_prob(o, name):
    p = gaussian(o)
    return method(name, p, o.point(p), **o.maybe_mask(p.exact.dim))


@covers(*of("Gaussian", "mahalanobis whiten unwhiten"))
def distances(o, name):
    p = gaussian(o)
    if name == "mahalanobis":
        return method(name, p, o.point(p))
    # Any root will do, so only the length of a whitened point and the way back are known.
    whitened = method("whiten", p, o.point(p))
    return invariants.squared_norm(whitened) if name == "whiten" else method(name, p, whitened)


@covers("Gaussian.log_mgf", weight=3)
def log_mgf(o, name):
    p = gaussian(o)
    return method(name, p, o.covector(p.exact.covariance))


@covers("Gaussian.sample", unbatched=True)
def sample(o, name):
    return invariants.draws(gaussian(o, o.size(most=33)))


@covers(*of("Gaussian", "marginal condition"), "LinearGaussian.from_joint", weight=2)
def partitions(o, name):
    p = gaussian(o, dim := o.size(least=2))
    indices = o.indices(dim, dim if name == "marginal" else dim - 1)
    if name == "from_joint":
        return function("LinearGaussian.from_joint", p, indices)
    values = [o.point(p, "values", indices)] if name == "condition" else []
    return method(name, p, indices, *values)


@covers("Gaussian.impute")
def impute(o, name):
    p = gaussian(o)
    return method(name, p, o.point(p), o.mask(p.exact.dim))


@covers("Gaussian.affine", weight=3)
def affine(o, name):
    p = gaussian(o, dim := o.size())
    if o.maybe(0.15):
        return method(name, p, o.choose(-3.0, 0.1))
    rows = dim + o.size(most=6) if o.maybe(0.2) else o.size(most=dim)
    return method(name, p, o.matrix(rows, dim), o.vector("offset", o.numbers.units(rows)))


@covers("Gaussian.principal_axes")
def principal_axes(o, name):
    p = gaussian(o, dim := o.size())
    return invariants.principal_axes(p, o.choose(None, o.size(most=dim)))


@covers(*of("Gaussian", "mass_within radius_of"))
def radii(o, name):
    dim = o.choose(*MANY_ROWS) if o.is_large(0.3) else o.size()
    p, numbers = invariants.standard(dim), o.numbers
    if name == "mass_within":
        return method(name, p, o.scalar("radius", abs(np.sqrt(dim) + 1.5 * numbers.normal())))
    tail = numbers.uniform(0.01, 1) * numbers.decades("far", -4, -1, 0)
    return method(
        name, p, o.input("mass", np.where(numbers.chance(0.5), tail, 1 - tail), tail * (1 - tail))
    )


@covers("MomentGaussian.from_samples")
def from_samples(o, name):
    numbers, dim = o.numbers, o.size(most=33)
    count = o.choose(*MANY_ROWS) if o.is_large(0.3) else dim + 2 + o.size()
    units = numbers.units(dim)[..., None, :]
    x = o.input(
        "x", units * (numbers.location(dim)[..., None, :] + numbers.matrix(count, dim)), units
    )
    weights = numbers.variances(count) * (numbers.entries(count) != 0) + 2 * (np.arange(count) < 2)
    weights = [o.input("weights", weights, weights)] if o.maybe() else []
    return function("MomentGaussian.from_samples", x, *weights, ddof=o.choose(0, 1))


# Two Gaussians


@covers("Gaussian.kl_divergence", weight=6)
@covers(*of("Gaussian", "product cross_entropy"), weight=2)
@covers(*of("Gaussian", "add_independent wasserstein2_squared"))
def two_gaussians(o, name):
    return method(name, *pair(o))


# Functions in natural form


@covers(*of("NaturalGaussian", "log_integral normalize"))
def integrals(o, name):
    return method(name, gaussian(o, form="natural"))


@covers("NaturalGaussian.log_potential")
def log_potential(o, name):
    f = gaussian(o, form="natural")
    return method(name, f, o.point(f))


@covers("NaturalGaussian.embed")
def embed(o, name):
    f = gaussian(o, dim := o.size(), "natural")
    return method(name, f, o.choices.permutation(dim + 2)[:dim].tolist(), dim + 2)


@covers(*of("NaturalGaussian", "__mul__ __truediv__"))
def two_functions(o, name):
    return method(name, *pair(o, "natural"))


@covers("NaturalGaussian.__pow__")
def power(o, name):
    return method(name, gaussian(o, form="natural"), o.input("power", o.numbers.entries(), 1))


# Training


@covers("unconstrain", unbatched=True)
def unconstrain(o, name):
    # A zero on the diagonal of a `LowRank` has no free coordinates.
    o.numbers.without("zeros")
    return invariants.rebuilt(o.gaussian(o.size(most=33)))


@covers("natural_gradient_step", unbatched=True)
def natural_gradient_step(o, name):
    dim, kind = o.size(most=33), o.choose("Dense", "Cholesky", "Diagonal")
    p, target = o.twice(lambda: o.gaussian(dim, kinds=[kind]))
    return invariants.step_towards(p, target, o.scalar("rate", o.numbers.uniform(0.1, 0.5)))
