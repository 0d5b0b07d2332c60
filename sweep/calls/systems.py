"""Calls on linear observations and on chains."""

from sweep import invariants
from sweep.calls.compositions import gaussian
from sweep.calls.registry import covers, of
from sweep.operands import MANY_ROWS
from sweep.terms import construct, method

# Linear observations


@covers(*of("LinearGaussian", "marginal joint reverse"))
def model_and_prior(o, name):
    prior = gaussian(o, dim := o.size(most=65))
    return method(name, o.linear(o.row_count(dim), dim), prior)


@covers("LinearGaussian.__call__")
def known_state(o, name):
    dim = o.size(most=65)
    return method(name, o.linear(o.row_count(dim), dim), o.vector("x", o.numbers.units(dim)))


@covers("LinearGaussian.then")
def then(o, name):
    first, middle, last = o.size(), o.size(), o.size()
    return method(name, o.linear(middle, first), o.linear(last, middle))


@covers("LinearGaussian.update", weight=12)
@covers("LinearGaussian.likelihood", "NaturalGaussian.flat")
def update(o, name):
    dim = o.size(most=65)
    prior = gaussian(o, dim) if name != "flat" and o.maybe(0.85) else None
    rows = o.row_count(dim) if prior else dim + o.size()
    rows = o.choose(*MANY_ROWS) if o.is_large(0.15) and dim < 10 else rows
    model = o.linear(rows, dim)
    y, mask = o.observation(model, prior), o.maybe_mask(rows)
    if name == "likelihood":
        factor = method(name, model, y, **mask)
        return method("product", prior, factor) if prior and o.maybe() else factor
    prior = construct("NaturalGaussian.flat", dim) if name == "flat" else prior
    return method("update", model, prior, y, **mask)


# Chains


def _chain(o, steps, *, may_vary=True, may_be_diffuse=True, **structure):
    dim = o.size(most=17 if steps < 100 else 4)
    rows, varies = o.row_count(dim), may_vary and o.maybe(0.25)
    is_diffuse = may_be_diffuse and o.maybe(0.2) and (steps - 2) * rows >= dim
    initial = None if is_diffuse else o.gaussian(dim, **structure)
    with o.over_time(steps - 1 if varies else None):
        transition = o.linear(dim, dim, o.dynamics(dim), **structure)
    with o.over_time(steps if varies else None):
        observation = o.linear(rows, dim, **structure)
    return construct("StateSpaceModel", initial, transition, observation, time_varying=varies)


def _data(o, chain, steps):
    y = o.series(chain, chain.arguments[0], steps)
    return y, o.maybe_mask(*y.values.shape[2:])


@covers(*of("StateSpaceModel", "log_likelihood filter smooth"), weight=2)
def inference(o, name):
    steps = o.choose(32, 33, 49, 100, 400, 2000) if o.is_large(0.3) else o.choose(2, 3, 5, 8)
    chain = _chain(o, steps)
    y, mask = _data(o, chain, steps)
    result = method(name, chain, y, **mask, parallel=o.maybe(0.25))
    return invariants.last_state(result) if name == "filter" and not chain.arguments[0] else result


@covers("StateSpaceModel.forecast")
def forecast(o, name):
    steps = o.choose(33, 100) if o.is_large(0.2) else o.choose(1, 2, 5)
    chain = _chain(o, steps, may_vary=False, may_be_diffuse=False)
    o.footprint *= steps
    return method(name, chain, gaussian(o, chain.exact.dim), steps)


@covers(*of("StateSpaceModel", "sample sample_posterior"), unbatched=True)
def paths(o, name):
    steps = o.choose(2, 3, 5)
    if name == "sample":
        chain = _chain(o, steps, may_be_diffuse=False, kinds=("Dense", "Cholesky", "Diagonal"))
        o.footprint *= steps
        return invariants.prior_paths(chain, steps)
    chain = _chain(o, steps, may_be_diffuse=False)
    y, mask = _data(o, chain, steps)
    return invariants.posterior_paths(chain, y, **mask)
