"""Writes docs/benchmarks.md and its chart from saved runs.

python -m benchmarks.page accuracy.json run.json [another machine's run.json]
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmarks import accuracy, report
from benchmarks.suite import GROUPS

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Everything below is written by `python -m benchmarks.page`. -->"


def chart(runs):
    figure, ax = plt.subplots(figsize=(9, 6), layout="constrained")
    names = list(report.by_group(runs[0]))
    for offset, run in zip((0,) if len(runs) == 1 else (-0.15, 0.15), runs, strict=True):
        groups, color = report.by_group(run), f"C{int(offset > 0)}"
        ratios = [list(map(report.ratio, groups[name])) for name in names]
        for row, cells in enumerate(ratios):
            ax.plot(cells, [row + offset] * len(cells), ".", color=color, alpha=0.3)
        rows = [row + offset for row in range(len(ratios))]
        label = run["setting"].split(" on ")[0]
        ax.plot(list(map(geometric_mean, ratios)), rows, "D", color=color, label=label)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(names)), [GROUPS[name].title.replace("`", "") for name in names])
    ax.set(xscale="log", xlabel="fastest peer's time over ours: cells, and geometric mean")
    ax.invert_yaxis()
    ax.legend()
    figure.savefig(DOCS / "speed.png", dpi=100)


def main(errors, *runs):
    parts = [
        "## Summary\n\n![Ratios by kind of work](speed.png)",
        report.summary(runs),
        "## Accuracy\n\nMedian relative error in float32: ours, then the best peer's, by condition"
        " number.\nBold marks a peer that is more than twice as accurate.",
        accuracy.table(errors),
    ]
    for run in runs:
        lines = [report.CELL_HEADER, *map(report.cell_line, run["cells"])]
        parts += [
            f"## Every cell, {run['setting'].split(' on ')[0]}",
            run["setting"],
            "\n".join(lines),
        ]
    page = DOCS / "benchmarks.md"
    introduction = page.read_text(encoding="utf-8").split(MARK)[0]
    page.write_text(introduction + "\n\n".join([MARK, *parts]) + "\n", encoding="utf-8")
    chart(runs)


if __name__ == "__main__":
    main(*(json.loads(Path(path).read_text()) for path in sys.argv[1:]))
