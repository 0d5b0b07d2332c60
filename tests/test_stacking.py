"""Objects whose leaves have different numbers of batch axes, when JAX adds or removes some."""

import copy
import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close

import gaussjax as gj

# Every axis has length 3, so that axes which meet wrongly give a number and no error.
MEANS = np.array([[0.0, 1], [2, -1], [-3, 0.5]])
SCALES, X = np.array([1.0, 2, 5]), np.array([0.5, -0.5])
MATRIX, FACTOR = np.array([[2.0, 1], [1, 3]]), np.array([[1.0], [2]])
Y = np.array([[1.0, 0], [0, 2], [1, 1]])


def shared_matrix(scale):
    return gj.MomentGaussian(MEANS, gj.Diagonal(scale * np.array([1.0, 2])), validate=False)


def shared_mean(scale):
    return gj.MomentGaussian(scale * X, gj.Diagonal(1 + MEANS**2), validate=False)


def linear(scale, offset=MEANS):
    return gj.LinearGaussian(MATRIX / 4, scale, offset, validate=False)


def chain(scale, **options):
    return gj.StateSpaceModel(shared_matrix(scale), linear(scale, 0), linear(scale), **options)


def density(g):
    return g.log_prob(X)


def low_rank(scale):
    return gj.LowRank(1 + MEANS**2, scale * FACTOR)


CASES = {
    "shared matrix": (shared_matrix, density),
    "shared mean": (shared_mean, density),
    "natural": (lambda s: gj.NaturalGaussian(MEANS, s, s), lambda f: f.log_potential(X)),
    "structure": (low_rank, lambda m: m.matvec(X)),
    "inverse": (low_rank, lambda m: m.inverse().solve(X)),
    "inside a Gaussian": (lambda s: gj.MomentGaussian(X, low_rank(s)), lambda g: g.variance),
    "given to a constructor": (low_rank, lambda m: gj.MomentGaussian(X, m).log_mgf(X)),
    "result": (lambda s: shared_matrix(s)[0].condition([0], MEANS[:, :1]), lambda g: g.log_prob(1)),
    "tree_at": (lambda s: eqx.tree_at(lambda g: g.mean, shared_matrix(s)[0], MEANS), density),
    "map": (linear, lambda model: density(model(X))),
    "chain": (chain, lambda model: model.expand(model.batch_shape).transition.noise.diag),
    "time-varying chain": (lambda s: chain(s, time_varying=True), lambda m: m.log_likelihood(Y)),
}


def stack(objects):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *objects)


def looped(build, scales=SCALES):
    return np.stack([density(build(scale)) for scale in scales])


@pytest.mark.parametrize("case", CASES)
def test_a_new_axis_goes_before_the_old_ones(case):
    build, use = CASES[case]
    objects = list(map(build, SCALES))
    expected = np.stack(list(map(use, objects)))
    for stacked in (jax.jit(jax.vmap(build))(SCALES), stack(objects)):
        assert stacked.batch_shape == (3, 3)
        assert_close(use(stacked), expected)


@pytest.fixture(scope="module")
def stacked():
    return jax.vmap(shared_matrix)(SCALES)


def test_other_ways_to_add_axes():
    scales = np.arange(1.0, 5)
    expected = looped(shared_matrix, scales=scales)
    assert_close(density(jax.lax.map(shared_matrix, scales)), expected)
    assert_close(density(eqx.filter_vmap(shared_matrix)(scales)), expected)
    twice = jax.jit(jax.vmap(jax.vmap(shared_matrix)))(scales.reshape(2, 2))
    assert_close(density(twice), expected.reshape(2, 2, 3))
    assert jax.eval_shape(jax.vmap(shared_matrix), scales).batch_shape == (4, 3)


def test_leaves_stay_as_they_are_and_the_meaning_survives(stacked, tmp_path):
    assert [leaf.shape for leaf in jax.tree.leaves(stacked)] == [(3, 3, 2), (3, 2)]
    assert [field.name for field in dataclasses.fields(stacked)] == ["mean", "covariance"]
    eqx.tree_serialise_leaves(tmp_path / "g.eqx", stacked)
    norms = jax.tree.map(jnp.linalg.norm, stacked)
    for same in (
        pickle.loads(pickle.dumps(stacked)),
        copy.deepcopy(stacked),
        jax.device_get(stacked),
        jax.tree.structure(stacked).unflatten(jax.tree.leaves(stacked)),
        eqx.tree_deserialise_leaves(tmp_path / "g.eqx", jax.tree.map(jnp.zeros_like, stacked)),
        eqx.combine(*eqx.partition(stacked, lambda leaf: leaf.ndim == 2)),
        eqx.tree_at(lambda g: g.covariance.diag, stacked, replace_fn=lambda diag: diag + 0),
        jax.tree.map(lambda norm, leaf: leaf * norm / norm, norms, stacked),
        jax.vmap(lambda g: g)(stacked),
        jax.lax.scan(lambda g, _: (g, None), stacked, length=2)[0],
    ):
        assert eqx.tree_equal(same, stacked)
        assert_close(density(same), looped(shared_matrix))


def test_jit_tells_a_stack_from_a_batch_of_the_same_shapes(stacked):
    batch, function = gj.MomentGaussian(stacked.mean, stacked.covariance), jax.jit(density)
    assert jax.tree.structure(batch) != jax.tree.structure(stacked)
    expected = [density(gj.MomentGaussian(MEANS[i], stacked.covariance[i])) for i in range(3)]
    assert_close(function(batch), np.stack([expected] * 3))
    assert_close(function(stacked), looped(shared_matrix))


def test_a_stack_can_be_taken_apart(stacked):
    expected = looped(shared_matrix)
    assert_close(jax.vmap(density)(stacked), expected)
    assert_close(jax.lax.map(density, stacked), expected)
    assert_close(density(jax.tree.map(lambda leaf: leaf[1], stacked)), expected[1])
    assert_close(density(stacked[1:, 2]), expected[1:, 2])
    assert_close(density(stacked.expand((3, 3))), expected)


def test_in_axes_may_be_an_object(stacked):
    g = shared_matrix(2.0)
    nowhere = jax.tree.map(lambda _: None, g[0])
    axes = eqx.tree_at(lambda g: g.mean, nowhere, 0, is_leaf=lambda leaf: leaf is None)
    assert_close(jax.vmap(density, (axes,))(g), density(g))
    assert_close(density(jax.vmap(lambda g: g, (axes,), axes)(g)), density(g))
    for like in (g, stacked):
        everywhere = jax.tree.map(lambda _: 0, like)
        assert_close(jax.vmap(density, (everywhere,))(stacked), looped(shared_matrix))


def test_gradients_are_trees_of_the_same_shapes(stacked):
    g = shared_matrix(2.0)
    slope = jax.jit(jax.grad(lambda g, x: g.log_mgf(x).sum()))
    each = jax.vmap(slope, (None, 0))(g, Y)
    step = jax.tree.map(lambda leaf, slopes: leaf + slopes.sum(0), g, each)
    jax.tree.map(assert_close, step, jax.tree.map(jnp.add, g, slope(g, Y[:, None])))
    jax.tree.map(assert_close, slope(stacked, X), jax.vmap(slope, (0, None))(stacked, X))
    hessian = jax.eval_shape(jax.hessian(lambda g: density(g).sum()), g)
    assert hessian.mean.mean.shape == (3, 2, 3, 2)


def test_training_reads_a_stack(stacked):
    vector, build = gj.unconstrain(stacked)
    assert_close(density(build(vector)), looped(shared_matrix))
    assert_close(density(jax.vmap(build)(vector[None]))[0], looped(shared_matrix))


def test_coordinates_are_not_taken_for_a_change_of_batch():
    def model(*batch):
        return linear(gj.Cholesky(np.broadcast_to(np.eye(2), (*batch, 2, 2))), 0)

    tree = gj.StateSpaceModel(None, model(3, 3), model(3))
    vector, build = gj.unconstrain(tree)
    assert build(vector).batch_shape == (3, 3)
    jax.tree.map(assert_close, build(vector), tree)


DOUBTFUL = {
    "axes of the batch that differ": lambda g: jax.vmap(density)(g),
    "first entries": lambda g: density(jax.tree.map(lambda leaf: leaf[0], g)),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_taking_each_leafs_first_axis_is_refused_unless_it_is_one_axis(stacked, case):
    batch = gj.MomentGaussian(stacked.mean, stacked.covariance)
    with pytest.raises(ValueError, match=r"more than one meaning.*g.expand\(g.batch_shape\)"):
        DOUBTFUL[case](batch)
    found = DOUBTFUL[case](batch.expand(batch.batch_shape))
    assert_close(found, density(batch) if found.ndim == 2 else density(batch)[0])


def test_other_changes_with_two_meanings_are_refused(stacked):
    def natural(scale):
        return gj.NaturalGaussian(scale * MEANS, scale)

    for doubtful in (
        eqx.tree_at(lambda g: g.mean, stacked, MEANS),
        jax.vmap(natural, out_axes=gj.NaturalGaussian.unchecked(0, 0, None))(SCALES),
        jax.tree.map(lambda leaf: leaf[:, None], gj.MomentGaussian([MEANS], stacked.covariance)),
    ):
        with pytest.raises(ValueError, match="more than one meaning"):
            density(doubtful)


def test_a_pickle_that_records_no_stack_can_still_be_mapped():
    state = dict(vars(jax.vmap(shared_matrix)(SCALES[:2])))
    del state["_layout"]
    old = object.__new__(gj.MomentGaussian)
    old.__setstate__(state)
    assert_close(jax.vmap(density)(old), looped(shared_matrix)[:2])


def replaced(where, module, shape):
    return eqx.tree_at(where, module, jnp.ones(shape))


def test_leaves_of_unequal_dimension_are_refused_on_use():
    g, rows = gj.MomentGaussian(np.zeros((8, 2)), gj.Diagonal([1.0, 2])), np.array([5, 6, 7])
    picked = jax.tree.map(lambda leaf: leaf[rows], g)
    for use in (
        picked.entropy,
        picked.is_valid,
        lambda: picked[0],
        lambda: gj.unconstrain(picked),
        lambda: g[0].kl_divergence(picked),
        replaced(lambda m: m.diag, low_rank(1.0), 1).logdet,
        replaced(lambda m: m.matrix, gj.Dense(MATRIX), (3, 2)).diagonal,
        replaced(lambda m: m.offset, linear(1.0), 1).is_valid,
        lambda: replaced(lambda m: m.observation.matrix, chain(1.0), (2, 1)).log_likelihood(Y),
    ):
        with pytest.raises(ValueError, match=r"unequal dimensions.*g\[rows\]"):
            use()
    with pytest.raises(ValueError, match="too few axes in `diag`"):
        jax.vmap(gj.MomentGaussian.entropy)(g[:2])
    with pytest.raises(ValueError, match=r"`mean` has \(8,\) and `covariance` has \(3,\)"):
        replaced(lambda g: g.covariance.diag, g, (3, 2)).entropy()
    for mended in (g[rows], jax.tree.map(lambda leaf: leaf[rows], g.expand(g.batch_shape))):
        assert_close(mended.entropy(), g.entropy()[:3])
