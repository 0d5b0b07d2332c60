"""Cells for the Kalman filter and smoother. Inputs are y, F, H and the roots of Q and R."""

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj
from benchmarks import data
from benchmarks.harness import US, Cell, Prepared, optional
from benchmarks.peers import tfp

dynamax = optional("dynamax.linear_gaussian_ssm.inference")
cuthbert = optional("cuthbert")
statsmodels = optional("statsmodels.tsa.statespace.mlemodel")


def _model(f, h, q, r):
    maps = (gj.LinearGaussian(a, gj.Cholesky(b), validate=False) for a, b in ((f, q), (h, r)))
    return gj.StateSpaceModel(
        gj.MomentGaussian(jnp.zeros(len(f), f.dtype), 1, validate=False), *maps
    )


def _parameters(f, h, q, r):
    return dynamax.make_lgssm_params(jnp.zeros(len(f)), jnp.eye(len(f)), f, q @ q.T, h, r @ r.T)


def _inputs(count, length, d):
    k = max(d // 2, 1)
    f = np.float32(0.9) * np.linalg.qr(data.normal(d, d)).Q
    y = data.normal(*data.batch_of(count), length, k)
    return y, f, data.normal(k, d) / np.float32(d**0.5), data.lower((), d), data.lower((), k)


def ours(y, f, h, q, r, smooth, mask=None):
    model = _model(f, h, q, r)
    if not smooth:
        return model.log_likelihood(y, mask)
    states = model.smooth(y, mask).states
    return states.mean, states.variance


def _variances(covariances):
    return jnp.diagonal(covariances, axis1=-2, axis2=-1)


def with_dynamax(y, f, h, q, r, smooth):
    parameters = _parameters(f, h, q, r)
    if not smooth:
        return dynamax.lgssm_filter(parameters, y).marginal_loglik
    result = dynamax.lgssm_smoother(parameters, y)
    return result.smoothed_means, _variances(result.smoothed_covariances)


def with_tfp(y, f, h, q, r, smooth, mask=None):
    tfd = tfp.distributions
    q, r, start = (tfd.MultivariateNormalTriL(scale_tril=root) for root in (q, r, jnp.eye(len(f))))
    model = tfd.LinearGaussianStateSpaceModel(len(y), f, q, h, r, start)
    if not smooth:
        return model.log_prob(y, mask=None if mask is None else ~mask[:, 0])
    means, covariances = model.posterior_marginals(y)
    return means, _variances(covariances)


def with_cuthbert(y, f, h, q, r, smooth):
    kalman, zero, identity = cuthbert.gaussian.kalman, jnp.zeros(len(f)), jnp.eye(len(f))

    def dynamics(t):
        # Its first observation comes after one transition.
        return jnp.where(t == 0, 0, f), zero, jnp.where(t == 0, identity, q)

    method = kalman.build_filter(
        zero, identity, dynamics, lambda t: (h, jnp.zeros(len(h)), r, y[t])
    )
    states = cuthbert.filter(method, jnp.arange(len(y)), method.init_prepare())
    if not smooth:
        return states.log_normalizing_constant[-1]
    states = cuthbert.smoother(kalman.build_smoother(dynamics), states)
    return states.mean[1:], (states.chol_cov[1:] ** 2).sum(-1)


def with_statsmodels(inputs, mask):
    """In float64, its faster type, with the models built beforehand. It has no gradient."""
    y, f, h, q, r = (x.astype(float) for x in inputs)
    models = []
    for sequence in (y if mask is None else np.where(mask, y, np.nan)).reshape(-1, *y.shape[-2:]):
        model = statsmodels.MLEModel(sequence, len(f)).ssm
        model["transition"], model["design"], model["selection"] = f, h, np.eye(len(f))
        model["state_cov"], model["obs_cov"] = q @ q.T, r @ r.T
        model.initialize_known(np.zeros(len(f)), np.eye(len(f)))
        models.append(model)
    return lambda: np.array([model.loglike() for model in models])


def chain(count, length, d, smooth=False, gaps=False, only=None, gradients=(False, True)):
    """A constant model. With `gaps`, whole steps are missing, so that no recursion settles."""
    inputs = _inputs(count, length, d)
    mask = np.repeat(data.mask(length, 1), inputs[0].shape[-1], 1) if gaps else None
    options = {"smooth": smooth} | ({"mask": mask} if gaps else {})

    def batched(function):
        def one(*inputs):
            return function(*inputs, **options)

        return one if count == 1 else jax.vmap(one, (0, None, None, None, None))

    contestants = {US: lambda *inputs: ours(*inputs, **options)}
    for name, library, function in [
        ("dynamax", None if gaps else dynamax, with_dynamax),
        ("TFP", tfp, with_tfp),
        ("cuthbert", None if gaps else cuthbert, with_cuthbert),
    ]:
        if library and only in (None, name):
            contestants[name] = batched(function)
    if statsmodels and not smooth and only is None:
        contestants["statsmodels"] = Prepared(
            lambda inputs, gradient: None if gradient else with_statsmodels(inputs, mask)
        )
    label = f"{'smooth' if smooth else 'log_likelihood'}{' gaps' * gaps} n={count} T={length} d={d}"
    return Cell(label, inputs, contestants, gradients)


def _key(y):
    return jax.random.key(y[0, 0].astype(int))


def _moments(states):
    return states.mean, states.variance


def _filtered(y, *arrays):
    result = dynamax.lgssm_filter(_parameters(*arrays), y)
    return result.filtered_means, _variances(result.filtered_covariances)


def _forecast(y, f, h, q, r):
    def step(state, _):
        state = f @ state[0], f @ state[1] @ f.T + q @ q.T
        return state, state

    means, covariances = jax.lax.scan(step, (q[:, 0], jnp.eye(len(f))), length=len(y))[1]
    return means @ h.T, ((h @ covariances) * h).sum(-1) + (r**2).sum(-1)


# Ours, then the peer's name and code. Draws differ by library, and are not compared.
OTHER_CALLS = {
    "log_likelihood": (
        lambda *inputs: ours(*inputs, smooth=False),
        ("dynamax", lambda *inputs: with_dynamax(*inputs, smooth=False)),
    ),
    "filter": (
        lambda y, *arrays: _moments(_model(*arrays).filter(y).states),
        ("dynamax", _filtered),
    ),
    "smooth": (
        lambda *inputs: ours(*inputs, smooth=True),
        ("dynamax", lambda *inputs: with_dynamax(*inputs, smooth=True)),
    ),
    "sample": (
        lambda y, *arrays: _model(*arrays).sample(_key(y), len(y)),
        ("dynamax", lambda y, *a: dynamax.lgssm_joint_sample(_parameters(*a), _key(y), len(y))),
    ),
    "sample_posterior": (
        lambda y, *arrays: (_model(*arrays).sample_posterior(_key(y), y),),
        ("dynamax", lambda y, *a: (dynamax.lgssm_posterior_sample(_key(y), _parameters(*a), y),)),
    ),
    "forecast": (
        lambda y, f, h, q, r: _moments(
            _model(f, h, q, r).forecast(gj.MomentGaussian(q[:, 0], 1, validate=False), len(y))[1]
        ),
        ("textbook", _forecast),
    ),
}


def other_call(name, count, length, d):
    """A model of its own for each of `count` sequences."""
    mine, (peer, theirs) = OTHER_CALLS[name]
    inputs = tuple(map(np.stack, zip(*(_inputs(1, length, d) for _ in range(count)), strict=True)))
    contestants = {US: mine} | ({peer: theirs} if dynamax or peer == "textbook" else {})
    return Cell(
        f"chain {name} n={count} T={length} d={d}",
        inputs if count > 1 else tuple(x[0] for x in inputs),
        contestants,
        tolerance=None if "sample" in name else Cell.tolerance,
    )
