"""`LinearGaussian` against textbook formulas: every route of `update`, and the other calls."""

import jax
import jax.numpy as jnp
import linear_oracles as textbook
import numpy as np
import oracles
import pytest
from linear_oracles import assert_all_close, assert_same_function, kind_of, moments, summary
from oracles import assert_close, random_gaussian, random_structure

import gaussjax as gj

D = 3
# With D unknowns: fewer rows, more rows, and enough to count as tall.
FEW, MORE, TALL = 2, 4, 9


def random_model(rng, kind, k, d=D):
    noise, dense = random_structure(rng, kind, k)
    matrix, offset = rng.normal(size=(k, d)), rng.normal(size=k)
    return gj.LinearGaussian(matrix, noise, offset, validate=False), matrix, dense, offset


@pytest.mark.parametrize(
    ("form", "prior_kind", "noise_kind", "k", "result"),
    [
        ("moment", "Dense", "LowRank", FEW, "Cholesky"),
        ("moment", "Dense", "Diagonal", TALL, "Cholesky"),
        ("moment", "Diagonal", "Cholesky.inverse", FEW, "LowRank.inverse"),
        ("moment", "Cholesky", "LowRank", TALL, "Cholesky"),
        ("moment", "LowRank", "Dense.inverse", FEW, "Cholesky"),
        ("moment", "Dense.inverse", "Cholesky", FEW, "Cholesky"),
        ("moment", "Cholesky.inverse", "Diagonal.inverse", TALL, "Cholesky.inverse"),
        ("moment", "Diagonal.inverse", "LowRank.inverse", MORE, "Cholesky"),
        ("moment", "LowRank.inverse", "Diagonal", FEW, "LowRank.inverse"),
        ("natural", "Dense.inverse", "Cholesky", FEW, "Dense.inverse"),
        ("natural", "Diagonal.inverse", "Dense", MORE, "Cholesky.inverse"),
    ],
)
def test_update_of_a_batch_of_y_shares_one_covariance(rng, form, prior_kind, noise_kind, k, result):
    prior, mean, covariance = random_gaussian(rng, prior_kind, D, form=form)
    model, matrix, noise, offset = random_model(rng, noise_kind, k)
    y = rng.normal(size=(5, k))

    @jax.jit
    def run(model, prior):
        update = model.update(prior, y)
        return update.posterior, summary(update)

    posterior, actual = run(model, prior)
    mean, covariance, evidence = textbook.update(mean, covariance, matrix, noise, y - offset)
    assert_all_close(actual, (mean, np.broadcast_to(covariance, (5, D, D)), evidence))
    assert type(posterior) is type(prior)
    assert kind_of(posterior.covariance) == result
    assert posterior.covariance.batch_shape == ()


@pytest.mark.parametrize(
    ("form", "prior_kind", "noise_kind", "k"),
    [("moment", "LowRank", "Dense", FEW), ("natural", "Dense.inverse", "Diagonal", MORE)],
)
def test_every_route_to_the_posterior_agrees(rng, form, prior_kind, noise_kind, k):
    prior, mean, covariance = random_gaussian(rng, prior_kind, D, form=form)
    model, matrix, noise, offset = random_model(rng, noise_kind, k)
    y = rng.normal(size=k)

    @jax.jit
    def run(model, prior):
        joint, outputs = model.joint(prior), slice(D, None)
        backward = gj.LinearGaussian.from_joint(joint, outputs)
        evidence = model.marginal(prior).log_prob(y)
        return [
            (*moments(joint.condition(outputs, y)), joint.marginal(outputs).log_prob(y)),
            (*moments(model.reverse(prior)(y)), evidence),
            (*moments(backward(y)), evidence),
            summary(prior.product(model.likelihood(y))),
        ]

    for route in run(model, prior):
        assert_all_close(route, textbook.update(mean, covariance, matrix, noise, y - offset))


@pytest.mark.parametrize("kind", ["Cholesky", "Cholesky.inverse"])
def test_rows_fed_one_by_one_equal_rows_fed_at_once(rng, kind):
    prior, mean, covariance = random_gaussian(rng, kind, D)
    matrix, y = rng.normal(size=(TALL, D)), rng.normal(size=TALL)

    def step(belief, row):
        return tuple(gj.LinearGaussian(row[0][None], 0.5).update(belief, row[1]))

    posterior, evidences = jax.lax.scan(step, prior, (matrix, y))
    expected = textbook.update(mean, covariance, matrix, 0.5 * np.eye(TALL), y)
    assert_all_close((*moments(posterior), evidences.sum()), expected)


def test_batches_of_prior_model_and_y_broadcast(rng):
    prior, mean, covariance = random_gaussian(rng, "Diagonal", D, (2, 1, 1))
    noise, dense = random_structure(rng, "Diagonal", TALL, (4,))
    matrix, y = rng.normal(size=(3, 1, TALL, D)), rng.normal(size=(4, TALL))
    run = jax.jit(lambda: summary(gj.LinearGaussian(matrix, noise).update(prior, y)))
    assert_all_close(run(), textbook.update(mean, covariance, matrix, dense, y))


def test_forward_calls(rng):
    prior, mean, covariance = random_gaussian(rng, "Dense", D, (2,))
    first, a, q, b = random_model(rng, "Diagonal", TALL)
    second, c, r, e = random_model(rng, "Cholesky", FEW, TALL)

    @jax.jit
    def run(first, second, prior):
        chain, tall = first.then(second), first.marginal(prior)
        parameters = chain.matrix, chain.offset, chain.noise.to_dense()
        return tall.covariance, parameters, moments(tall), moments(first.expand(2)[1](mean[0]))

    tall, *actual = run(first, second, prior)
    assert kind_of(tall) == "LowRank"
    expected = (c @ a, c @ b + e, c @ q @ c.T + r), (mean @ a.T + b, a @ covariance @ a.T + q)
    assert_all_close(actual, (*expected, (a @ mean[0] + b, q)))


@pytest.mark.parametrize(
    ("form", "kind"),
    [("moment", "Diagonal"), ("moment", "LowRank"), ("natural", "Dense.inverse")],
)
def test_from_joint_is_condition_as_a_map(rng, form, kind):
    joint, mean, covariance = random_gaussian(rng, kind, 5, (3,), form)
    indices, values = np.array([3, 0]), rng.normal(size=2)
    run = jax.jit(lambda g, indices: moments(gj.LinearGaussian.from_joint(g, indices)(values)))
    assert_all_close(run(joint, indices), oracles.condition(mean, covariance, indices, values))


def test_from_joint_needs_no_mean_in_natural_form():
    # exp(-(y - 2 x - 3)^2 / 2), up to a constant.
    factor = gj.NaturalGaussian([-6.0, 3.0], [[4.0, -2.0], [-2.0, 1.0]], validate=False)
    model = gj.LinearGaussian.from_joint(factor, 0)
    assert_all_close((model.matrix[0, 0], model.offset[0], model.noise.to_dense()[0, 0]), (2, 3, 1))


# Each builds a structure and its matrix from a lower triangular array.
BUILDERS = {
    "Cholesky": (gj.Cholesky, lambda root: root @ root.T),
    "Dense": (lambda root: root @ root.T, lambda root: root @ root.T),
    "Diagonal": (
        lambda root: gj.Diagonal(jnp.diag(root) ** 2),
        lambda root: np.diag(np.diag(root) ** 2),
    ),
    "Cholesky.inverse": (
        lambda root: gj.Cholesky(root).inverse(),
        lambda root: np.linalg.inv(root @ root.T),
    ),
}


def random_root(rng, dim, zero_columns=()):
    root = np.tril(rng.normal(size=(dim, dim)), -1) / np.sqrt(dim)
    root += np.diag(rng.uniform(0.7, 1.5, dim))
    root[:, list(zero_columns)] = 0
    return root


@pytest.mark.parametrize(
    ("prior_kind", "noise_kind", "k", "d", "exact"),
    [
        ("Dense", "Dense", MORE, D, [1, 3]),
        ("Dense", "Diagonal", TALL, D, [2, 7]),
        ("Diagonal", "Diagonal", 3, 5, [0, 2]),
        ("Cholesky.inverse", "Dense", MORE, D, [1, 3]),
        ("Cholesky", "Diagonal", 3, 70, [0, 2]),
    ],
)
@pytest.mark.slow
def test_zero_and_singular_noise_and_priors_with_gradients(
    rng, prior_kind, noise_kind, k, d, exact
):
    (prior, dense_prior), (noise, dense_noise) = BUILDERS[prior_kind], BUILDERS[noise_kind]

    def function(mean, root, matrix, noise_root, y):
        model = gj.LinearGaussian(matrix, noise(noise_root))
        return summary(model.update(gj.MomentGaussian(mean, prior(root)), y))

    def oracle(mean, root, matrix, noise_root, y):
        return textbook.update(mean, dense_prior(root), matrix, dense_noise(noise_root), y)

    def case(matrix, exact, known=()):
        roots = random_root(rng, d, known), random_root(rng, k, exact)
        return rng.normal(size=d), roots[0], matrix, roots[1], rng.normal(size=k)

    general, selecting = rng.normal(size=(2, k, d))
    selecting[exact] = np.eye(d)[[1, 0][: len(exact)]]
    cases = [case(general, []), case(general, exact), case(selecting, exact)]
    if prior_kind != "Cholesky.inverse":
        cases += [case(general, [], known=[1]), case(general, exact[:1], known=[1])]
    assert_same_function(rng, function, oracle, *cases)


@pytest.mark.parametrize(("kind", "k"), [("Cholesky", FEW), ("Cholesky", TALL), (None, TALL)])
def test_redundant_exact_rows_give_nan_in_that_element_alone(rng, kind, k):
    matrix = rng.normal(size=(2, k, D))
    matrix[0, 1] = 0.3 * matrix[0, 0]
    model = gj.LinearGaussian(matrix, gj.Diagonal(1.0 * (np.arange(k) > 1)), validate=False)
    prior = kind and random_gaussian(rng, kind, D)[0]
    for part in jax.jit(lambda: summary(model.update(prior, matrix.sum(-1))))():
        assert np.isnan(part[0]).all() and np.isfinite(part[1]).all()


def test_exact_rows_on_a_factored_precision(rng):
    prior, mean, covariance = random_gaussian(rng, "Cholesky.inverse", D)
    matrix, y = rng.normal(size=(TALL, D)), rng.normal(size=(2, TALL))
    variances = np.array([np.arange(TALL) % 5, np.ones(TALL)])
    run = jax.jit(
        lambda: summary(gj.LinearGaussian(matrix, gj.Diagonal(variances)).update(prior, y))
    )
    noise = variances[..., None] * np.eye(TALL)
    assert_all_close(run(), textbook.update(mean, covariance, matrix, noise, y))


def test_second_derivative_in_the_noise(rng):
    prior, mean, covariance = random_gaussian(rng, "Cholesky", D)
    matrix, y = rng.normal(size=(FEW, D)), rng.normal(size=FEW)
    hessian = jax.hessian(lambda r: gj.LinearGaussian(matrix, r).update(prior, y).log_evidence)
    inverse = np.linalg.inv(matrix @ covariance @ matrix.T + 0.5 * np.eye(FEW))
    solved = inverse @ (y - matrix @ mean)
    assert_close(jax.jit(hessian)(0.5), (inverse**2).sum() / 2 - solved @ inverse @ solved)


@pytest.mark.parametrize(
    ("kind", "form"), [("Dense", "moment"), ("Diagonal", "natural"), (None, None)]
)
def test_tall_update_makes_no_square_array(rng, kind, form):
    n, prior = 501, kind and random_gaussian(rng, kind, D, form=form)[0]

    def loss(matrix, variances, y):
        model = gj.LinearGaussian(matrix, gj.Diagonal(variances))
        posterior, evidence = model.update(prior, y, y > 0)
        return posterior.mean.sum() + evidence

    arguments = np.ones((n, D)), np.ones(n), np.ones(n)
    textbook.assert_nothing_square(n, jax.grad(loss, (0, 1, 2)), *arguments)


def test_few_rows_on_a_diagonal_prior_make_no_square_array():
    def twice(variances, matrix):
        model = gj.LinearGaussian(matrix, 1.0)
        first = model.update(gj.MomentGaussian(0.0, gj.Diagonal(variances)), 1.0)
        return model.update(first.posterior, 2.0).posterior.variance

    textbook.assert_nothing_square(501, twice, np.ones(501), np.ones((FEW, 501)))


# Prior mean, prior variances, H, R, y and mask.
HARD_CASES = {
    "base": ([0], [1], [[1]], [[1]], [1], None),
    "vague prior": ([0], [1e8], [[1]], [[1]], [1], None),
    "sharp sensor": ([0], [1], [[1]], [[1e-6]], [1], None),
    "exact sensor": ([0], [1], [[1]], [[0]], [1], None),
    "small units": ([0], [1e-12], [[1]], [[1e-12]], [1e-6], None),
    "far from zero": ([1e4], [1], [[1]], [[1]], [1e4 + 1], None),
    "vague trend": ([0, 0], [1e6, 1e6], [[1, 0]], [[0.01]], [1], None),
    "known slope": ([0, 1], [1, 0], [[1, 0]], [[1]], [1], None),
    "missing sensor": ([0], [1], [[1], [1]], [[1, 0.5], [0.5, 1]], [np.nan, 1], [False, True]),
    "mixed units": ([0, 0], [1e6, 1e-6], np.eye(2), np.diag([1e6, 1e-6]), [1e3, 1e-3], None),
}


@jax.jit
def update_each_way(mean, variances, matrix, noise, y, mask):
    diagonal = gj.Diagonal(jnp.diag(noise))
    pairs = (gj.Diagonal(variances), diagonal), (jnp.diag(variances), noise)
    updates = [
        gj.LinearGaussian(matrix, noise).update(gj.MomentGaussian(mean, prior), y, mask)
        for prior, noise in pairs
    ]
    return [(posterior.mean, posterior.variance, evidence) for posterior, evidence in updates]


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_in_float32(as_users_run, case):
    *arrays, mask = HARD_CASES[case]
    arrays, mask = [np.float32(array) for array in arrays], mask and np.array(mask)
    mean, variances, *model = (array.astype(float) for array in arrays)
    mean, covariance, evidence = textbook.update(mean, np.diag(variances), *model, mask)
    for actual in update_each_way(*arrays, mask):
        for one, other in zip(actual, (mean, np.diag(covariance), evidence), strict=True):
            assert one.dtype == np.float32
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-30)


def test_natural_prior_far_from_zero_in_float32(as_users_run):
    prior = gj.NaturalGaussian(1e4, 1.0, validate=False)
    evidence = gj.LinearGaussian(1.0, 1.0, validate=False).update(prior, 1e4 + 1).log_evidence
    assert_close(evidence, -(0.5 + np.log(4 * np.pi)) / 2, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: gj.LinearGaussian(np.ones(3), 1.0), "one row"),
        (lambda model: gj.LinearGaussian(np.ones((2, 3)), np.ones(2)), "Diagonal"),
        (lambda model: gj.LinearGaussian(np.ones((2, 3)), np.eye(3)), "`noise` must be 2 x 2"),
        (lambda model: gj.LinearGaussian(np.ones((2, 3)), 1.0, np.ones(3)), "`offset`"),
        (lambda model: gj.LinearGaussian(np.ones((2, 3)), -1.0), "negative variance"),
        (lambda model: gj.LinearGaussian.from_joint(np.eye(2), 0), "must be a Gaussian"),
        (lambda model: gj.LinearGaussian(gj.Diagonal([1.0]), 1.0), "`matrix`"),
        (lambda model: model(np.ones(2)), "`x` must have shape"),
        (lambda model: model.update(None, np.ones(3)), "`y` must have shape"),
        (lambda model: model.update(None, np.ones(2), [1, 0]), "must be boolean"),
        (lambda model: model.update(None, np.ones(2), [True]), "`mask` must have shape"),
        (lambda model: model.update(np.ones(3), np.ones(2)), "`prior` must be a Gaussian"),
        (lambda model: model.marginal(gj.NaturalGaussian.flat(2)), "dimension 3"),
        (lambda model: model.then(model), "2 columns"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gj.LinearGaussian(np.ones((2, 3)), 1.0, validate=False))
