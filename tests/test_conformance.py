"""Every structure passes `check_structure`, and that suite catches one that is wrong."""

import pickle
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import BUILDERS, FURTHER_BUILDERS, Toeplitz, assert_all_close, random_structure
from test_structures import check_every_call

import gaussjax as gj
from gaussjax.testing import check_structure


@pytest.mark.parametrize("kind", [*BUILDERS, *FURTHER_BUILDERS, "shifted Kronecker.inverse"])
@pytest.mark.slow
def test_the_structures_conform(rng, kind):
    dim = 10 if "Posterior" in kind else 4
    check_structure(random_structure(rng, kind, dim, (2,) * (kind == "Toeplitz"))[0])


@pytest.mark.slow
def test_a_singular_structure_conforms(rng):
    check_structure(gj.LowRank(None, rng.normal(size=(7, 2))))


@pytest.mark.parametrize("inverted", ["", ".inverse"])
@pytest.mark.parametrize("kind", FURTHER_BUILDERS)
@pytest.mark.slow
def test_values_against_numpy(rng, kind, inverted):
    check_every_call(rng, *random_structure(rng, kind + inverted, 6, (2,)))


@pytest.mark.parametrize("kind", FURTHER_BUILDERS)
def test_stacks_indexing_and_pickles(rng, kind):
    structure, matrix = random_structure(rng, kind, 4, (3,))
    stack = jax.vmap(lambda c: c * structure)(jnp.array([1.0, 2.0]))
    right = np.stack([matrix, 2 * matrix])
    assert stack.batch_shape == (2, 3)
    oracles.assert_close(pickle.loads(pickle.dumps(stack)).to_dense(), right)
    assert_all_close({"element": stack[1, 2]}, {"element": right[1, 2]})


class WrongProduct(Toeplitz):
    def matmat(self, columns):
        return self.column[..., :1, None] * columns


class WrongSlope(Toeplitz):
    def diagonal(self):
        return jax.lax.stop_gradient(self.column[..., :1]) + jnp.zeros(self.dim)


class Unbatched(Toeplitz):
    def to_dense(self):
        return jax.scipy.linalg.toeplitz(self.column.reshape(-1, self.dim)[0])


class Undeclared(Toeplitz):
    event_ndims: ClassVar = {}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (WrongProduct, r"matvec \(value\)"),
        (WrongSlope, r"in: diagonal \(derivative\)\."),
        (Unbatched, "leading batch axes"),
        (Undeclared, "event_ndims"),
    ],
)
def test_a_wrong_structure_is_caught(kind, message, monkeypatch):
    # Two calls are enough to show it.
    calls = {name: gj.testing._ANY_RANK[name] for name in ("diagonal", "matvec")}
    monkeypatch.setattr(gj.testing, "_ANY_RANK", calls)
    monkeypatch.setattr(gj.testing, "_DEFINITE", {})
    with pytest.raises(AssertionError, match=message):
        check_structure(kind(jnp.array([2.0, 1.0, 0.5])))


def test_training_refuses_a_structure_with_no_coordinates_by_name():
    gaussian = gj.MomentGaussian(0, Toeplitz([2, 1, 0]))
    for train in (gj.unconstrain, lambda g: gj.fit(lambda g: g.entropy(), g, steps=1)):
        with pytest.raises(ValueError, match="`Toeplitz` cannot be trained"):
            train(gaussian)


@pytest.mark.slow
def test_a_users_structure_as_noise_and_in_a_chain(rng):
    noise, matrix = random_structure(rng, "Toeplitz", 3)
    a, y = rng.normal(size=(3, 3)) / 2, rng.normal(size=(5, 3))

    @jax.jit
    def run(noise):
        prior, model = gj.MomentGaussian(1.0, noise), gj.LinearGaussian(a, noise)
        chain = gj.StateSpaceModel(prior, model, model)
        posterior = model.update(prior, y[0]).posterior
        return chain.log_likelihood(y), posterior.mean, model.likelihood(y[0]).shift

    for got, right in zip(run(noise), run(gj.Dense(matrix)), strict=True):
        oracles.assert_close(got, right)


@pytest.mark.parametrize(
    "kind", ["Isotropic", "Gram", "BlockDiagonal", "Kronecker", "shifted Kronecker"]
)
@pytest.mark.slow
def test_training_keeps_the_structure_and_finds_the_target(rng, kind):
    (start, *_), (target, *_) = (oracles.random_gaussian(rng, kind, 6) for _ in range(2))
    vector, build = gj.unconstrain(start)
    assert build(rng.normal(size=(5, len(vector)))).is_valid().all()
    fitted, losses = gj.fit(lambda g: g.kl_divergence(target), start, steps=200)
    assert jax.tree.structure(fitted) == jax.tree.structure(start)
    assert losses[-1] < 1e-6 * losses[0]


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ("Isotropic", "Isotropic", "Isotropic"),
        ("Isotropic", "Diagonal", "Diagonal"),
        ("Isotropic", "Kronecker", "Kronecker"),
        ("Isotropic.inverse", "Kronecker", "Kronecker"),
        ("Isotropic", "BlockDiagonal", "BlockDiagonal"),
        ("Diagonal", "BlockDiagonal", "BlockDiagonal"),
        ("BlockDiagonal", "BlockDiagonal", "BlockDiagonal"),
        ("Gram", "Gram", "Gram"),
        ("Gram", "Diagonal", "LowRank"),
        ("Gram", "LowRank", "LowRank"),
        ("LowRankPosterior", "LowRank", "LowRankPosterior"),
        ("LowRank.inverse", "LowRank", "LowRankPosterior.inverse"),
        ("Kronecker", "Diagonal", "Cholesky"),
        ("Toeplitz", "Cholesky", "Dense"),
    ],
)
def test_a_sum_is_held_in_the_cheapest_structure(rng, first, second, kind):
    (a, a_matrix), (b, b_matrix) = (random_structure(rng, each, 6) for each in (first, second))
    for total in (a + b, b + a):
        assert oracles.kind_of(total) == kind
        assert_all_close({"sum": total}, {"sum": a_matrix + b_matrix})


def test_operators_take_what_arrays_take(rng):
    m, matrix = random_structure(rng, "LowRank", 3)
    x, c = rng.normal(size=(4, 3, 3)), np.array([1.0, 2.0])
    results = {"vector": m @ [1, 2, 3], "right": m @ x, "left": x @ m, "row": jnp.ones(3) @ m}
    results |= {"numpy": np.float64(2) * m, "batch": jnp.asarray(c) * m, "integer": m * 3}
    expected = {"vector": matrix @ [1, 2, 3], "right": matrix @ x, "left": x @ matrix}
    expected |= {"row": matrix.sum(0), "numpy": 2 * matrix, "integer": 3 * matrix}
    assert_all_close(results, expected | {"batch": c[:, None, None] * matrix})
    assert np.isnan(jax.jit(lambda c: (c * m).to_dense())(-1.0)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: -1 * m, ValueError, "must not be negative"),
        (lambda m: m * m, ValueError, "`multiple` must be an array"),
        (lambda m: m + 1.0, TypeError, "add_diagonal"),
        (lambda m: m + gj.Isotropic(1, 2), ValueError, "dimension 3"),
        (lambda m: m @ np.ones((2, 3)), ValueError, r"`x` must have shape \(\.\.\., 3"),
        (lambda m: m @ m, ValueError, "to_dense"),
        (lambda m: m.compress(-1), ValueError, "`rank`"),
        (lambda m: gj.Isotropic(1.0, 2.5), ValueError, "`dim`"),
        (lambda m: gj.BlockDiagonal(), ValueError, "needs a block"),
        (lambda m: gj.BlockDiagonal([m, m]), ValueError, r"\*blocks"),
        (lambda m: gj.BlockDiagonal(m, [1, 2]), ValueError, r"blocks\[1\]"),
        (lambda m: gj.Kronecker(m, np.ones((2, 3))), ValueError, "`b` must be square"),
        (lambda m: gj.MomentGaussian(0, gj.Kronecker(m, m, -1)), ValueError, "negative `shift`"),
        (lambda m: gj.MomentGaussian(0, gj.BlockDiagonal(m, -1)), ValueError, "block 1"),
        (lambda m: gj.MomentGaussian(0, gj.Isotropic(-1, 2)), ValueError, "negative variance"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(gj.Diagonal([1.0, 2.0, 3.0]))


@pytest.mark.slow
@pytest.mark.parametrize("form", oracles.FORMS)
def test_blocks_stay_blocks_on_any_slice(rng, form):
    kinds = [("Dense", 3), ("LowRank.inverse", 4), ("Isotropic", 2)]
    blocks = gj.BlockDiagonal(*(random_structure(rng, *each)[0] for each in kinds))
    mean, covariance = rng.normal(size=9), oracles.dense_of(blocks)
    gaussian = gj.MomentGaussian(mean, blocks)
    gaussian = gaussian if form == "moment" else gaussian.to_natural()
    for indices in (slice(2, 5), slice(3, 7), [7, 1]):
        chosen = np.arange(9)[indices]
        results = {"part": gaussian.marginal(indices), "rest": gaussian.condition(indices, 1.0)}
        part = mean[chosen], oracles.block(covariance, chosen, chosen)
        rest = oracles.condition(mean, covariance, chosen, 1.0)
        assert_all_close(results, {"part": part, "rest": rest})
        kept = {type(each.covariance) is gj.BlockDiagonal for each in results.values()}
        assert kept == {isinstance(indices, slice)}


@pytest.mark.parametrize("kind", FURTHER_BUILDERS)
@pytest.mark.slow
def test_strict_settings_and_shards(rng, kind):
    gaussian, mean, covariance = oracles.random_gaussian(rng, kind, 6, (4,))
    gaussian, x = gaussian.expand(4), rng.normal(size=6)
    mesh, rows = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")), jax.P("rows")

    def loss(g):
        return (g.log_prob(x) + g.kl_divergence(g.affine(2.0))).sum(keepdims=True)

    run = jax.shard_map(
        lambda g: (loss(g), jax.grad(lambda g: loss(g)[0])(g).mean), in_specs=rows, out_specs=rows
    )
    gaussian = jax.device_put(gaussian, jax.NamedSharding(mesh, rows))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.set_mesh(mesh):
        value, slope = jax.jit(run)(gaussian)
    kl = oracles.kl_divergence(mean, covariance, 2 * mean, 4 * covariance)
    oracles.assert_close(value, oracles.log_prob(x, mean, covariance) + kl)
    oracles.assert_close(slope, oracles.solve(covariance, x - 3 * mean / 4))
