"""Results as Markdown tables."""

import importlib.metadata
import os
import platform
from statistics import geometric_mean

import jax

from benchmarks.harness import US
from benchmarks.suite import GROUPS

CELL_HEADER = (
    "| Cell | Time | Fastest peer | Its time | Ratio | Compile, s | Memory, MB |\n"
    "|---|--:|---|--:|--:|--:|--:|"
)
_PEERS = {
    "numpyro": "numpyro",
    "distrax": "distrax",
    "tensorflow_probability": "TFP",
    "torch": "torch",
    "linear_operator": "linear_operator",
    "dynamax": "dynamax",
    "cuthbert": "cuthbert",
    "statsmodels": "statsmodels",
}


def setting():
    """Versions and hardware."""
    packages = importlib.metadata.packages_distributions()
    peers = [
        f"{name} {importlib.metadata.version(packages[module][0])}"
        for module, name in _PEERS.items()
        if module in packages
    ]
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    return f"JAX {jax.__version__} on {device}; {', '.join(peers)}."


def fastest_peer(cell):
    peers = {name: each for name, each in cell["results"].items() if name != US}
    return min(peers.items(), key=lambda item: item[1]["time"], default=(None, None))


def ratio(cell):
    """The fastest peer's time over ours."""
    return fastest_peer(cell)[1]["time"] / cell["results"][US]["time"]


def _duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.3g} s"
    )


def cell_line(cell):
    """Compile time and memory are ours, then those of the fastest peer that JAX compiles."""
    ours, (name, peer) = cell["results"][US], fastest_peer(cell)
    if peer is None:
        return f"| {cell['label']} | {_duration(ours['time'])} | none | | | | |"
    compiled = [each for n, each in cell["results"].items() if n != US and "compile" in each]
    both = [ours, *sorted(compiled, key=lambda each: each["time"])[:1]] if "compile" in ours else []
    differing = "".join(
        f", {n} DISAGREES" for n, each in cell["results"].items() if not each["agrees"]
    )
    columns = [
        cell["label"] + differing,
        _duration(ours["time"]),
        name,
        _duration(peer["time"]),
        f"{ratio(cell):.2f}" if ratio(cell) >= 1 else f"**{ratio(cell):.2f}**",
        " / ".join(f"{each['compile']:.2f}" for each in both),
        " / ".join(f"{each['memory'] / 1e6:.1f}" for each in both),
    ]
    return f"| {' | '.join(columns)} |"


def by_group(run):
    groups = {}
    for cell in run["cells"]:
        if fastest_peer(cell)[0]:
            groups.setdefault(cell["group"], []).append(cell)
    return groups


def summary(runs):
    """For each run and group: the geometric mean ratio, the worst, and our time over a copy's."""
    heads = "".join(f" {run['setting'].split(' on ')[0]}: mean | worst | copies |" for run in runs)
    lines, grouped = (
        [f"| Work |{heads}", "|---|" + "--:|" * 3 * len(runs)],
        list(map(by_group, runs)),
    )
    for name, group in GROUPS.items():
        if all(name in groups for groups in grouped):
            line = f"| {group.title}{'' if group.in_headline else ' (*)'} |"
            for cells in (groups[name] for groups in grouped):
                ratios, ours = list(map(ratio, cells)), [cell["results"][US] for cell in cells]
                copies = geometric_mean(each["time"] / each["copy"] for each in ours)
                line += f" {geometric_mean(ratios):.1f} | {min(ratios):.2f} | {copies:.0f} |"
            lines.append(line)
    means = [
        [
            geometric_mean(map(ratio, cells))
            for name, cells in groups.items()
            if GROUPS[name].in_headline
        ]
        for groups in grouped
    ]
    if all(means):
        lines.append(
            "| Rows without (*) |"
            + "".join(f" **{geometric_mean(each):.1f}** | | |" for each in means)
        )
    return "\n".join(lines)
