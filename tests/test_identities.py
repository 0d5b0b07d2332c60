"""The matrix identities in float32, where they cancel or are badly scaled, against mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gaussjax import linalg

mpmath = pytest.importorskip("mpmath")
pytestmark = pytest.mark.usefixtures("as_users_run")
# From an update that the identity would round away, past every guard, to one that cancels.
SIZES = [1e-9, 3e-3, 1e-2, 1e-1, 1, 5, 10, 20, 1e2, 1e4, 1e8]


def exactly(function, arrays, tangents):
    """The value and its derivative along `tangents`, and how each moves with the rounding."""

    def at(*terms):
        moved = [
            sum(size * mpmath.matrix(np.float64(each[i]).tolist()) for size, each in terms)
            for i in range(len(arrays))
        ]
        return np.array(function(*moved).tolist())

    def with_slope(*terms):
        value = at(*terms)
        return np.stack([value, (at(*terms, (step, tangents)) - value) / step])

    with mpmath.workdps(90):
        step, rng = mpmath.mpf(10) ** -30, np.random.default_rng(1)
        results = with_slope((1, arrays))
        noises = [[x * rng.normal(size=x.shape) for x in arrays] for _ in range(2)]
        change = sum(abs(with_slope((1, arrays), (step, each)) - results) for each in noises)
        return results.astype(float), np.cumsum(abs(results) + change / step, 0).astype(float)


def assert_within_rounding(function, reference, cases, rng):
    run = jax.jit(lambda arrays, tangents: jax.jvp(function, arrays, tangents))
    for case in cases:
        arrays = tuple(map(np.float32, case))
        tangents = tuple(np.float32(x * rng.normal(size=x.shape)) for x in arrays)
        expected, scales = exactly(reference, arrays, tangents)
        errors = np.abs(np.reshape(run(arrays, tangents), expected.shape) - expected) / scales
        assert errors.max() < 3e-5, (errors.max((1, 2)), arrays)


def updates(rng, k):
    """Symmetric or not, in any units, along coordinates or not, and downdates."""
    for size in SIZES:
        for is_symmetric in (True, False):
            root, rows = rng.normal(size=(4, 8)), 10 ** rng.uniform(-3, 3, (4, 1))
            columns = rows if is_symmetric else 10 ** rng.uniform(-3, 3, (4, 1))
            inverse = root @ root.T / 8 if is_symmetric else root[:, :4] / 3 + np.eye(4)
            for u in (np.eye(4, k) * rng.uniform(0.5, 2, k), rng.normal(size=(4, k))):
                v = u if is_symmetric else u * rng.normal(size=k)
                yield size * rows * inverse * columns.T, u / columns, v / rows
    yield np.eye(4) + 1, np.eye(4, k), -0.33 * np.eye(4, k)


def updated_inverse(inverse, u, v):
    return (inverse**-1 + u * v.T) ** -1


def log_determinant(inverse, u, v):
    return mpmath.matrix([mpmath.log(abs(mpmath.det(mpmath.eye(u.cols) + v.T * inverse * u)))])


def test_a_vague_inverse_keeps_a_sharp_update():
    sizes = np.float32([1e8, 3e13, 7e25])[:, None, None]
    found = linalg.sherman_morrison(sizes * np.eye(2), [1, 0], [1, 0])
    np.testing.assert_allclose(found, sizes * np.diag([0, 1]) + np.diag([1, 0]), rtol=1e-6)


def test_woodbury_on_both_sides_of_its_guard(rng):
    assert_within_rounding(linalg.woodbury, updated_inverse, updates(rng, 2), rng)


def test_slogdet_update_on_both_sides_of_its_guards(rng):
    def function(*arrays):
        return linalg.slogdet_update(*arrays)[1]

    repeated = 1e8 * np.eye(4), *[np.outer([1, 2, 3, 4], [1, 1])] * 2
    assert_within_rounding(function, log_determinant, [*updates(rng, 2), repeated], rng)


def test_slogdet_update_by_one_vector():
    changes = np.float32([1e-10, -0.5, -1.5, -4])
    sign, logdet = linalg.slogdet_update(changes[:, None, None], [[1]], [[1]])
    np.testing.assert_array_equal(sign, [1, 1, -1, -1])
    np.testing.assert_allclose(logdet, [1e-10, *np.log([0.5, 0.5, 3])], rtol=1e-6)


def test_more_vectors_than_dimensions(rng):
    u = rng.normal(size=(2, 3))
    found = linalg.woodbury([1e8 * np.eye(2), -np.eye(2)], [u, np.eye(2, 3)], [u, np.eye(2, 3)])
    np.testing.assert_allclose(found[0], np.linalg.inv(1e-8 * np.eye(2) + u @ u.T), rtol=1e-5)
    assert np.isnan(found[1]).all()


def scaled_blocks(rng):
    for spread in (0, 0.5, 1, 1.5, 3, 6):
        for noise in (1, 1e-1, 1e-2, 1e-4):
            x = rng.uniform(size=6)
            kernel = np.exp(-((x - x[:, None]) ** 2)) + noise * np.eye(6)
            sparse = rng.normal(size=(6, 6)) * (rng.uniform(size=(6, 6)) < 0.7) + 1e-3
            for matrix in (kernel, sparse):
                rows, columns = 10 ** rng.uniform(-spread, spread, (2, 6))
                whole = rows[:, None] * matrix * columns
                yield whole[:2, :2], whole[:2, 2:], whole[2:, :2], whole[2:, 2:]


def test_schur_complement_at_any_scale_and_conditioning(rng):
    def reference(a, b, c, d):
        return a - b * d**-1 * c

    assert_within_rounding(linalg.schur_complement, reference, scaled_blocks(rng), rng)


def test_block_inverse_at_any_scale(rng):
    def function(*blocks):
        a, b, c, d = linalg.block_inverse(*blocks)
        return jnp.block([[a, b], [c, d]])

    def reference(*blocks):
        a, b, c, d = (np.array(block.tolist()) for block in blocks)
        return mpmath.matrix(np.block([[a, b], [c, d]]).tolist()) ** -1

    assert_within_rounding(function, reference, scaled_blocks(rng), rng)


def test_the_careful_path_at_deficient_rank(rng):
    inverse = np.float32(np.eye(3) + rng.integers(-1, 2, (300, 3, 3)) / 6)
    u, v = np.float32(rng.integers(-1, 2, (2, 300, 3, 3)))
    # One large update sends the whole batch that way.
    u[:, 0], u[0, 1] = 0, 100
    matrix = np.linalg.inv(np.float64(inverse)) + u @ v.mT
    is_clear = np.linalg.cond(matrix) < 30
    got = np.asarray(linalg.woodbury(inverse, u, v))[is_clear]
    np.testing.assert_allclose(got, np.linalg.inv(matrix[is_clear]), rtol=1e-4, atol=1e-4)
