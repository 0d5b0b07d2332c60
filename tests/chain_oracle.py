"""The textbook Kalman filter and smoother in 150 decimal digits, where nothing cancels."""

import decimal
import functools
from decimal import Decimal

import numpy as np

_CONTEXT = decimal.Context(prec=150)
_STEP = Decimal("1e-40")


def _exact(x):
    return np.vectorize(Decimal, otypes=[object])(np.asarray(x).astype(object))


def _inverse(matrix):
    """The inverse and the log determinant, by Gauss-Jordan elimination."""
    k, determinant = len(matrix), Decimal(1)
    rows = np.hstack([matrix, _exact(np.eye(k))])
    for j in range(k):
        determinant *= rows[j, j]
        pivot = rows[j] / rows[j, j]
        rows = rows - np.outer(rows[:, j], pivot)
        rows[j] = pivot
    return rows[:, k:], determinant.ln()


def _solve(arrays, mask):
    mean, p, f, q, h, r, y = arrays
    identity, value, steps = _exact(np.eye(len(f))), Decimal(0), []
    for row, seen in zip(y, np.broadcast_to(mask, y.shape), strict=True):
        kept, slope, curvature = identity, 0 * mean, 0 * identity
        if seen.any():
            inverse, logdet = _inverse((h @ p @ h.T + r)[seen][:, seen])
            error, weights = (row - h @ mean)[seen], h[seen].T @ inverse
            value -= (
                error @ inverse @ error + logdet + len(error) * Decimal(np.log(2 * np.pi))
            ) / 2
            slope, curvature = weights @ error, weights @ h[seen]
            kept = identity - p @ curvature
        mean, filtered = mean + p @ slope, kept @ p
        steps.append((mean, filtered, p, f @ kept, slope, curvature))
        mean, p = f @ mean, f @ filtered @ f.T + q
    later_slope, later_curvature, smoothed = 0 * mean, 0 * identity, []
    for mean, filtered, predicted, loop, slope, curvature in steps[::-1]:
        link = filtered @ f.T
        covariance = filtered - link @ later_curvature @ link.T
        cross = link @ (identity - later_curvature @ p)
        smoothed.insert(0, (mean + link @ later_slope, covariance, cross))
        later_slope = slope + loop.T @ later_slope
        later_curvature, p = curvature + loop.T @ later_curvature @ loop, predicted
    return {
        "value": np.array(value),
        "filtered mean": np.array([each[0] for each in steps]),
        "filtered variance": np.array([each[1].diagonal() for each in steps]),
        "smoothed mean": np.array([each[0] for each in smoothed]),
        "smoothed variance": np.array([each[1].diagonal() for each in smoothed]),
        "cross": np.array([each[2] for each in smoothed])[:-1],
    }


def solve(arrays, mask=True, direction=None, order=0):
    """Results for `arrays` (mean, P, F, Q, H, R, y), or their derivatives along `direction`."""
    with decimal.localcontext(_CONTEXT):

        @functools.cache
        def at(steps):
            moves = [0] * len(arrays) if direction is None else direction
            pairs = zip(map(_exact, arrays), map(_exact, moves), strict=True)
            return _solve([x + steps * _STEP * dx for x, dx in pairs], mask)

        weights = [{0: 1}, {1: 1, 0: -1}, {1: 1, 0: -2, -1: 1}][order]
        return {
            name: np.asarray(
                sum(weight * at(steps)[name] for steps, weight in weights.items()) / _STEP**order,
                float,
            )
            for name in at(0)
        }
