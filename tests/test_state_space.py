"""Chains against the dense joint Gaussian of all their states and observations."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.flatten_util import ravel_pytree
from oracles import assert_close

import gaussjax as gj
from gaussjax import StateSpaceModel


def random_model(rng, d, k, length=None, diffuse=False, kinds=("Dense", "Cholesky", "Dense")):
    """Time-varying if `length` is given."""
    before, during = ((), ()) if length is None else ((length - 1,), (length,))
    transition = gj.LinearGaussian(
        rng.normal(size=(*before, d, d)) * 0.7 / np.sqrt(d),
        oracles.random_structure(rng, kinds[1], d, before)[0],
        rng.normal(size=(*before, d)),
        validate=False,
    )
    observation = gj.LinearGaussian(
        rng.normal(size=(*during, k, d)),
        oracles.random_structure(rng, kinds[2], k)[0],
        rng.normal(size=(*during, k)),
        validate=False,
    )
    initial = None if diffuse else oracles.random_gaussian(rng, kinds[0], d)[0]
    return StateSpaceModel(initial, transition, observation, time_varying=length is not None)


def dense_posterior(model, y, mask):
    """The mean and covariance of all states given the data, and the log-likelihood."""
    (length, k), d = y.shape, model.transition.matrix.shape[-1]

    def over_time(part, count):
        arrays = part.matrix, part.noise.to_dense(), part.offset[..., None]
        return [np.broadcast_to(each, (count, *each.shape[-2:])) for each in arrays]

    f, q, drift = over_time(model.transition, length - 1)
    h, r, offset = over_time(model.observation, length)
    block_diag = pytest.importorskip("scipy.linalg").block_diag
    start, spread = np.zeros(d), np.zeros((d, d))
    if model.initial is not None:
        start, spread = np.asarray(model.initial.mean), np.asarray(model.initial.covariance_matrix)
    links = np.eye(length * d)
    for t in range(length - 1):
        links[(t + 1) * d : (t + 2) * d, t * d : (t + 1) * d] = -f[t]
    propagate = np.linalg.inv(links)
    mean = propagate @ np.concatenate([start, drift.ravel()])
    covariance = propagate @ block_diag(spread, *q) @ propagate.T
    seen = np.broadcast_to(mask, (length, k)).ravel()
    design = block_diag(*h)[seen]
    marginal = design @ covariance @ design.T + block_diag(*r)[np.ix_(seen, seen)]
    residual = (y.ravel() - offset.ravel())[seen] - design @ mean
    gain = np.linalg.solve(marginal, design @ covariance).T
    covariance, extra = covariance - gain @ design @ covariance, 0
    if model.initial is None:
        regressors = design @ propagate[:, :d]
        precision = regressors.T @ np.linalg.solve(marginal, regressors)
        start = np.linalg.solve(precision, regressors.T @ np.linalg.solve(marginal, residual))
        mean, residual = mean + propagate[:, :d] @ start, residual - regressors @ start
        response = propagate[:, :d] - gain @ regressors
        covariance = covariance + response @ np.linalg.solve(precision, response.T)
        extra = -oracles.logdet(precision / (2 * np.pi)) / 2
    value = oracles.log_prob(residual, 0, marginal) + extra
    return (
        (mean + gain @ residual).reshape(length, d),
        covariance.reshape(length, d, length, d),
        value,
    )


def check_against_dense(model, y, mask, parallel):
    def run(model, y, mask):
        return model.filter(y, mask, parallel=parallel), model.smooth(y, mask, parallel=parallel)

    filtered, smoothed = jax.jit(run)(model, y, mask)
    mask, times = np.ones(y.shape, bool) if mask is None else mask, np.arange(len(y))
    mean, covariance, value = dense_posterior(model, y, mask)
    assert_close(filtered.log_likelihood, value)
    assert_close(smoothed.log_likelihood, value)
    assert_close(smoothed.states.mean, mean)
    assert_close(smoothed.states.covariance_matrix, covariance[times, :, times])
    assert_close(smoothed.cross_covariance, covariance[times[:-1], :, times[1:]])
    assert not np.triu(smoothed.states.covariance.lower, 1).any()
    t = len(y) // 2
    mean, covariance, _ = dense_posterior(model, y, mask & (times <= t)[:, None])
    assert_close(np.asarray(filtered.states.mean)[t], mean[t])
    assert_close(np.asarray(filtered.states.covariance_matrix)[t], covariance[t, :, t])
    return filtered


def random_data(rng, length, k, missing):
    y = rng.normal(size=(length, k))
    if not missing:
        return y, None
    mask = rng.uniform(size=y.shape) < 0.7
    mask[0], mask[1] = np.arange(k) == 0, False
    return np.where(mask, y, np.nan), mask


@pytest.mark.parametrize(
    ("length", "varying", "missing", "diffuse", "parallel"),
    [
        (1, False, False, False, False),
        (90, False, False, False, False),
        (9, True, True, True, False),
        (40, True, True, False, True),
        (9, False, True, True, True),
    ],
)
@pytest.mark.slow
def test_matches_dense_joint(rng, length, varying, missing, diffuse, parallel):
    model = random_model(rng, 3, 2, length if varying else None, diffuse)
    filtered = check_against_dense(model, *random_data(rng, length, 2, missing), parallel)
    if diffuse:
        assert np.isnan(np.asarray(filtered.states.mean)[:2]).all()


def test_many_sensors_some_exact(rng):
    model = random_model(rng, 2, 9, kinds=("LowRank", "Diagonal.inverse", "Diagonal"))
    noise = gj.Diagonal(np.where(np.arange(9) == 4, 0, model.observation.noise.diag))
    observation = gj.LinearGaussian(model.observation.matrix, noise)
    model = StateSpaceModel(model.initial.to_natural(), model.transition, observation)
    check_against_dense(model, *random_data(rng, 6, 9, missing=True), parallel=False)


def test_diagonal_noise_makes_no_sensor_by_sensor_array(rng):
    model = random_model(rng, 2, 1013, kinds=("Dense", "Dense", "Diagonal"))
    y, mask = random_data(rng, 5, 1013, missing=True)
    program = str(jax.make_jaxpr(jax.grad(lambda model: model.log_likelihood(y, mask)))(model))
    assert "1013" in program and "1013,1013" not in program


@pytest.mark.parametrize(("diffuse", "parallel"), [(True, False), (False, True)])
def test_autoregression_with_no_sensor_noise(rng, diffuse, parallel):
    transition = gj.LinearGaussian([[0.5, 1], [0.3, 0]], gj.Cholesky([[1, 0], [0.4, 0]]))
    observation = gj.LinearGaussian([[1, 0]], 0)
    y, mask = random_data(rng, 8, 1, missing=True)
    if not diffuse:
        model = StateSpaceModel(gj.MomentGaussian([1, 2], 2), transition, observation)
        check_against_dense(model, y, mask, parallel)
        return
    # A wide prior approaches the diffuse one, apart from its own normaliser.
    wide = StateSpaceModel(gj.MomentGaussian([0, 0], 1e8), transition, observation)
    expected = dense_posterior(wide, y, mask)[2] + np.log(2 * np.pi * 1e8)
    assert_close(
        StateSpaceModel(None, transition, observation).log_likelihood(y, mask), expected, 1e-6
    )


def test_parallel_falls_back_where_it_needs_more():
    transition = gj.LinearGaussian([[1, 1], [0, 1]], gj.Diagonal([0, 1]))
    model = StateSpaceModel(
        gj.MomentGaussian([0, 0], 1), transition, gj.LinearGaussian([[1, 0]], 0)
    )
    y = np.array([[1.0], [2.0], [2.5]])
    assert_close(model.log_likelihood(y), dense_posterior(model, y, True)[2])
    assert_close(model.log_likelihood(y, parallel=True), dense_posterior(model, y, True)[2])


@pytest.mark.parametrize(
    ("k", "length", "varying", "diffuse", "parallel", "hessian"),
    [
        (2, 40, False, False, False, True),
        (2, 5, True, True, False, True),
        (2, 5, False, False, True, False),
        (7, 5, False, False, False, False),
    ],
)
@pytest.mark.slow
def test_derivatives_match_finite_differences(rng, k, length, varying, diffuse, parallel, hessian):
    kinds = ("Cholesky", "Cholesky", "Diagonal" if k > 2 else "Cholesky")
    model = random_model(rng, 2, k, length if varying else None, diffuse, kinds)
    y, mask = random_data(rng, length, k, missing=length < 10)
    flat, unflatten = ravel_pytree(model)
    # Tangents of triangular factors stay triangular.
    point = jnp.concatenate([flat, y.ravel()])
    direction = rng.normal(size=point.shape) * (point != 0)

    def value(point):
        model, y = unflatten(point[: flat.size]), point[flat.size :].reshape(length, k)
        return model.log_likelihood(y, mask, parallel=parallel)

    with_gradient = jax.jit(jax.value_and_grad(value))
    ahead, behind = (with_gradient(point + step * direction) for step in (1e-5, -1e-5))
    slope, bend = ((a - b) / 2e-5 for a, b in zip(ahead, behind, strict=True))
    assert_close(with_gradient(point)[1] @ direction, slope, 1e-7)
    if hessian:
        forward = jax.jit(lambda point: jax.jvp(with_gradient, (point,), (direction,))[1])(point)
        assert_close(forward[0], slope, 1e-7)
        assert_close(forward[1], bend, 1e-6)


@pytest.mark.slow
def test_smoothed_states_are_differentiable(rng):
    model, (y, mask) = random_model(rng, 2, 2), random_data(rng, 4, 2, missing=True)

    @jax.jit
    @jax.value_and_grad
    def summary(scale):
        states, _, cross = jax.tree.map(lambda leaf: leaf * scale, model).smooth(y, mask)
        return states.entropy().sum() + states.mean.sum() + cross.sum()

    assert_close(summary(1.0)[1], (summary(1 + 1e-6)[0] - summary(1 - 1e-6)[0]) / 2e-6, 1e-7)


def test_batches_of_sequences_and_models(rng):
    models = [random_model(rng, 2, 2, 4) for _ in range(3)]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    y = rng.normal(size=(2, 1, 4, 2))
    expected = [[dense_posterior(model, each[0], True) for model in models] for each in y]
    states, value, _ = batch.smooth(y)
    assert batch.batch_shape == (3,) and states.batch_shape == (2, 3, 4)
    assert states.covariance.batch_shape == (3, 4)
    assert_close(value, [[each[2] for each in row] for row in expected])
    assert_close(states.mean, [[each[0] for each in row] for row in expected])
    assert_close(jax.vmap(lambda model: model.log_likelihood(y[0, 0]))(batch), value[0])
    assert_close(batch[1].transition.matrix, models[1].transition.matrix)


@pytest.mark.parametrize("diffuse", [False, True])
def test_posterior_paths_have_the_joint_moments(rng, diffuse):
    model, (y, mask) = random_model(rng, 2, 2, diffuse=diffuse), random_data(rng, 4, 2, True)
    mean, covariance, _ = dense_posterior(model, y, mask)
    paths = model.sample_posterior(jax.random.key(0), y, mask, 20_000)
    assert_standard_normal(paths.reshape(-1, 8), mean.ravel(), covariance.reshape(8, 8))


def assert_standard_normal(draws, mean, covariance):
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (np.asarray(draws) - mean).T)
    assert_close(whitened.mean(1), np.zeros(len(mean)), 0.04)
    assert_close(np.cov(whitened), np.eye(len(mean)), 0.05)


def test_draws_have_the_prior_moments(rng):
    model = random_model(rng, 2, 1, 3)
    mean, covariance, _ = dense_posterior(model, np.zeros((3, 1)), False)
    states, y = map(np.asarray, model.expand(20_000).sample(jax.random.key(0), 3))
    assert_standard_normal(states.reshape(-1, 6), mean.ravel(), covariance.reshape(6, 6))
    errors = y - model.observation(states).mean
    assert_standard_normal(
        errors[..., 0], np.zeros(3), model.observation.noise.matrix[0] * np.eye(3)
    )


def test_forecast_is_the_prior_of_later_states(rng):
    model = random_model(rng, 2, 2)
    mean, covariance, _ = dense_posterior(model, np.zeros((4, 2)), False)
    states, observations = model.forecast(model.initial, 3)
    covariance, h = covariance[[1, 2, 3], :, [1, 2, 3]], np.asarray(model.observation.matrix)
    assert_close(states.mean, mean[1:])
    assert_close(states.covariance_matrix, covariance)
    assert_close(observations.mean, mean[1:] @ h.T + model.observation.offset)
    assert_close(
        observations.covariance_matrix, h @ covariance @ h.T + model.observation.noise.matrix
    )


@pytest.mark.parametrize("diffuse", [False, True])
def test_matches_statsmodels(rng, diffuse):
    mlemodel = pytest.importorskip("statsmodels.tsa.statespace.mlemodel")
    # statsmodels' diffuse smoother departs from the dense joint when matrices vary in time.
    model = random_model(rng, 3, 2, None if diffuse else 9, diffuse)
    y, mask = random_data(rng, 9, 2, missing=True)
    peer = mlemodel.MLEModel(y, k_states=3)

    def time_last(x):
        x = np.asarray(x)[None] if diffuse else np.asarray(x)
        return np.moveaxis(np.concatenate([x, x[-1:]])[:9] if len(x) > 1 else x, 0, -1)

    for name, value in {
        "transition": model.transition.matrix,
        "state_intercept": model.transition.offset,
        "state_cov": model.transition.noise.to_dense(),
        "design": model.observation.matrix,
        "obs_intercept": model.observation.offset,
        "obs_cov": model.observation.noise.to_dense(),
    }.items():
        peer[name] = time_last(value).copy()
    peer["selection"] = np.eye(3)
    if diffuse:
        peer.ssm.initialize_diffuse()
    else:
        peer.ssm.initialize_known(
            np.array(model.initial.mean), np.array(model.initial.covariance_matrix)
        )
    expected, (states, value, _) = peer.ssm.smooth(), model.smooth(y, mask)
    # statsmodels leaves the flat prior's 2 pi out of the integral.
    assert_close(value, expected.llf + diffuse * 3 * np.log(2 * np.pi) / 2, 1e-8)
    assert_close(states.mean, expected.smoothed_state.T, 1e-8)
    assert_close(states.covariance_matrix, expected.smoothed_state_cov.T, 1e-8)


def test_bad_input_names_its_cause(rng):
    model, varying = random_model(rng, 2, 1), random_model(rng, 2, 1, 5)
    diffuse = StateSpaceModel(None, model.transition, model.observation)
    for call, message in [
        (lambda: model.filter(np.zeros(5)), r"y\[:, None\]"),
        (lambda: model.filter(np.zeros((0, 1))), "at least one"),
        (lambda: model.filter(np.zeros((5, 1)), np.ones((5, 1))), "boolean"),
        (lambda: model.filter(np.zeros((5, 1)), np.ones(5, bool)), "mask"),
        (lambda: model.filter([[1.0]], np.ones((3, 1), bool)), "Time does not broadcast"),
        (lambda: model.log_likelihood(None), "array of numbers"),
        (lambda: varying.filter(np.zeros((4, 1))), "3 transitions"),
        (lambda: varying.forecast(model.initial, 2), "constant in time"),
        (lambda: diffuse.sample(jax.random.key(0), 2), "diffuse"),
        (lambda: StateSpaceModel(None, model.observation, model.transition), "order"),
        (lambda: StateSpaceModel(None, np.eye(2), model.observation), "LinearGaussian"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_sensor_that_repeats_another_exactly_gives_nan(rng):
    model, row = random_model(rng, 2, 2), rng.normal(size=2)
    model = StateSpaceModel(model.initial, model.transition, gj.LinearGaussian([row, 3 * row], 0))
    assert np.isnan(model.log_likelihood(rng.normal(size=(4, 1)) * [1, 3]))
