"""Accuracy beside memory, as a table and a plot."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from fastdeploy_ops._needle.rows import Row

_MEBIBYTE = 2**20


class Result(NamedTuple):
    length: int | None
    cache: str
    press: str
    ratio: float | None
    correct: int
    prompts: int
    before: float
    after: float


def summarize(rows: Sequence[Row]) -> list[Result]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["length"], row["cache"], row["press"], row["ratio"]].append(row)
    results = []
    for group, own in groups.items():
        before, after = (
            mean(row[f"cache_bytes_{when}"] for row in own) / _MEBIBYTE for when in ("before", "after")
        )
        results.append(Result(*group, sum(row["correct"] for row in own), len(own), before, after))
    return results


def table(results: Sequence[Result]) -> str:
    """In Markdown."""
    lines = [("Length", "Cache", "Press", "Ratio", "Correct", "MiB before", "MiB after")]
    for own in results:
        ratio = "" if own.ratio is None else f"{own.ratio:g}"
        sizes = (f"{own.before:.2f}", f"{own.after:.2f}")
        lines.append(
            (str(own.length or ""), own.cache, own.press, ratio, f"{own.correct}/{own.prompts}", *sizes)
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = [map(str.ljust, line, widths) for line in lines]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (rows[0], ("-" * n for n in widths), *rows[1:]))


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A panel for each length and cache, and a line through each press's ratios."""
    lengths, caches, names = ([*dict.fromkeys(column)] for column in list(zip(*results, strict=True))[:3])
    figure = Figure(
        figsize=(3 + 5 * len(caches), max(4 * len(lengths), 0.2 * len(names) + 1)), layout="constrained"
    )
    figure.suptitle(title)
    panels = figure.subplots(len(lengths), len(caches), squeeze=False, sharey=True).ravel()
    for axes, (length, cache) in zip(panels, itertools.product(lengths, caches), strict=True):
        for i, name in enumerate(names):
            points = sorted(
                (r.after, 100 * r.correct / r.prompts) for r in results if r[:3] == (length, cache, name)
            )
            style = f"C{i % 10}{'osD^vP'[i // 10 % 6]}-" if i else "k*"
            axes.plot(*zip(*points, strict=True), style, label=name, alpha=0.8, markersize=6 if i else 12)
        subject = f"{length:,} tokens, " if length else ""
        axes.set(title=f"{subject}{cache} cache", xlabel="MiB of cache", ylabel="% correct", ylim=(-4, 104))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=110)
