"""Gaussians under `grad`, `jvp`, `vmap`, `jit` and `scan`."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from derivatives import assert_derivatives
from oracles import KINDS, assert_all_close, assert_close, random_gaussian

import gaussjax as gj

KEY = jax.random.key(0)


def random_pair(rng, first, second, form="moment"):
    p, q = random_gaussian(rng, first, 3, form=form)[0], random_gaussian(rng, second, 2)[0]
    return p, q, rng.normal(size=3)


@pytest.mark.parametrize(
    ("first", "second", "form"),
    [
        ("Dense", "Dense", "moment"),
        ("Cholesky", "Diagonal", "moment"),
        ("Diagonal", "Cholesky", "natural"),
        ("LowRank", "Diagonal", "moment"),
        ("Dense.inverse", "Cholesky.inverse", "natural"),
        ("Diagonal.inverse", "LowRank", "natural"),
        ("LowRank.inverse", "Diagonal", "moment"),
    ],
)
@pytest.mark.slow
def test_derivatives_of_condition_then_kl(rng, first, second, form):
    def function(p, q, x):
        kl = p.condition(1, x[0]).kl_divergence(q)
        # A low-rank marginal is the conditional of its inverse, and slow to compile.
        return kl if "LowRank" in first else (kl, p.marginal([2, 0]).log_prob(x[1:]))

    assert_derivatives(function, *(random_pair(rng, first, second, form) for _ in range(2)))


@pytest.mark.parametrize("kind", ["Dense", "Cholesky", "Diagonal", "LowRank"])
@pytest.mark.slow
def test_derivatives_of_the_other_calls(rng, kind):
    def function(p, q, x):
        matrix, vectors = p.covariance, x[:, None] / 10
        results = [p.sample(KEY), p.whiten(x), p.stddev, p.mahalanobis(x), p.log_mgf(x)]
        results += [matrix.add_diagonal(x**2), matrix.rank_update(vectors, downdate=True)]
        if kind == "Dense":
            results += [p.factorize(), p.principal_axes(), p.to_natural()]
        if kind == "Cholesky":
            results += [p.affine(jnp.stack([x, x**2])).add_independent(q)]
        if kind == "Diagonal":
            results += [p.marginal([0, 1]).cross_entropy(q), p.unwhiten(x), p.affine(x[0], x)]
        return results

    assert_derivatives(function, *(random_pair(rng, kind, "Cholesky") for _ in range(2)))


def test_derivatives_of_fitting_and_of_radii(rng):
    def function(x, weights):
        fitted = gj.MomentGaussian.from_samples(x, weights, ddof=1)
        return fitted, fitted.radius_of(weights[0]), fitted.mass_within(weights[1])

    assert_derivatives(
        function, *((rng.normal(size=(6, 2)), rng.uniform(0.3, 0.9, 6)) for _ in range(2))
    )


@pytest.mark.parametrize("kind", ["Dense", "Cholesky"])
@pytest.mark.slow
def test_second_derivatives_through_scan(rng, kind):
    def function(p, q, x):
        def step(state, value):
            state = state.unchecked(state.mean, state.covariance.rank_update(value * x[:, None]))
            return state, state.condition(1, value).kl_divergence(q) + state.log_prob(x)

        return jax.lax.scan(step, p, x)[1]

    assert_derivatives(
        function, *(random_pair(rng, kind, kind) for _ in range(2)), reverse_twice=True
    )


@pytest.mark.slow
def test_derivative_rules_survive_differentiating_a_scan_twice(rng):
    def function(matrix, mass):
        def step(scale, _):
            gaussian = gj.MomentGaussian(0, scale * matrix).factorize()
            raised = gaussian.covariance.add_diagonal(scale * np.array([0, 1]))
            return gaussian.radius_of(mass / (1 + scale)), (gaussian.log_prob(1), raised)

        return jax.lax.scan(step, mass, length=2)

    point, direction = ((oracles.random_structure(rng, "Dense", 2)[1], 0.7) for _ in range(2))
    assert_derivatives(function, point, direction)


@pytest.mark.parametrize("kind", ["Cholesky", "Diagonal", "LowRank"])
def test_kl_has_the_fisher_information_as_its_curvature_at_the_minimum(rng, kind):
    q = random_gaussian(rng, kind, 3)[0]
    slope = jax.grad(lambda scale: q.affine(scale, (1 - scale) * q.mean).kl_divergence(q))
    assert_close(jax.jit(lambda scale: jax.jvp(slope, (scale,), (1.0,)))(1.0), [0, 6])


def test_low_rank_derivatives_where_the_factor_is_zero(rng):
    point = rng.uniform(0.5, 2, 3), np.zeros((3, 2))
    direction = rng.normal(size=3), rng.normal(size=(3, 2))

    def function(diag, factor):
        return gj.MomentGaussian(0, gj.LowRank(diag, factor)).condition(0, 1.0).log_prob(1.0)

    assert_derivatives(function, point, direction)


def test_gradient_steps_keep_matrices_symmetric_and_factors_triangular(rng):
    p, q = (random_gaussian(rng, kind, 3)[0] for kind in ("Dense", "Cholesky"))

    def loss(p, q):
        return sum(
            a.kl_divergence(b) + a.log_prob(1.0) + a.log_mgf(1.0) + a.marginal([2, 0]).entropy()
            for a, b in ((p, q), (q, p))
        )

    dense, factor = (each.covariance for each in jax.jit(jax.grad(loss, (0, 1)))(p, q))
    assert_close(dense.matrix, dense.matrix.T)
    assert not np.triu(factor.lower, 1).any()


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("Dense", "moment"),
        ("Cholesky.inverse", "natural"),
        ("Diagonal", "moment"),
        ("LowRank", "moment"),
    ],
)
@pytest.mark.slow
def test_batches_equal_vmap(rng, kind, form):
    gaussian, values = random_gaussian(rng, kind, 4, (3,), form)[0], rng.normal(size=(2, 2))

    def function(g, values):
        conditional = g.condition([3, 0], values)
        return conditional.kl_divergence(g.marginal([1, 2])), conditional.expand(
            values.shape[:-1] and (2, 3)
        )

    batched = jax.jit(function)(gaussian, values[:, None])
    mapped = jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))(gaussian, values)
    assert jax.tree.structure(mapped) == jax.tree.structure(batched)
    jax.tree.map(assert_close, mapped, batched)


@pytest.mark.parametrize(("first", "second"), [("Dense", "Dense"), ("LowRank", "Diagonal")])
def test_vmap_of_grad_equals_grad_of_a_sum(rng, first, second):
    p, q = random_gaussian(rng, first, 2, (3,))[0], random_gaussian(rng, second, 2)[0]

    def loss(p, q):
        return p.kl_divergence(q).sum()

    jax.tree.map(
        assert_close,
        jax.jit(jax.vmap(jax.grad(loss), (0, None)))(p, q),
        jax.jit(jax.grad(loss))(p, q),
    )


@pytest.mark.parametrize("form", oracles.FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_matrix_stays_shared(rng, kind, form):
    single = random_gaussian(rng, kind, 4, form=form)[0]
    vector, *others = (getattr(single, field.name) for field in dataclasses.fields(single))
    gaussian = type(single)(np.stack([vector] * 3), *others, validate=False)

    def calls(g):
        return (
            g[1:],
            g.marginal([2, 0]),
            g.condition(0, np.ones((3, 1))),
            g.affine(2),
            g.to_natural(),
        )

    for result in jax.eval_shape(calls, gaussian):
        matrix = result.covariance if isinstance(result, gj.MomentGaussian) else result.precision
        assert len(jax.tree.leaves(result)[0].shape) == 2
        assert matrix.map_leaves(lambda leaf, _: np.zeros(leaf.shape)).batch_shape == ()


def test_a_shared_matrix_is_factorised_once(rng):
    gaussian = gj.MomentGaussian(
        np.zeros((1000, 40)), oracles.random_structure(rng, "Dense", 40)[1]
    )
    for function in (gj.MomentGaussian.log_prob, jax.vmap(gj.MomentGaussian.log_prob, (None, 0))):
        text = jax.jit(function).lower(gaussian, np.zeros((5, 1000, 40))).as_text()
        assert "<40x40x" in text
        assert "1000x40x40" not in text
        assert "5x40x40" not in text


@pytest.mark.parametrize("kind", KINDS)
def test_objects_pass_through_scan_and_pickle(rng, kind):
    gaussian, mean, covariance = random_gaussian(rng, kind, 2)

    def step(state, _):
        return state.affine(2, 1), state

    _, states = jax.lax.scan(step, pickle.loads(pickle.dumps(gaussian)), length=3)
    assert all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(states))
    expected = [mean, 2 * mean + 1, 4 * mean + 3], [covariance, 4 * covariance, 16 * covariance]
    assert_all_close({"states": states}, {"states": expected})


def test_methods_can_be_transformed_directly(rng):
    gaussian, mean, covariance = random_gaussian(rng, "Dense", 2)
    x = rng.normal(size=(3, 2))
    assert_close(
        jax.jit(jax.vmap(jax.grad(gaussian.log_prob)))(x), oracles.solve(covariance, mean - x)
    )
    assert_close(jax.jit(gaussian.marginal)(1).mean, mean[1:])
    with jax.disable_jit():
        assert_close(gaussian.log_prob(x), oracles.log_prob(x, mean, covariance))


def test_new_values_of_the_same_shape_compile_nothing(rng, caplog):
    def run(indices):
        for kind in ("Dense", "Diagonal.inverse"):
            matrix = oracles.random_structure(rng, kind, 6)[0]
            gaussian = gj.MomentGaussian(rng.normal(size=6), matrix)
            gaussian.condition(indices, rng.normal(size=2).tolist()).log_prob(rng.normal())

    with jax.log_compiles():
        run([4, 1])
        assert "Compiling" in caplog.text
        caplog.clear()
        run([0, 3])
    assert "Compiling" not in caplog.text
