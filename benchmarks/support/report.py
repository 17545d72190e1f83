"""This module makes a table and a plot of the figures."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.support.results import Figures

PLOT_COLUMNS = 4


def table(figures: Figures, batches: list[int]) -> str:
    lines = [f"{'microseconds a call, at B =':50}" + "".join(f"{batch:>10}" for batch in batches)]
    for case, series in figures.items():
        lines.append(case)
        for name, times in series.items():
            cells = (f"{times[batch]:10.1f}" if batch in times else " " * 10 for batch in map(str, batches))
            lines.append(f"  {name:48}" + "".join(cells))
    return "\n".join(lines)


def plot(figures: Figures, title: str, path: Path) -> None:
    rows = -(-len(figures) // PLOT_COLUMNS)
    figure = Figure(figsize=(4.2 * PLOT_COLUMNS, 3 * rows), layout="constrained")
    figure.suptitle(title)
    for index, (case, series) in enumerate(figures.items()):
        axes = figure.add_subplot(rows, PLOT_COLUMNS, index + 1)
        for name, times in series.items():
            style = "o-" if name.startswith("ours") else ":" if name.startswith("bandwidth") else "x--"
            axes.loglog([*map(int, times)], list(times.values()), style, label=name)
        axes.set_title(case, fontsize=9)
        axes.set(xlabel="batch", ylabel="microseconds")
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=80)
