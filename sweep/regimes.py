"""Random numbers for many cases at once, each in its own regime.

A regime is a set of traits. With none, a case is ordinary: all is of order 1.
"""

import numpy as np

TRAITS = {
    "scaled": "each coordinate has its own unit, over six decades",
    "vague": "a prior is up to 10^4 times as wide as the rest",
    "sharp": "a noise is up to 10^3 times as narrow",
    "thin": "a diagonal is tiny beside its factor, or a factor has tiny pivots or columns",
    "collinear": "the rows or the columns of a matrix are nearly parallel",
    "far": "means lie up to 10^4 units from zero",
    "near": "an array is a copy, a neighbour or a multiple of the last one of its kind",
    "ties": "entries are small integers, and variances and eigenvalues are equal",
    "zeros": "matrices are sparse, and some noise or diagonal entries are zero",
}
# The most traits that one case has.
DEPTH = 3
_ORDINARY_SHARE = 0.2


class Regimes:
    """Arrays of shape (batches, cases, ...).

    The library may take a careful path for a whole batch when one case needs it. So the first batch
    is ordinary, and the next `uniform` batches have one regime each. The rest are mixed.
    """

    def __init__(self, rng, shape, uniform, traits, depth):
        self.rng, self.shape, self._units = rng, shape, {}
        ranks = rng.random((*shape, len(traits))).argsort(-1)
        counts = rng.integers(1, depth + 1, shape)
        counts[1 + uniform :] *= self.chance(1 - _ORDINARY_SHARE)[1 + uniform :]
        counts[0] = 0
        flags = ranks < counts[..., None]
        flags[: 1 + uniform] = flags[: 1 + uniform, :1]
        self._flags = {trait: flags[..., i] for i, trait in enumerate(traits)}

    def names(self):
        """The regime of each case."""
        names = np.full(self.shape, "", object)
        for trait, flags in self._flags.items():
            names[flags] += f"+{trait}"
        return np.vectorize(lambda name: name[1:] or "ordinary", otypes=[object])(names)

    def without(self, trait):
        """Takes the trait from every case."""
        self._flags.pop(trait, None)

    def has(self, trait, ndim=0, share=1.0):
        """Whether each case has the trait, with `ndim` more axes; only a `share` of them count."""
        assert trait in TRAITS
        flags = self._flags.get(trait, False) & self.chance(share)
        return flags.reshape(self.shape + (1,) * ndim)

    def chance(self, share, *shape):
        return self.rng.random(self.shape + shape) < share

    def normal(self, *shape):
        return self.rng.normal(size=self.shape + shape)

    def uniform(self, low, high, *shape):
        return self.rng.uniform(low, high, self.shape + shape)

    def decades(self, trait, low, high, ndim):
        """10^low to 10^high for the cases that have the trait, and 1 for the others."""
        powers = self.uniform(low, high, *[1] * ndim)
        return 10 ** (
            np.where(self.has("ties", ndim), powers.round(), powers) * self.has(trait, ndim)
        )

    def units(self, dim):
        """The unit of each coordinate, which all spaces of one dimension share."""
        if dim not in self._units:
            self._units[dim] = 10 ** (self.uniform(-3, 3, dim) * self.has("scaled", 1))
        return self._units[dim]

    def entries(self, *shape):
        x, ndim = self.normal(*shape), len(shape)
        x = np.where(self.has("ties", ndim), x.round(), x)
        return np.where(self.has("zeros", ndim) & self.chance(0.4, *shape), 0, x)

    def location(self, dim):
        return self.entries(dim) + self.normal(dim).round() * (self.decades("far", 1, 4, 1) - 1)

    def matrix(self, rows, columns):
        x, gap = self.entries(rows, columns), self.decades("collinear", -3, -1, 2)
        line = np.where(self.chance(0.5, 1, 1), x[..., :1, :], x[..., :1])
        return np.where(gap < 1, line + gap * x, x)

    def variances(self, dim):
        return np.where(self.has("ties", 1), 1, np.exp(0.7 * self.normal(dim)))

    def low_rank(self, dim, rank):
        """A diagonal and a factor."""
        is_small = self.chance(0.5, 1) | self.chance(0.5, dim)
        diag = self.variances(dim) * np.where(is_small, self.decades("thin", -7, -2, 1), 1)
        is_zero = self.has("zeros", 1, 0.5) & (self.normal(dim).argsort(-1) < rank)
        factor = self.matrix(dim, rank)
        return np.where(is_zero & self.chance(0.5, dim) & factor.any(-1), 0, diag), factor

    def lower(self, dim, decades):
        """A triangular root, whose least pivot may be up to `decades` under its row."""
        # A power of two keeps ties, and this one keeps the condition number from growing with size.
        below = np.tril(self.matrix(dim, dim), -1) / 2 ** np.ceil(np.log2(dim) / 2)
        pivots = np.sqrt(self.variances(dim))[..., None] * np.eye(dim)
        lower = pivots + below * ~self.has("ties", 2, 0.5)
        index, start = np.arange(dim), self.rng.integers(dim, size=(*self.shape, 1, 1))
        one_pivot = (index == start) & np.eye(dim, dtype=bool)
        is_small = np.where(self.chance(0.5, 1, 1), one_pivot, index >= start)
        return lower * np.where(is_small, self.decades("thin", -decades, -1, 2), 1)

    def neighbour(self, x, is_symmetric):
        """A copy of x, a multiple, or x with each entry slightly changed."""
        ones = [1] * (x.ndim - 2)
        change = self.normal(*x.shape[2:]) * 10 ** self.uniform(-5, -1, *ones)
        change = (change + change.mT) / 2 if is_symmetric else change
        kind = self.uniform(0, 1, *ones)
        return x * np.select([kind < 0.5, kind < 0.8], [1, 1.5], 1 + change)
