"""Pictures of Gaussians. Needs `matplotlib`.

Each function draws on `ax`, or on the current axes, and returns what it drew on. Further keywords,
such as `color` and `label`, go to the main line.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from gaussjax.core.inputs import Values
from gaussjax.gaussians.gaussian import Gaussian

_POINTS = 257
_SHADE = 0.15


def density(
    gaussian: Gaussian, *, sigmas: Values = (1, 2, 3), ax: Axes | None = None, **style: Any
) -> Axes:
    """A one-dimensional density, shaded out to each of `sigmas` standard deviations.

    In two dimensions it shades the ellipses at those Mahalanobis radii.
    """
    means, covariances = _moments(gaussian, (1, 2))
    radii = np.atleast_1d(np.asarray(sigmas, float))
    if not (np.isfinite(radii) & (radii > 0)).all():
        raise ValueError(f"`sigmas` must be positive, such as (1, 2, 3); got {sigmas}.")
    ax = ax or plt.gca()
    for mean, covariance in zip(means, covariances, strict=True):
        if gaussian.dim == 1:
            _draw_curve(ax, mean[0], np.sqrt(covariance[0, 0]), radii, style)
        else:
            _draw_ellipses(ax, mean, covariance, radii, style)
        style.pop("label", None)
    return ax


def ellipse(
    gaussian: Gaussian, mass: Values = 0.95, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """The ellipses that hold each probability in `mass`, for every Gaussian of a batch."""
    means, covariances = _moments(gaussian, (2,))
    radii, ax = _radii(mass, 2), ax or plt.gca()
    for mean, covariance in zip(means, covariances, strict=True):
        _draw_ellipses(ax, mean, covariance, radii, style)
        style.pop("label", None)
    return ax


def corner(
    gaussian: Gaussian,
    mass: Values = (0.68, 0.95),
    *,
    names: Sequence[str] | None = None,
    samples: Values | None = None,
    ax: np.ndarray | None = None,
    **style: Any,
) -> np.ndarray:
    """Each coordinate's density and each pair's ellipses, over `samples` of shape (n, d) if given.

    Returns the d x d array of axes. Pass that as `ax` to draw another Gaussian on top.
    """
    means, covariances = _moments(gaussian)
    dim, radii = gaussian.dim, _radii(mass, 2)
    names = [f"x[{i}]" for i in range(dim)] if names is None and ax is None else names
    samples = None if samples is None else np.asarray(samples, float)
    if names is not None and len(names) != dim:
        raise ValueError(f"`names` must name {dim} coordinates, got {len(names)}.")
    if samples is not None and samples.shape[1:] != (dim,):
        raise ValueError(f"`samples` must have shape (n, {dim}), got {samples.shape}.")
    if ax is not None and np.shape(ax) != (dim, dim):
        raise ValueError(f"`ax` must be a {dim} x {dim} array of axes, got shape {np.shape(ax)}.")
    grid = _triangle_of_axes(dim) if ax is None else np.asarray(ax)
    for row, column in zip(*np.tril_indices(dim), strict=True):
        panel, pair = grid[row, column], [column, row]
        if samples is not None and row == column:
            panel.hist(samples[:, row], bins="auto", density=True, color="0.85")
        elif samples is not None:
            panel.scatter(*samples[:, pair].T, s=4, color="0.6", linewidths=0)
        for mean, covariance in zip(means, covariances, strict=True):
            if row == column:
                _draw_curve(panel, mean[row], np.sqrt(covariance[row, row]), _radii(mass, 1), style)
            else:
                _draw_ellipses(panel, mean[pair], covariance[np.ix_(pair, pair)], radii, style)
            style.pop("label", None)
    for i, name in enumerate([] if names is None else names):
        grid[-1, i].set_xlabel(name)
        grid[i, 0].set_ylabel(name if i else "")
    return grid


def band(
    gaussian: Gaussian,
    x: Values | None = None,
    mass: Values = 0.95,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The mean against `x`, inside pointwise intervals that hold each probability in `mass`.

    The points are the coordinates of one Gaussian, such as a Gaussian process, or a batch of
    one-dimensional ones, such as `states.marginal(0)` from a filter. O(d) for a low rank.
    """
    _check_gaussian(gaussian)
    shape = gaussian.batch_shape + gaussian.event_shape
    if sum(size != 1 for size in shape) > 1:
        raise ValueError(
            f"`gaussian` must be one Gaussian or a row of one-dimensional ones, got batch shape "
            f"{gaussian.batch_shape} and dimension {gaussian.dim}. Choose one with "
            "`gaussian.marginal(i)` or `gaussian[i]`."
        )
    mean, stddev = (
        np.broadcast_to(gaussian.aligned().mean, shape).ravel(),
        np.ravel(gaussian.stddev),
    )
    places = np.arange(mean.size) if x is None else np.ravel(x)
    if places.size != mean.size:
        raise ValueError(f"`x` must hold {mean.size} positions, got {places.size}.")
    if places.dtype.kind in "iufM":
        order = np.argsort(places, kind="stable")
        places, mean, stddev = places[order], mean[order], stddev[order]
    radii, ax = _radii(mass, 1), ax or plt.gca()
    (line,) = ax.plot(places, mean, **style)
    for radius in radii:
        ax.fill_between(places, mean - radius * stddev, mean + radius * stddev, **_shade(line))
    return ax


def _check_gaussian(gaussian: Any) -> None:
    if not isinstance(gaussian, Gaussian):
        raise ValueError(
            f"`gaussian` must be a Gaussian, got {type(gaussian).__name__}. For data, pass "
            "`MomentGaussian.from_samples(x)`."
        )


def _moments(gaussian: Gaussian, dims: tuple[int, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Means and covariances, with one batch axis."""
    _check_gaussian(gaussian)
    dim = gaussian.dim
    if dims and dim not in dims:
        raise ValueError(
            f"`gaussian` must have dimension {' or '.join(map(str, dims))}, got {dim}. Choose "
            "coordinates with `marginal`, or see them all with `corner`."
        )
    means = np.broadcast_to(
        np.asarray(gaussian.aligned().mean, float), (*gaussian.batch_shape, dim)
    )
    covariances = np.asarray(gaussian.covariance_matrix, float)
    if not (np.isfinite(means).all() and np.isfinite(covariances).all()):
        raise ValueError(
            "`gaussian` has moments that are not finite. A `NaturalGaussian` has them only if its "
            "precision is definite."
        )
    return means.reshape(-1, dim), covariances.reshape(-1, dim, dim)


def _radii(mass: Values, dim: int) -> np.ndarray:
    masses = np.atleast_1d(np.asarray(mass, float))
    if masses.ndim > 1 or not masses.size or not ((masses > 0) & (masses < 1)).all():
        raise ValueError(f"`mass` must be probabilities between 0 and 1, such as 0.95; got {mass}.")
    # Both have closed forms, which spare a picture any compiling.
    if dim == 2:
        return np.sqrt(-2 * np.log1p(-masses))
    return -np.vectorize(NormalDist().inv_cdf)((1 - masses) / 2)


def _shade(line: Any) -> dict[str, Any]:
    return {"color": line.get_color(), "alpha": _SHADE, "linewidth": 0}


def _draw_curve(ax: Axes, mean: float, stddev: float, radii: np.ndarray, style: dict) -> None:
    if stddev == 0:
        ax.axvline(mean, **style)
        return

    def curve(radius: float) -> tuple[np.ndarray, np.ndarray]:
        z = np.linspace(-radius, radius, _POINTS)
        return mean + stddev * z, np.exp(-z * z / 2) / (stddev * np.sqrt(2 * np.pi))

    (line,) = ax.plot(*curve(max(3.5, radii.max(initial=0) + 0.5)), **style)
    line.sticky_edges.y.append(0)  # pyright: ignore[reportOptionalMemberAccess]
    for radius in radii:
        ax.fill_between(*curve(radius), **_shade(line))


def _draw_ellipses(
    ax: Axes, mean: np.ndarray, covariance: np.ndarray, radii: np.ndarray, style: dict
) -> None:
    # By phase shift, which needs no factorisation and so serves any scales and any rank.
    stddev = np.sqrt(np.maximum(np.diag(covariance), 0))
    phase = np.arccos(np.clip(covariance[0, 1] / (stddev.prod() or 1), -1, 1))
    angles = np.linspace(0, 2 * np.pi, _POINTS)
    unit = stddev * np.stack([np.cos(angles), np.cos(angles - phase)], -1)
    outlines = mean + radii[:, None, None] * unit
    # Rows of NaN part the outlines within one line, which takes one colour and one label.
    parted = np.pad(outlines, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    (line,) = ax.plot(*parted.reshape(-1, 2).T, **style)
    for outline in outlines:
        ax.fill(*outline.T, **_shade(line))


def _triangle_of_axes(dim: int) -> np.ndarray:
    size = 1 + 1.6 * dim
    _, grid = plt.subplots(
        dim, dim, figsize=(size, size), sharex="col", squeeze=False, layout="constrained"
    )
    for (row, column), panel in np.ndenumerate(grid):
        panel.set_visible(column <= row)
        if column == row:
            panel.set_yticks([])
        elif 0 < column < row:
            panel.sharey(grid[row, 0])
            panel.tick_params(labelleft=False)
    return grid
