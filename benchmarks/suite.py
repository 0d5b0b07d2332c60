"""Every group of cells, and its sizes."""

from collections.abc import Callable, Iterable
from itertools import chain as concatenated
from typing import NamedTuple

from benchmarks import gaussians, structures, sweep, training, updates
from benchmarks.chains import chain
from benchmarks.harness import US


class Group(NamedTuple):
    title: str
    cells: Callable[[], Iterable]
    in_headline: bool = True


GROUPS = {
    "condition": Group(
        "`condition`, thousands, d = 2 to 8",
        lambda: (
            gaussians.condition(*size)
            for size in [(4096, 2), (5000, 3), (4096, 4), (3000, 6, True), (4096, 8)]
        ),
    ),
    "small": Group(
        "KL and `log_prob`, thousands, d = 2 to 4",
        lambda: gaussians.densities([(4096, 2), (5000, 3), (4096, 4)]),
    ),
    "medium": Group(
        "Those three, hundreds to thousands, d = 8 to 64",
        lambda: gaussians.three_calls([(4096, 8), (1024, 16), (500, 27), (256, 64)]),
    ),
    "large": Group(
        "Those three, one Gaussian, d = 256 to 2048",
        lambda: gaussians.three_calls([(1, 256), (1, 700), (1, 2048)]),
    ),
    "points": Group(
        "`log_prob` and `sample`, 10^4 to 10^6 points",
        lambda: gaussians.many_points([(10**6, 3), (10**5, 16), (10**4, 128)]),
    ),
    "diagonal": Group(
        "`Diagonal` KL, `log_prob` and `sample`",
        lambda: gaussians.diagonal([(4096, 16), (256, 4096)]),
    ),
    "low-rank": Group(
        "`LowRank` KL and `log_prob`",
        lambda: gaussians.densities([(1, 10**4, 16), (32, 1000, 8), (1024, 64, 4)], ["LowRank"]),
    ),
    "low-rank-condition": Group(
        "`LowRank` `condition` then KL, against dense",
        lambda: [gaussians.low_rank_condition_then_kl(4096, 16)],
        in_headline=False,
    ),
    "rank-update": Group(
        "`cholesky_update`, d = 1024 to 4096",
        lambda: (
            updates.cholesky_update(*size)
            for size in [(1024, 1), (1024, 32), (2000, 8), (4096, 1), (4096, 32)]
        ),
    ),
    "update": Group(
        "`LinearGaussian.update`",
        lambda: concatenated.from_iterable(
            updates.update(*size)
            for size in [(4096, 2, 1), (4096, 4, 2), (4096, 8, 4), (1, 2000, 32), (1, 50, 10**6)]
        ),
    ),
    "chain": Group(
        "A chain's `log_likelihood`, state size 2 to 8",
        lambda: (
            chain(*size) for size in [(1, 5000, 2), (1, 5000, 4), (1, 5000, 8), (256, 100, 4)]
        ),
    ),
    "eager": Group("One small call outside `jit`", gaussians.outside_jit),
    "kronecker": Group("`Kronecker` density, KL and draws", structures.kroneckers),
    "structures": Group(
        "`Isotropic`, blocks, bare factors and low-rank `update`",
        structures.others,
        in_headline=False,
    ),
    "missing": Group(
        "Masked `log_prob` and `impute`",
        lambda: concatenated(
            updates.missing("Dense", 4096, 8), updates.missing("LowRank", 8, 1000, 8)
        ),
        in_headline=False,
    ),
    "gaps": Group(
        "A chain with missing steps",
        lambda: (chain(1, 5000, d, gaps=True) for d in (2, 8)),
        in_headline=False,
    ),
    "smooth": Group(
        "A chain's `smooth`",
        lambda: (
            chain(*size, smooth=True, gradients=(False,))
            for size in [(1, 5000, 2), (1, 5000, 8), (256, 100, 4)]
        ),
        in_headline=False,
    ),
    "wide-chain": Group(
        "State size 16 to 128, against cuthbert",
        lambda: (
            chain(
                1, 100, d, smooth, only="cuthbert", gradients=(False,) if smooth else (False, True)
            )
            for d in (16, 48, 128)
            for smooth in (False, True)
        ),
        in_headline=False,
    ),
    "training": Group("A training step", training.steps, in_headline=False),
    "fit": Group("`fit`, against a plain `scan`", training.loops, in_headline=False),
    "growth": Group(
        "Ten times the size, with no peer",
        lambda: concatenated(
            (
                gaussians.low_rank_condition_then_kl(d, 16, alone=True)
                for d in (10**4, 10**5, 10**6)
            ),
            (chain(1, length, 4, only=US) for length in (10**5, 10**6)),
        ),
        in_headline=False,
    ),
    "sweep": Group("Every call and structure, at random", sweep.cells, in_headline=False),
}
