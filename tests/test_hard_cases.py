"""Inputs on which the textbook formulas lose every digit, in float32 as users run them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import assert_close, dense_of

import gaussjax as gj
from gaussjax.linalg import cholesky_update, triangularize

pytestmark = pytest.mark.usefixtures("as_users_run")


def centred(covariance):
    return gj.MomentGaussian(0.0, covariance, validate=False)


def rounded(x):
    """The float32 values, held in float64 for the oracles."""
    return np.asarray(x, np.float32).astype(float)


@jax.jit
@jax.value_and_grad
def rank_one_log_prob(diag, factor, x):
    return centred(gj.LowRank(diag, factor[:, None])).log_prob(x)


@pytest.mark.parametrize(("first", "right"), [(1e-8, -7.506815), (0, -7.506816)])
def test_low_rank_with_a_tiny_diagonal_entry(first, right):
    diag = np.array([first, 1.0, 1.0])
    value, gradient = rank_one_log_prob(diag, np.ones(3), np.array([1.5, 0.5, -1]))
    assert_allclose([value, gradient[0]], [right, 11], rtol=1e-4)
    gaussian = gj.MomentGaussian(0, gj.LowRank(diag, np.ones((3, 1))))
    assert gaussian.kl_divergence(gaussian) == 0


@pytest.mark.parametrize("shape", [(2, 1), (5, 4), (300, 6, 2), (200, 5)])
@pytest.mark.slow
def test_a_low_rank_gaussian_is_at_no_distance_from_itself(rng, shape):
    diag = 10 ** rng.uniform(-4, 1, shape[:-1])
    gaussian = centred(gj.LowRank(diag, rng.normal(size=shape)))
    assert (gaussian.kl_divergence(gaussian) == 0).all()


def test_low_rank_with_a_tiny_diagonal():
    value, _ = rank_one_log_prob(np.full(3, 1e-7), np.arange(1.0, 4), np.array([1.1, 2.2, 3.3]))
    assert_allclose(value, 11.43675, rtol=1e-4)


@pytest.mark.parametrize("build", [float, lambda variance: variance * np.eye(2)])
def test_small_kl_keeps_its_digits(build):
    p, q = (gj.MomentGaussian([0, 0], build(variance)) for variance in (5, 5.001))
    assert_allclose(p.kl_divergence(q), 1.99918e-8, rtol=1e-3)


def test_kl_between_close_matrices_is_never_negative(rng):
    p = rounded(oracles.random_structure(rng, "Dense", 5, (200,))[1])
    kl = np.asarray(centred(p).kl_divergence(centred(1.0001 * p)))
    assert_allclose(kl, 1.25e-8, rtol=0.05)


@pytest.mark.parametrize("ratio", [1.00001, 1.001])
@pytest.mark.slow
def test_kl_between_close_low_rank_matrices_is_within_a_few_roundings(rng, ratio):
    diag, factor = rng.uniform(0.5, 2, (200, 7)), rng.normal(size=(200, 7, 3))
    p, q = (gj.LowRank(diag * s**2, factor * s) for s in (1, ratio))
    right = oracles.kl_divergence(np.zeros(7), dense_of(p), 0, dense_of(q))
    kl = np.asarray(low_rank_calls(p.diag, p.factor, q.diag, q.factor, diag)["kl"])
    assert (kl >= 0).all()
    assert_close(kl, right, 8 * np.finfo(np.float32).eps)


def test_negative_pivots_and_integers():
    negative = gj.MomentGaussian(0, gj.Cholesky([[-1, 0], [0.5, 2]]))
    assert_allclose(negative.log_prob([1, 1]), -3.312274, rtol=1e-4)
    integers = gj.MomentGaussian(np.array([0, 0]), np.array([[2, 1], [1, 2]]))
    assert_allclose(integers.log_prob([0.5, 0.5]), -2.470517, rtol=1e-4)


def test_draws_from_a_singular_covariance():
    gaussian = gj.MomentGaussian(0, [[1, 1], [1, 1]])
    draws = np.asarray(gaussian.sample(jax.random.key(0), 1000))
    assert_close(draws[:, 0], draws[:, 1], 1e-6)
    assert 0.9 < draws.std() < 1.1
    assert np.isnan(gaussian.log_prob([0.5, 0.5]))


@pytest.mark.parametrize("length", [0.1, 0.3, 1.0, 3.0])
def test_gaussian_process_posterior(rng, length):
    points = np.concatenate([rng.uniform(0, 5, 50), np.linspace(0, 5, 200)])
    kernel = np.exp(-((points[:, None] - points) ** 2) / (2 * length**2))
    kernel = rounded(kernel + np.diag(np.where(np.arange(250) < 50, 1e-4, 0)))
    values = np.sin(points[:50])
    posterior = gj.MomentGaussian(0, kernel).condition(slice(0, 50), values)
    mean, covariance = oracles.condition(np.zeros(250), kernel, range(50), values)
    assert posterior.is_valid()
    assert (np.asarray(posterior.variance) >= 0).all()
    assert np.isfinite(posterior.sample(jax.random.key(0), 3)).all()
    # Each entry of the prior is rounded, and the gain multiplies that error twice.
    gain = np.abs(np.linalg.solve(kernel[:50, :50], kernel[:50, 50:])).sum(0).max()
    assert_close(posterior.covariance_matrix, covariance, 1e-5 + 1.2e-7 * (1 + gain) ** 2)
    assert_close(posterior.mean, mean, 1e-2)


def test_constructor_under_vmap_gives_independent_draws():
    gaussians = jax.vmap(lambda mean: gj.MomentGaussian(mean, np.eye(2)))(np.zeros((3, 2)))
    assert gaussians.batch_shape == (3,)
    assert len(np.unique(gaussians.sample(jax.random.key(0)))) == 6


@pytest.mark.parametrize(
    ("factor", "vector", "downdate", "right"),
    [
        (np.eye(2), [1, 1], False, [[1.414214, 0], [0.707107, 1.224745]]),
        (np.eye(2), [0.6, 0.6], True, [[0.8, 0], [-0.45, 0.661438]]),
        (np.diag([0, 1]), [1, 1], False, [[1, 0], [1, 1]]),
        ([[1e-4, 0], [1, 1]], [1e4, 1], False, [[1e4, 0], [1, 1.414214]]),
        (1e-20 * np.eye(2), [1e-20] * 2, False, [[1.414214e-20, 0], [7.07107e-21, 1.224745e-20]]),
        (1e20 * np.eye(2), [6e19] * 2, True, [[8e19, 0], [-4.5e19, 6.61438e19]]),
        (np.diag([0, 1]), [0, 0.6], True, [[0, 0], [0, 0.8]]),
    ],
)
def test_factor_updates(factor, vector, downdate, right):
    result = cholesky_update(rounded(factor), rounded(vector)[:, None], downdate)
    assert_allclose(result, right, rtol=1e-4)


@pytest.mark.parametrize("dim", [2, 70])
def test_an_impossible_downdate_is_nan_in_its_own_element(dim):
    vectors = np.eye(dim, 1) * np.array([2, 0.6])[:, None, None]
    impossible, possible = np.asarray(cholesky_update(np.eye(dim), vectors, downdate=True))
    assert np.isnan(np.diag(impossible)).all()
    assert_close(possible, np.diag([0.8] + [1] * (dim - 1)), 1e-6)


@jax.jit
@jax.grad
def gram_gradient(root):
    lower = triangularize(root)
    return (lower @ lower.T).sum()


@pytest.mark.parametrize(
    ("root", "row"),
    [([[1, 2, 0], [2, 4, 0], [0, 1, 1]], [6, 14, 2]), ([[1, 2, 0], [0, 0, 0]], [2, 4, 0])],
)
def test_triangularize_gradient_at_deficient_rank(root, row):
    assert_close(gram_gradient(rounded(root)), [row] * len(root), 1e-5)


@pytest.mark.parametrize("dim", [6, 24])
def test_triangularize_at_any_rank_and_scale(rng, dim):
    for rank in [*range(7)] * 5:
        root = rng.normal(size=(dim, rank)) @ rng.normal(size=(rank, 7))
        root = rounded(root * 10 ** rng.uniform(-15, 15))
        scale = np.abs(root).max() or 1
        lower = np.asarray(triangularize(root), float) / scale
        assert_close(lower @ lower.T, root @ root.T / scale**2, 1e-5)
        assert_close(gram_gradient(root) / scale, [2 * root.sum(0) / scale] * dim, 1e-3)


def test_ten_thousand_rank_one_updates(rng):
    vectors = rounded(rng.normal(size=(10_000, 8, 1)))
    lower, _ = jax.lax.scan(lambda lower, v: (cholesky_update(lower, v), None), jnp.eye(8), vectors)
    assert_close(lower, np.linalg.cholesky(np.eye(8) + (vectors @ vectors.mT).sum(0)), 1e-4)


def hard_low_rank(rng, count, dim, rank):
    """Well-conditioned matrices with up to `rank` tiny or zero diagonal entries, anywhere."""
    cases = []
    while len(cases) < count:
        diag, factor = rng.uniform(0.5, 2, dim), rng.normal(size=(dim, rank))
        tiny = rng.permutation(dim)[: rng.integers(rank + 1)]
        diag[tiny] = rng.choice([0, 1e-7, 1e-4], len(tiny))
        factor[:, rng.integers(rank + 2) :] = 0
        if rng.random() < 0.2:
            factor[:, 1] = factor[:, 0]
        values = np.linalg.eigvalsh(np.diag(diag) + factor @ factor.T)
        if values[0] > values[-1] / 100:
            cases.append((diag, factor))
    return map(np.array, zip(*cases, strict=True))


@jax.jit
def low_rank_calls(diag, factor, other_diag, other_factor, x):
    p, q = centred(gj.LowRank(diag, factor)), centred(gj.LowRank(other_diag, other_factor))
    gradient = jax.grad(lambda matrix: centred(matrix).log_prob(x).sum())(p.covariance)
    return {
        "log_prob": p.log_prob(x),
        "gradient": (gradient.diag, gradient.factor),
        "precision": p.precision.diagonal(),
        "kl": p.kl_divergence(q),
        "condition": p.condition(slice(0, 2), x[..., :2]),
    }


@pytest.mark.parametrize("decades", [0, 15])
@pytest.mark.slow
def test_low_rank_with_tiny_entries_at_any_scale(rng, decades):
    dim, rank = 7, 3
    (d, u), (e, v) = (hard_low_rank(rng, 200, dim, rank) for _ in range(2))
    x, s = rng.normal(size=(200, dim)), 10 ** rng.uniform(-decades, decades, (200, dim))
    results = low_rank_calls(d * s**2, u * s[..., None], e * s**2, v * s[..., None], x * s)
    p, q = d[..., None] * np.eye(dim) + u @ u.mT, e[..., None] * np.eye(dim) + v @ v.mT
    precision, solved = np.linalg.inv(p), oracles.solve(p, x)
    gradient = (solved[..., None] * solved[:, None] - precision) / 2
    log_prob = oracles.log_prob(x, 0, p) - np.log(s).sum(-1)
    assert_allclose(results["log_prob"], log_prob, rtol=1e-4, atol=1e-4)
    assert_allclose(results["kl"], oracles.kl_divergence(0 * x, p, 0, q), rtol=1e-4)
    assert_allclose(results["precision"] * s**2, np.diagonal(precision, 0, 1, 2), rtol=1e-4)
    assert_close(np.asarray(results["gradient"][0]) * s**2, np.diagonal(gradient, 0, 1, 2), 1e-4)
    assert_close(np.asarray(results["gradient"][1]) * s[..., None], 2 * gradient @ u, 1e-4)
    mean, covariance = oracles.moments_of(results["condition"])
    right_mean, right_covariance = oracles.condition(0 * x, p, [0, 1], x[:, :2])
    assert_close(mean / s[:, 2:], right_mean, 1e-4)
    assert_close(covariance / s[:, 2:, None] / s[:, None, 2:], right_covariance, 1e-4)


def test_low_rank_with_long_parallel_columns():
    lengths = np.repeat([1, 1e2, 1e3, 1e4], 50)
    diag, factor = np.ones((200, 7)), lengths[:, None, None] * np.ones((7, 3))
    results = low_rank_calls(diag, factor, diag, factor, 0 * diag)
    right = -(np.log1p(21 * lengths**2) + 7 * np.log(2 * np.pi)) / 2
    assert_allclose(results["log_prob"], right, rtol=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_low_rank_precision_with_tiny_entries(rng):
    (d, u), (e, v) = (hard_low_rank(rng, 200, 7, 3) for _ in range(2))
    p, q = centred(gj.LowRank(d, u).inverse()), centred(gj.LowRank(e, v))
    first, second, zero = dense_of(p.covariance), dense_of(q.covariance), np.zeros(7)
    forward, backward = jax.jit(lambda p, q: (p.kl_divergence(q), q.kl_divergence(p)))(p, q)
    assert_allclose(forward, oracles.kl_divergence(zero, first, 0, second), rtol=1e-4)
    assert_allclose(backward, oracles.kl_divergence(zero, second, 0, first), rtol=1e-4)


@pytest.mark.parametrize("kind", ["Dense", "Cholesky"])
def test_rescaling_coordinates_rescales_the_answer(rng, kind):
    p, q = (oracles.random_structure(rng, "Dense", 4, (100,))[1] for _ in range(2))
    x, s = rng.normal(size=(100, 4)), 10 ** rng.uniform(-15, 15, (100, 4))

    def scaled(matrix):
        matrix = matrix * s[..., None] * s[:, None]
        return centred(matrix if kind == "Dense" else gj.Cholesky(np.linalg.cholesky(matrix)))

    log_prob, kl, conditional = jax.jit(
        lambda p, q, x: (p.log_prob(x), p.kl_divergence(q), p.condition([3, 1], x[:, 3::-2]))
    )(scaled(p), scaled(q), x * s)
    assert_close(log_prob + np.log(s).sum(-1), oracles.log_prob(x, 0, p), 1e-5)
    assert_allclose(kl, oracles.kl_divergence(0 * x, p, 0, q), rtol=1e-4)
    mean, covariance = oracles.moments_of(conditional)
    right_mean, right_covariance = oracles.condition(0 * x, p, [3, 1], x[:, 3::-2])
    assert_close(mean / s[:, ::2], right_mean, 1e-4)
    assert_close(covariance / s[:, ::2, None] / s[:, None, ::2], right_covariance, 1e-4)


def singular_roots(rng, count, dim):
    """Roots of every rank from 2 to dim - 1, whose first two rows are far from dependent."""
    roots = rng.normal(size=(count, dim, dim))
    roots[:, :2] = 0.2 * roots[:, :2] + 2 * np.eye(2, dim)
    roots *= np.arange(dim) < rng.integers(2, dim, (count, 1, 1))
    roots[::5, 3] = 0
    return roots


def test_singular_covariances_at_any_scale(rng):
    dim = 12
    roots, s = singular_roots(rng, 200, dim), 10 ** rng.uniform(-12, 12, (200, dim))
    matrix, scales = roots @ roots.mT, s[..., None] * s[:, None]
    gaussian = gj.MomentGaussian(0, matrix * scales)
    assert_close(dense_of(gaussian.factorize().covariance) / scales, matrix, 1e-4)
    conditional = gaussian.condition(slice(0, 2), s[:, :2])
    right = oracles.condition(np.zeros(dim), matrix, [0, 1], np.ones(2))[1]
    assert np.asarray(conditional.is_valid()).all()
    assert_close(dense_of(conditional.covariance) / scales[:, 2:, 2:], right, 1e-4)


@pytest.mark.parametrize("kind", ["Dense", "Cholesky"])
def test_derivatives_at_singular_covariances_along_directions_that_keep_the_rank(rng, kind):
    roots = singular_roots(rng, 100, 5)
    change = (
        rng.normal(size=roots.shape) * roots.any(1, keepdims=True) * roots.any(2, keepdims=True)
    )
    a = rng.normal(size=(5, 5))

    def actual(roots):
        gaussian = centred(
            roots @ roots.mT if kind == "Dense" else gj.Cholesky(triangularize(roots))
        )
        results = gaussian.factorize(), gaussian.affine(a), gaussian.condition([1, 0], 1.0)
        return [result.covariance_matrix for result in results]

    def expected(roots):
        matrix = roots @ roots.mT
        return matrix, a @ matrix @ a.T, oracles.condition(np.zeros(5), matrix, [1, 0], 1)[1]

    tangents = jax.jit(lambda *pair: jax.jvp(actual, pair[:1], pair[1:])[1])(roots, change)
    above, below = expected(roots + 1e-6 * change), expected(roots - 1e-6 * change)
    for tangent, high, low in zip(tangents, above, below, strict=True):
        assert_close(tangent, (high - low) / 2e-6, 1e-3)


def leaf_scales(structure, stddev):
    """What multiplies each leaf when the coordinates are multiplied by `stddev`."""
    if isinstance(structure, gj.Inverse):
        return leaf_scales(structure.inverse(), 1 / stddev)
    rows = stddev[..., None]
    scales = {"diag": stddev**2, "matrix": rows * rows.mT, "lower": rows, "factor": rows}
    return [scales[name] for name in structure.event_ndims]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Dense", "Cholesky"),
        ("Cholesky", "Diagonal"),
        ("Diagonal.inverse", "Diagonal"),
        ("LowRank", "Diagonal.inverse"),
    ],
)
def test_rescaling_coordinates_rescales_the_gradient(rng, first, second):
    pair = [oracles.random_structure(rng, kind, 4, (50,))[0] for kind in (first, second)]
    x, (leaves, tree) = rng.normal(size=(50, 4)), jax.tree.flatten(pair)

    @jax.jit
    @jax.grad
    def gradient(leaves, x):
        p, q = map(centred, tree.unflatten(leaves))
        return (p.kl_divergence(q) + q.log_prob(x)).sum()

    stddev = 10 ** rng.choice([-15.0, -8, 0, 8, 15], (50, 4))
    scales = [scale for structure in pair for scale in leaf_scales(structure, stddev)]
    scaled = [np.asarray(leaf) * scale for leaf, scale in zip(leaves, scales, strict=True)]
    results = gradient(scaled, x * stddev), scales, gradient(leaves, x)
    for actual, scale, right in zip(*results, strict=True):
        assert_close(np.asarray(actual) * scale, right, 1e-4)


@pytest.mark.parametrize(
    "build", [gj.Diagonal, lambda d: gj.LowRank(d / 2, np.sqrt(d / 2)[:, None])]
)
def test_kl_between_distant_scales(build):
    p, q = (centred(build(np.array([variance]))) for variance in (1e-30, 1e30))
    assert_allclose(p.kl_divergence(q), (60 * np.log(10) - 1) / 2, rtol=1e-4)


def test_conditionals_of_singular_covariances_stay_valid(rng):
    """One in a few hundred has rounding well beyond its own variances."""
    roots = rng.normal(size=(5000, 8, 4)).astype(np.float32)
    conditional = gj.MomentGaussian(0, roots @ roots.mT).condition(slice(0, 3), 0)
    assert np.asarray(conditional.is_valid()).all()


@pytest.mark.parametrize(
    ("diag", "factor", "added"),
    [
        ([0, 1e-8, 1], [[1, 0], [1, 1], [0, 2]], [1, 0, 3]),
        # A product of these columns rounds the identity away, and the last row then needs it.
        ([1, 1, 1], [[1e4, 1e4], [1e4, 1e4], [1, -1]], [1, 1, 0]),
        ([1e31, 1e-9, 1], [[0], [1e-5], [1]], [1e9, 1e9, -0.1]),
    ],
)
def test_adding_a_diagonal_to_an_inverse_of_low_rank(diag, factor, added):
    diag, factor, added = map(rounded, (diag, factor, added))
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workdps(80):
        columns = mpmath.matrix(factor.tolist())
        covariance = (mpmath.diag(diag) + columns * columns.T) ** -1 + mpmath.diag(added)
        right = np.array((covariance**-1).tolist(), float)
    result = gj.LowRank(diag, factor).inverse().add_diagonal(added).inverse().to_dense()
    scales = np.sqrt(np.outer(*[np.diag(right)] * 2))
    assert_allclose(result / scales, right / scales, atol=1e-5)


def test_imputing_from_coordinates_that_nearly_determine_each_other():
    def mean(lower):
        joint = gj.MomentGaussian(0.0, gj.Cholesky(lower))
        return joint.impute([1, 1 + 2**-20, 0], [True, True, False]).mean[2]

    # The mean is L20 z0 + L21 z1, where z0 = 1 / L00 and z1 = (x1 - L10 z0) / L11 are both 1.
    gradient = jax.grad(mean)(np.float32([[1, 0, 0], [1, 2**-20, 0], [2, 3, 1]]))
    big = 3 * 2**20
    assert_allclose(gradient, [[big - 2, 0, 0], [-big, -big, 0], [1, 1, 0]], 1e-4, 1e-4)


@pytest.mark.parametrize("kind", oracles.KINDS)
@pytest.mark.slow
def test_a_singular_gaussian_is_infinitely_far_from_any_other(rng, kind):
    other = centred(oracles.random_structure(rng, kind, 2)[0])
    for singular in (gj.Diagonal([0, 1]), gj.Cholesky([[[0, 0], [1, 1]], [[1, 0], [1, 0]]])):
        assert (centred(singular).kl_divergence(other) == np.inf).all()
