"""The pictures, read back from their artists."""

import numpy as np
import pytest
from oracles import assert_close, solve

import gaussjax as gj

pytest.importorskip("matplotlib").use("Agg")
plt = pytest.importorskip("matplotlib.pyplot")
stats = pytest.importorskip("scipy.stats")
plot = pytest.importorskip("gaussjax.plot")

MEAN, COVARIANCE = np.array([1.0, -200.0]), np.array([[4.0, -120.0], [-120.0, 1e4]])


def gaussian(mean=MEAN, covariance=COVARIANCE):
    return gj.MomentGaussian(mean, covariance, validate=False)


def squared_radii(points):
    offsets = points[np.isfinite(points).all(1)] - MEAN
    return (offsets * solve(COVARIANCE, offsets)).sum(-1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_density_is_shaded_to_each_sigma():
    ax = plot.density(gaussian(1.0, 4.0), color="red")
    x, y = ax.lines[0].get_data()
    assert ax is plt.gca() and ax.lines[0].get_color() == "red"
    assert_close(y, stats.norm(1, 2).pdf(x))
    assert_close([each.get_paths()[0].vertices[:, 0].max() for each in ax.collections], [3, 5, 7])


def test_a_density_in_two_dimensions_has_rings():
    ax = plot.density(gaussian(), sigmas=[1, 2])
    assert_close([squared_radii(patch.get_xy()).mean() for patch in ax.patches], [1, 4])


def test_an_ellipse_holds_its_mass():
    _, (ax, other) = plt.subplots(2)
    assert plot.ellipse(gaussian(), 0.9, ax=ax) is ax and not other.lines
    np.testing.assert_allclose(squared_radii(ax.lines[0].get_xydata()), stats.chi2(2).ppf(0.9))


def test_a_batch_has_a_colour_each_and_one_label():
    ax = plot.ellipse(gaussian([MEAN, -MEAN]), label="both")
    assert ax.get_legend_handles_labels()[1] == ["both"]
    assert len({line.get_color() for line in ax.lines}) == 2


def test_singular_gaussians_are_lines():
    x, y = plot.ellipse(gaussian([0, 0], np.ones((2, 2)))).lines[0].get_data()
    assert_close(x[:-1], y[:-1])
    assert plot.density(gaussian(3.0, 0.0)).lines[-1].get_xdata() == [3, 3]


def test_a_corner_plot_shows_each_pair_and_can_be_drawn_over(rng):
    grid = plot.corner(gaussian(), 0.9, names=["a", "b"], samples=rng.normal(size=(9, 2)))
    assert plot.corner(gaussian(-MEAN), 0.9, ax=grid) is grid
    assert not grid[0, 1].get_visible() and len(grid[1, 0].lines) == 2
    assert (grid[1, 0].get_xlabel(), grid[1, 0].get_ylabel()) == ("a", "b")
    radii = squared_radii(grid[1, 0].lines[0].get_xydata())
    np.testing.assert_allclose(radii, stats.chi2(2).ppf(0.9))
    x, y = grid[1, 1].lines[0].get_data()
    assert_close(y, stats.norm(-200, 100).pdf(x))


def test_a_band_runs_over_coordinates_or_a_batch_in_order_of_x():
    batch = gaussian(MEAN[:, None], gj.Diagonal([[4], [1e4]]))
    for each in (gaussian(), batch):
        ax = plot.band(each, [5, 3], ax=plt.subplots()[1])
        assert_close(ax.lines[0].get_xydata(), [[3, -200], [5, 1]])
        edges = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
        assert_close(edges, np.sort(stats.norm(MEAN, [2, 100]).interval(0.95), None))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.ellipse(gaussian(0.0, 1.0)), "dimension 2, got 1.*marginal"),
        (lambda: plot.ellipse(gaussian(), 95), "between 0 and 1"),
        (lambda: plot.ellipse(gaussian([np.nan, 0])), "not finite"),
        (lambda: plot.density(MEAN), "from_samples"),
        (lambda: plot.density(gaussian(), sigmas=-1), "positive"),
        (lambda: plot.corner(gaussian(), names=["a"]), "name 2 coordinates"),
        (lambda: plot.corner(gaussian(), samples=MEAN), r"\(n, 2\)"),
        (lambda: plot.corner(gaussian(), ax=plt.gca()), "2 x 2 array"),
        (lambda: plot.band(gaussian([MEAN, MEAN])), "marginal"),
        (lambda: plot.band(gaussian(), [1, 2, 3]), "2 positions"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
