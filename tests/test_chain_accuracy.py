"""Float32 chains on each side of every guard, against the textbook filter in 150 digits."""

import chain_oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

pytestmark = pytest.mark.usefixtures("as_users_run")

TREND = [[1, 0.3], [0, 1]]


def arrays(mean, p, f, q, h, r, y):
    """The oracle's arguments, from vectors of variances and one row or entry of y for each step."""
    parts = mean, np.diag(p), f, np.diag(q), h, np.diag(r), np.reshape(y, (len(y), -1))
    return [np.asarray(each, np.float32) for each in parts]


def model_of(mean, p, f, q, h, r):
    p, q, r = (gj.Diagonal(each.diagonal()) for each in (p, q, r))
    return gj.StateSpaceModel(
        gj.MomentGaussian(mean, p), gj.LinearGaussian(f, q), gj.LinearGaussian(h, r)
    )


def smoothed(case, parallel=False):
    states, value, cross = model_of(*case[:-1]).smooth(case[-1], parallel=parallel)
    moments = {"smoothed mean": states.mean, "smoothed variance": states.variance}
    return moments | {"value": value, "cross": cross}


def filtered(case, mask=None, parallel=False):
    states, value = model_of(*case[:-1]).filter(case[-1], mask, parallel=parallel)
    return {"value": value, "filtered mean": states.mean, "filtered variance": states.variance}


def assert_matches(actual, expected):
    """Means are judged by their standard deviations and their own rounding."""
    kind = "filtered" if "filtered mean" in actual else "smoothed"
    stddev = np.sqrt(np.abs(expected[f"{kind} variance"]))
    scales = {
        "value": 1 + abs(expected["value"]) / 10,
        f"{kind} mean": stddev + np.abs(expected[f"{kind} mean"]).max() / 400,
        f"{kind} variance": stddev**2 + 1e-30,
        "cross": stddev[:-1, :, None] * stddev[1:, None, :] + 1e-30,
    }
    for name, value in actual.items():
        assert (np.abs(value - expected[name]) / scales[name]).max() < 1e-4, name


@pytest.mark.parametrize("prior", [1e-3, 1, 1e6, 1e10, 1e15, 1e30])
@pytest.mark.parametrize(("h", "r"), [([1, 0], 1e-6), ([0.3, 0], 1), ([0.7, 0.2], 1e-2)])
def test_pivots_that_cancel(prior, h, r):
    case = arrays([0, 0], [prior] * 2, TREND, [0, 0.01], [h], [r], 3 + 0.3 * np.arange(20))
    assert_matches(jax.jit(smoothed)(case), chain_oracle.solve(case))


@pytest.mark.parametrize("prior", [1, 1e15])
@pytest.mark.parametrize("h", [1, 0.99, 0.3])
def test_an_exact_sensor(prior, h):
    case = arrays([0, 0], [prior] * 2, TREND, [1, 2], [[h, 0]], [0], np.sin(np.arange(20)))
    assert_matches(jax.jit(smoothed)(case), chain_oracle.solve(case))


LONG = 5 + np.sin(np.arange(2000.0) ** 2)


def test_a_pivot_that_keeps_shrinking_under_a_vague_row():
    case = arrays([0, 0], [1e8] * 2, np.eye(2), [0, 0], [[1, 1]], [1], LONG)
    states, value = model_of(*case[:-1]).filter(case[-1])
    np.testing.assert_allclose(value, -2358.089, rtol=1e-6)
    last = np.asarray(states.covariance.lower, float)[-1]
    np.testing.assert_allclose((last.sum(0) ** 2).sum(), 5e-4, rtol=1e-4)


@pytest.mark.parametrize("level", [0, 1e5])
@pytest.mark.parametrize("q", [1, 1e-3, 1e-5, 1e-8, 0])
def test_short_and_long_memories(level, q):
    case = arrays([level, 0], [1, 1], np.diag([1, 0.5]), [q, 1], [[1, 0]], [1], level + LONG)
    assert_matches(filtered(case), chain_oracle.solve(case))


def test_a_slow_drift_is_not_taken_for_a_steady_state():
    case = arrays([5, 0], [1, 1], np.diag([0.5, 1]), [1, 1e-7], [[1, 0]], [1], LONG)
    assert_matches(filtered(case), chain_oracle.solve(case))


@pytest.mark.parametrize("q", [1, 1e-3, 1e-10])
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.slow
def test_memories_with_gaps(rng, q, parallel):
    mask = rng.uniform(size=(len(LONG), 1)) < 0.8
    for prior in 1, 1e15:
        case = arrays([1e5], [prior], [[1]], [q], [[0.3]], [1], 3e4 + LONG)
        assert_matches(filtered(case, mask, parallel), chain_oracle.solve(case, mask))


def test_a_trend_of_a_million_steps_is_a_regression(rng):
    design = np.vander(np.arange(1e6), 2, increasing=True)
    y = np.float32(design @ [10, 1e-5] + rng.normal(size=len(design)))
    precision = design.T @ design + np.eye(2) / 100
    fit = np.linalg.solve(precision, design.T @ y)
    misfit = ((y - design @ fit) ** 2).sum() + fit @ fit / 100
    expected = -(misfit + np.linalg.slogdet(100 * precision)[1] + len(y) * np.log(2 * np.pi)) / 2
    case = arrays([0, 0], [100] * 2, [[1, 1], [0, 1]], [0, 0], [[1, 0]], [1], y)
    # As constants, which the compiler is the most free to rearrange.
    model = model_of(*case[:-1])
    value = jax.jit(lambda y: model.log_likelihood(y))(case[-1])
    np.testing.assert_allclose(value, expected, rtol=1e-6)


def test_small_steps_add_up_in_forecasts_and_draws():
    start, steps = gj.MomentGaussian(1000.0, 1.0), 10_000
    model = gj.StateSpaceModel(start, gj.LinearGaussian(1, 2e-8, 1e-5), gj.LinearGaussian(1, 1))
    states, _ = model.forecast(start, steps)
    np.testing.assert_allclose(states.mean[-1], 1000.1, rtol=2e-7)
    np.testing.assert_allclose(states.variance[-1], 1.0002, rtol=3e-5)
    model = gj.StateSpaceModel(start, gj.LinearGaussian(1, 0, 1e-5), model.observation)
    path, _ = model.sample(jax.random.key(0), steps)
    np.testing.assert_allclose(path[-1] - path[0], 0.1, rtol=2e-3)


def derivatives(function, order):
    """The derivative of that order along a direction, compiled once."""

    def along(function):
        return lambda case, direction: jax.jvp(
            lambda case: function(case, direction), (case,), (direction,)
        )[1]

    result = lambda case, direction: function(case)  # noqa: E731
    for _ in range(order):
        result = along(result)
    return jax.jit(result)


def unit(case, *positions):
    """A direction with ones in the last entry of the arrays at `positions`."""
    direction = [np.zeros_like(each) for each in case]
    for position in positions:
        direction[position].flat[-1] = 1
    return direction


def value(case):
    return model_of(*case[:-1]).log_likelihood(case[-1])


def test_second_derivatives_under_a_vague_prior():
    differentiate, f = derivatives(value, 2), [[1, 0, 1], [0, -1, 0], [0, 0, 1]]
    for prior in 1, 1e6, 1e12:
        y = np.sin(np.arange(8) ** 2)
        case = arrays([0] * 3, [prior] * 3, f, [0.01] * 3, [[1, 1, 0]], [0.01], y)
        for direction in unit(case, 4), [prior * each for each in unit(case, 1)]:
            expected = chain_oracle.solve(case, True, direction, 2)["value"]
            np.testing.assert_allclose(differentiate(case, direction), expected, rtol=1e-3)


def test_second_derivatives_at_zeros_with_many_sensors():
    differentiate, y = derivatives(value, 2), [[1, 2, 3, 4], [2, 0, 1, 1]]
    for p, q, h, r in [(1, 1, 0, 1), (0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 1, 0), (0, 0, 1, 1)]:
        case = arrays([0.5], [p], [[0.9]], [q], np.full((4, 1), h), [1, 2, 3, r], y)
        for positions in [4], [1], [3], [5], [1, 2, 3, 4, 5, 6]:
            direction = unit(case, *positions)
            expected = chain_oracle.solve(case, True, direction, 2)["value"]
            actual = differentiate(case, direction)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_detour_through_a_vague_state_is_right_or_nan():
    differentiate = derivatives(value, 2)
    for prior in 1, 100, 1e10:
        y = np.sin(np.arange(8.0) ** 2).reshape(4, 2)
        case = arrays([0, 0], [prior] * 2, TREND, [0, 0.01], [[1, 0], [1, 0]], [1, 1], y)
        for position in 2, 4, 5:
            direction = unit(case, position)
            actual = differentiate(case, direction)
            if (prior, position) == (1e10, 4):
                assert np.isnan(actual)
            else:
                expected = chain_oracle.solve(case, True, direction, 2)["value"]
                np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_derivatives_of_states_at_a_variance_of_zero():
    differentiate = derivatives(smoothed, 1)
    for p, q, r, position in [(1, 0, 1, 3), (1, 1, 0, 3), (1, 1, 0, 5), (0, 1, 1, 1)]:
        case = arrays([0.5], [p], [[0.9]], [q], [[1]], [r], [1, 3, 2])
        direction = unit(case, position)
        actual = differentiate(case, direction)
        expected = chain_oracle.solve(case, True, direction, 1)
        if position != 3:
            # The result is a root, and a root has no derivative in a variance that leaves zero.
            assert jnp.isnan(actual.pop("smoothed variance")[0, 0])
        for name, each in actual.items():
            np.testing.assert_allclose(each, expected[name], rtol=1e-4, atol=1e-6, err_msg=name)


def test_derivatives_of_draws_are_right_or_nan():
    def draw(case):
        return model_of(*case[:-1]).sample_posterior(jax.random.key(0), case[-1])

    differentiate = derivatives(draw, 1)

    def change(prior, q, position):
        case = arrays([0], [prior], [[1]], [q], [[0.3]], [1], [1, 3, 2])
        return differentiate(case, unit(case, position)), case

    for prior in 1, 1e6, 1e20:
        # A change in the data moves a draw as it moves the mean.
        actual, case = change(prior, 1, 6)
        expected = chain_oracle.solve(case, True, unit(case, 6), 1)["smoothed mean"]
        if prior < 1e20 or not np.isnan(actual).all():
            np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert np.isnan(change(1, 0, 3)[0]).all()


def test_a_diffuse_start_is_nan_only_if_it_is_not_identified():
    def run(second):
        transition = gj.LinearGaussian(np.diag([1, second]), 0)
        model = gj.StateSpaceModel(None, transition, gj.LinearGaussian([[1, 0.3]], 1))
        return model.log_likelihood(LONG[:50, None])

    design = np.float32(0.999) ** np.outer(np.arange(50.0), [0, 1]) * [1, 0.3]
    misfit = np.linalg.lstsq(design, LONG[:50])[1][0] + np.linalg.slogdet(design.T @ design)[1]
    np.testing.assert_allclose(run(0.999), -(misfit + 48 * np.log(2 * np.pi)) / 2, rtol=1e-5)
    assert np.isnan(run(1))


def test_host_data_that_drown_in_float32_are_refused(rng):
    def call(y, *mask, noise=1.0):
        maps = (gj.LinearGaussian(1, noise, validate=False) for _ in range(2))
        model = gj.StateSpaceModel(gj.MomentGaussian(0, 1), *maps)
        return jax.eval_shape(lambda: model.smooth(y, *mask))

    noise, times = rng.normal(size=(50, 1)), np.arange(50)[:, None]
    for y in 1e9 + noise, 1e9 + 1e4 * times + noise, (1e9 + noise).tolist():
        with pytest.raises(ValueError, match=r"x64.*centre"):
            call(y)
    with pytest.raises(ValueError, match="x64"):
        jax.eval_shape(lambda variance: call(1e9 + noise, noise=variance), 1.0)
    for y in 1e4 + noise, 0.1 + 0 * noise, 3 + 0.3 * times, np.float32(1e9 + noise):
        call(y)
    call(np.where(times < 25, noise, 1e9 + noise), times < 25)


def test_an_empty_batch_has_a_gradient_of_zeros():
    model = model_of(*arrays([0], [1], [[1]], [1], [[1]], [1], [0])[:-1])
    gradient = jax.grad(lambda model: model.log_likelihood(np.zeros((0, 5, 1))).sum())(model)
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(gradient))
