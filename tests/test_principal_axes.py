"""`principal_axes` and Wasserstein distances in very different units, and at repeated variances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

mpmath = pytest.importorskip("mpmath")
pytestmark = pytest.mark.usefixtures("as_users_run")
EYE = np.eye(3, dtype=np.float32)
COUPLING = np.float32([[1, 2, 3], [2, -1, 1], [3, 1, 2]])


def exact(kind, leaves):
    first, last = (mpmath.matrix(np.float64(leaves[i]).tolist()) for i in (0, -1))
    if kind == "Dense":
        return first
    return last * last.T + (mpmath.diag(list(first)) if kind == "LowRank" else 0)


def with_slope(function, leaves, tangents):
    """A function of float64 leaves and its derivative, by differences in many digits."""
    with mpmath.workdps(60):
        step = 2.0**-27
        moved = [
            np.float64(x) + step * np.float64(t) for x, t in zip(leaves, tangents, strict=True)
        ]
        here, there = np.array(function(leaves)), np.array(function(moved))
        return np.array(here, float), np.array((there - here) / step, float)


def graded(rng, kind, spread, dim=4):
    """Leaves whose coordinates' scales differ by up to `spread`, in any order."""
    scales = rng.permutation(np.geomspace(spread**-0.5, spread**0.5, dim))[:, None]
    root = rng.normal(size=(dim, 3 * dim)) / np.sqrt(3 * dim)
    if kind == "LowRank":
        leaves = scales[:, 0] ** 2 * rng.uniform(0.1, 1, dim), scales * root[:, :2]
    else:
        matrix = root @ root.T
        leaves = [scales * (matrix * scales.T if kind == "Dense" else np.linalg.cholesky(matrix))]
    return tuple(map(np.float32, leaves))


def relative_change(rng, kind, leaves):
    noise = [rng.normal(size=leaf.shape) for leaf in leaves]
    noise = [noise[0] + noise[0].T] if kind == "Dense" else noise
    return tuple(np.float32(leaf * each) for leaf, each in zip(leaves, noise, strict=True))


def axes_of(matrix, k=None):
    return gj.MomentGaussian(0.0, matrix, validate=False).principal_axes(k)


@pytest.mark.parametrize(
    ("kind", "inverted"), [("Dense", False), ("Cholesky", True), ("LowRank", False)]
)
def test_small_variances_keep_their_digits_on_both_sides_of_the_guard(rng, kind, inverted):
    def variances(*leaves):
        matrix = getattr(gj, kind)(*leaves)
        return axes_of(matrix.inverse() if inverted else matrix)[0]

    def reference(leaves):
        values = list(mpmath.eigsy(exact(kind, leaves), eigvals_only=True))
        return [1 / value for value in values] if inverted else values[::-1]

    run = jax.jit(lambda leaves, tangents: jax.jvp(variances, leaves, tangents))
    for spread in [1, 4, 8, 16, 32, 1e2, 1e4, 1e8, 1e12] * 2:
        leaves = graded(rng, kind, spread)
        tangents = relative_change(rng, kind, leaves)
        (found, slope), (values, expected) = (
            run(leaves, tangents),
            with_slope(reference, leaves, tangents),
        )
        np.testing.assert_allclose(found, values, rtol=5e-5)
        np.testing.assert_allclose(slope / values, expected / values, atol=3e-4)


def test_a_small_pivot_gives_a_small_variance():
    pivots = np.float32([1e-4, 1e-9])
    variances, _ = axes_of(gj.Cholesky([[[1, 0], [1, pivot]] for pivot in pivots]))
    np.testing.assert_allclose(variances[:, 1], pivots**2 / 2, rtol=1e-5)


def test_many_variances_on_both_sides_of_the_choice_of_svd(rng):
    for spread in (50, 1e3, 1e8):
        (lower,) = graded(rng, "Cholesky", spread, 30)
        with mpmath.workdps(30):
            expected = np.array(mpmath.eigsy(exact("Cholesky", [lower]), eigvals_only=True), float)
        np.testing.assert_allclose(axes_of(gj.Cholesky(lower))[0], expected[::-1, 0], rtol=3e-5)
    lower[::3] = 0
    variances, axes = map(np.float64, axes_of(gj.Cholesky(lower)))
    np.testing.assert_allclose(axes.T @ axes, np.eye(30), atol=1e-5)
    np.testing.assert_allclose(variances.sum(), np.sum(np.float64(lower) ** 2), rtol=1e-5)


def test_raw_measurements():
    data = pytest.importorskip("sklearn.datasets").load_breast_cancer().data
    variances, axes = gj.MomentGaussian.from_samples(data).principal_axes()
    _, values, vectors = np.linalg.svd(data - data.mean(0), full_matrices=False)
    np.testing.assert_allclose(variances, values**2 / len(data), rtol=2e-3)
    np.testing.assert_allclose(np.abs(vectors @ axes), np.eye(30), atol=5e-3)


def test_a_dense_matrix_in_like_units_is_as_accurate_as_its_entries_allow(rng):
    basis = np.linalg.qr(rng.normal(size=(20, 4, 4))).Q
    matrix = np.float32(basis * [1, 1e-2, 1e-4, 0] @ basis.mT)
    variances = axes_of(matrix)[0]
    assert (variances >= 0).all()
    np.testing.assert_allclose(
        variances, np.linalg.eigvalsh(np.float64(matrix))[:, ::-1], atol=1e-6
    )


@pytest.mark.parametrize(
    ("mode", "function", "slope"), [(jax.jacfwd, jnp.sqrt, 0.5), (jax.jacrev, jnp.log, 1)]
)
def test_a_function_of_the_matrix_near_a_tie_is_right_or_nan(mode, function, slope):
    def entry(t, gap):
        matrix = jnp.diag(jnp.stack([1 + gap, 1.0])) + t * (1 - EYE[:2, :2])
        variances, axes = axes_of(matrix)
        return (axes[0] * function(variances) * axes[1]).sum()

    gaps = np.float32([0, 1e-7, 1e-6, 1e-5, 2e-5, 1e-4, 1e-3])
    found = np.asarray(jax.jit(jax.vmap(mode(entry), (None, 0)))(0.0, gaps))
    assert np.isnan(found[:3]).all()
    np.testing.assert_allclose(found[3:], slope, rtol=0.02)


def test_a_distinct_axis_has_two_derivatives_beside_tied_ones():
    matrix = np.float32(np.diag([3, 1, 1]))

    def loss(t):
        variances, axes = axes_of(matrix + t * COUPLING, 1)
        return variances[0] + axes.sum() ** 2

    def reference(t):
        values, vectors = np.linalg.eigh(matrix + t * np.float64(COUPLING))
        return values[-1] + vectors[:, -1].sum() ** 2

    below, here, above = map(reference, (-1e-4, 0, 1e-4))
    found = jax.jit(lambda t: jax.jvp(jax.grad(loss), (t,), (1.0,)))(0.0)
    expected = (above - below) / 2e-4, (above - 2 * here + below) / 1e-8
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_only_symmetric_functions_of_tied_variances_have_derivatives():
    def derivatives(loss):
        slope = jax.grad(lambda t: loss(axes_of(EYE + t * COUPLING)[0]))
        return jax.jvp(slope, (0.0,), (1.0,))

    losses = jnp.sum, lambda x: jnp.log(x).sum(), lambda x: x[0]
    total, logs, largest = jax.jit(lambda: list(map(derivatives, losses)))()
    np.testing.assert_allclose([*total, logs[0]], [2, 0, 2], atol=1e-6)
    assert np.isnan([logs[1], *largest]).all()
    slopes = jax.jacrev(lambda diag: axes_of(gj.Diagonal(diag), 2)[0])(jnp.array([1.0, 3, 1]))
    np.testing.assert_array_equal(slopes[0], [0, 1, 0])
    assert np.isnan(slopes[1]).any()


def distance(p, q):
    return gj.MomentGaussian(0.0, p).wasserstein2_squared(gj.MomentGaussian(0.0, q))


def bures(p, q):
    lower = mpmath.cholesky(p)
    values = mpmath.eigsy(lower.T * q * lower, eigvals_only=True)
    return sum(p[i, i] + q[i, i] - 2 * mpmath.sqrt(values[i]) for i in range(p.rows))


@pytest.mark.parametrize("kind", ["Dense", "Cholesky"])
def test_distances_see_small_units_on_both_sides_of_the_guard(rng, kind):
    structure = getattr(gj, kind)

    @jax.jit
    def run(p, q, tangent):
        return jax.jvp(lambda p: distance(structure(p), structure(q)), (p,), (tangent,))

    for spread in [1, 10, 20, 40, 1e2, 1e3, 1e4] * 2:
        (p,) = graded(rng, kind, spread)
        # The two differ only in the coordinates with the smallest units.
        sizes = np.abs(np.diag(p))
        is_small = sizes <= np.sort(sizes)[1]
        rows = np.where(is_small, [0.5, 2, -1.5, 3], 1)[:, None]
        q = np.float32(p * rows * (rows.T if kind == "Dense" else 1))
        tangent = relative_change(rng, kind, [p])[0] * is_small[:, None]
        tangent = tangent * is_small if kind == "Dense" else tangent
        value, slope = with_slope(
            lambda x, q=q: bures(exact(kind, x), exact(kind, [q])), [p], [tangent]
        )
        np.testing.assert_allclose(run(p, q, tangent), [value, slope], atol=2e-4 * value, rtol=0)


def test_the_slope_of_a_distance_in_a_zero_variance_is_right_or_nan():
    factor, other = np.float32([[1], [2], [-1]]), np.float32(COUPLING / 4 + 2 * EYE)
    diags = np.float32([[0, 1, 2], [0, 0, 2]])
    slopes = jax.jit(jax.vmap(jax.grad(lambda d: distance(gj.LowRank(d, factor), other))))(diags)

    def reference(leaves):
        return bures(exact("LowRank", [*leaves, factor]), exact("Dense", [other]))

    expected = [with_slope(reference, diags[:1], [row])[1] for row in EYE]
    np.testing.assert_allclose(slopes[0], expected, atol=1e-5)
    # The second is singular, and its distance falls like a square root.
    assert np.isnan(slopes[1, :2]).all()
    slope = jax.grad(lambda diag: distance(gj.Diagonal(diag), gj.Diagonal([1, 1, 8])))(diags[0])
    np.testing.assert_allclose(slope, [np.nan, 0, -1], atol=1e-6)


def test_the_curvature_of_a_distance_at_a_tie():
    # Between I and I + t C it is t^2 tr(C^2) / 4 to second order.
    curvature = jax.jit(jax.hessian(lambda t: distance(EYE + t * COUPLING, EYE)))(0.0)
    np.testing.assert_allclose(curvature, np.sum(COUPLING**2) / 2, rtol=1e-5)
