"""A quick part of the differential sweep, and checks of the sweep itself."""

import dataclasses
import inspect
import math

import jax
import mpmath
import numpy as np
import pytest

import gaussjax as gj
from sweep import command, jet, programs
from sweep.calls import CALLS
from sweep.judge import judge
from sweep.operands import PLAIN

pytestmark = pytest.mark.usefixtures("as_users_run")


# Each names its call and structures, so that it stays the same program as the sweep grows.
QUICK = [
    (number, call, PLAIN)
    for number, call in {
        1: "Gaussian.add_independent",
        9: "Gaussian.impute",
        17: "Gaussian.precision",
        25: "Gaussian.to_natural",
        33: "LinearGaussian.likelihood",
        41: "NaturalGaussian.__truediv__",
        49: "StateSpaceModel.log_likelihood",
        57: "Structure.matvec",
        65: "linalg.slogdet_update",
        73: "Gaussian.kl_divergence",
        81: "StateSpaceModel.log_likelihood",
        89: "LinearGaussian.update",
        97: "Gaussian.log_prob",
        105: "LinearGaussian.update",
    }.items()
]
QUICK += [
    (number, call, (kind,))
    for kind in ("Isotropic", "Gram", "BlockDiagonal", "Kronecker")
    for number, call in enumerate(
        ["Gaussian.log_prob", "Gaussian.kl_divergence", "Gaussian.condition"]
    )
]


@pytest.mark.parametrize(("number", "call", "structures"), QUICK)
def test_the_library_agrees_with_the_oracle(number, call, structures):
    verdict = judge(programs.draw(0, number, small=True, depth=1, structures=structures, call=call))
    faults = "\n".join(map(verdict.describe, verdict.faults))
    assert not faults, f"{verdict.program}\n{faults}"
    assert verdict.cases > 0


NO_NUMERICAL_RESULT = {
    "dim": "a size",
    "observation_dim": "a size",
    "size": "a size",
    "batch_shape": "a shape",
    "event_shape": "a shape",
    "dtype": "a type",
    "expand": "copies leaves",
    "is_valid": "a truth value",
    "fit": "stops at its own tolerance, and not at rounding",
}
# These are not compiled, since they compute nothing or must look at their arguments first.
PLAIN_CALLS = {
    "Diagonal.from_stddev",
    "Gaussian.covariance",
    "Gaussian.mean",
    "Gaussian.precision",
    "LinearGaussian.from_joint",
    "MomentGaussian.from_samples",
    "NaturalGaussian.flat",
    "Structure.inverse",
}


def public_calls():
    """For each public call, the names that it may go by: a method has one for each base class."""
    # The type that `@method` gives, of which `@compiled` gives a subclass.
    mark = type(inspect.getattr_static(gj.Gaussian, "marginal"))
    yield from ({f"linalg.{name}"} for name in gj.linalg.__all__)
    yield from ({name} for name in PLAIN_CALLS)
    for name in gj.__all__:
        owner = getattr(gj, name)
        if not inspect.isclass(owner):
            yield from [{name}] if callable(owner) else []
            continue
        for member, value in inspect.getmembers_static(owner):
            is_private = member.startswith("_") and not member.endswith("__")
            if not is_private and isinstance(getattr(value, "fget", value), mark):
                yield {member, *(f"{base.__name__}.{member}" for base in owner.__mro__)}


def test_the_sweep_has_every_public_call_and_no_other():
    calls = list(public_calls())
    assert [names for names in calls if not names & {*CALLS, *NO_NUMERICAL_RESULT}] == []
    assert set(CALLS) <= set().union(*calls)


def test_every_call_is_in_the_programs_that_bear_its_name():
    for number, name in enumerate(sorted(CALLS)):
        program = programs.outline(0, number, small=True)
        assert program.call == name
        assert f"{name.split('.')[-1]}(" in str(program.term)


def test_a_program_depends_on_its_seed_and_number_alone():
    first, again, other = (programs.draw(seed, 20, small=True) for seed in (0, 0, 1))
    assert str(first) == str(again) == str(programs.outline(0, 20, small=True)) != str(other)
    for a, b in zip(first.inputs, again.inputs, strict=True):
        np.testing.assert_array_equal(a.values, b.values)


def symmetric_root_trace(a):
    return sum(map(mpmath.sqrt, mpmath.eigsy(a)[0]))


def top_projector_entry(a):
    vector = mpmath.eigsy(a)[1][:, 2]
    return vector[0] * vector[1]


FUNCTIONS = {
    "arithmetic": (
        lambda a: (2 - a[0, 0] * a[1, 2]) / a[1, 1].sqrt() + a[2, 2].log(),
        lambda a: (2 - a[0, 0] * a[1, 2]) / mpmath.sqrt(a[1, 1]) + mpmath.log(a[2, 2]),
    ),
    "product": (lambda a: (a @ a @ a)[0, 1], lambda a: (a * a * a)[0, 1]),
    "solve": (lambda a: jet.solve(a, np.eye(3))[0, 1], lambda a: (a**-1)[0, 1]),
    "slogdet": (lambda a: jet.slogdet(a)[1], lambda a: mpmath.log(mpmath.det(a))),
    "cholesky": (lambda a: jet.cholesky(a)[2, 1], lambda a: mpmath.cholesky(a)[2, 1]),
    "solve_lower": (
        lambda a: jet.solve_lower(jet.cholesky(a), a)[2, 2],
        lambda a: (mpmath.cholesky(a) ** -1 * a)[2, 2],
    ),
    "eigenvalue": (lambda a: jet.eigh(a)[0][0], lambda a: mpmath.eigsy(a)[0][2]),
    "eigenvector": (lambda a: jet.eigh(a)[1][0, 0] * jet.eigh(a)[1][1, 0], top_projector_entry),
    "trace_of_root": (jet.trace_of_root, symmetric_root_trace),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jets_give_the_derivatives_that_mpmath_does(name, rng):
    on_jet, on_mpmath = FUNCTIONS[name]
    roots = rng.normal(size=(3, 3, 5))
    terms = roots @ roots.mT
    a, b, c = (mpmath.matrix((term + term.T) / 2) for term in terms)
    got = on_jet(jet.Jet(*terms)).terms
    with mpmath.workdps(40):
        for n in range(3):
            right = mpmath.diff(lambda t: on_mpmath(a + b * t + c * t**2), 0, n)
            assert math.factorial(n) * got[n] == pytest.approx(float(right), rel=1e-9)


def first_program(call, mode, layout):
    for number in range(10**5):
        if programs.call_of(number) == call:
            program = programs.outline(0, number, small=True)
            if (program.mode, program.layout) == (mode, layout):
                return number
    raise AssertionError(f"No program runs {call} in {mode} as {layout}.")


def with_fault(program, order):
    """On about 1% of the cases, one derivative of the result is off by 1%, and no lower one."""
    right = program.term.on_library

    def wrong(stddev):
        is_hit = (stddev[..., :1].view(np.int32) >> 4) % 100 == 0
        moved = stddev - jax.lax.stop_gradient(stddev)
        error = 0.01 * is_hit * moved**order * stddev ** (2 - order)
        return gj.Diagonal(right(stddev).diag + error)

    return dataclasses.replace(program, term=dataclasses.replace(program.term, on_library=wrong))


@pytest.mark.parametrize("mode", programs.MODES)
def test_a_planted_fault_in_one_case_of_a_hundred_is_caught(mode):
    number = first_program("Diagonal.from_stddev", mode, "batch")
    program = programs.draw(0, number, small=True, traits=["scaled"])
    assert judge(program).faults == []
    (fault,) = judge(with_fault(program, program.order)).faults
    assert fault.order == program.order
    assert 0 < (fault.ratios > 1).mean() < 0.03


def test_the_command_reports_a_fault_and_saves_its_cases(monkeypatch, capsys, tmp_path):
    number, file = str(first_program("Diagonal.from_stddev", "value", "batch")), tmp_path / "a.npz"
    # Clearing them would make the rest of the suite compile again.
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    assert command.main(["--small", "--first", number, "--programs", "1"]) == 0
    monkeypatch.setattr(command, "judge", lambda program: judge(with_fault(program, 0)))
    assert command.main(["--small", "--first", number, "--programs", "1"]) == 1
    assert f"FAULT #{number} Diagonal.from_stddev" in capsys.readouterr().out
    assert command.main(["--small", "--replay", number, "--save", str(file)]) == 1
    saved = np.load(file)
    stddev, got = saved["result/0/0_stddev"], saved["result/0/got"]
    np.testing.assert_allclose(np.linalg.diagonal(got), 1.01 * stddev**2, rtol=1e-5)
