"""Runs the sweep: `python -m sweep --seed 0 --minutes 30 --jobs 4`."""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import re
import time
import traceback
from typing import NamedTuple

import jax
import numpy as np

from sweep import programs
from sweep.judge import judge
from sweep.operands import STRUCTURES
from sweep.regimes import DEPTH, TRAITS


class Outcome(NamedTuple):
    line: str
    cases: int
    failing_cases: int
    failed: bool


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add(
        "--programs",
        type=int,
        help=f"how many to run; one round of {len(programs.ROUND)} by default",
    )
    add("--minutes", type=float, help="start no program after this long")
    add("--first", type=int, default=0, help="the number to start from")
    add("--call", default="", metavar="REGEX", help="run only calls whose name has it")
    add("--match", default="", metavar="REGEX", help="run only programs whose description has it")
    add("--traits", nargs="*", choices=list(TRAITS), default=list(TRAITS), help="of the regimes")
    add("--structures", nargs="+", choices=sorted(set(STRUCTURES)), default=STRUCTURES)
    add("--depth", type=int, default=DEPTH, help="the most traits that one case has")
    add("--small", action="store_true", help="leave out the large sizes")
    add("--jobs", type=int, default=1, help="how many processes to run")
    add("--verbose", action="store_true", help="print programs that pass too, with their margin")
    add("--replay", type=int, metavar="NUMBER", help="run one program, and print its worst cases")
    add("--save", metavar="FILE", help="with --replay, save every failing case to an npz file")
    options = parser.parse_args(argv)
    if not any(re.search(options.call, name) for name in programs.ROUND):
        parser.error(f"--call matches none of {', '.join(dict.fromkeys(programs.ROUND))}")
    return options


def scope_of(options):
    return {name: getattr(options, name) for name in ("small", "traits", "depth", "structures")}


def verdict_of(options, number):
    return judge(programs.draw(options.seed, number, **scope_of(options)))


def description(options, number):
    return str(programs.outline(options.seed, number, **scope_of(options)))


def run(options, number):
    title = f"#{number} {description(options, number)}"
    try:
        verdict = verdict_of(options, number)
    except Exception as error:
        return Outcome(
            f"ERROR {title} | {traceback.format_exception_only(error)[-1].strip()}", 0, 0, True
        )
    finally:
        # Compiled programs would otherwise use up the memory maps that a process may have.
        jax.clear_caches()
    if faults := verdict.faults:
        more = f" (and {len(faults) - 1} more quantities)" if faults[1:] else ""
        line = f"FAULT {title} | {verdict.describe(faults[0])}{more}"
        return Outcome(line, verdict.cases, verdict.failing_cases, True)
    margin = f"{verdict.cases} cases, worst ratio {verdict.worst:.2g}"
    return Outcome(f"ok    {title} | {margin}", verdict.cases, 0, False)


def numbers(options):
    def is_wanted(number):
        if not re.search(options.call, programs.call_of(number)):
            return False
        return not options.match or re.search(options.match, description(options, number))

    deadline = time.monotonic() + 60 * (options.minutes or np.inf)
    counted = itertools.count(options.first)
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, counted)
    most = options.programs or (None if options.minutes else len(programs.ROUND))
    return itertools.islice(filter(is_wanted, in_time), most)


def outcomes(options):
    if options.jobs == 1:
        yield from (run(options, number) for number in numbers(options))
        return
    # JAX does not survive a fork. Programs are handed out one by one, so that the deadline holds.
    context, running = multiprocessing.get_context("spawn"), set()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
        for number in numbers(options):
            running.add(pool.submit(run, options, number))
            if len(running) == options.jobs:
                done, running = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
                yield from (each.result() for each in done)
        yield from (each.result() for each in running)


def sweep(options):
    count = cases = failures = failing_cases = 0
    for outcome in outcomes(options):
        count, cases, failures = count + 1, cases + outcome.cases, failures + outcome.failed
        failing_cases += outcome.failing_cases
        if outcome.failed or options.verbose:
            print(outcome.line, flush=True)
    print(
        f"{count} programs and {cases} cases on JAX {jax.__version__}: "
        f"{failures} programs failed, in {failing_cases} cases"
    )
    return failures > 0


def replay(options):
    verdict = verdict_of(options, options.replay)
    program, saved = verdict.program, {}
    print(f"{program}\n{verdict.cases} cases, worst ratio {verdict.worst:.3g}")
    for fault in verdict.faults:
        print(f"\n{verdict.describe(fault)}")
        arrays = {"regime": program.regimes.astype(str), "ratio": fault.ratios}
        for i, each in enumerate(program.inputs):
            arrays[f"{i}_{each.name}"] = each.values
            if fault.order and each in verdict.directions:
                arrays[f"{i}_{each.name}_direction"] = verdict.directions[each]
        arrays |= {"got": fault.got, "right": fault.right, "tolerance": fault.tolerance}
        fails = fault.ratios > 1
        for name, x in arrays.items():
            cases = np.broadcast_to(x, fails.shape + x.shape[2:])[fails]
            saved[f"{fault.quantity}/{fault.order}/{name}"] = cases
            if fault is verdict.faults[0]:
                worst = cases[fault.ratios[fails].argmax()]
                print(
                    f"{name} = {np.array2string(np.asarray(worst), separator=', ', threshold=200)}"
                )
    if options.save:
        np.savez(options.save, **saved)
    return bool(verdict.faults)


def main(argv=None):
    options = parse(argv)
    return int(sweep(options) if options.replay is None else replay(options))
