"""The table and the plot show accuracy and divergence beside memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from fastdeploy_ops._needle.rows import Row
from fastdeploy_ops._needle.text import markdown, printable
from fastdeploy_ops._text_files import writing

_MEBIBYTE = 2**20
_Z_95 = 1.96
_SCORE = "{:.1f} ({:.0f} to {:.0f})"
_COLORS, _MARKERS, _LINES = [f"C{i}" for i in range(10)], "osD^vP<>Xphd1", ["-", "--", ":", "-."]


class Estimate(NamedTuple):
    """An estimate is a mean with its 95% interval."""

    mean: float
    low: float
    high: float


class Summary(NamedTuple):
    task: str | None
    length: int | None
    cache: str
    press: str
    ratio: float | None
    correct: int
    prompts: int
    before: float
    after: float
    score: Estimate
    divergence: Estimate


def summarize(rows: Iterable[Row]) -> list[Summary]:
    """A panel's results stand together, and in it those of a press."""
    groups: dict[Any, dict[Any, dict[Any, list[Row]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for row in sorted(rows, key=lambda row: row["press"] != "none"):
        groups[row["task"], row["length"], row["cache"]][row["press"]][row["ratio"]].append(row)
    return [
        _summary((*panel, press, ratio), by_ratio[ratio])
        for panel, by_press in groups.items()
        for press, by_ratio in by_press.items()
        for ratio in sorted(by_ratio, key=lambda ratio: ratio or 0)
    ]


def _summary(heading: tuple[Any, ...], rows: Sequence[Row]) -> Summary:
    def column(name: str) -> list[Any]:
        return [row[name] for row in rows]

    sizes = (mean(column(f"cache_bytes_{when}")) / _MEBIBYTE for when in ("before", "after"))
    estimates = _wilson(mean(column("score")), len(rows)), _normal(column("kl_divergence"))
    return Summary._make((*heading, sum(column("correct")), len(rows), *sizes, *estimates))


def _wilson(share: float, count: int) -> Estimate:
    """Return Wilson's interval in percent. Unlike the normal one, it is not empty at 0 and 100."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(
        100 * share, 100 * min(max(centre - reach, 0), share), 100 * max(min(centre + reach, 1), share)
    )


def _normal(values: Sequence[float]) -> Estimate:
    centre = sum(values) / len(values)
    reach = _Z_95 * stdev(values) / math.sqrt(len(values)) if len(values) > 1 and math.isfinite(centre) else 0
    return Estimate(centre, max(centre - reach, 0), centre + reach)


def table(results: Sequence[Summary]) -> str:
    """Return the results as a Markdown table."""
    lines = [
        ["Task", "Length", "Cache", "Press", "Ratio", "Correct", "MiB before", "MiB after", "Score", "KL"]
    ]
    for result in results:
        names = result.task or "", str(result.length or ""), result.cache, result.press
        lines.append(
            [
                *map(markdown, names),
                "" if result.ratio is None else f"{result.ratio:g}",
                f"{result.correct}/{result.prompts}",
                f"{result.before:.2f}",
                f"{result.after:.2f}",
                _SCORE.format(*result.score),
                "{:.4f} ({:.4f} to {:.4f})".format(*result.divergence),
            ]
        )
    return _aligned(lines)


def score_table(rows: Iterable[Row]) -> str:
    """Return the table of a server, whose memory and distributions are not known."""
    groups: dict[Any, list[float]] = defaultdict(list)
    for row in rows:
        groups[row["task"] or "", str(row["length"] or "")].append(row["score"])
    lines = [["Task", "Length", "Correct", "Score"]]
    for names, scores in groups.items():
        estimate = _wilson(mean(scores), len(scores))
        lines.append([*map(markdown, names), f"{scores.count(1)}/{len(scores)}", _SCORE.format(*estimate)])
    return _aligned(lines)


def _aligned(lines: list[list[str]]) -> str:
    """The first column has the tasks, and is left out if there are none."""
    if not any(line[0] for line in lines[1:]):
        lines = [line[1:] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rows = [map(str.ljust, line, widths) for line in lines]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (rows[0], ("-" * n for n in widths), *rows[1:]))


def plot(results: Sequence[Summary], title: str, path: Path) -> None:
    """Draw two panels for each task, length and cache. A press's line starts at the uncompressed model."""
    from matplotlib.figure import Figure

    panels, names = (
        [*dict.fromkeys(result[:3] for result in results)],
        [*dict.fromkeys(result.press for result in results)],
    )
    figure = Figure(figsize=(13, max(4.2 * len(panels), 0.2 * len(names) + 1)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    handles = {}
    for (left, right), panel in zip(figure.subplots(len(panels), 2, squeeze=False), panels, strict=True):
        shown = [result for result in results if result[:3] == panel]
        for name in dict.fromkeys(result.press for result in shown):
            points = [
                result for press in dict.fromkeys(["none", name]) for result in shown if result.press == press
            ]
            for axes, estimates in (
                (left, [p.score for p in points]),
                (right, [p.divergence for p in points]),
            ):
                reaches = [[e.mean - e.low for e in estimates], [e.high - e.mean for e in estimates]]
                line = [p.after for p in points], [e.mean for e in estimates]
                handles[name] = axes.errorbar(
                    *line, reaches, elinewidth=0.6, capsize=2, **_style(names.index(name))
                )
        task, length, cache = panel
        subject = ", ".join(filter(None, [task, f"{length:,} tokens" if length else None, f"{cache} cache"]))
        for axes in (left, right):
            axes.set_title(printable(subject), parse_math=False)
            axes.set_xlabel("MiB of cache")
            axes.invert_xaxis()
        left.set(ylabel="Score", ylim=(-4, 104))
        right.set_yscale("symlog", linthresh=0.001)
        right.set_ylabel("KL divergence, nats")
        right.set_ylim(bottom=0)
    # Matplotlib hides a label that starts with an underscore.
    legend = figure.legend(
        handles.values(), [f" {printable(name)}" for name in handles], loc="outside right center", fontsize=8
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    with writing(path):
        figure.savefig(path, dpi=110)


def _style(index: int) -> dict[str, Any]:
    """The baseline is 0. The lists' lengths share no factor, so the first 130 presses differ."""
    if not index:
        return {"color": "black", "marker": "*", "markersize": 12, "linestyle": "none", "zorder": 5}
    index -= 1
    line = _LINES[index // len(_COLORS) % len(_LINES)]
    return {
        "color": _COLORS[index % len(_COLORS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": line,
    }
