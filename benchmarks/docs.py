"""Write the docs' tables and the README's plot from benchmarks/results: python -m benchmarks.docs"""

import argparse
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.results import RESULTS, Run
from benchmarks.tables import HEADLINES, STEP_KINDS, STEP_MODELS, TABLES, Cell, Row, Table, step_cells

ROOT = RESULTS.parents[1]
PAGE, README, PLOT = ROOT / "docs/benchmarks.md", ROOT / "README.md", ROOT / "docs/speed.png"
_PLACE = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


class Found(NamedTuple):
    value: float
    run: str


class Results:
    """A figure comes from the newest run that has it."""

    def __init__(self, runs: Mapping[str, Run]) -> None:
        self.runs = dict(sorted(runs.items(), key=lambda item: (item[1].time, item[0])))
        self.numbers = {name: number for number, name in enumerate(self.runs, 1)}

    def find(self, cell: Cell, device: str) -> Found | None:
        """`device` is the start of the device's name."""
        series = [cell.series] if isinstance(cell.series, str) else cell.series
        for name, run in reversed(self.runs.items()):
            columns = [run.figures.get(cell.case, {}).get(label, {}) for label in series]
            values = [column[str(cell.column)] for column in columns if str(cell.column) in column]
            if values and run.device.startswith(device):
                return Found(min(values) / cell.unit, name)
        return None

    def newest_device(self, cells: Sequence[Cell], on_cpu: bool) -> str:
        found = (self.find(cell, "CPU" if on_cpu else "NVIDIA") for cell in cells)
        return self.runs[max((figure.run for figure in found if figure), key=self.numbers.__getitem__)].device

    def table(self, table: Table) -> str:
        """A table's figures are all from one model of device: the newest to run its first row."""
        device = self.newest_device(table.rows[0].cells, table.on_cpu)
        rows = [self._row(row, device) for row in table.rows]
        return _markdown([table.title, *table.headers, f"Run, on {_short(device)}"], rows)

    def _row(self, row: Row, device: str) -> list[str]:
        found = [self.find(cell, device) for cell in row.cells]
        if not any(found):
            raise LookupError(f"expected figures of {row.cells[0]} on {device}, got none")
        is_rival = len({cell.series for cell in row.cells}) == 1 and not str(row.cells[0].series).startswith(
            "ours"
        )
        runs = sorted({self.numbers[figure.run] for figure in found if figure})
        figures = (_number(figure.value) if figure else "" for figure in found)
        return [f"*{row.label}*" if is_rival else row.label, *figures, ", ".join(map(str, runs))]

    def list_of_runs(self) -> str:
        rows = (
            [
                f"[{self.numbers[name]}](../benchmarks/results/{name})",
                run.device,
                run.software,
                run.commit,
                run.l2,
                run.note,
            ]
            for name, run in self.runs.items()
        )
        return _markdown(["Run", "Device", "Software", "Commit", "L2", "Note"], rows, "---")

    def headlines(self) -> tuple[str, list[tuple[str, float, str, float]]]:
        """Return the card, and each headline's label, time, rival and rival's time."""
        device, rows = self.newest_device([HEADLINES[0].ours], on_cpu=False), []
        for headline in HEADLINES:
            ours, rival = self.find(headline.ours, device), self.find(headline.rival, device)
            if not (ours and rival):
                raise LookupError(f"expected both figures of {headline.label!r} on {device}")
            rows.append((headline.label, ours.value, headline.rival_name, rival.value))
        return _short(device), rows

    def headline_table(self) -> str:
        card, rows = self.headlines()
        lines = (
            [label, *_with_faster_in_bold(ours, rival), name, f"{rival / ours:.2f}"]
            for label, ours, name, rival in rows
        )
        return _markdown([f"Microseconds on {card}", "Ours", "Rival", "", "Times as fast"], lines)

    def step_table(self) -> str:
        device, rows = self.newest_device(TABLES["whole steps"].rows[0].cells, on_cpu=False), []
        for model, label in STEP_MODELS.items():
            ours, theirs = (
                [self.find(cell, device) for cell in step_cells(model, side)]
                for side in ("ours", "FastDeploy")
            )
            gains = (
                f"**{rival.value / own.value:.2f}** ({own.value / 1000:.1f} ms)" if own and rival else ""
                for own, rival in zip(ours, theirs, strict=True)
            )
            rows.append([label, *gains])
        return _markdown(
            [f"Times as fast as FastDeploy's step, on {_short(device)}", *STEP_KINDS.values()], rows
        )

    def page(self, text: str) -> str:
        others = {"runs": self.list_of_runs, "headlines": self.headline_table, "steps": self.step_table}

        def table(place: re.Match[str]) -> str:
            special = others.get(place[2])
            return place[1] + (special() if special else self.table(TABLES[place[2]])) + place[3]

        return _PLACE.sub(table, text)


def _short(device: str) -> str:
    return "the CPU" if device.startswith("CPU") else f"an {device.split()[1]}"


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 99.95 else f"{value:,.0f}"


def _with_faster_in_bold(*times: float) -> list[str]:
    """Figures that print alike are a tie."""
    texts = [_number(time) for time in times]
    best = _number(min(times))
    return [f"**{text}**" if text == best and texts.count(best) == 1 else text for text in texts]


def _markdown(headers: Sequence[object], rows: Iterable[Sequence[str]], alignment: str = "--:") -> str:
    lines = [f"| {' | '.join(map(str, cells))} |\n" for cells in (headers, *rows)]
    return "".join([lines[0], "|---|" + f"{alignment}|" * (len(headers) - 1) + "\n", *lines[1:]])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    card, rows = results.headlines()
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh([label for label, *_ in rows], [ours / rival for _, ours, _, rival in rows], height=0.6)
    axes.bar_label(
        bars,
        [f"{_number(ours)} µs; {name} {_number(rival)}" for _, ours, name, rival in rows],
        padding=4,
        backgroundcolor="white",
        fontsize=9,
    )
    axes.axvline(1, color="gray", linestyle="--", zorder=0)
    axes.set(xlabel=f"Our time over the rival's, on {card}. Shorter is faster.", xlim=(0, 1.7))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.docs", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a table is stale")
    checks = parser.parse_args().check
    results = Results({path.name: Run.load(path) for path in RESULTS.glob("*.json")})
    for path in (PAGE, README):
        text = results.page(path.read_text())
        if not checks:
            path.write_text(text)
        elif text != path.read_text():
            sys.exit(f"{path.name} is stale. Run `python -m benchmarks.docs`.")
    if not checks:
        plot(results, PLOT)


if __name__ == "__main__":
    main()
