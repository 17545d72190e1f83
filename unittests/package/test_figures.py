"""The benchmarks' timer and results, and the docs that are made of them. Nothing here is timed."""

import contextlib
import re
from functools import partial
from unittest import mock

from benchmarks import docs
from benchmarks.support import timer
from benchmarks.support.results import Run
from benchmarks.tables import TABLES, by_batch
from unittests.support.processes import ROOT, ProcessCase


def run_of(device, day, figures):
    return Run(f"NVIDIA {device}", "Paddle", "abc", f"2026-01-0{day}", "cold", figures=figures)


class TestTimer(ProcessCase):
    """A call takes 3 microseconds of a made-up clock."""

    def setUp(self):
        super().setUp()
        self.used = []
        self.timer = timer.Timer(lambda: None, contextlib.nullcontext, list)
        clock = mock.patch.object(timer.time, "perf_counter", lambda: 3e-6 * len(self.used))
        clock.start()
        self.addCleanup(clock.stop)

    def op(self, warm, cache, table):
        self.used.append((id(warm), id(cache), id(table)))

    def test_cold_inputs_come_back_only_after_all_their_copies(self):
        warm, cache, table = [0], [1], [2]
        for copies in (1, 3, 7, 50):
            call = partial(self.op, warm, cache, table=table)
            turns = self.timer.with_cold([call], [cache, table], timer.COLD_BYTES // copies + 1)
            self.used.clear()
            self.assertAlmostEqual(self.timer.replayed(turns), 3)
            self.assertEqual([len({*own}) for own in zip(*self.used, strict=True)], [1, copies, copies])
            self.assertEqual(self.used[copies:], self.used[:-copies])

    def test_a_graph_holds_whole_rounds(self):
        @contextlib.contextmanager
        def capture(fill):
            before = len(self.used)
            fill()
            held.append(len(self.used) - before)
            yield fill

        held, self.timer.capture = [], capture
        for turns in (1, 7, 50):
            self.timer.replayed(timer.Turns([partial(self.op, 0, 0, 0)] * turns))
        self.assertEqual(held, [20, 21, 50])

    def test_warm_inputs_are_reused(self):
        self.timer.is_cold, cache = False, [1]
        self.assertAlmostEqual(
            self.timer.eager(self.timer.with_cold([partial(self.op, 0, cache, 0)], [cache], 9)), 3
        )
        self.assertEqual({own[1] for own in self.used}, {id(cache)})


class TestDocs(ProcessCase):
    def test_the_tables_are_those_of_the_results(self):
        self.python("-m", "benchmarks.docs", "--check", PYTHONPATH=str(ROOT))
        places = re.findall(r"<!-- table: (.+?) -->", docs.PAGE.read_text())
        self.assertCountEqual(places, [*TABLES, "runs"])

    def test_a_table_has_the_newest_figures_of_one_card(self):
        table = by_batch("", ("ours", "op"), ("rival", "", ("slow", "fast")), batches=(1, 8))
        rivals = {"slow": {"1": 9.0}, "fast": {"1": 7.0, "8": 1234.5}}
        runs = {
            "old": run_of("H200", 1, {"op": {"ours, graph": {"1": 5.0, "8": 6.0}} | rivals}),
            "new": run_of("H200", 2, {"op": {"ours, graph": {"1": 4.0}}}),
        }
        rows = docs.Results(runs).table(table).splitlines()[2:]
        self.assertEqual(rows, ["| ours | 4.0 | 6.0 | 1, 2 |", "| *rival* | 7.0 | 1,234 | 1 |"])
        runs["other"] = run_of("H100", 3, {"op": {"ours, graph": {"1": 8.0}}})
        with self.assertRaisesRegex(LookupError, "slow.* on NVIDIA H100"):
            docs.Results(runs).table(table)

    def test_bold_marks_the_faster_figure(self):
        rows = re.findall(r"(?m)^\|[^|]+\| (\S+) \| (\S+) \| \w+ \| [\d.]+ \|$", docs.README.read_text())
        self.assertEqual({ours.startswith("**") for ours, _ in rows}, {False, True})
        for cells in rows:
            faster, slower = sorted(cells, key=lambda cell: float(cell.strip("*").replace(",", "")))
            self.assertEqual((faster.startswith("**"), slower.startswith("**")), (True, False))

    def test_a_run_is_saved_whole(self):
        run = run_of("H200", 1, {})
        for case, column in (("a", 1), ("a", 8), ('b "c"', "decode")):
            run.add(case, "ours", column, 1.5)
        run.save(self.folder / "new/run.json")
        self.assertEqual(Run.load(self.folder / "new/run.json"), run)

    def test_links_lead_somewhere(self):
        for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
            for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), (page.name, path))
                if anchor:
                    titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
                    anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                    self.assertIn(anchor, anchors, page.name)
