"""What can be checked of results that depend on a choice of root, of signs, or of noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax
from sweep import oracle
from sweep.jet import Jet
from sweep.oracle.matrices import dot, outer
from sweep.terms import Term, method
from sweep.tolerance import ROUNDING


def squared_norm(vector):
    return Term("squared_norm", lambda z: dot(z, z), lambda z: dot(z, z), (vector,), {})


def principal_axes(gaussian, k):
    """The variances; and, with all the axes, the matrix that they rebuild."""

    def on_library(found):
        variances, axes = found
        rebuilt = {} if k else {"rebuilt": (axes * variances[..., None, :]) @ axes.mT}
        return {"variances": variances, **rebuilt}

    def on_oracle(found):
        result = on_library(found)
        if not k:
            # Axes compare coordinates, so they are rounded to the largest variance.
            result["rebuilt"] = result["rebuilt"].against(found[0].value[..., :1, None])
        return result

    return Term("spectrum", on_library, on_oracle, (method("principal_axes", gaussian, k),), {})


def draws(gaussian):
    """The mean and covariance of the affine map that made some draws.

    One key gives the same noise for every Gaussian whose root has the same width, so draws from a
    standard one reveal it.
    """

    def on_library(p):
        count = 4 * p.covariance.root_width + 8
        with jax.ensure_compile_time_eval():
            noise = _standard(p.covariance.root_width).sample(_key(), count)
        mean, root = _regress(p.sample(_key(), count), noise)
        return {"mean": mean, "covariance": _cross(root, root)}

    return Term("sample", on_library, _moments, (gaussian,), {})


def posterior_paths(chain, y, **mask):
    """The same for `sample_posterior`, whose noise a chain with no signal reveals."""

    def on_library(model, y, mask=None):
        (steps, k), d = y.shape, model.transition.noise.dim
        count = 4 * steps * d + 8
        with jax.ensure_compile_time_eval():
            noise = _white(d, k).sample_posterior(
                _key(), np.zeros(y.shape, np.float32), None, count
            )
        mean, root = _regress(model.sample_posterior(_key(), y, mask, count), noise)
        cross = _cross(root[:, :-1], root[:, 1:])
        return {"mean": mean, "covariance": _cross(root, root), "cross": cross}

    def on_oracle(model, y, mask=None):
        states, _, cross = model.smooth(y, mask)
        size, spread = states.mean.scale, states.covariance.spread
        now, later = np.s_[..., :-1, :], np.s_[..., 1:, :]
        scale = outer(size[now], spread[later]) + outer(spread[now], size[later])
        return {**_moments(states), "cross": cross.against(scale)}

    return Term("sample_posterior", on_library, on_oracle, (chain, y), mask)


def prior_paths(chain, steps):
    """The same for `sample`. Every root in the chain must be square."""

    def on_library(model, steps):
        d, k = model.transition.noise.dim, model.observation_dim

        def sample(model):
            keys = jax.random.split(_key(), 4 * steps * (d + k) + 8)
            return jax.vmap(functools.partial(model.sample, steps=steps))(keys)

        with jax.ensure_compile_time_eval():
            noise = np.concatenate(sample(_white(d, k)), -1)
        fits = [_regress(each, noise) for each in sample(model)]
        return tuple({"mean": mean, "covariance": _cross(root, root)} for mean, root in fits)

    def on_oracle(model, steps):
        return tuple(map(_moments, model.prior_moments(steps)))

    return Term("sample", on_library, on_oracle, (chain, steps), {})


def last_state(filtered):
    """Under a diffuse start the first states do not exist, and the oracle gives only the last."""

    def on_library(result):
        return result._replace(states=result.states[..., -1])

    return Term("last", on_library, lambda result: result, (filtered,), {})


def rebuilt(gaussian):
    """`unconstrain`, and the way back."""

    def on_library(p):
        vector, build = gaussjax.unconstrain(p)
        return build(vector)

    return Term("unconstrain", on_library, lambda p: p, (gaussian,), {})


def step_towards(gaussian, target, rate):
    """`natural_gradient_step` on the KL divergence to `target`, which has a closed form."""

    def on_library(p, q, rate):
        return gaussjax.natural_gradient_step(lambda p: p.kl_divergence(q), p, rate)[0]

    def on_oracle(p, q, rate):
        blend = p.to_natural() ** (1 - rate) * q.to_natural() ** rate
        return blend.normalize() if isinstance(p, oracle.NaturalGaussian) else blend.to_moment()

    return Term("natural_gradient_step", on_library, on_oracle, (gaussian, target, rate), {})


def standard(dim):
    """N(0, I), for calls that read only the dimension."""

    def on_oracle(dim):
        return oracle.MomentGaussian(Jet(np.zeros(dim)), oracle.Diagonal(Jet(np.ones(dim))))

    return Term("standard", _standard, on_oracle, (dim,), {}, is_rounded=False)


def _key():
    return jax.random.key(0)


def _standard(dim):
    return gaussjax.MomentGaussian(np.zeros(dim, np.float32), 1.0)


def _white(d, k):
    transition, observation = (
        gaussjax.LinearGaussian(np.zeros((rows, d), np.float32), 1.0) for rows in (d, k)
    )
    return gaussjax.StateSpaceModel(_standard(d), transition, observation)


def _regress(draws, noise):
    """The m and R for which each draw is m + R^T z, where z is its row of `noise`."""
    noise = np.asarray(noise, float).reshape(len(noise), -1)
    weights = np.linalg.pinv(np.column_stack([np.ones(len(noise)), noise]))
    fit = jnp.tensordot(weights.astype(np.float32), draws, 1)
    return fit[0], fit[1:]


def _cross(a, b):
    return jnp.einsum("n...i,n...j->...ij", a, b)


def _moments(gaussian):
    # A draw is rounded to the size of its mean, and the root that is found inherits that.
    size = gaussian.mean.scale
    scale = outer(size, gaussian.covariance.spread + ROUNDING * size)
    return {
        "mean": gaussian.mean,
        "covariance": gaussian.covariance.dense.against(scale + scale.mT),
    }
