"""Times gaussjax beside each installed peer, and prints every cell as Markdown."""

import argparse
import json
import os
import re
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import harness, report, sweep
from benchmarks.suite import GROUPS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default, all")
parser.add_argument("--match", default="", help="a regular expression for the cells to run")
parser.add_argument("--budget", type=float, default=0.15, help="seconds for each contestant")
parser.add_argument("--every", type=int, default=1, help="run only every n-th cell")
parser.add_argument("--seed", type=int, default=0, help="for the draws of the sweep")
parser.add_argument("--json", help="a file for the raw figures")
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"unknown groups {sorted(unknown)}; choose from {list(GROUPS)}")

run = {"setting": report.setting(), "cells": []}
print(run["setting"], report.CELL_HEADER, sep="\n\n")
for group in options.groups or GROUPS:
    cells = sweep.cells(options.seed) if group == "sweep" else GROUPS[group].cells()
    for number, cell in enumerate(cells):
        for gradient in cell.gradients if number % options.every == 0 else ():
            label = cell.label + ", gradient" * gradient
            if re.search(options.match, label):
                results = harness.measure(cell, gradient, options.budget)
                run["cells"].append({"group": group, "label": label, "results": results})
                print(report.cell_line(run["cells"][-1]), flush=True)
print("\n" + report.summary([run]))
if options.json:
    with open(options.json, "w") as file:
        json.dump(run, file)
sys.exit(not all(each["agrees"] for cell in run["cells"] for each in cell["results"].values()))
