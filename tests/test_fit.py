"""`fit`: closed-form optima, raw data, other optimisers, and failures."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from oracles import BUILDERS, assert_close, random_gaussian

import gaussjax as gj

SGD = optax.sgd(0.25)


def quadratic(w):
    return jnp.sum((w - 3) ** 2)


@pytest.fixture(scope="module")
def wine():
    return pytest.importorskip("sklearn.datasets").load_wine().data


@pytest.mark.parametrize("form", ["moment", "natural"])
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.slow
def test_both_divergences_reach_their_optima(rng, name, form):
    # In three dimensions only a diagonal cannot equal the target.
    kind = name if form == "moment" else f"{name}.inverse"
    target, mean, covariance = random_gaussian(rng, "Cholesky", 3)
    start = random_gaussian(rng, kind, 3, form=form)[0]

    def loss(pair):
        return target.kl_divergence(pair[0]) + pair[1].kl_divergence(target)

    fitted, losses = gj.fit(loss, (start, start), steps=300)
    optima = [covariance, covariance]
    if name == "Diagonal":
        optima = [np.diag(np.diag(covariance)), np.diag(1 / np.diag(np.linalg.inv(covariance)))]
    assert losses.shape == (300,)
    for gaussian, optimum in zip(fitted, optima, strict=True):
        assert jax.tree.structure(gaussian) == jax.tree.structure(start)
        assert_close(gaussian.mean, mean, 1e-6)
        assert_close(gaussian.covariance_matrix, optimum, 1e-6)


def test_regression_on_raw_columns_reaches_least_squares_in_float32(wine):
    x, y = np.float32(wine[:, 1:]), np.float32(wine[:, :1])
    start = gj.LinearGaussian(np.zeros((1, 12), np.float32), 1.0, validate=False)
    model, losses = gj.fit(lambda model: -model(x).log_prob(y).mean(), start, steps=1000)
    design = np.column_stack([wine[:, 1:], np.ones(len(x))])
    variance = np.var(y - design @ np.linalg.lstsq(design, y)[0])
    assert model.dtype == losses.dtype == np.float32
    assert_close(losses[-1], np.log(2 * np.pi * np.e * variance) / 2, 1e-4)
    assert_close(model.noise.diag, [variance], 1e-3)


def test_minibatches_of_raw_data_converge_in_float32(wine):
    x, eye = jnp.float32(wine), np.eye(13, dtype=np.float32)
    q, _ = gj.fit(
        lambda q, key: -q.log_prob(jax.random.choice(key, x, (32,))).mean(),
        gj.MomentGaussian(0.0, gj.Cholesky(eye), validate=False),
        steps=2000,
        key=jax.random.key(0),
    )
    fitted = (np.asarray(each, float) for each in (q.mean, q.covariance_matrix))
    assert oracles.kl_divergence(wine.mean(0), np.cov(wine.T, ddof=0), *fitted) < 0.02


def test_a_noisy_fit_travels_many_standard_deviations():
    mean, variances = np.array([1000.0, -3.0]), np.array([1e-4, 1e4])

    def loss(params, key):
        q, w = params
        x = q.sample(key, 4)
        return ((x - mean) ** 2 / variances).mean(0).sum() / 2 - q.entropy() + (w - 500) ** 2

    start = gj.MomentGaussian(np.zeros(2), 1.0, validate=False)
    (q, w), _ = gj.fit(loss, (start, 0), steps=2000, key=jax.random.key(0))
    assert oracles.kl_divergence(q.mean, np.diag(q.variance), mean, np.diag(variances)) < 0.02
    assert abs(w - 500) < 1e-3


def test_shared_leaves_stay_shared(rng):
    x = rng.normal(size=(20, 3, 2)) * [1, 100]
    pooled = gj.MomentGaussian(np.zeros((3, 2)), 1.0, validate=False)
    centred = gj.MomentGaussian(np.zeros(2), gj.Diagonal(np.ones((3, 2))), validate=False)
    (pooled, centred), _ = gj.fit(
        lambda pair: -sum(q.log_prob(x).mean() for q in pair), (pooled, centred), steps=200
    )
    assert_close(pooled.covariance.diag, x.var(0).mean(0), 1e-6)
    assert_close(centred.covariance.diag, ((x - centred.mean) ** 2).mean(0), 1e-6)
    assert_close(centred.mean, np.average(x.mean(0), 0, 1 / centred.covariance.diag), 1e-6)


def test_a_state_space_model_reaches_the_maximum_likelihood(rng):
    optimize = pytest.importorskip("scipy.optimize")
    y = np.cumsum(rng.normal(size=40)) + 2 * rng.normal(size=40)
    lags = np.arange(40)[:, None] - np.arange(40)

    # The start is tied down, since one series alone would shrink it to a point.
    def dense_loss(p):
        powers = np.where(lags >= 0, p[0] ** np.abs(lags), 0)
        shocks = np.r_[1, np.full(39, np.exp(p[1]))]
        mean = p[2] * powers[:, 1:].sum(1)
        return -oracles.log_prob(y, mean, powers * shocks @ powers.T + 4 * np.eye(40))

    initial = gj.MomentGaussian(0.0, 1.0, validate=False)
    transition, sensor = (gj.LinearGaussian(a, v, validate=False) for a, v in [(0.5, 1), (1, 4)])

    def loss(model):
        return -gj.StateSpaceModel(initial, model.transition, sensor).log_likelihood(y[:, None])

    model, losses = gj.fit(loss, gj.StateSpaceModel(None, transition, sensor), steps=60)
    best = optimize.minimize(dense_loss, [0.5, 0, 0])
    assert model.initial is None
    assert_close(losses[-1], best.fun, 1e-8)
    assert_close(model.transition.matrix[0, 0], best.x[0], 1e-4)


def test_an_optimiser_takes_the_steps_of_a_plain_loop(rng):
    start = random_gaussian(rng, "Cholesky", 2)[0]
    optimizer, key = optax.adam(0.1), jax.random.key(1)
    vector, build = gj.unconstrain(start)

    def loss(q, key):
        return quadratic(q.sample(key)) - q.entropy()

    def step(carry, i):
        vector, state = carry
        value, grad = jax.value_and_grad(lambda v: loss(build(v), jax.random.fold_in(key, i)))(
            vector
        )
        updates, state = optimizer.update(grad, state)
        return (vector + updates, state), value

    (vector, _), expected = jax.lax.scan(step, (vector, optimizer.init(vector)), jnp.arange(20))
    fitted, losses = gj.fit(loss, start, optimizer, steps=20, key=key)
    assert_close(losses, expected)
    assert_close(fitted.covariance.lower, build(vector).covariance.lower)


def test_optax_line_searches_and_masks_work():
    fitted, _ = gj.fit(quadratic, np.zeros(2, np.float32), optax.lbfgs(), steps=10)
    assert_close(fitted, [3, 3], 1e-6)
    frozen = optax.partition({"on": SGD, "off": optax.set_to_zero()}, {"w": "on", "m": "off"})
    init = {
        "w": [0, 0],
        "m": gj.Diagonal([2.0]),
    }
    fitted, _ = gj.fit(lambda p: quadratic(p["w"]) + p["m"].logdet(), init, frozen, steps=50)
    assert_close(fitted["w"], [3, 3])
    assert_close(fitted["m"].diag, [2])


def test_a_network_keeps_its_functions():
    network = eqx.nn.MLP(1, 1, 2, 1, activation=jnp.tanh, key=jax.random.key(0))
    fitted, _ = gj.fit(lambda network: quadratic(network(jnp.ones(1))), network, steps=30)
    assert fitted.activation is jnp.tanh
    assert_close(fitted(jnp.ones(1)), [3], 1e-6)


def test_a_head_may_be_part_of_the_tree():
    vector, build = gj.unconstrain(gj.Diagonal([1.0]))
    (head, vector), _ = gj.fit(
        lambda p: quadratic(p[0](p[1]).diag) / 20, (build, vector), SGD, steps=200
    )
    assert head == build
    assert_close(head(vector).diag, [3])


def test_a_second_fit_compiles_nothing(caplog):
    gj.fit(quadratic, np.zeros(2), SGD, steps=5000)
    with jax.log_compiles():
        fitted, losses = gj.fit(quadratic, np.ones(2), SGD, steps=3)
        start, nothing = gj.fit(quadratic, np.ones(2), SGD, steps=0)
    assert "Compiling" not in caplog.text
    assert_close(losses, [8, 2, 0.5])
    assert_close(fitted, [2.75, 2.75])
    assert_close(start, [1, 1])
    assert nothing.shape == (0,)


def test_new_keys_and_new_bound_data_compile_nothing(caplog):
    def loss(target, w, key):
        return jnp.sum((w - target) ** 2) + 0 * jax.nn.relu(jax.random.normal(key))

    def solve(target, key):
        return gj.fit(jax.tree_util.Partial(loss, target), np.zeros(2), SGD, steps=60, key=key)[0]

    first, second = jax.random.split(jax.random.key(0))
    solve(np.ones(2), first)
    with jax.log_compiles():
        assert_close(solve(np.full(2, 2.0), second), [2, 2])
    assert "Compiling" not in caplog.text


def test_a_loss_sees_the_present_value_of_a_variable_that_it_reads():
    def loss(w):
        return jnp.sum((w - target) ** 2)

    for target in (1.0, 2.0, np.array([3.0, 4.0]), np.array([5.0, 6.0])):
        assert_close(gj.fit(loss, np.zeros(2), SGD, steps=60).params, target * np.ones(2))


def test_a_loss_sees_changes_in_settings_and_inside_loops():
    def loss(w):
        return jax.lax.map(lambda w: (w - target) ** 2, w)[index]

    for target, index in [(1.0, 0), (1.0, 1), (2.0, 1)]:
        assert_close(gj.fit(loss, np.zeros(2), SGD, steps=60).params, target * np.eye(2)[index])


@pytest.mark.usefixtures("as_users_run")
def test_a_loss_sees_the_constants_of_a_compiled_function_that_it_calls():
    def loss(w):
        return -density(w)

    for mean in (1.0, 5.0):
        density = jax.jit(gj.MomentGaussian(np.full(2, mean), 0.5, validate=False).log_prob)
        assert_close(gj.fit(loss, np.zeros(2), SGD, steps=60).params, [mean, mean], 1e-6)


def test_a_fit_sees_changes_in_a_derivative_rule_a_callback_and_a_schedule():
    @jax.custom_jvp
    def sloped(w):
        return w

    sloped.defjvps(lambda tangent, *_: slope * tangent)

    def loss(w):
        return sloped(w) * jax.pure_callback(read, jax.ShapeDtypeStruct((), w.dtype))

    optimizer, one = optax.sgd(lambda step: rate), lambda: np.float64(1)
    cases = [(1, 1, one), (2, 1, one), (2, 3, one), (2, 3, lambda: np.float64(5))]
    for slope, rate, read in cases:
        assert gj.fit(loss, 0.0, optimizer, steps=1).params == -slope * rate * read()
    for slope in (1, 2):
        assert gj.fit(sloped, 0.0, SGD, steps=1).params == -slope / 4


@pytest.mark.usefixtures("as_users_run")
def test_the_default_stops_early_only_at_the_minimum():
    def loss(offset, scales, w):
        return offset + jnp.sum((scales * (w - 3)) ** 2)

    # The loss itself shows no progress long before the parameters have settled.
    for offset, spread in [(0, 1), (0, 1e3), (1e4, 1e2), (1e8, 1e2)]:
        bound = jax.tree_util.Partial(loss, np.float32(offset), np.geomspace(1, spread, 20))
        assert_close(gj.fit(bound, np.zeros(20), steps=3000).params, np.full(20, 3), 1e-4)


def test_under_tracing_a_bad_start_gives_nan():
    def solve(diag, factor):
        return gj.fit(lambda m: m.logdet(), gj.LowRank(diag, factor), SGD, steps=2)

    factors = np.array([[[1.0], [2]], [[0], [0]], [[1], [2]]])
    fitted, losses = jax.jit(jax.vmap(solve))(np.array([1.0, 1, 0]), factors)
    for result in (fitted.diag, fitted.factor, losses):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


def test_fits_run_under_jit_and_vmap():
    def solve(target):
        return gj.fit(lambda w: jnp.sum((w - target) ** 2), np.zeros(2), steps=5).params

    assert_close(jax.jit(jax.vmap(solve))(jnp.arange(3.0)), np.arange(3.0)[:, None] * np.ones(2))


def test_nan_stops_the_fit_at_the_last_good_step():
    def loss(w):
        return jnp.where(w > 0.6, jnp.nan, -w)

    for steps in (3, 4, 10):
        with pytest.warns(RuntimeWarning, match="stopped at step 3.*parameters of step 2"):
            fitted, losses = gj.fit(loss, 0.0, SGD, steps=steps)
        assert fitted == 0.5
        np.testing.assert_array_equal(losses, [0, -0.25, -0.5] + [np.nan] * (steps - 3))


def test_nan_under_tracing_keeps_the_last_good_step():
    def solve(limit):
        return gj.fit(lambda w: jnp.where(w > limit, jnp.nan, -w), 0.0, SGD, steps=4)

    fitted, losses = jax.jit(jax.vmap(solve))(jnp.array([0.3, 9.0]))
    assert_close(fitted, [0.25, 1])
    np.testing.assert_array_equal(losses, [[0, -0.25, np.nan, np.nan], [0, -0.25, -0.5, -0.75]])


def test_the_default_backs_away_from_nan():
    fitted, losses = gj.fit(lambda w: 100 * w - jnp.log(w), 0.5, steps=50)
    assert np.isfinite(losses).all()
    assert_close(fitted, 0.01, 1e-8)


def test_the_bar_shows_when_asked_and_not_in_a_log(capsys):
    gj.fit(quadratic, np.zeros(2), SGD, steps=7)
    assert capsys.readouterr().err == ""
    gj.fit(quadratic, np.zeros(2), SGD, steps=7, progress=True)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": 1.0}, "`loss` must be a function"),
        ({"loss": lambda w: w}, r"one real number, got shape \(2,\)"),
        ({"loss": lambda w: (w[0], w[1])}, "one real number, got tuple"),
        ({"loss": lambda w: jnp.log(w[0] - 1)}, "not finite at `init`"),
        ({"optimizer": optax.adam}, "optax optimiser"),
        ({"steps": 1e3}, "`steps` must be a non-negative"),
        ({"steps": -1}, "`steps` must be a non-negative"),
        ({"key": 0}, r"jax.random.key\(0\)"),
        ({"init": gj.LowRank(1.0, np.zeros((3, 2)))}, "all zero.*random"),
        ({"init": gj.LowRank(1.0, np.ones((3, 2)))}, "equal to another"),
        ({"init": gj.Diagonal([1, 0])}, "`init` must be positive definite"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    good = {"loss": quadratic, "init": np.zeros(2), "optimizer": SGD, "steps": 3}
    with pytest.raises(ValueError, match=message):
        gj.fit(**good | arguments)
