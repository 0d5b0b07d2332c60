"""`mass_within` and `radius_of` against SciPy, in both tails and at any dimension."""

import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.gaussians import chi

stats = pytest.importorskip("scipy.stats")
TAILS = np.geomspace(2.0**-23, 0.5, 100)
MASSES = np.float32([*np.geomspace(1e-30, 1e-7, 50), *TAILS, *(1 - TAILS)])
# Both sides of each change of formula.
DIMS = [1, 2, 4, 5, 40, 4095, 4096, 10**6]


def with_derivatives(function, dim, x):
    def first(x):
        return jax.jvp(lambda x: function(x, dim), (x,), (np.ones_like(MASSES, x.dtype)[0],))

    results = jax.jit(jax.vmap(jax.value_and_grad(lambda x: first(x)[::-1], has_aux=True)))(x)
    (slope, value), curvature = jax.tree.map(np.float64, results)
    return value, slope, curvature


def quantiles(dim, masses):
    return np.where(masses < 0.5, stats.chi.ppf(masses, dim), stats.chi.isf(1 - masses, dim))


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("dim", DIMS)
def test_the_quadrature_is_as_accurate_as_the_radius_allows(dim):
    radii = np.float32(quantiles(dim, np.float64(MASSES[MASSES > 1e-15])))
    mass, slope, curvature = with_derivatives(chi.mass_within, dim, radii)
    r = np.float64(radii)
    density, expected = stats.chi.pdf(r, dim), stats.chi.cdf(r, dim)
    tolerance = 5e-6 + 2e-7 * np.abs(r**2 - dim)
    assert (np.abs(mass - expected) <= 5e-6 * expected + 2e-7 * r * density).all()
    assert (np.abs(slope / density - 1) <= tolerance).all()
    error = np.abs(curvature / density - ((dim - 1) / r - r))
    assert (error <= tolerance * (dim / r + r)).all()


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize("dim", DIMS)
def test_the_fixed_count_of_newton_steps_converges(dim):
    radius, slope, curvature = with_derivatives(chi.radius_of, dim, MASSES)
    r = quantiles(dim, np.float64(MASSES))
    density = stats.chi.pdf(r, dim)
    np.testing.assert_allclose(radius, r, rtol=3e-7 + 3e-6 / dim**0.5)
    # SciPy's own lower tail loses digits at a large dimension.
    usual = MASSES > 1e-5
    np.testing.assert_allclose((slope * density)[usual], 1, rtol=3e-5)
    expected = (r - (dim - 1) / r) / density**2
    error = np.abs(curvature - expected)
    assert (error <= 1e-4 * (np.abs(expected) + density**-2))[usual].all()


@pytest.mark.parametrize("dim", [1, 2, 5, 40, 4096])
def test_float64_keeps_its_digits(dim):
    masses = np.array([1e-100, *MASSES, 1 - 1e-15])
    radii = quantiles(dim, masses)
    found = jax.jit(lambda: (chi.radius_of(masses, dim), chi.mass_within(radii, dim)))()
    np.testing.assert_allclose(found[0], radii, rtol=1e-13)
    np.testing.assert_allclose(found[1], masses, rtol=1e-10)


@pytest.mark.usefixtures("as_users_run")
def test_the_median_of_a_million_dimensions():
    gaussian = gj.MomentGaussian(np.zeros(10**6), 1.0, validate=False)
    expected = stats.chi.cdf(float(np.float32(999.9997)), 10**6)
    np.testing.assert_allclose(gaussian.mass_within(999.9997), expected, rtol=1e-5)


@pytest.mark.usefixtures("as_users_run")
@pytest.mark.parametrize(
    ("dim", "slope", "curvature"), [(1, (2 / np.pi) ** 0.5, 0), (2, 0, 1), (3, 0, 0), (9, 0, 0)]
)
def test_the_ends_of_the_range(dim, slope, curvature):
    found = with_derivatives(chi.mass_within, dim, np.float32([0, 1e30, np.inf, -1, np.nan]))
    expected = [[0, 1, 1], [slope, 0, 0], [curvature, 0, 0]]
    np.testing.assert_allclose(np.array(found)[:, :3], expected, rtol=1e-6)
    assert np.isnan(np.array(found)[:2, 3:]).all()
