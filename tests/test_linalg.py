"""The public kernels, and the private ones on both sides of each change of algorithm."""

import jax
import numpy as np
import oracles
import pytest
from derivatives import assert_derivatives
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles import assert_all_close, assert_close, random_lower

import gaussjax as gj
from gaussjax import linalg
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import cholesky, invert_lower, solve_lower


# 70 matrices are several interleaved groups, and not a whole number of them.
@pytest.mark.parametrize(
    ("dim", "batch"),
    [
        (1, ()),
        (3, ()),
        (7, ()),
        (12, ()),
        (300, ()),
        (3, (70,)),
        (7, (2, 35)),
        (20, (70,)),
        (70, (2,)),
    ],
)
def test_factorisations(rng, dim, batch):
    lower, columns = random_lower(rng, dim, batch), rng.normal(size=(*batch, dim, 2))
    root = lower @ np.linalg.qr(rng.normal(size=(dim + 2, dim))).Q.T
    results = jax.jit(
        lambda lower, columns, root: {
            "cholesky": cholesky(lower @ lower.mT),
            "solve": solve_lower(lower, columns),
            "transposed": solve_lower(lower, columns, transpose=True),
            "invert": invert_lower(lower),
            "triangularize": linalg.triangularize(root),
        }
    )(lower, columns, root)
    expected = {
        "cholesky": lower,
        "solve": np.linalg.solve(lower, columns),
        "transposed": np.linalg.solve(lower.mT, columns),
        "invert": np.linalg.inv(lower),
        "triangularize": lower,
    }
    assert_all_close(results, expected)


@pytest.mark.parametrize(
    ("dim", "factors", "sides"),
    [
        (3, (), (70,)),
        (20, (), (70,)),
        (70, (), (3,)),
        (70, (2, 1), (3,)),
        (70, (2,), (3, 2, 1)),
        (7, (3,), ()),
    ],
)
def test_solves_with_shared_operands(rng, dim, factors, sides):
    lower, columns = random_lower(rng, dim, factors), rng.normal(size=(*sides, dim, 2))
    solved, pull_back = jax.vjp(jax.jit(lambda columns: solve_lower(lower, columns)), columns)
    assert_close(solved, np.linalg.solve(lower, columns))
    cotangent = rng.normal(size=solved.shape)
    assert_close(np.vdot(*pull_back(cotangent), columns), np.vdot(cotangent, solved))


@pytest.mark.parametrize("dim", [3, 7, 20])
def test_a_bad_matrix_spoils_only_its_own_element(rng, dim):
    lower = random_lower(rng, dim, (70,))
    matrices = lower @ lower.mT
    matrices[1, -1, -1], matrices[30, 0, 1], matrices[69, 1, 1] = -1, 9, np.nan
    result, is_bad = np.asarray(cholesky(matrices)), np.isin(range(70), [1, 30, 69])
    assert np.isnan(result[is_bad, -1, -1]).all()
    assert_close(result[~is_bad], lower[~is_bad])


@pytest.mark.parametrize("shape", [(5, 2), (20, 3), (3, 300), (3, 0), (0, 3), (0, 2, 2)])
def test_triangularize_takes_any_shape(rng, shape):
    root = rng.normal(size=shape)
    lower = np.asarray(linalg.triangularize(root))
    assert_close(lower @ lower.mT, root @ root.mT)
    assert not np.triu(lower, 1).any()
    assert (np.diagonal(lower, 0, -2, -1) >= 0).all()


@pytest.mark.parametrize(
    ("dim", "rank", "factors", "batch", "is_lower"),
    [
        (1, 1, (), (), True),
        (3, 5, (70,), (), False),
        (7, 0, (), (), True),
        (20, 2, (), (3,), True),
        (70, 3, (2, 1), (2,), False),
        (300, 1, (), (), True),
    ],
)
def test_cholesky_update(rng, dim, rank, factors, batch, is_lower):
    lower = random_lower(rng, dim, factors)
    vectors = rng.normal(size=(*batch, dim, rank)) / (30 * np.sqrt(dim))
    # Neither the signs of the columns nor the other triangle should matter.
    given = lower * rng.choice([-1, 1], dim) + np.triu(np.ones((dim, dim)), 1)
    for sign in (1, -1):
        result = linalg.cholesky_update(
            given if is_lower else given.mT, vectors, sign < 0, is_lower
        )
        right = np.linalg.cholesky(lower @ lower.mT + sign * vectors @ vectors.mT)
        assert_close(result, right if is_lower else right.mT)


@pytest.mark.parametrize("downdate", [False, True])
@pytest.mark.parametrize("dim", [3, 70])
@pytest.mark.slow
def test_cholesky_update_derivatives(rng, dim, downdate):
    point, direction = (
        (random_lower(rng, dim), rng.normal(size=(dim, 2)) / (10 * np.sqrt(dim))) for _ in range(2)
    )
    assert_derivatives(lambda *pair: linalg.cholesky_update(*pair, downdate), point, direction)


def test_update_of_a_large_singular_factor(rng):
    lower, vectors = random_lower(rng, 70), rng.normal(size=(70, 2))
    lower[:, [0, 5, 40, 41, 69]] = 0
    weights = rng.normal(size=(70, 70))

    def loss(vectors):
        result = linalg.cholesky_update(lower, vectors)
        return (weights * (result @ result.T)).sum(), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(vectors)
    assert_close(result @ result.T, lower @ lower.T + vectors @ vectors.T)
    assert_close(gradient, (weights + weights.T) @ vectors, 1e-7)


@pytest.mark.parametrize("dim", [3, 20])
def test_kernel_derivatives(rng, dim):
    def function(lower, root):
        factor = cholesky(lower @ lower.mT)
        return solve_lower(factor, root, True), invert_lower(lower), linalg.triangularize(root)

    point, direction = (
        (random_lower(rng, dim), rng.normal(size=(2, dim, dim + 3))) for _ in range(2)
    )
    assert_derivatives(function, point, direction, reverse_twice=dim == 3)


def identities(inverse, u, v, d):
    return {
        "sherman_morrison": linalg.sherman_morrison(inverse, u[..., 0], v[..., 0]),
        "woodbury": linalg.woodbury(inverse, u, v),
        "slogdet_update": linalg.slogdet_update(inverse, u, v),
        "schur_complement": linalg.schur_complement(inverse[..., 1:, :], u[..., 1:, :], v.mT, d),
        "block_inverse": linalg.block_inverse(inverse, u, v.mT, d),
    }


def random_blocks(rng, m, n, batch=()):
    shapes = (m, m), (*batch, m, n), (m, n), (*batch, n, n)
    return tuple(rng.normal(size=shape) for shape in shapes)


@pytest.mark.parametrize(("m", "n", "batch"), [(3, 1, ()), (4, 3, (70,)), (7, 20, (2,))])
@pytest.mark.slow
def test_identities_on_blocks_of_unequal_sizes(rng, m, n, batch):
    inverse, u, v, d = random_blocks(rng, m, n, batch)
    a = np.linalg.inv(inverse)
    sign, logdet = np.linalg.slogdet(a + u @ v.T)
    top, left = np.broadcast_to(inverse, (*batch, m, m)), np.broadcast_to(v.T, (*batch, n, m))
    whole = np.linalg.inv(np.block([[top, u], [left, d]]))
    expected = {
        "sherman_morrison": np.linalg.inv(a + u[..., :1] @ v[:, :1].T),
        "woodbury": np.linalg.inv(a + u @ v.T),
        "slogdet_update": (sign * np.sign(np.linalg.det(a)), logdet - oracles.logdet(a)),
        "schur_complement": (inverse - u @ np.linalg.solve(d, v.T))[..., 1:, :],
        "block_inverse": (
            whole[..., :m, :m],
            whole[..., :m, m:],
            whole[..., m:, :m],
            whole[..., m:, m:],
        ),
    }
    assert_all_close(jax.jit(identities)(inverse, u, v, d), expected)


@pytest.mark.slow
def test_identity_derivatives(rng):
    inverse, u, v, d = random_blocks(rng, 3, 2)
    point = inverse + 4 * np.eye(3), u / 4, v / 4, d + 4 * np.eye(2)
    assert_derivatives(identities, point, random_blocks(rng, 3, 2))


def test_identities_with_singular_or_empty_parts():
    blocks = linalg.block_inverse([[0]], [[2]], [[4]], [[0]])
    assert_close(np.ravel(blocks), [0, 0.25, 0.5, 0])
    assert linalg.slogdet_update(np.eye(2), -np.eye(2), np.eye(2)) == (0, -np.inf)
    nothing = np.zeros((2, 0))
    assert_close(linalg.woodbury(np.eye(2), nothing, nothing), np.eye(2))
    assert linalg.slogdet_update(np.eye(2), nothing, nothing) == (1, 0)


@pytest.mark.parametrize(("platform", "dim"), [("cuda", 10), ("tpu", 70)])
def test_kernels_lower_for_accelerators_at_full_precision(platform, dim):
    def loss(lower, vectors):
        results = [linalg.cholesky_update(lower, vectors, downdate) for downdate in (False, True)]
        return sum(results).sum() + linalg.woodbury(lower, vectors, vectors).sum()

    arguments = np.zeros((2, dim, dim), np.float32), np.zeros((dim, 2), np.float32)
    text = jax.jit(jax.grad(loss)).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "lapack" not in text
    assert "callback" not in text


@pytest.mark.parametrize("count", [0, 2, 500])
def test_float32_noise_is_the_quantile_of_jax_random_uniform(as_users_run, count):
    keys, standard = jax.random.split(jax.random.key(5)), gj.MomentGaussian(np.zeros(3), 1)
    least = np.nextafter(np.float32(-1), np.float32(0))
    uniform = jax.vmap(lambda key: jax.random.uniform(key, (count, 3), minval=least))(keys)
    right = 2**0.5 * pytest.importorskip("scipy.special").erfinv(np.asarray(uniform, float))
    np.testing.assert_allclose(standard.sample(keys[0], count), right[0], rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(lambda key: standard.sample(key, count))(keys), right, 1e-6)


@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
def test_float32_noise_is_the_same_when_sharded(as_users_run, mode):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    keys, means = jax.random.split(jax.random.key(5), 8), np.zeros((8, 3), np.float32)
    each = jax.vmap(lambda key, mean: gj.MomentGaussian(mean, 1).sample(key))
    right = each(keys, means), jax.random.normal(keys[0], (8, 3))
    if mode == "shard_map":
        each = jax.shard_map(each, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    with jax.set_mesh(mesh):
        split = jax.device_put((keys, means), P("rows"))
        whole = jax.jit(lambda mean: gj.MomentGaussian(mean, 1).sample(keys[0])).lower(split[1])
        program = whole.compile()
        assert_close(jax.jit(each)(*split), right[0], 1e-6)
        assert_close(program(split[1]), right[1], 1e-6)
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("d", [7, 8, 11])
def test_hundreds_of_small_matrices(rng, d):
    """From this many on, the kernels are straight-line code at more sizes."""
    root, x = rng.normal(size=(301, d, d + 3)), rng.normal(size=(301, d))
    matrix = root @ root.mT
    lower, inverse, solved = jax.jit(
        lambda root, dense: (
            gj.linalg.triangularize(root),
            dense.inverse().to_dense(),
            dense.solve(x),
        )
    )(root, gj.Dense(matrix))
    assert_close(lower, np.linalg.cholesky(matrix))
    assert_close(inverse, np.linalg.inv(matrix))
    assert_close(solved, np.linalg.solve(matrix, x[..., None])[..., 0])


@pytest.mark.parametrize("size", [5, 128, 129])
def test_rows_with_the_largest_scores(rng, size):
    """Ties, zeros and infinite scores, with short rows and long ones."""
    scores = rng.choice([0, 1e-30, 1, 2, 1e30, np.inf], (40, size), p=[0.9] + [0.02] * 5)
    rows = Rows(scores, 4)
    chosen = np.asarray(rows.take(np.arange(size)[:, None]))[..., 0]
    np.testing.assert_array_equal(np.take_along_axis(scores, chosen, 1), -np.sort(-scores)[:, :4])
    np.testing.assert_array_equal(rows.mask, np.eye(size)[chosen].sum(1))
