"""How far from the oracle a result may be. This is the whole rule:

    tolerance = MARGIN * size^(1/4) * (change + ROUNDING * scale)

`change` is the oracle's largest change, over a few draws, when every entry of the inputs and of the
direction moves by a random rounding error, afresh at each use, and the result of every call is
rounded in the structure that the library stores it in. `scale` is the result's natural scale, which
the oracle gives; that of a derivative is the value's, times the rate at which the result moves.
`size` is the longest axis of any input.

The oracle's own float64 error differs from draw to draw, so it widens the tolerance by itself.
"""

import functools
from typing import NamedTuple

import numpy as np

from sweep import oracle
from sweep.jet import Jet, where
from sweep.oracle.matrices import outer
from sweep.terms import FIELDS, children, on_oracle, parts

MARGIN = 40
ROUNDING = float(np.finfo(np.float32).eps)
_DRAWS = 5
_ROUGH_DRAWS = 3


class Expected(NamedTuple):
    """One Taylor coefficient of one part of a result."""

    right: np.ndarray
    # Not finite where there is no answer.
    tolerance: np.ndarray
    # Where no digit is left, so that NaN is right too.
    is_lost: np.ndarray


def exact(program, directions):
    """The oracle's jet for each part of the result."""
    return _jets(on_oracle(program.term, _reader(program, directions), lambda _, result: result))


def scale_of(jet):
    return abs(jet.value) if jet.scale is None else jet.scale + 0 * jet.value


def expected(program, directions, right, storage, rng):
    """For each part of the result, what is expected of each order of derivative."""
    margin = MARGIN * max(max(each.values.shape[2:], default=1) for each in program.inputs) ** 0.25
    # The last draws are as rough as the margin, and only ask whether the answer survives that.
    sizes = ROUNDING * np.array([1] * _DRAWS + [margin] * _ROUGH_DRAWS)
    rounding = _Rounding(rng, sizes, program.regimes.shape)
    read = _reader(program, directions)
    moved = on_oracle(
        program.term,
        lambda each: read(each) if each.is_mask else rounding.of_input(read(each)),
        lambda term, result: rounding.of_result(result, storage[term]),
    )
    found = {}
    for name, draws in _jets(moved).items():
        found[name] = []
        for n, scale in enumerate(_scales(right[name], program.order)):
            value = right[name].term(n) + 0 * scale
            changes = abs(draws.term(n) - value)
            tolerance = margin * (changes[:_DRAWS].max(0) + ROUNDING * scale)
            # The scale of a log density is that of its terms, which may cancel.
            size = np.minimum(scale, np.maximum(abs(value), 1)) if value.ndim == 2 else scale
            is_lost = (tolerance > size) | ~np.isfinite(changes[_DRAWS:]).all(0)
            found[name].append(Expected(value, tolerance, is_lost))
    return found


def _reader(program, directions):
    def read(each):
        if each.is_mask:
            return each.values
        values = np.broadcast_to(each.values, program.regimes.shape + each.values.shape[2:])
        terms = values, directions.get(each, 0) + 0 * values, 0 * values
        return Jet(*terms[: program.order + 1])

    return read


def _jets(result):
    found = parts(result).items()
    return {name: x.to_dense() if isinstance(x, oracle.Matrix) else x for name, x in found}


def _scales(jet, order):
    scale = scale_of(jet)
    event_axes = tuple(range(2, scale.ndim))

    def rate(n):
        relative = np.where(scale > 0, abs(jet.term(n)) / scale, 0)
        return relative.max(event_axes, keepdims=True)

    growth = [1, 1 + rate(1), (1 + rate(1)) ** 2 + rate(2)]
    return [scale * growth[n] + abs(jet.term(n)) * (n > 0) for n in range(order + 1)]


class _Rounding:
    """Random rounding errors. Their results have a first axis of draws, then the cases."""

    def __init__(self, rng, sizes, cases):
        self._rng, self._sizes, self._cases = rng, sizes, cases

    def _errors(self, event_shape):
        errors = self._rng.uniform(-1, 1, (len(self._sizes), *self._cases, *event_shape))
        return errors * self._sizes.reshape(-1, *[1] * (errors.ndim - 1))

    def of_input(self, x):
        return x.map(lambda term: term * (1 + self._errors(x.shape[2:])))

    def of_array(self, x):
        return x.map(lambda term: term * (1 + self._errors(x.shape[3:]))).against(x.scale)

    def of_result(self, result, storage, path="result"):
        if isinstance(result, oracle.Matrix):
            return self.of_matrix(result, *storage[path])
        if (found := children(result)) is None:
            return self.of_array(result)
        rounded = {name: self.of_result(x, storage, f"{path}.{name}") for name, x in found.items()}
        if type(result).__name__ in FIELDS or hasattr(result, "_fields"):
            return type(result)(**rounded)
        return rounded if isinstance(result, dict) else tuple(rounded.values())

    def of_matrix(self, matrix, kind, *inner):
        if kind == "Inverse":
            return self.of_matrix(matrix.inverse(), *inner).inverse()
        if kind == "Parts":
            return functools.reduce(lambda x, part: self.of_matrix(x, *part), inner, matrix)
        if kind in ("Dense", "Diagonal", "Isotropic"):
            return oracle.Matrix(self.of_array(matrix.dense))
        # Any other structure holds a root R of the matrix, whose entries the oracle does not know.
        # R -> (I + E) R moves each row by a rounding of its length and keeps small pivots.
        dense, spread = matrix.dense, matrix.spread
        units = outer(spread, np.where(spread > 0, 1 / spread, 0)) / np.sqrt(matrix.dim)
        change = np.eye(matrix.dim) + dense.map(lambda _: self._errors(dense.shape[3:]) * units)
        dense = change @ dense @ change.mT
        if kind == "Cholesky" and len(dense.terms) > 1:
            # Its derivatives are stored too, and under a small pivot they dwarf the row.
            lower = matrix.lower.map(np.nan_to_num)
            errors = lower.map(lambda term: term * self._errors(dense.shape[3:]))
            moved = Jet(0 * errors.value, *errors.terms[1:]) @ lower.mT
            dense = dense + moved + moved.mT
        return oracle.Matrix(self._unless_singular(dense, matrix))

    def _unless_singular(self, dense, matrix):
        """A root of a singular matrix has no second derivative, so NaN is right there too."""
        if len(dense.terms) < 3:
            return dense
        is_singular = np.isnan(oracle.Matrix(Jet(matrix.dense.value)).lower.value)
        is_singular[:_DRAWS] = False
        return dense + where(is_singular, Jet(0, 0, np.nan), 0)
