"""A program is one compilation and its cases, all drawn from a seed and a number."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sweep import tolerance
from sweep.calls import CALLS, UNBATCHED
from sweep.operands import STRUCTURES, Operands
from sweep.regimes import DEPTH, TRAITS, Regimes
from sweep.terms import Input, Term

# Each choice with its share of the programs.
LAYOUTS = {"batch": 0.3, "shared": 0.15, "vmap": 0.1, "map": 0.2, "loop": 0.25}
CONTEXTS = {"alone": 0.2, "jit": 0.2, "fused": 0.35, "constants": 0.25}
MODES = {"value": 0.4, "jvp": 0.2, "vjp": 0.2, "jvp-jvp": 0.1, "jvp-vjp": 0.1}
# A round has each call once, and then the more intricate ones again.
_TURNS = sorted((turn, name) for name, (_, weight) in CALLS.items() for turn in range(weight))
ROUND = [name for _, name in _TURNS]
# The library changes its kernels at batches of 128 and of 256.
_BATCH_SIZES = (100, 130, 260)
# The oracle holds about this many numbers for all the cases of a program.
_BUDGET = 400_000


@dataclasses.dataclass
class Program:
    """The call `term` on many cases.

    Attributes:
        layout: how a batch of cases is run: as a batch, as a batch that shares its matrices,
            under `vmap`, under `lax.map`, or one by one from Python.
        context: the call alone, outside any `jit`; under `jit`; between other operations of a
            `jit`; or under a `jit` for which some inputs, marked "!", are constants.
        mode: the derivative that is taken beside the value, outermost first.
        regimes: the regime of each case, of shape (batches, cases in a batch).
    """

    seed: int
    number: int
    call: str
    layout: str
    context: str
    mode: str
    term: Term
    inputs: list[Input]
    regimes: np.ndarray

    @property
    def order(self):
        return 0 if self.mode == "value" else len(self.mode.split("-"))

    @property
    def is_reverse(self):
        return "vjp" in self.mode

    @property
    def arguments(self):
        return [each for each in self.inputs if each.varies_by != "nothing"]

    @property
    def moved(self):
        return [each for each in self.arguments if not each.is_mask]

    def __str__(self):
        return f"{self.call} {self.mode} {self.layout} {self.context}: {self.term}"


def call_of(number):
    return ROUND[number % len(ROUND)]


class Scope(NamedTuple):
    """What programs may draw.

    Attributes:
        small: whether to leave out the large sizes.
        traits: those that a case may have, at most `depth` of them.
        structures: the kinds of matrix, each as often as it should come.
        call: the call of every program, in place of the one that its number gives.
    """

    small: bool = False
    traits: Sequence[str] = tuple(TRAITS)
    depth: int = DEPTH
    structures: Sequence[str] = STRUCTURES
    call: str | None = None


def outline(seed, number, **scope):
    """The program with a single case, which is quick to draw and enough to describe it."""
    return _first_usable(seed, number, Scope(**scope))[1]


def draw(seed, number, **scope):
    """The program of that seed and number, within a `Scope`."""
    attempt, sketch, footprint = _first_usable(seed, number, scope := Scope(**scope))
    with np.errstate(all="ignore"):
        footprint = max(footprint, sum(x.value.size for x in tolerance.exact(sketch, {}).values()))
    # A batch that shares its matrices tries only one of each, so there are more such batches.
    batches, uniform = 5, 2
    if sketch.layout == "shared":
        batches = uniform = int(np.clip(_BUDGET // (20 * footprint), 5, 16))
    size = _BATCH_SIZES[np.random.default_rng([seed, number]).integers(len(_BATCH_SIZES))]
    if sketch.layout == "loop" and sketch.context == "alone" and sketch.order:
        size = 20  # Outside `jit`, JAX takes each case's derivative in Python.
    size = int(np.clip(_BUDGET // (batches * footprint), 2, size))
    return _build(seed, number, attempt, scope, (batches, size), uniform)[0]


def _first_usable(seed, number, scope):
    for attempt in itertools.count():
        program, footprint = _build(
            seed, number, attempt, scope._replace(traits=(), depth=1), (1, 1), 0
        )
        if program.moved:
            return attempt, program, footprint


@np.errstate(all="ignore")
def _build(seed, number, attempt, scope, shape, uniform):
    choices, rng = np.random.default_rng([seed, number, attempt]).spawn(2)
    call = scope.call or call_of(number)
    layout, context, mode = (
        str(choices.choice(list(shares), p=list(shares.values())))
        for shares in (LAYOUTS, CONTEXTS, MODES)
    )
    if call in UNBATCHED and layout in ("batch", "shared"):
        layout = "vmap"
    numbers = Regimes(rng, shape, uniform, scope.traits, scope.depth)
    operands = Operands(
        choices,
        numbers,
        shares_matrices=layout == "shared",
        has_constants=context == "constants",
        is_small=scope.small,
        kinds=scope.structures,
    )
    term = CALLS[call][0](operands)
    used = list(dict.fromkeys(_inputs(term)))
    program = Program(seed, number, call, layout, context, mode, term, used, numbers.names())
    return program, operands.footprint


def _inputs(term):
    if isinstance(term, Input):
        yield term
    elif isinstance(term, Term):
        for each in (*term.arguments, *term.options.values()):
            yield from _inputs(each)


def directions(program, rng):
    """A direction for each case. It moves every input, or one, or one entry of one.

    Otherwise a large term of a derivative could hide a small one that is wrong.
    """
    shape = program.regimes.shape
    chosen, reach = rng.integers(len(program.moved), size=shape), rng.integers(3, size=shape)
    if program.layout == "shared":
        chosen[:], reach[:] = chosen[:, :1], reach[:, :1]
    found = {}
    for i, each in enumerate(program.moved):
        steps = each.steps.reshape(*each.steps.shape[:2], -1)
        cases = np.s_[:, : steps.shape[1], None]
        lots = rng.random(steps.shape) * (steps != 0)
        is_in = (reach[cases] == 1) | (lots == lots.max(-1, keepdims=True))
        moves = (reach[cases] == 0) | ((chosen[cases] == i) & is_in)
        direction = (steps * moves * rng.uniform(-1, 1, steps.shape)).reshape(each.steps.shape)
        direction = (direction + direction.mT) / 2 if each.is_symmetric else direction
        found[each] = direction.astype(np.float32)
    return found
