"""NumPy's buffers and masks, pandas' labels and dates, sparse matrices, and NaN in data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from oracles import assert_close

import gaussjax as gj

KEY = jax.random.key(0)
MEAN, COVARIANCE = np.array([1.0, 2.0]), np.array([[2.0, 1.0], [1.0, 3.0]])
HOLED, SEEN = np.array([[0.0, 4.0], [np.nan, 1.0]]), np.array([[True, True], [False, True]])


@pytest.fixture(scope="module")
def g():
    return gj.MomentGaussian(MEAN, COVARIANCE)


@pytest.fixture(scope="module")
def model():
    return gj.LinearGaussian(np.eye(2), 1.0)


@pytest.fixture(scope="module")
def chain(g, model):
    return gj.StateSpaceModel(g, model, model)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def shareable(values):
    """A copy at an address that JAX can use as it is."""
    values = np.asarray(values)
    memory = np.empty(values.nbytes + 64, np.uint8)
    array = memory[-memory.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    array[:] = values.ravel()
    return array.reshape(values.shape)


def with_numpy_leaves(mean, matrix):
    return jax.tree.structure(gj.MomentGaussian(MEAN, COVARIANCE)).unflatten([mean, matrix])


KEEPERS = {
    "MomentGaussian": gj.MomentGaussian,
    "NaturalGaussian": lambda v, m: gj.NaturalGaussian(v, m, v),
    "LinearGaussian": lambda v, m: gj.LinearGaussian(m, m, v),
    "structures": lambda v, m: (gj.Dense(m), gj.Diagonal(v), gj.LowRank(v, m)),
    "views": lambda v, m: (gj.Diagonal(memoryview(v)), gj.Diagonal(np.ma.array(v))),
    "rank_update": lambda v, m: gj.Diagonal([1.0, 1.0]).rank_update(m),
    "NumPy leaves": lambda v, m: with_numpy_leaves(v, m).expand(()),
    "a structure's NumPy leaves": lambda v, m: gj.MomentGaussian(
        0, with_numpy_leaves(v, m).covariance
    ),
    "indexing": lambda v, m: with_numpy_leaves(m, m)[0],
    "unconstrain": lambda v, m: gj.unconstrain(v)[0],
    "build": lambda v, m: gj.unconstrain(MEAN)[1](v),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_results_own_their_arrays(keeper):
    vector, matrix = shareable(MEAN), shareable(COVARIANCE)
    leaves = jax.tree.leaves(KEEPERS[keeper](vector, matrix))
    expected = [np.array(leaf) for leaf in leaves]
    vector += 5
    matrix += 5
    for leaf, before in zip(leaves, expected, strict=True):
        np.testing.assert_array_equal(leaf, before)


def test_a_call_that_is_still_waiting_does_not_see_later_writes():
    slow = jax.jit(lambda a: 0 * jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), a)[0])
    ones = jnp.ones((300, 300))

    def call(x, mask, rows):
        g = gj.MomentGaussian.unchecked(slow(ones), gj.Diagonal.unchecked(unit))
        return g.log_prob(x, mask), g.expand(2)[rows].mean

    unit, arguments = ones[0], (np.ones((50, 300)), np.ones((50, 300), bool), np.array([0, 1]))
    expected = jax.block_until_ready(call(*arguments))
    x, mask, rows = map(shareable, arguments)
    found = call(x, mask, rows)
    x[:], mask[:], rows[:] = 7, False, 9
    jax.tree.map(assert_close, found, expected)


WITH_MASK = {
    "log_prob": lambda g, model, chain: g.log_prob,
    "update": lambda g, model, chain: lambda y, **mask: model.update(g, y, **mask),
    "likelihood": lambda g, model, chain: model.likelihood,
    "log_likelihood": lambda g, model, chain: chain.log_likelihood,
    "filter": lambda g, model, chain: chain.filter,
    "smooth": lambda g, model, chain: chain.smooth,
    "sample_posterior": lambda g, model, chain: lambda y: chain.sample_posterior(KEY, y),
}


@pytest.mark.parametrize("call", WITH_MASK)
def test_known_nan_names_the_mask(g, model, chain, call):
    for convert in (np.array, jnp.array, np.ndarray.tolist):
        with pytest.raises(ValueError, match=r"first at \[1, 0\].*`mask=~np.isnan\([xy]\)`"):
            WITH_MASK[call](g, model, chain)(convert(HOLED))


def test_known_nan_in_a_call_with_no_mask(g, model):
    natural = g.to_natural()
    calls = [g.whiten, g.unwhiten, g.mahalanobis, g.log_mgf, natural.log_potential, model]
    calls += [g.covariance.solve, g.covariance.matvec, lambda x: g.condition([0], x[:, :1])]
    for call in [*calls, lambda _: g.condition(0, np.nan)]:
        with pytest.raises(ValueError, match=r"leave out the rows.*impute\(x, mask=~np.isnan"):
            call(HOLED)
    assert_close(g.impute(HOLED, mask=~np.isnan(HOLED)).mean[1, :1], g.condition(1, 1.0).mean)


def test_only_nan_that_is_known_to_be_exposed_is_refused(g):
    expected = [g.log_prob(HOLED[0]), g.marginal(1).log_prob(1.0)]
    assert_close(g.log_prob(HOLED, mask=~np.isnan(HOLED)), expected)
    assert_close(jax.jit(lambda mask: g.log_prob(HOLED, mask))(SEEN), expected)
    assert np.isfinite(g.log_prob(HOLED, [False, True])).all()
    assert not np.isfinite(g.log_prob([np.inf, -np.inf]))
    assert g.log_prob(np.zeros((0, 2))).shape == (0,)
    with pytest.raises(ValueError, match="that `mask` does not hide"):
        g.impute(HOLED, jnp.array([True, False]))
    with pytest.raises(ValueError, match="`mask` must have shape"):
        g.log_prob(HOLED, np.ones(3, bool))
    with pytest.raises(ValueError, match="has NaN"):
        jax.jit(lambda g: g.log_prob(HOLED))(g)


def test_nan_that_is_not_read_gives_nan_in_its_row_alone(g, chain):
    large = jnp.tile(HOLED, (2000, 1))
    for found in (jax.jit(g.log_prob)(HOLED), g.log_prob(large)[:2]):
        np.testing.assert_allclose(found, [g.log_prob(HOLED[0]), np.nan])
    with pytest.raises(ValueError, match="`y` has NaN"):
        chain.smooth(large)


def test_a_masked_array_brings_its_mask(g):
    x, expected = np.ma.masked_equal([[0, 4], [9, 1]], 9), g.log_prob(HOLED, SEEN)
    for data in (x, list(x), [list(row) for row in x]):
        assert_close(g.log_prob(data), expected)
        with pytest.raises(ValueError, match="missing entries"):
            g.mahalanobis(data)
    for mask in (x > -1, list(x > -1), ~np.isnan(x)):
        assert_close(g.log_prob(x.data, mask), expected)
    with pytest.raises(ValueError, match="that `mask` does not hide"):
        g.log_prob(x, [True, True])
    with pytest.raises(ValueError, match="`mean` must be finite"):
        gj.MomentGaussian(list(x), 1.0)
    with pytest.raises(ValueError, match="`indices` must be one list of integers"):
        g.marginal(np.ma.masked_equal([0, 1], 1))


def test_pandas_missing_values_are_nan(g, pd):
    x = pd.DataFrame([[0, 4], [None, 1]], dtype="Int64")
    with pytest.raises(ValueError, match="mask="):
        g.log_prob(x)
    assert_close(g.log_prob(x, mask=~np.isnan(x)), g.log_prob(HOLED, SEEN))
    assert_close(g.log_prob(x, mask=x.notna()), g.log_prob(HOLED, SEEN))


def test_labels_in_different_orders_are_refused(g, pd):
    ab, ba = ["a", "b"], ["b", "a"]
    mean, covariance = pd.Series(MEAN, ab), pd.DataFrame(COVARIANCE, ab, ab)
    x = pd.DataFrame(HOLED, columns=ab)
    for call in (
        lambda: gj.MomentGaussian(mean.loc[ba], covariance),
        lambda: gj.Dense(covariance.loc[ab, ba]),
        lambda: gj.LinearGaussian(np.eye(2), covariance, mean.loc[ba]),
        lambda: g.log_prob([mean, mean.loc[ba]]),
        lambda: g.log_prob(x, x.notna()[ba]),
        lambda: g.log_prob(x, x.notna().loc[[1, 0]]),
        lambda: gj.MomentGaussian.from_samples(x.fillna(0), pd.Series([1, 2], [1, 0])),
    ):
        with pytest.raises(ValueError, match=r"same labels in different orders.*\.loc"):
            call()
    swapped = gj.MomentGaussian(mean.loc[ba], covariance.loc[ba, ba])
    assert_close(swapped.log_prob([4, 0]), g.log_prob([0, 4]))
    shuffled = pd.DataFrame(COVARIANCE).loc[[1, 0]]
    assert_close(gj.MomentGaussian.from_samples(shuffled, shuffled[0]).mean, [5 / 3, 5 / 3])


@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "BCOO"])
def test_sparse_matrices_are_refused(kind):
    scipy = pytest.importorskip("scipy.sparse")
    matrix = (sparse.BCOO.fromdense if kind == "BCOO" else getattr(scipy, kind))(COVARIANCE)
    for call in (gj.Dense, gj.linalg.triangularize, gj.unconstrain):
        with pytest.raises(ValueError, match=r"sparse.*\.todense\(\)"):
            call(matrix)
    assert_close(gj.Dense(matrix.todense()).matrix, COVARIANCE)


def test_dates_and_text_are_not_numbers(pd):
    dates = pd.Series(pd.date_range("2020-01-01", periods=2))
    for column in (dates, dates.dt.tz_localize("UTC"), dates.diff(), dates.dt.to_period("D"), "1"):
        frame = pd.DataFrame({"when": column, "value": MEAN})
        for data in (frame, frame["when"], frame.to_numpy()):
            with pytest.raises(ValueError, match=r"must hold real numbers.*select_dtypes"):
                gj.Diagonal(data)
        numeric = frame.select_dtypes("number", exclude="timedelta")
        assert_close(gj.Diagonal(numeric).diag, MEAN[:, None])
    assert_close(gj.Diagonal((dates - dates.min()) / np.timedelta64(1, "D")).diag, [0, 1])


def test_sizes_data_and_indices_of_the_wrong_type(g, chain, pd):
    for steps in (3.0, "3", None, [3]):
        with pytest.raises(ValueError, match="`steps` must be a non-negative Python integer"):
            chain.sample(KEY, steps)
    with pytest.raises(ValueError, match="`steps` must be a non-negative Python integer"):
        jax.jit(chain.forecast)(g, 3)
    assert jax.eval_shape(lambda: chain.sample(KEY, np.int64(3)))[0].shape == (3, 2)
    for y in (None, g):
        with pytest.raises(ValueError, match="`y` must be an array of numbers"):
            chain.log_likelihood(y)
    frame = pd.DataFrame(COVARIANCE, columns=["a", "b"])
    for labels in (["b"], "b", frame.columns[1:]):
        with pytest.raises(ValueError, match=r"label 'b'.*get_loc"):
            g.marginal(labels)
    assert_close(g.marginal([frame.columns.get_loc(label) for label in ["b"]]).mean, MEAN[1:])


def test_numpy_reads_a_structure_as_its_matrix(g):
    np.testing.assert_array_equal(np.asarray(g.covariance), COVARIANCE, strict=True)
    assert_close(np.asarray(g.precision), np.linalg.inv(COVARIANCE))
    assert_close(np.asarray(gj.Diagonal([MEAN] * 3), np.float32), [np.diag(MEAN)] * 3)
    assert np.array(g.covariance).flags.writeable
