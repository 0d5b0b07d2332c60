"""Input as users hold it, and what they are told when it is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KINDS, assert_all_close, assert_close, random_gaussian

import gaussjax as gj
from gaussjax import linalg

MEAN, COVARIANCE, X = [1, 2], [[2, 1], [1, 2]], [0, 4]
LOG_PROB = oracles.log_prob(*map(np.array, (X, MEAN, COVARIANCE)))
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("convert", "width"),
    [
        (list, np.float64),
        (tuple, np.float64),
        (np.array, np.float64),
        (jnp.array, np.float64),
        (lambda x: np.array(x, np.uint8), np.float64),
        (lambda x: np.array(x, np.float32), np.float32),
        (lambda x: np.array(x, np.float16), np.float32),
        (lambda x: np.array(x, jnp.bfloat16), np.float32),
        (lambda x: jnp.array(x, jnp.bfloat16), np.float32),
        (lambda x: list(jnp.array(x, jnp.float32)), np.float32),
        (lambda x: np.array(x, ">f8"), np.float64),
        (lambda x: np.array(x, np.longdouble), np.float64),
    ],
)
def test_types_of_array(convert, width):
    result = gj.MomentGaussian(convert(MEAN), convert(COVARIANCE)).log_prob(convert(X))
    assert result.dtype == width
    assert_close(result, LOG_PROB, 10 * np.finfo(width).eps)


@pytest.mark.parametrize("dtype", ["int64", "float64", "Float64", "Int64"])
def test_pandas(dtype):
    pd = pytest.importorskip("pandas")
    gaussian = gj.MomentGaussian(
        pd.Series(MEAN, dtype=dtype), pd.DataFrame(COVARIANCE, dtype=dtype)
    )
    assert_close(gaussian.log_prob(pd.DataFrame([X], dtype=dtype)), [LOG_PROB])
    assert_close(gaussian.marginal(pd.Index([1, 0])).mean, [2, 1])
    fitted = gj.MomentGaussian.from_samples(pd.DataFrame([MEAN, X], dtype=dtype))
    assert_close(fitted.mean, [0.5, 3])


def test_lists_may_hold_tracers():
    gaussian = gj.MomentGaussian(MEAN, COVARIANCE)
    assert_close(jax.jit(lambda a: gaussian.log_prob([a, 4]))(0.0), LOG_PROB)
    assert_close(jax.jit(lambda seen: gaussian.log_prob(X, [seen, True]))(True), LOG_PROB)
    assert_close(jax.jit(lambda i: gaussian.marginal([i, 0]).mean)(1), [2, 1])


def test_mixed_widths_promote_and_literals_follow():
    narrow = gj.MomentGaussian(np.float32(MEAN), COVARIANCE)
    assert {leaf.dtype for leaf in jax.tree.leaves(narrow)} == {np.dtype(np.float32)}
    for x in (X, [0.0, 4.0], 1.0, 1, np.array(X), jnp.asarray(1.0)):
        assert narrow.log_prob(x).dtype == np.float32
    assert_close(narrow.log_prob(np.float64(X)), LOG_PROB, 1e-14)
    assert narrow.kl_divergence(gj.MomentGaussian(MEAN, COVARIANCE)).dtype == np.float64
    assert gj.MomentGaussian(np.float64(MEAN), narrow.covariance).covariance.dtype == np.float64


@pytest.mark.parametrize(("kind", "form"), [*zip(KINDS, oracles.FORMS * 4, strict=True)])
def test_float32_stays_float32(rng, kind, form):
    gaussian = jax.tree.map(np.float32, random_gaussian(rng, kind, 3, form=form)[0])

    def calls(g):
        matrix, vectors = g.covariance, [[1], [0], [2]]
        return (
            [g.stddev, g.precision_matrix, g.log_prob(1), g.sample(KEY), g.whiten(1), g.entropy()],
            [
                g.condition([2, 0], 1),
                g.marginal(1),
                g.affine(2),
                g.affine([[1, 2, 3]]),
                g.factorize(),
            ],
            [g.kl_divergence(g), g.cross_entropy(g), g.add_independent(g), g.principal_axes()],
            [g.to_natural(), g.mass_within(1), g.radius_of(0.5), g.unwhiten(1), g.log_mgf(1)],
            [
                matrix.add_diagonal(1),
                matrix.rank_update(vectors),
                matrix.rank_update(vectors, True),
            ],
        )

    leaves = jax.tree.leaves(jax.eval_shape(calls, gaussian))
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float32)}


def plane(*batch):
    return gj.MomentGaussian(np.zeros((*batch, 2)), COVARIANCE)


def with_covariance(covariance):
    return lambda: gj.MomentGaussian(MEAN, covariance() if callable(covariance) else covariance)


EYE, COLUMN = np.eye(2), np.ones((2, 1))
BAD_INPUT = {
    r"`covariance` is triangular.*`Cholesky\(L\)`": with_covariance([[2, 0], [1, 2]]),
    r"`covariance` is not symmetric.*A \+ A.T": with_covariance([[2, 0.5], [1, 2]]),
    r"`covariance` is not symmetric": with_covariance([[2e-30, 5e-31], [1e-30, 2e-30]]),
    r"`covariance` is indefinite.*from a root": with_covariance([[1, 2], [2, 1]]),
    r"`covariance` is indefinite: it must": with_covariance([[1e9, 0], [0, -1e-9]]),
    r"`covariance` is indefinite: it must be": with_covariance([[0, 1], [1, 0]]),
    r"indefinite.*batch element \[1\]": with_covariance([EYE, -EYE]),
    r"`covariance`.*negative variance": with_covariance(-1),
    r"`covariance` must be finite": with_covariance([[1, 0], [0, np.inf]]),
    r"`covariance` must be finite, but": with_covariance(
        lambda: gj.Cholesky([[1, 0], [np.nan, 1]])
    ),
    r"`covariance`.*negative entry in `diag`": with_covariance(lambda: gj.LowRank([-1, 1], COLUMN)),
    r"inverse of a singular.*NaturalGaussian": with_covariance(
        lambda: gj.Diagonal([0, 1]).inverse()
    ),
    r"`covariance`.*vector of shape \(2,\).*`Diagonal": with_covariance([1, 2]),
    r"`covariance` must be 2 x 2.*got 3 x 3": with_covariance(np.eye(3)),
    r"`covariance` must be square.*\(5, 2\).*from_samples": with_covariance(np.ones((5, 2))),
    r"`covariance` must be a rectangular": with_covariance([[1, 0], [1]]),
    r"`covariance` must be .*got None": with_covariance(None),
    r"`mean` must be finite": lambda: gj.MomentGaussian([0, np.nan], 1),
    r"`mean` must hold real numbers": lambda: gj.MomentGaussian(["a", "b"], 1),
    r"`mean` must be an array.*got Diagonal": lambda: gj.MomentGaussian(gj.Diagonal([1, 2]), MEAN),
    r"`covariance` must be a matrix.*got MomentGaussian": with_covariance(plane),
    r"`mean` must be real.*`.real`": lambda: gj.MomentGaussian([1j, 0], 1),
    r"`mean` has \(3,\) and `covariance` has \(2,\)": lambda: gj.MomentGaussian(
        np.ones((3, 2)), [EYE, EYE]
    ),
    r"`precision` is not symmetric": lambda: gj.NaturalGaussian(MEAN, [[2, 0.5], [1, 2]]),
    r"`log_scale` must be finite": lambda: gj.NaturalGaussian(MEAN, EYE, np.nan),
    r"`log_scale` has \(2,\)": lambda: gj.NaturalGaussian(np.ones((3, 2)), EYE, [0, 0]),
    r"`dim` must be a non-negative": lambda: gj.NaturalGaussian.flat(-1),
    r"`matrix` must be square.*`Diagonal`": lambda: gj.Dense([1, 2]),
    r"`matrix` must be an array.*got Diagonal": lambda: gj.Dense(gj.Diagonal([1, 2])),
    r"`lower` must be square": lambda: gj.Cholesky(COLUMN),
    r"`factor` must have shape \(..., 2, k\).*\[:, None\]": lambda: gj.LowRank([1, 1], [1, 1]),
    r"`factor`.*transposed": lambda: gj.LowRank([1, 1], COLUMN.T),
    r"`diag` has \(3,\) and `factor` has \(2,\)": lambda: gj.LowRank(np.ones((3, 2)), [EYE, EYE]),
    r"`vectors` must have shape": lambda: gj.Dense(EYE).rank_update([1, 1]),
    r"`diag` must have shape \(..., 2\)": lambda: gj.Dense(EYE).add_diagonal([1, 1, 1]),
    r"`x` must have shape \(..., 2\), got \(1,\)": lambda: plane().log_prob([1]),
    r"`x\[..., None\]`": lambda: gj.MomentGaussian(0, 1).log_prob([1, 2, 3]),
    r"`self` has \(3,\) and `x` has \(4,\)": lambda: plane(3).log_prob(np.ones((4, 2))),
    r"`x` must be .*got None": lambda: plane().log_prob(None),
    r"`x` must be an array.*got MomentGaussian": lambda: plane().log_prob(plane()),
    r"`x` must be real": lambda: plane().log_prob(jnp.array([1j, 0])),
    r"`values` must have shape \(..., 1\)": lambda: plane().condition(0, [1, 2]),
    r"`matrix` must have shape \(..., n, 2\)": lambda: plane().affine(COLUMN),
    r"`offset` must have shape \(..., 1\)": lambda: plane().affine(COLUMN.T, [1, 2]),
    r"`other` must have dimension 2, got 1": lambda: plane().kl_divergence(gj.MomentGaussian(0, 1)),
    r"`other` must be a Gaussian": lambda: plane().kl_divergence(EYE),
    r"`other` has \(4,\)": lambda: plane(3).add_independent(plane(4)),
    r"`sample_shape` must be non-negative": lambda: plane().sample(KEY, -1),
    r"`sample_shape`.*integers": lambda: plane().sample(KEY, 1e3),
    r"`key` must be.*jax.random.key": lambda: plane().sample(100),
    r"`key` must be one.*vmap": lambda: plane().sample(jax.random.split(KEY, 3)),
    r"`k` must .*\[0, 2\], got 3": lambda: plane().principal_axes(3),
    r"`k` must .*got 1.5": lambda: plane().principal_axes(1.5),
    r"`batch_shape` must end in": lambda: plane(3).expand(()),
    r"`index` does not fit.*`marginal`": lambda: plane()[0],
    r"`index` does not fit the batch shape \(3,\)": lambda: plane(3)[3],
    r"`indices`.*2 is out of range": lambda: plane().marginal(2),
    r"`indices`.*-3 is out of range": lambda: plane().condition([-3], 0),
    r"`indices`.*coordinate 1 is repeated": lambda: plane().marginal([1, -1]),
    r"`indices`.*booleans.*flatnonzero": lambda: plane().marginal(np.array([True, False])),
    r"`indices`.*booleans": lambda: plane().marginal([0, True]),
    r"`indices` must be one list of integers, got float": lambda: plane().marginal([0.0]),
    r"`indices`.*\(1, 2\).*vmap": lambda: plane().marginal([[0, 1]]),
    r"slice in `indices`.*jnp.arange": lambda: jax.jit(lambda i: plane().marginal(slice(i, 2)))(0),
    r"slice in `indices` needs Python integers": lambda: plane().marginal(slice(0, 2 / 2)),
    r"there are 3 for dimension 2": lambda: jax.jit(plane().marginal)(np.arange(3)),
    r"`x` must have shape \(..., n, k\)": lambda: gj.MomentGaussian.from_samples([1, 2]),
    r"`x` must be finite": lambda: gj.MomentGaussian.from_samples([[1.0], [np.nan]]),
    r"`weights` must be finite and non-neg": lambda: gj.MomentGaussian.from_samples(EYE, [2, -1]),
    r"`weights` must have shape": lambda: gj.MomentGaussian.from_samples(EYE, [1, 1, 1]),
    r"must exceed `ddof`": lambda: gj.MomentGaussian.from_samples(EYE, ddof=2),
    r"`vectors` must have shape \(..., 2, k\)": lambda: linalg.cholesky_update(EYE, [1, 1]),
    r"`factor` must be square": lambda: linalg.cholesky_update(COLUMN, COLUMN),
    r"`v` must have shape \(..., 2, 1\)": lambda: linalg.woodbury(EYE, COLUMN, EYE),
    r"`u` must have shape \(..., 2\)": lambda: linalg.sherman_morrison(EYE, COLUMN, MEAN),
    r"`c` must have shape": lambda: linalg.schur_complement(EYE, COLUMN, COLUMN, [[1]]),
    r"`root` must have shape": lambda: linalg.triangularize([1, 2]),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_explained(message):
    with pytest.raises(ValueError, match=message):
        BAD_INPUT[message]()


def test_known_values_are_checked_inside_jit():
    with pytest.raises(ValueError, match="indefinite"):
        jax.jit(with_covariance([[1, 2], [2, 1]]))()


def test_what_is_not_bad_input():
    rounded = gj.MomentGaussian(MEAN, [[2, 1 + 1e-12], [1, 2]])
    assert_close(rounded.log_prob(X), LOG_PROB)
    assert gj.MomentGaussian(MEAN, np.zeros((2, 2))).is_valid()
    assert gj.NaturalGaussian(MEAN, [[1, 2], [2, 1]]).is_valid()
    assert not gj.MomentGaussian(MEAN, -1, validate=False).is_valid()
    assert plane().sample(jax.random.PRNGKey(0), np.array([2, 3])).shape == (2, 3, 2)


GOOD = [[2, 1, 0], [1, 2, 0], [0, 0, 1]]
BAD = [
    [[2, 0, 0], [1, 2, 0], [0, 0, 1]],
    [[1, 2, 0], [2, 1, 0], [0, 0, 1]],
    np.full((3, 3), np.nan),
]
ONE_GOOD_THREE_BAD = {
    "Dense": lambda: gj.Dense([GOOD, *BAD]),
    "Dense.inverse": lambda: gj.Dense([GOOD, *BAD]).inverse(),
    "Diagonal": lambda: gj.Diagonal([[1, 2, 3], [-1, 2, 3], [-1, -2, 3], [np.nan, 2, 3]]),
    "LowRank": lambda: gj.LowRank([[1, 2, 3], [-9, 2, 3], [-1, -2, 3], [np.nan, 2, 3]], [[1]] * 3),
}


@pytest.mark.parametrize("kind", ONE_GOOD_THREE_BAD)
def test_under_tracing_a_bad_matrix_is_nan_in_its_element_alone(kind):
    @jax.jit
    @jax.vmap
    def calls(matrix):
        g, other = gj.MomentGaussian(0, matrix), gj.MomentGaussian(np.ones(3), 1)
        return g.is_valid(), {
            "log_prob": g.log_prob(1),
            "gradient": jax.grad(g.log_prob)(np.ones(3)),
            "sample": g.sample(KEY),
            "entropy": g.entropy(),
            "kl from": g.kl_divergence(other),
            "kl to": other.kl_divergence(g),
            # The fault has to lie in the block that is factorised.
            "condition": g.condition([2] if "inverse" in kind else [0, 1], 1).mean,
            "principal_axes": g.principal_axes(1)[0],
        }

    is_valid, results = calls(ONE_GOOD_THREE_BAD[kind]().expand(4))
    assert is_valid.tolist() == [True, False, False, False]
    for name, result in results.items():
        assert np.isfinite(result[0]).all(), name
        assert np.isnan(result[1:]).reshape(3, -1).any(1).all(), name


@pytest.mark.parametrize(("kind", "form"), [("Dense", "natural"), ("Diagonal", "moment")])
def test_under_tracing_a_bad_index_is_nan_in_its_element_alone(rng, kind, form):
    gaussian, mean, covariance = random_gaussian(rng, kind, 3, form=form)
    indices = np.array([[-1, 0], [1, 1], [2, -1], [0, 3], [-4, 0], [2**32, 1]])
    results = jax.jit(jax.vmap(lambda i: (gaussian.condition(i, 1), gaussian.marginal(i))))(indices)
    assert all(np.isnan(np.asarray(leaf)[1:]).all() for leaf in jax.tree.leaves(results))
    assert_all_close({0: results[0][0]}, {0: oracles.condition(mean, covariance, [2, 0], 1)})


def test_a_traced_batch_index_out_of_range_is_nan():
    means = jax.vmap(lambda i: plane(3)[i].mean)(np.array([-3, 2, 3, -4]))
    np.testing.assert_array_equal(means[:, 0], [0, 0, np.nan, np.nan])


def test_under_tracing_bad_data_are_nan_in_their_element_alone():
    weights = np.array([[1.0, 1], [2, -1], [0, 0]])
    fitted = jax.vmap(lambda weights: gj.MomentGaussian.from_samples(EYE, weights))(weights)
    np.testing.assert_array_equal(fitted.mean[:, 0], [0.5, np.nan, np.nan])
