"""`unconstrain`: round trips, the stored layout, and validity at any vector."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import BUILDERS, KINDS, assert_close, random_gaussian, random_structure

import gaussjax as gj


def standard(kind, dim, dtype=np.float32):
    zeros, ones = np.zeros(dim, dtype), np.ones(dim, dtype)
    covariance = {
        "Dense": lambda: gj.Dense(np.diag(ones)),
        "Cholesky": lambda: gj.Cholesky(np.diag(ones)),
        "Diagonal": lambda: gj.Diagonal(ones),
        "LowRank": lambda: gj.LowRank(ones, np.zeros((dim, 2), dtype)),
    }[kind]()
    return gj.MomentGaussian(zeros, covariance, validate=False)


def test_round_trip_keeps_forms_structures_and_values(rng):
    pairs = [
        random_gaussian(rng, kind, 3, form=["moment", "natural"][i % 3 == 0])
        for i, kind in enumerate(KINDS)
    ]
    tree = {"gaussians": [pair[0] for pair in pairs], "weights": rng.normal(size=(2, 2))}
    vector, build = gj.unconstrain(tree)
    rebuilt = build(vector)
    assert vector.shape == (build.size,)
    assert jax.tree.structure(rebuilt) == jax.tree.structure(tree)
    assert_close(rebuilt["weights"], tree["weights"])
    moments = jax.jit(lambda gs: [(g.mean, g.covariance_matrix) for g in gs])(rebuilt["gaussians"])
    for (mean, covariance), (_, expected_mean, expected) in zip(moments, pairs, strict=True):
        assert_close(mean, expected_mean)
        assert_close(covariance, expected)


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_the_layout_is_the_documented_one(rng, dim):
    count = dim * (dim - 1) // 2
    _, build = gj.unconstrain([standard(kind, dim, float) for kind in BUILDERS])
    vector = rng.normal(size=build.size)
    rest = list(vector)
    for kind, gaussian in zip(BUILDERS, build(vector), strict=True):
        size = {"Diagonal": 0, "LowRank": 2 * dim}.get(kind, count)
        mean, x, y = (np.array([rest.pop(0) for _ in range(n)]) for n in (dim, dim, size))
        scales, root = (x + np.sqrt(x**2 + 4)) / 2, np.eye(dim)
        if kind == "LowRank":
            root = np.hstack([root, y.reshape(dim, 2)])
        elif kind != "Diagonal":
            for i, j in zip(*np.tril_indices(dim, -1), strict=True):
                place = i * (dim - 1) + j
                root[i, j] = y[min(place, 2 * count - 1 - place)] / np.sqrt(i)
        root = scales[:, None] * root
        assert_close(gaussian.mean, mean)
        assert_close(gaussian.covariance.to_dense(), root @ root.T)
    assert not rest


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.slow
def test_wild_outputs_give_a_finite_loss_and_gradient_in_float32(rng, kind):
    prior = standard("Diagonal", 6)
    _, build = gj.unconstrain(standard(kind, 6))
    scales = np.array([0, 1, 10, 100, 1e4])[:, None, None]
    random = (scales * rng.normal(size=(5, 40, build.size))).reshape(-1, build.size)
    vectors = np.vstack([random, np.full((2, build.size), [[1e4], [-1e4]])]).astype(np.float32)

    def loss(vectors):
        q = build(vectors)
        values = q.kl_divergence(prior) + q.entropy() + q.sample(jax.random.key(0)).sum(-1)
        return values.sum(), (values, q.is_valid())

    grad, (values, is_valid) = jax.jit(jax.grad(loss, has_aux=True))(vectors)
    assert values.dtype == np.float32
    assert is_valid.all() and np.isfinite(values).all() and np.isfinite(grad).all()


def test_large_triangles_stay_usable_in_float32(rng):
    _, build = gj.unconstrain([standard(kind, 128).covariance for kind in ("Cholesky", "Dense")])
    vectors = np.array([1, 30, 1e4])[:, None] * rng.normal(size=(3, build.size))
    factor, dense = build(vectors.astype(np.float32))
    assert np.linalg.cond(np.asarray(factor.lower[0], float)) < 1e3
    assert np.isfinite(dense.logdet()).all()


def test_derivatives_are_right_through_zero():
    _, build = gj.unconstrain(gj.Diagonal([1.0]))
    stddev = lambda x: jnp.sqrt(build(x[None]).diag[0])  # noqa: E731
    x = jnp.array([-1e4, -1.0, 0.0, 2.0])
    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(stddev))))(x)
    root = np.sqrt(x**2 + 4)
    np.testing.assert_allclose(first, (1 + x / root) / 2, rtol=1e-6)
    np.testing.assert_allclose(second, 2 / root**3, rtol=1e-6)


def test_leading_axes_go_before_a_templates_own_batch_and_time_axes(rng):
    shared = random_structure(rng, "Cholesky", 2)[0]
    gaussians = gj.MomentGaussian(rng.normal(size=(3, 2)), shared, validate=False)
    model = gj.StateSpaceModel(
        gaussians[0],
        gj.LinearGaussian(rng.normal(size=(4, 2, 2)), shared, validate=False),
        gj.LinearGaussian(np.ones((1, 2)), 1.0, validate=False),
        time_varying=True,
    )
    factor = gj.LowRank(rng.uniform(1, 2, (3, 2)), rng.normal(size=(2, 1)))
    vector, build = gj.unconstrain((gaussians, model, factor))
    batch = build(np.stack([0 * vector, vector, 2 * vector]))
    assert [each.batch_shape for each in batch] == [(3, 3), (3,), (3, 3)]
    assert batch[0].covariance.lower.shape == (3, 1, 2, 2)
    assert_close(batch[0].covariance_matrix[1], gaussians.covariance_matrix)
    assert_close(batch[1].transition.matrix[1], model.transition.matrix)
    assert_close(batch[2].to_dense()[1], factor.to_dense())
    assert batch[1].time_varying


def test_build_has_no_leaves_pickles_and_compares_by_value():
    template = standard("LowRank", 3)
    (vector, build), (_, again) = (gj.unconstrain((template, np.array([True]))) for _ in range(2))
    restored = pickle.loads(pickle.dumps(build))
    assert jax.tree.leaves(build) == []
    assert build == again == restored and hash(build) == hash(restored)
    assert build != gj.unconstrain((template, np.array([False])))[1]
    assert not vector.any()
    assert eqx.tree_equal(restored(vector), (template, jnp.array([True])))


def test_lists_integers_and_pandas_equal_clean_input():
    pd = pytest.importorskip("pandas")
    clean = gj.unconstrain({"a": np.array([[1.0, 2.0]]), "b": np.array(3.0), "c": np.arange(2.0)})
    for c in (pd.Series([0, 1]), np.arange(2), [0, 1]):
        vector, build = gj.unconstrain({"a": [[1, 2]], "b": 3, "c": c})
        assert build == clean[1]
        assert_close(vector, clean[0])
    assert_close(build([1, 2, 3, 0, 1])["a"], [[1.0, 2.0]])


def test_a_networks_settings_are_not_parameters():
    layers = [eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
    network = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.25)])
    vector, build = gj.unconstrain(network)
    assert build.size == 9
    assert eqx.tree_equal(build(vector), network)


def test_a_flax_head_learns_a_conditional_gaussian(rng):
    # Flax 0.12.12 installs beside JAX 0.12.2, but cannot be imported with it.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Head(nnx.Module):
        def __init__(self, rngs):
            _, self.build = gj.unconstrain(standard("Cholesky", 2))
            self.linear = nnx.Linear(1, self.build.size, rngs=rngs)

        def __call__(self, x):
            return self.build(self.linear(x))

    x = np.array([[-1.0], [1.0]], np.float32)
    means, covariance = x * np.float32([1, -2]), np.float32([[1, 0.5], [0.5, 2]])
    target = gj.MomentGaussian(means, covariance, validate=False)
    graph, state = nnx.split(Head(nnx.Rngs(0)))
    state, _ = gj.fit(
        lambda state: target.kl_divergence(nnx.merge(graph, state)(x)).sum(),
        state,
        optax.adam(0.05),
        steps=1000,
    )
    predicted = nnx.jit(lambda head: head(x))(nnx.merge(graph, state))
    assert_close(predicted.mean, means, 1e-3)
    assert_close(predicted.covariance_matrix[0], covariance, 1e-3)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (lambda: gj.Dense(np.ones((2, 2))), "positive definite.*add_diagonal"),
        (lambda: gj.Cholesky([[1, 0], [1, 0]]), "positive definite"),
        (lambda: {"q": gj.LowRank([0, 1], [[1], [1]])}, r"tree\['q'\].*positive `diag`"),
        (lambda: gj.LinearGaussian(1.0, 0.0, validate=False), "tree.noise.*close over"),
        (lambda: {"w": np.array([np.nan])}, r"tree\['w'\]` must be finite"),
        (lambda: np.array([1j]), "must be real"),
        (lambda: {"name": "text"}, "at least one array"),
        (lambda: (1.0, jax.random.key(0)), "Leave it out"),
    ],
)
def test_bad_trees_are_refused(tree, message):
    with pytest.raises(ValueError, match=message):
        gj.unconstrain(tree())


def test_a_vector_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match=r"\(\.\.\., 1\), got \(3,\).*build.size"):
        gj.unconstrain(gj.Diagonal([1.0]))[1](np.zeros(3))
