"""Draws the operands of a call: their kinds and sizes once, and their numbers for each case."""

import contextlib
import copy

import numpy as np

from sweep.jet import Jet
from sweep.oracle.matrices import outer
from sweep.terms import Input, construct, method

SMALL = (1, 2, 2, 3, 3, 3, 4, 4, 5, 6)
# Both sides of the sizes at which the library changes its kernels.
CROSSOVERS = (7, 8, 9, 12, 13, 15, 16, 17, 20, 21, 32, 33, 50, 64, 65, 128, 129)
MANY_ROWS = (200, 257, 2047, 2048, 16383, 16384, 40000)
# `LowRank` has the most ways to go wrong.
PLAIN = ("Dense", "Cholesky", "Diagonal", "LowRank", "LowRank")
STRUCTURES = (*PLAIN, *PLAIN, "Isotropic", "Gram", "BlockDiagonal", "Kronecker", "Kronecker")
# The trait that widens or narrows a matrix in each role, and by how many decades.
_WIDTHS = {"prior": ("vague", 1, 4), "noise": ("sharp", -3, -1), "plain": ("vague", 0, 0)}


class Operands:
    """`choices` makes what is compiled, and must never depend on what `numbers` gives."""

    def __init__(self, choices, numbers, *, shares_matrices, has_constants, is_small, kinds):
        self.choices, self.numbers = choices, numbers
        self._shares_matrices, self._has_constants = shares_matrices, has_constants
        self._kinds = kinds
        self._is_small, self._steps, self._last = is_small, None, {}
        # The rows of the last matrix that acted on each dimension.
        self.rows = {}
        # About how many numbers the oracle holds for one case.
        self.footprint = 0

    def choose(self, *options):
        return options[self.choices.integers(len(options))]

    def maybe(self, share=0.5):
        return bool(self.choices.random() < share)

    def is_large(self, share):
        return self.maybe(share) and not self._is_small

    def size(self, least=1, most=CROSSOVERS[-1]):
        sizes = CROSSOVERS if self.is_large(0.25) else SMALL
        return self.choose(
            *([n for n in sizes if least <= n <= most] or [max(least, min(most, 6))])
        )

    def row_count(self, dim):
        """Few rows, as many as columns, or either side of where a matrix counts as tall."""
        return self.choose(
            1, self.size(most=dim), self.size(most=dim), dim, 2 * dim + 1, 2 * dim + 2
        )

    def indices(self, dim, most):
        count, order = (
            int(self.choices.integers(1, most + 1)),
            self.choices.permutation(dim).tolist(),
        )
        return self.choose(
            list(range(count)), list(range(dim - count, dim)), order[:count], order[:count]
        )

    def twice(self, draw):
        """Two operands of one kind and size, which may then be neighbours."""
        choices = copy.deepcopy(self.choices)
        first, self.choices = draw(), choices
        return first, draw()

    @contextlib.contextmanager
    def over_time(self, steps):
        """Inputs drawn here get an axis of time: `steps` long, or 1 for a constant."""
        self._steps = steps
        yield
        self._steps = None

    def input(self, name, values, steps, *, is_matrix=False, is_symmetric=False, kind=None):
        """Arrays of one `kind` and shape are neighbours in the regime "near"."""
        numbers = self.numbers
        values = np.nan_to_num(
            np.broadcast_to(values, numbers.shape + values.shape[2:]), posinf=1, neginf=1
        )
        steps = np.broadcast_to(np.nan_to_num(steps, posinf=1), values.shape)
        if kind is not None:
            if last := self._last.get(key := (kind, name, values.shape)):
                is_near = numbers.has("near", values.ndim - 2)
                values = np.where(is_near, numbers.neighbour(last[0], is_symmetric), values)
                steps = np.where(is_near, last[1], steps)
            self._last[key] = values, steps
        if self._steps is not None:
            length = self.choose(1, self._steps, self._steps)
            drift = numbers.uniform(0.6, 1, length, *[1] * (values.ndim - 2))
            values, steps = values[:, :, None] * drift, steps[:, :, None] * drift
        varies_by, kept = "case", np.s_[:]
        if self._has_constants and self.maybe(0.6):
            varies_by, kept = "nothing", np.s_[:1, :1]
            if values.ndim == 3 and values.dtype != bool and self.maybe():
                # As a Python scalar would be: XLA rewrites arithmetic with such a constant.
                values = np.broadcast_to(values[..., :1], values.shape)
        elif self._shares_matrices and is_matrix:
            varies_by, kept = "batch", np.s_[:, :1]
        values = values[kept].astype(bool if values.dtype == bool else np.float32)
        self.footprint += values[0, 0].size
        return Input(name, values, steps[kept], varies_by, is_symmetric)

    def mask(self, *shape):
        values = self.numbers.uniform(0, 1, *shape) < self.numbers.uniform(
            0.4, 1.1, *[1] * len(shape)
        )
        return self.input("mask", values, 0, is_matrix=self.maybe())

    def maybe_mask(self, *shape):
        return {"mask": self.mask(*shape)} if self.maybe(0.3) else {}

    def scalar(self, name, values):
        return self.input(name, values, abs(values))

    def vector(self, name, units):
        return self.input(name, units * self.numbers.location(units.shape[-1]), units, kind="any")

    def matrix(self, rows, columns, name="matrix"):
        """A map between two spaces. Near an earlier one, it repeats that one's rows."""
        numbers = self.numbers
        units = outer(numbers.units(rows), 1 / numbers.units(columns))
        values = numbers.matrix(rows, columns) * units
        if (earlier := self.rows.get(columns)) is not None:
            repeated = earlier[..., :rows, :]
            head = values[..., : repeated.shape[-2], :]
            head[...] = np.where(numbers.has("near", 2), repeated, head)
            units = np.maximum(units, abs(values))
        self.rows[columns] = values
        return self.input(name, values, units, is_matrix=True)

    def array(self, name, values, steps):
        """A matrix that a batch may share."""
        return self.input(name, values, steps, is_matrix=True)

    def structure(self, dim, role="prior", kinds=None, inverted=None, power=1):
        """A covariance in its `role`; or, with `power` = -1, the precision of one."""
        if self.maybe(0.3) if inverted is None else inverted:
            return method("inverse", self.structure(dim, role, kinds, False, -power))
        numbers, kind = self.numbers, self.choose(*(kinds or self._kinds))
        if kind in ("BlockDiagonal", "Kronecker"):
            return self._composite(kind, dim, role, power)
        width = numbers.decades(*_WIDTHS[role], 1)
        units = (numbers.units(dim) * width) ** power
        if role == "noise" and power == 1 and kind == "Diagonal":
            # Exact rows. No other singular matrix is drawn.
            units = units * ~(numbers.has("zeros", 1, 0.3) & numbers.chance(0.4, dim))
        self.footprint += dim**2 if dim < MANY_ROWS[0] else 0

        def leaf(name, values, steps, is_symmetric=False):
            tag = role, power, kind
            return self.input(
                name, values, steps, is_matrix=True, is_symmetric=is_symmetric, kind=tag
            )

        if kind == "Diagonal":
            diag = numbers.variances(dim) * units**2
            return construct(kind, leaf("diag", diag, diag))
        if kind == "Isotropic":
            variance = (numbers.variances(1) * width ** (2 * power))[..., 0]
            return construct(kind, leaf("variance", variance, variance), dim)
        if kind == "Gram":
            # Only a prior's covariance may be singular.
            is_tall = (role, power) == ("prior", 1) and self.maybe()
            factor = numbers.matrix(
                dim, self.size(most=dim) if is_tall else dim + self.size(most=6)
            )
            factor = factor * units[..., None]
            steps = np.linalg.norm(factor, axis=-1, keepdims=True)
            return construct("LowRank", None, leaf("factor", factor, steps))
        if kind == "LowRank":
            diag, factor = numbers.low_rank(dim, self.size(most=dim + 1))
            spread = units * np.sqrt(diag + (factor**2).sum(-1))
            diag, factor = diag * units**2, factor * units[..., None]
            return construct(
                kind, leaf("diag", diag, diag), leaf("factor", factor, spread[..., None])
            )
        # A dense matrix holds half the digits of its factor.
        lower = numbers.lower(dim, 2.5 if kind == "Dense" else 4) * units[..., None]
        spread = np.linalg.norm(lower, axis=-1)
        if kind == "Dense":
            return construct(kind, leaf("matrix", lower @ lower.mT, outer(spread, spread), True))
        signs = np.where(numbers.chance(0.2, 1, dim), -1, 1)
        return construct(kind, leaf("lower", lower * signs, spread[..., None] * np.tri(dim)))

    def _composite(self, kind, dim, role, power):
        def part(size, role=role):
            return self.structure(size, role, PLAIN, self.maybe(0.15), power)

        self.footprint += dim**2
        if kind == "BlockDiagonal":
            first = self.size(most=max(dim - 1, 1))
            return construct(kind, *(part(size) for size in (first, dim - first) if size))
        rows = self.choose(*([m for m in range(2, dim) if dim % m == 0] or [1, dim]))
        a, b = part(rows), part(dim // rows, "plain")
        if self.maybe():
            return construct(kind, a, b)
        size = np.median(outer(a.exact.spread, b.exact.spread), (-2, -1)) ** 2
        shift = size * self.numbers.variances(1)[..., 0] * self.numbers.decades("sharp", -4, -1, 0)
        return construct(kind, a, b, self.input("shift", shift, shift, is_matrix=True, kind=role))

    def gaussian(self, dim, form=None, **structure):
        numbers = self.numbers
        units = numbers.units(dim)
        if (form or self.choose("moment", "moment", "natural")) == "moment":
            covariance = self.structure(dim, **structure)
            return construct(
                "MomentGaussian", self.vector("mean", units), covariance, validate=False
            )
        precision = self.structure(dim, power=-1, **structure)
        shift = precision.exact.matvec(Jet(units * numbers.location(dim))).value
        shift = self.input("shift", shift, precision.exact.spread, kind="any")
        log_scale = self.input("log_scale", numbers.entries(), 1)
        return construct("NaturalGaussian", shift, precision, log_scale, validate=False)

    def linear(self, rows, columns, matrix=None, **structure):
        if rows >= MANY_ROWS[0]:
            structure = {"kinds": ["Diagonal"]}
        matrix, noise = (
            matrix or self.matrix(rows, columns),
            self.structure(rows, "noise", **structure),
        )
        units = self.numbers.units(rows)
        offset = self.input("offset", units * self.numbers.entries(rows), units)
        return construct("LinearGaussian", matrix, noise, offset, validate=False)

    def draw_from(self, gaussian):
        """Plain numbers: a draw from one of the oracle's Gaussians."""
        return gaussian.m.value + gaussian.covariance.colour(self.numbers.normal(gaussian.dim))

    def point(self, gaussian, name="x", indices=slice(None)):
        """A draw, which lies near the subspace of a thin Gaussian; or a point that ignores it."""
        numbers, law = self.numbers, gaussian.exact
        spread = law.covariance.spread
        astray = law.m.value + spread * numbers.entries(law.dim)
        values = np.where(numbers.chance(0.7, 1), self.draw_from(law), astray)
        return self.input(name, values[..., indices], spread[..., indices])

    def covector(self, matrix):
        """A t for t^T S t: along a row that was observed, where S is narrow, or anywhere."""
        numbers, dim = self.numbers, matrix.dim
        narrow = matrix.inverse().colour(numbers.normal(dim))
        values = np.where(numbers.chance(0.5, 1), narrow, numbers.entries(dim) / matrix.spread)
        if dim in self.rows:
            values = np.where(numbers.has("near", 1), self.rows[dim][..., 0, :], values)
        return self.input("t", values, np.maximum(abs(values), 1 / matrix.spread))

    def state(self, prior, dim):
        """Plain numbers: a state that `prior` allows."""
        if prior is None:
            return self.numbers.units(dim) * self.numbers.location(dim)
        return self.draw_from(prior.exact)

    def observation(self, model, prior):
        law = model.exact(Jet(self.state(prior, model.exact.matrix.shape[-1])))
        return self.input("y", self.draw_from(law), self.numbers.units(law.dim))

    def series(self, chain, initial, steps):
        """Data simulated from a chain."""
        model = chain.exact
        state, rows = self.state(initial, model.dim), []
        for t in range(steps):
            if t:
                state = self.draw_from(model.at(model.transition, t - 1)(Jet(state)))
            rows.append(self.draw_from(model.at(model.observation, t)(Jet(state))))
        units = self.numbers.units(rows[0].shape[-1])[..., None, :]
        self.footprint += steps * (model.dim + units.shape[-1]) ** 2
        return self.input("y", np.stack(rows, -2), units)

    def dynamics(self, dim):
        """A transition matrix that does not explode: a random one, a random walk or a trend."""
        numbers = self.numbers
        values = numbers.matrix(dim, dim)
        radius = abs(np.linalg.eigvals(values)).max(-1)[..., None, None]
        values = values / np.maximum(radius * numbers.uniform(1, 2, 1, 1), 1)
        trend = np.eye(dim) + np.eye(dim, k=1) * (np.arange(dim) == 1) * numbers.chance(0.5, 1, 1)
        values = np.where(numbers.has("ties", 2, 0.7), trend, values)
        units = outer(numbers.units(dim), 1 / numbers.units(dim))
        return self.input("dynamics", values * units, units / dim, is_matrix=True)

    def removable(self, matrix, count):
        """Plain numbers: V for which A - V V^T is definite, and in thin cases barely so."""
        numbers = self.numbers
        z = numbers.matrix(matrix.dim, count)
        z = z / np.maximum(np.linalg.norm(z, 2, axis=(-2, -1), keepdims=True), 1)
        return matrix.lower.value @ z * (1 - numbers.decades("thin", -3, -1, 2) / 2)
