"""Every public call under JAX's strict settings. They act while tracing, so little is compiled."""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import public_calls
import pytest
from oracles import assert_close

import gaussjax as gj
from gaussjax.core.promotion import custom_jvp

ROWS, SHARED = public_calls.inputs(np.random.default_rng(0))


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_key_reuse(True),
    ):
        yield


def without_own_promotion(name):
    """The call of that name, less any arithmetic around it that itself promotes."""
    if name == "Gaussian.is_valid":
        return lambda a, b: jnp.where(a.diagonal.is_valid(), a.x[:, 0], 0)
    if name in ("linalg.schur_complement", "linalg.block_inverse"):
        call = getattr(gj.linalg, name.split(".")[1])
        return lambda a, b: call(a.matrix, a.lower, b.lower, a.matrix)
    if name == "unconstrain":
        return lambda a, b: gj.unconstrain(b.cholesky)[1](jnp.tile(a.x, 3))
    return public_calls.CALLS[name]


@pytest.mark.parametrize("group", ["GAUSSIANS", "SYSTEMS"])
def test_every_call_with_its_derivatives_and_under_vmap(group):
    calls = {name: without_own_promotion(name) for name in getattr(public_calls, group)}

    def total(shared):
        return sum(loss.sum() for loss in public_calls.losses(calls, ROWS, shared).values())

    def curvature(shared):
        return jax.jvp(jax.value_and_grad(total), (shared,), (shared,))

    with strict():
        jax.jit(total).lower(SHARED)
        jax.eval_shape(curvature, SHARED)
        jax.eval_shape(jax.vmap(total), jax.tree.map(lambda x: np.stack([x, x]), SHARED))


def test_values_are_the_same_outside_jit_and_with_mixed_types():
    def calls():
        means, index = np.float16([[1, 2], [3, 4]]), jnp.array([1], jnp.int8)
        g = gj.MomentGaussian(means, gj.Diagonal(np.float32([1, 2])))
        step = gj.LinearGaussian(
            2, gj.Diagonal.from_stddev(jnp.array([1, 2])), True, validate=False
        )
        chain = gj.StateSpaceModel(g, step, step, time_varying=True)
        vector, build = gj.unconstrain({"g": g, "w": np.ones(2)})
        return (
            chain[index],
            gj.NaturalGaussian.flat(2),
            gj.LowRank(1, np.float32([[1], [2]])),
            gj.Cholesky(means),
            g.sample(jax.random.key(0)),
            jax.jit(g.marginal)(index),
            jax.jit(jax.grad(g[0].log_mgf))(np.float64([1, 2])),
            build(vector[None]),
        )

    with strict():
        found = calls()
        with pytest.raises(ValueError, match="negative variance"):
            gj.MomentGaussian(np.zeros((3, 2)), -1)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, calls())


def start():
    return gj.MomentGaussian(
        np.zeros((3, 2), np.float32), gj.Cholesky(np.eye(2, dtype="f")), validate=False
    )


def noisy(q, key):
    return (q.sample(key) ** 2).sum()


TRAINERS = {
    "L-BFGS": lambda loss, q: gj.fit(lambda q: loss(q, jax.random.key(0)), q, steps=2),
    "Adam": lambda loss, q: gj.fit(loss, q, steps=2, key=jax.random.key(0)),
    "optax": lambda loss, q: gj.fit(loss, q, optax.sgd(0.1), steps=2, key=jax.random.PRNGKey(0)),
    "natural": lambda loss, q: gj.natural_gradient_step(lambda q: loss(q, jax.random.key(0)), q, 1),
}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_training_works_and_the_loss_keeps_the_users_settings(trainer):
    def trace(loss):
        jax.eval_shape(lambda q: TRAINERS[trainer](loss, q), start())

    with strict():
        trace(noisy)
        with pytest.raises(ValueError, match="rank_promotion"):
            trace(lambda q, key: (q.mean + q.mean[0]).sum())
        with pytest.raises(jax.dtypes.TypePromotionError):
            trace(lambda q, key: q.mean.sum() + jnp.int32(1))


def test_fit_runs_outside_jit():
    with strict():
        fitted = TRAINERS["optax"](lambda q, key: (q.mean**2).sum(), gj.MomentGaussian([1], 1))
    assert_close(fitted.params.mean, [0.8**2])


def test_a_rule_promotes_though_it_is_traced_after_the_call_returns():
    shifted = custom_jvp(lambda x, y: x + y)
    shifted.defjvps(lambda dx, out, x, y: dx * jnp.ones_like(y, int), None)
    with strict():
        slope = jax.grad(lambda x: jax.jit(shifted)(x, np.ones(2)).sum())(np.ones((1, 2)))
    assert_close(slope, [[1, 1]])


def test_no_rule_bypasses_standard_promotion():
    for path in Path(gj.__file__).parent.rglob("*.py"):
        if path.name not in ("promotion.py", "primitive.py"):
            for name in ("jax.custom_jvp", "jax.custom_vjp", "ad.primitive_"):
                assert name not in path.read_text(encoding="utf-8"), path
