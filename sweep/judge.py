"""Compares the library with the oracle on every case of a program."""

import collections
import dataclasses
import math

import numpy as np

from sweep import programs, tolerance
from sweep.execution import Execution
from sweep.tolerance import Expected


@dataclasses.dataclass
class Comparison:
    """One derivative of one part of a result. Arrays start with the axes of the cases."""

    quantity: str
    order: int
    got: np.ndarray
    right: np.ndarray
    tolerance: np.ndarray
    # For each case, the largest error over its tolerance. It is NaN where a case is left out.
    ratios: np.ndarray

    @property
    def worst(self):
        return np.nanmax(self.ratios, initial=0)


@dataclasses.dataclass
class Verdict:
    program: programs.Program
    directions: dict
    comparisons: list[Comparison]

    @property
    def cases(self):
        """The number of cases that have an answer."""
        return int(np.any([~np.isnan(each.ratios) for each in self.comparisons], 0).sum())

    @property
    def failing_cases(self):
        return int(np.any([each.ratios > 1 for each in self.comparisons], 0).sum())

    @property
    def worst(self):
        return max(each.worst for each in self.comparisons)

    @property
    def faults(self):
        """The comparisons that fail, from the lowest order and the most cases on."""
        failed = [each for each in self.comparisons if each.worst > 1]
        return sorted(failed, key=lambda each: (each.order, -(each.ratios > 1).sum()))

    def describe(self, fault):
        ratios, fails = fault.ratios, fault.ratios > 1
        regimes = self.program.regimes[fails]
        # A trait is named with its share of the failures.
        traits = collections.Counter(trait for name in regimes for trait in name.split("+"))
        common = ", ".join(f"{name} {n / len(regimes):.0%}" for name, n in traits.most_common(3))
        finite = ratios[fails & np.isfinite(ratios)]
        sizes = [f"worst ratio {finite.max():.3g}"] if finite.size else []
        sizes += [f"{count} not finite"] if (count := np.isinf(ratios).sum()) else []
        share = f"{fails.sum()} of {(~np.isnan(ratios)).sum()} cases"
        return f"{fault.quantity}, order {fault.order}: {share} ({common}), {', '.join(sizes)}"


@np.errstate(all="ignore")
def judge(program):
    rng = np.random.default_rng([program.seed, program.number])
    directions = programs.directions(program, rng) if program.order else {}
    right = tolerance.exact(program, directions)
    weights = _weights(right, program.regimes.shape, rng) if program.is_reverse else {}
    execution = Execution(program)
    batches = [execution.results(i, directions, weights) for i in range(len(program.regimes))]
    expected = tolerance.expected(program, directions, right, execution.storage, rng)

    # A case with no answer in one part, or at a lower order, has none at all.
    has_answer, is_lost, comparisons = True, False, []
    for n in range(program.order + 1):
        for orders in expected.values():
            has_answer = has_answer & ~_any(~np.isfinite(orders[n].tolerance))
            is_lost = is_lost | _any(orders[n].is_lost)
        if n and program.is_reverse:
            got = _along(program, [gradients for _, gradients in batches], directions, n)
            pair = _weighted({name: orders[n] for name, orders in expected.items()}, weights)
            found = got, Expected(*pair, is_lost), has_answer
            comparisons.append(_compare("gradient", n, *_pooled(program, *found)))
            continue
        for name, orders in expected.items():
            shape = orders[n].right.shape[1:]
            got = np.stack([np.broadcast_to(each[name].term(n), shape) for each, _ in batches])
            wanted = orders[n]._replace(is_lost=is_lost)
            comparisons.append(_compare(name, n, got, wanted, has_answer))
    return Verdict(program, directions, comparisons)


def _any(flags):
    return flags.reshape(*flags.shape[:2], -1).any(-1)


def _sum(x):
    return x.reshape(*x.shape[:2], -1).sum(-1)


def _compare(quantity, order, got, expected, has_answer):
    right, allowed, is_lost = expected
    # XLA flushes subnormal numbers to zero.
    ratios = abs(got - right) / (allowed + 1e3 * np.finfo(np.float32).tiny)
    ratios = np.where(np.isfinite(got), ratios, 0).reshape(*got.shape[:2], -1).max(-1)
    ratios = np.where(_any(~np.isfinite(got)) & ~is_lost, np.inf, ratios)
    arrays = (x * math.factorial(order) for x in (got, right, allowed))
    return Comparison(quantity, order, *arrays, np.where(has_answer, ratios, np.nan))


def _weights(right, cases, rng):
    """A cotangent on the natural scale of the result: on all its parts, or on one alone."""
    chosen = rng.integers(2 * len(right), size=cases)
    weights = {}
    for i, (name, jet) in enumerate(right.items()):
        scale = tolerance.scale_of(jet)
        is_in = ((chosen == i) | (chosen >= len(right))).reshape(cases + (1,) * (scale.ndim - 2))
        weight = is_in * rng.uniform(-1, 1, scale.shape) / scale
        weights[name] = np.where(scale > 1e-20, weight, 0).astype(np.float32)
    return weights


def _weighted(expected, weights):
    right = sum(_sum(weights[name] * each.right) for name, each in expected.items())
    squares = sum(_sum((weights[name] * each.tolerance) ** 2) for name, each in expected.items())
    return right, np.sqrt(squares)


def _along(program, gradients, directions, order):
    """The Taylor coefficient that each case's gradient, or its derivative, implies."""
    found = 0
    for i, each in enumerate(program.moved):
        gradient = np.stack([batch[i][order - 1] for batch in gradients])
        if each.varies_by == "batch":
            # Its gradient is a sum over the batch, so each case takes an equal part.
            gradient = gradient[:, None] / program.regimes.shape[1]
        found = found + _sum(gradient * directions[each])
    return found / math.factorial(order) + np.zeros(program.regimes.shape)


def _pooled(program, got, expected, has_answer):
    """Where matrices are shared, only the sum over a batch can be judged."""
    if program.layout != "shared":
        return got, expected, has_answer

    def over_batch(reduce, x):
        return np.broadcast_to(reduce(x, axis=1, keepdims=True), x.shape)

    right, allowed, is_lost = expected
    allowed = np.sqrt(over_batch(np.sum, allowed**2))
    pooled = Expected(over_batch(np.sum, right), allowed, over_batch(np.any, is_lost))
    return over_batch(np.sum, got), pooled, over_batch(np.all, has_answer)
