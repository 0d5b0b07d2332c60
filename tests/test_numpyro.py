"""Our Gaussians as NumPyro sites, against closed-form posteriors."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from oracles import assert_close, random_gaussian

import gaussjax as gj

numpyro = pytest.importorskip("numpyro")
bridge = pytest.importorskip("gaussjax.numpyro")
control_flow = pytest.importorskip("numpyro.contrib.control_flow")
dist, infer = numpyro.distributions, numpyro.infer
KEY = jax.random.key(0)

PRIOR, NOISE = np.array([[2.0, 1.0], [1.0, 2.0]]), np.array([0.5, 2.0])
Y = np.array([[1.0, -2.0], [2.0, 0.0], [0.0, -1.0]])
POSTERIOR = np.linalg.inv(np.linalg.inv(PRIOR) + np.diag(3 / NOISE))
MEAN = POSTERIOR @ (Y.sum(0) / NOISE)


def model(y=None):
    x = numpyro.sample("x", bridge.to_numpyro(gj.MomentGaussian(0.0, PRIOR)))
    with numpyro.plate("rows", 3):
        numpyro.sample("y", bridge.to_numpyro(gj.MomentGaussian(x, gj.Diagonal(NOISE))), obs=y)


def test_importing_gaussjax_imports_no_extra():
    extras = {"numpyro", "matplotlib", "flax", "orbax", "sklearn", "pandas", "statsmodels"}
    code = f"import sys, gaussjax; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nuts_finds_the_posterior():
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=200, num_samples=2000, progress_bar=False)
    mcmc.run(KEY, Y)
    draws = np.asarray(mcmc.get_samples()["x"])
    assert_close(draws.mean(0), MEAN, 0.06)
    assert_close(np.cov(draws.T), POSTERIOR, 0.06)


def test_svi_finds_the_posterior():
    vector, build = gj.unconstrain(gj.MomentGaussian(0.0, gj.Cholesky(np.eye(2))))

    def guide(y):
        numpyro.sample("x", bridge.to_numpyro(build(numpyro.param("q", vector))))

    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
    svi = infer.SVI(model, guide, optimizer, infer.TraceMeanField_ELBO(16))
    q = build(svi.run(KEY, 1000, Y, progress_bar=False).params["q"])
    assert oracles.kl_divergence(q.mean, q.covariance_matrix, MEAN, POSTERIOR) < 0.005


def test_predictive_draws_are_independent_across_a_plate():
    y = np.asarray(infer.Predictive(model, num_samples=20000)(KEY)["y"])
    expected = np.kron(np.ones((3, 3)), PRIOR) + np.diag(np.tile(NOISE, 3))
    assert_close(np.cov(y.reshape(-1, 6).T), expected, 0.04)


def test_a_low_rank_site_makes_no_square_array():
    def log_joint(factor):
        site = bridge.to_numpyro(gj.MomentGaussian(0.0, gj.LowRank(1.0, factor))).expand((3,))
        return site.log_prob(site.sample(KEY)).sum()

    assert "1000,1000" not in str(jax.make_jaxpr(log_joint)(np.ones((1000, 2))))


def test_a_distribution_passes_out_of_vmap(rng):
    gaussian, mean, covariance = random_gaussian(rng, "Diagonal", 2, (3,), "natural")
    site = jax.vmap(bridge.to_numpyro)(gaussian)
    assert (site.batch_shape, site.event_shape) == ((3,), (2,))
    assert_close(site.mean, mean)
    assert_close(site.covariance_matrix, covariance)
    assert_close(site.variance, np.diagonal(covariance, 0, 1, 2))
    assert_close(site.entropy(), oracles.logdet(2 * np.pi * np.e * covariance) / 2)


def test_numpyro_gaussians_convert_with_their_structure():
    x, factor = np.array([0.5, -1.0]), np.array([[1.0], [2.0]])

    @jax.jit
    def convert(mean):
        full = dist.MultivariateNormal(mean, scale_tril=np.linalg.cholesky(PRIOR))
        sources = [
            full,
            full.expand((3,)),
            dist.Normal(mean, np.sqrt(NOISE)).to_event(1),
            dist.Normal(mean[0], 2.0).expand((2,)).to_event(1),
            dist.LowRankMultivariateNormal(mean, jnp.asarray(factor), jnp.asarray(NOISE)),
            dist.Normal(mean, 2.0),
        ]
        gaussians = [bridge.from_numpyro(source) for source in sources]
        densities = [g.log_prob(x if g.dim == 2 else x[:, None]) for g in gaussians]
        ours = bridge.to_numpyro(gaussians[2])
        divergences = dist.kl_divergence(ours, full), dist.kl_divergence(full, ours)
        return gaussians, densities, [source.log_prob(x) for source in sources], divergences

    gaussians, densities, expected, divergences = convert(MEAN)
    kinds = [gj.Cholesky, gj.Cholesky, gj.Diagonal, gj.Diagonal, gj.LowRank, gj.Diagonal]
    assert [type(g.covariance) for g in gaussians] == kinds
    assert gaussians[1].covariance.batch_shape == ()
    for found, value in zip(densities, expected, strict=True):
        assert_close(found, value)
    assert_close(divergences[0], oracles.kl_divergence(MEAN, np.diag(NOISE), MEAN, PRIOR))
    assert_close(divergences[1], oracles.kl_divergence(MEAN, PRIOR, MEAN, np.diag(NOISE)))


def random_walk(noise):
    step = gj.LinearGaussian(1.0, 1.0, validate=False)
    start = gj.MomentGaussian(0.0, 1.0, validate=False)
    return gj.StateSpaceModel(start, step, gj.LinearGaussian(1.0, noise, validate=False))


def test_a_state_space_model_is_a_distribution_over_sequences():
    def series(y=None):
        noise = numpyro.sample("noise", dist.Exponential(1.0))
        with numpyro.plate("series", 2):
            numpyro.sample("y", bridge.to_numpyro(random_walk(noise), steps=3), obs=y)

    covariance = 1 + np.minimum.outer(np.arange(3), np.arange(3)) + 0.5 * np.eye(3)
    density = jax.jit(lambda s: infer.util.log_density(series, (Y.T[..., None],), {}, s)[0])
    expected = oracles.log_prob(Y.T, 0, covariance).sum() - 0.5
    assert_close(density({"noise": 0.5}), expected)
    draws = infer.Predictive(series, {"noise": np.full(10000, 0.5)}, parallel=True)(KEY)["y"]
    assert draws.shape == (10000, 2, 3, 1)
    assert_close(np.cov(np.reshape(draws, (-1, 6)).T), np.kron(np.eye(2), covariance), 0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bridge.to_numpyro(random_walk(1.0)), "needs `steps`"),
        (lambda: bridge.to_numpyro(random_walk(1.0).initial, steps=3), "plate"),
        (lambda: bridge.to_numpyro(random_walk(1.0).transition), r"model\(x\)"),
        (lambda: bridge.to_numpyro(random_walk(1.0), steps=2).log_prob(Y[:, :1]), r"\(2, 1\)"),
        (lambda: bridge.from_numpyro(dist.Laplace()), "got Laplace"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def in_a_scan(site, y):
    def model():
        def step(scale, y):
            with numpyro.plate("rows", 4):
                numpyro.sample("y", site(scale), obs=y)
            return scale + 1, None

        control_flow.scan(step, 1.0, y)

    return infer.util.log_density(model, (), {}, {})[0]


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("steps", [4, 3])
def test_a_plate_inside_a_scan(rng, batch, steps):
    y, mean = rng.normal(size=(steps, 4, 2)), rng.normal(size=(*batch, 2))
    found = in_a_scan(lambda s: bridge.to_numpyro(gj.MomentGaussian(s * mean, s * PRIOR)), y)
    assert_close(
        found,
        sum(oracles.log_prob(y[s - 1], s * mean, s * PRIOR).sum() for s in range(1, steps + 1)),
    )


def test_a_masked_site_in_a_plate_inside_a_scan(rng):
    y, mean = rng.normal(size=(4, 4, 2)), rng.normal(size=2)
    found = in_a_scan(lambda s: bridge.to_numpyro(gj.MomentGaussian(mean, s)).mask(s > 1), y)
    assert_close(
        found, sum(oracles.log_prob(y[s - 1], mean, s * np.eye(2)).sum() for s in (2, 3, 4))
    )


def test_a_plate_of_sequences_inside_a_scan(rng):
    y = rng.normal(size=(4, 4, 2, 1))
    found = in_a_scan(lambda s: bridge.to_numpyro(random_walk(s), steps=2), y)
    covariances = [[[2 + s, 1], [1, 3 + s]] for s in range(4)]
    assert_close(found, oracles.log_prob(y[..., 0], 0, np.array(covariances)[:, None]).sum())


def test_nan_at_a_site_names_a_remedy_that_works():
    gaussian, y = gj.MomentGaussian(0.0, PRIOR), np.array([[1.0, np.nan], [np.nan, 2.0]])
    with pytest.raises(ValueError, match=r"numpyro.factor\(name, gaussian.log_prob.*mask="):
        bridge.to_numpyro(gaussian).log_prob(y)
    with pytest.raises(ValueError, match=r"numpyro.factor\(name, model.log_likelihood.*mask="):
        bridge.to_numpyro(random_walk(1.0), steps=2).log_prob(y[..., None])

    def model():
        numpyro.factor("y", gaussian.log_prob(y, mask=~np.isnan(y)))

    expected = dist.Normal(0, np.sqrt(2)).log_prob(np.array([1.0, 2.0])).sum()
    assert_close(infer.util.log_density(model, (), {}, {})[0], expected)
