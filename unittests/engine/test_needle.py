"""These tests run `needle` on tiny models."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file

from fastdeploy_ops import needle
from fastdeploy_ops import presses as p
from fastdeploy_ops._needle import prompts, report, words
from fastdeploy_ops._needle.rows import read_kept
from fastdeploy_ops.engine import LLM
from unittests.support import tiny_models as tiny
from unittests.support.command_case import CommandCase
from unittests.support.engine_case import FIXTURES
from unittests.support.quantized_models import SIZES

USERS_PRESS = """
from fastdeploy_ops.presses import ScorerPress
import numpy as np

class Newest(ScorerPress):
    def score(self, layer):
        return np.tile(np.arange(layer.length), (layer.kv_heads, 1))
"""


class Weighted(p.ScorerPress):
    def __init__(self, weight=1):
        super().__init__()
        self.linear = paddle.nn.Linear(1, 1)
        self.linear.weight.set_value(np.full((1, 1), weight, "float32"))

    def score(self, layer):
        return np.tile(np.arange(layer.length) * self.linear.weight.item(), (layer.kv_heads, 1))


class TestNeedle(CommandCase):
    has_gpu_twins = False  # The sizes are those of float32.

    def setUp(self):
        super().setUp()
        llm = LLM(self.model)
        self.rows = [{"context": line, "question": "?", "answer": ["never"]} for line in words.FILLER[:3]]
        self.rows[1]["answer"] = llm.answer(words.FILLER[1], "?", max_new_tokens=6)["answer"]
        self.ruler = self.write_bytes("ruler.jsonl", "\n".join(map(json.dumps, self.rows)).encode())

    def needle(self, *arguments):
        presses = "knorm", "AdaKV(SnapKV(window_size=4))", "Composed([Knorm(0.5), ThinK(0.5)])", "Random"
        return self.run_command(
            "needle",
            "--ruler",
            self.ruler,
            "--max-new-tokens",
            6,
            "--presses",
            *presses,
            "--ratios",
            0,
            0.5,
            *arguments,
        )

    def stored(self):
        return (self.output / "rows.jsonl").read_text()

    def test_prompts_follow_the_task(self):
        depths = set()
        for seed in range(40):
            prompt = prompts.generated(seed, 1000, 0, lambda text: len(text.split()))
            needles = dict(re.findall(r"The special magic number for (\w+-\w+) is (\d{7})\.", prompt.context))
            [key] = (key for key in needles if f"{key}?" in prompt.question)
            self.assertEqual((len(needles), (needles[key],)), (4, prompt.expected))
            self.assertEqual(len(re.findall(r"\d", prompt.context)), 28)
            self.assertTrue(
                845 < len(f"{prompt.context}{prompt.question}{prompt.answer_prefix}".split()) <= 872
            )
            self.assertEqual(prompt, prompts.generated(seed, 1000, 0, lambda text: len(text.split())))
            depths.add(4 * prompt.context.index(key) // len(prompt.context))
        self.assertEqual(depths, {0, 1, 2, 3})

    def test_generated_prompts_run(self):
        config = json.loads((self.model / "config.json").read_text())
        self.write("qwen3/config.json", json.dumps(config | {"max_position_embeddings": 1024}))
        self.assert_refused(
            "--lengths: expected at most the model's .* got 100,000", "needle", "--lengths", 10**5
        )
        table = self.run_command(
            "needle", "--lengths", 700, 900, "--samples", 1, "--max-new-tokens", 2, "--caches", "quantized"
        )
        self.assertEqual(
            (table.count("| 700 "), table.count("| 900 "), table.count("quantized")), (13, 13, 26)
        )
        self.assert_refused("room for the needles", "needle", "--lengths", 200)
        self.assert_refused(
            "length 900: .* 1,024 tokens", "needle", "--lengths", 900, "--max-new-tokens", 400
        )

    def test_the_table_rows_and_plot(self):
        table = self.needle("--caches", "dynamic", "quantized")
        self.assertRegex(table, r"dynamic +\| knorm +\| 0 +\| 1/3 +\| 0.25 +\| 0.25")
        self.assertRegex(table, r"dynamic +\| Composed.* +\| +\| \d/3 +\| 0.25 +\| 0.12")
        self.assertIn((self.output / "table.md").read_text(), table)
        self.assertEqual(self.stored().count("\n"), 3 * 2 * 8)
        self.assertEqual((self.output / "plot.png").read_bytes()[1:4], b"PNG")

    def test_it_resumes_where_it_was_cut_off(self):
        table, whole = self.needle(), self.stored()
        self.write_bytes("out/rows.jsonl", whole[: len(whole) // 2 + 9].encode())
        with mock.patch.object(LLM, "compare", autospec=True, side_effect=LLM.compare) as compare:
            self.assertEqual((self.needle(), self.stored(), self.needle()), (table, whole, table))
        self.assertEqual(compare.call_count, 2)
        self.needle("--seed", 1)
        self.assertEqual(self.stored().count("\n"), 2 * 24)

    def test_two_ranks_share_the_work_and_write_the_same_rows(self):
        options = "needle", "--ruler", self.ruler, "--max-new-tokens", 6, "--presses", "Random", "Knorm"
        self.run_command(*options)
        self.launch(
            sys.executable,
            "-m",
            "fastdeploy_ops",
            *options,
            "--model",
            self.model,
            "--output",
            "both",
        )
        for name in ("rows.jsonl", "table.md"):
            self.assertEqual((self.folder / "both" / name).read_text(), (self.output / name).read_text())
        for rank, share in enumerate(("10/10", "5/5")):
            self.assertIn(share, (self.folder / f"logs/workerlog.{rank}").read_text())

    def test_stored_rows(self):
        self.output.mkdir()
        for version in (1, 2):
            stored = (FIXTURES / f"needle_rows_v{version}.jsonl").read_text()
            self.write("out/rows.jsonl", stored)
            with mock.patch.object(LLM, "compare", autospec=True, side_effect=LLM.compare) as compare:
                self.needle("--samples", 1, "--seed", 7)
            self.assertEqual((compare.call_count, self.stored()[: len(stored)]), (1, stored))
        self.assertEqual(read_kept(FIXTURES / "needle_kept_v1.npz").sum(2).tolist(), [[49, 49], [49, 49]])

    def test_a_file_that_is_not_ours_is_never_changed(self):
        self.output.mkdir()
        stored = (FIXTURES / "needle_rows_v1.jsonl").read_bytes()
        for content, pattern in (
            (stored.replace(b'"version": 1', b'"version": 3'), "line 1: .* version 1 or 2, got 3"),
            (stored + b"[]\n", "line 9"),
            (b'{"prompt": "mine"}', "line 1: .* another program's"),
            (b"notes without an end of line", "line 1"),
            ('{"version": 1}'.encode("utf-16-le"), "UTF-16"),
        ):
            file = self.write_bytes("out/rows.jsonl", content)
            self.assert_refused(pattern, "needle", "--ruler", self.ruler)
            self.assertEqual(file.read_bytes(), content)

    def test_a_last_line_torn_with_zeros_is_run_again(self):
        self.needle("--samples", 1)
        whole = self.stored()
        for end in whole[:-40] + "\0" * 40, whole + "\0" * 9, whole[:-90] + "\0" * 50 + whole[-40:]:
            self.write("out/rows.jsonl", end)
            self.needle("--samples", 1)
            self.assertEqual(self.stored().count("\n"), 8)

    def test_a_failed_write_names_its_file(self):
        self.output.mkdir()
        for name in ("table.md", "plot.png"):
            (self.output / name).symlink_to("/dev/full")
            self.assert_refused(f"{name}: No space", "needle", "--ruler", self.ruler, "--max-new-tokens", 1)
            (self.output / name).unlink()

    def test_rows_are_not_reused_for_another_model(self):
        self.needle("--samples", 1)
        weights, config = (
            load_file(self.model / "model.safetensors"),
            json.loads((self.model / "config.json").read_text()),
        )
        weights["model.layers.1.mlp.down_proj.weight"][3, 3] += 1
        save_file(weights, self.model / "model.safetensors")
        self.assertIn("0/1", self.needle("--samples", 1))
        self.write("qwen3/config.json", json.dumps(config | {"rms_norm_eps": 0.1}))
        self.assertNotIn("/2", self.needle("--samples", 1))
        self.assertEqual(self.stored().count("\n"), 3 * 8)

    def test_each_quantisation_has_its_own_rows(self):
        tiny.write_checkpoint(self.model, "qwen3", SIZES)
        for name in (None, "wint4", "fp8", "wint4", None):
            self.assertNotIn("/2", self.needle("--samples", 1, *["--quantization", name] * bool(name)))
        rows = [*map(json.loads, self.stored().splitlines())]
        self.assertEqual([row.get("quantization") for row in rows], ["fp8"] * 8 + ["wint4"] * 8 + [None] * 8)
        self.assertEqual(len({row["setup"] for row in rows}), 3)

    def test_the_table_covers_earlier_runs(self):
        self.needle("--samples", 2)
        table = self.needle("--presses", "KeyDiff", "--samples", 1)
        self.assertRegex(table, r"(?s)knorm +\| 0.5 +\| \d/2 .*KeyDiff +\| 0.5 +\| \d/1 ")

    def test_a_users_press_runs_again_when_its_code_changes(self):
        options = (
            "--model",
            self.model,
            "--ruler",
            self.ruler,
            "--max-new-tokens",
            1,
            "--ratios",
            0.5,
            "--output",
            "out",
        )
        for runs, source in enumerate([USERS_PRESS, USERS_PRESS.replace("np.tile(", "-np.tile(")], 1):
            self.write("mine.py", source)
            table = self.python("-m", "fastdeploy_ops", "needle", *options, "--presses", "AdaKV(mine.Newest)")
            self.assertRegex(table, r"AdaKV\(mine.Newest\) +\| 0.5 +\| \d/3 ")
            self.assertEqual(self.stored().count("\n"), 3 + 3 * runs)

    def test_the_function_says_which_tokens_each_head_kept(self):
        llm, presses = LLM(self.model), [p.StreamingLLMPress(n_sink=2), p.KnormPress, "TOVA(0.25)"]
        options = {"ratios": [0.5], "ruler": self.ruler, "samples": 1, "max_new_tokens": 4}
        for output in (None, self.output, self.output):
            plain, streaming, *others = needle.evaluate(llm, presses, **options, output=output)
            self.assertEqual(
                [result.press for result in (streaming, *others)],
                ["StreamingLLM(n_sink=2)", "Knorm", "TOVA(0.25)"],
            )
            self.assertEqual((plain.kept_tokens, plain.kl_divergence), (None, 0))
            self.assertEqual(np.flatnonzero(streaming.kept_tokens[1, 0]).tolist(), [0, 1, *range(52, 99)])
            self.assertGreater(streaming.kl_divergence, 0)
        self.assertEqual(presses[0].compression_ratio, 0)

    def test_presses_that_differ_only_in_weights_have_two_results(self):
        llm = LLM(self.model)
        options = {"ratios": [0.5], "ruler": self.ruler, "samples": 1, "max_new_tokens": 1}
        for weights, presses_run in (([1], [2]), ([-1], [1]), ([1, -1], []), ([-1, 1, 2], [1])):
            with mock.patch.object(LLM, "compare", autospec=True, side_effect=LLM.compare) as compare:
                _, *results = needle.evaluate(llm, [*map(Weighted, weights)], **options, output=self.output)
            self.assertEqual([len(call.args[2]) for call in compare.call_args_list], presses_run)
            keeps_newest = [result.kept_tokens[0, 0, -1] for result in results]
            self.assertEqual(keeps_newest, [weight > 0 for weight in weights])
            labels = re.findall(r"Weighted(?: \(\d\))?", (self.output / "table.md").read_text())
            self.assertEqual(labels, [result.press for result in results])
        self.assertEqual(labels, ["Weighted", "Weighted (2)", "Weighted (3)"])

    def test_ranks_that_cannot_share_a_press_both_end(self):
        self.write("mine.py", f"{USERS_PRESS}    import threading\n    lock = threading.Lock()\n")
        options = "--ruler", self.ruler, "--max-new-tokens", 1, "--ratios", 0.5, "--presses", "mine.Newest"
        self.launch(sys.executable, "-m", "fastdeploy_ops", "needle", *options, "--model", self.model)
        table = (self.folder / "needle-results/table.md").read_text()
        self.assertRegex(table, r"mine.Newest +\| 0.5 +\| \d/3 ")

    def test_a_failed_press_is_named_after_the_others_are_saved(self):
        llm, compare = LLM(self.model), LLM.compare
        for error, kind in ((KeyError("lost"), KeyError), (OSError(2, "lost"), ValueError)):

            def with_failure(*arguments, error=error, **options):
                plain, _, last = compare(*arguments, **options)
                return [plain, {"answer": None, "error": error}, last]

            options = {"ratios": [0.5], "ruler": self.ruler, "max_new_tokens": 1, "output": self.output}
            with (
                mock.patch.object(LLM, "compare", with_failure),
                self.assertRaisesRegex(kind, "line 1: Knorm at ratio 0.5: .*lost"),
            ):
                needle.evaluate(llm, ["Knorm", "TOVA"], **options)
            self.assertEqual(
                [json.loads(row)["press"] for row in self.stored().splitlines()], ["none", "TOVA"]
            )
            (self.output / "rows.jsonl").unlink()

    def test_a_rows_max_new_tokens_is_used_and_in_its_key(self):
        llm, row = LLM(self.model), self.rows[0]
        answers = {n: llm.answer(row["context"], "?", max_new_tokens=n)["answer"] for n in (3, 50, 70)}
        self.assertEqual(len({*answers.values()}), 3)
        for given, option, expected in ((70, None, 70), (None, None, 50), (3.0, None, 3), ("70", 3, 3)):
            self.ruler.write_text(json.dumps(row | {"max_new_tokens": given}))
            [plain] = needle.evaluate(llm, [], ruler=self.ruler, max_new_tokens=option, output=self.output)
            self.assertEqual(plain.answer, answers[expected])

    def test_an_answer_must_fit_the_window(self):
        llm, row = LLM(self.model), {"context": "a" * 400, "question": "b" * 40, "answer": "c"}
        [reply] = llm.generate([{"role": "user", "content": "a" * 400 + "b" * 40}], max_new_tokens=1)
        room = 512 - reply.prompt_tokens
        self.ruler.write_text(json.dumps(row))
        self.assertEqual(len(needle.evaluate(llm, [], ruler=self.ruler, max_new_tokens=room)), 1)
        self.ruler.write_text(json.dumps(row | {"max_new_tokens": room + 1}))
        with self.assertRaisesRegex(ValueError, f"line 1: .* 512 tokens, got {reply.prompt_tokens} "):
            needle.evaluate(llm, [], ruler=self.ruler)

    def test_names_stay_text(self):
        names = (
            "_a_",
            "__b__ *c*",
            "[d](e) ![f](g)",
            "~~h~~",
            "&amp; &#35;",
            "<i>`j`",
            "k\\|l\\",
            "www.m.org $n$",
        )
        shown = {name: name for name in names} | {"o\r\np\u2028q": "o p q", "\x1b[2J\ud800": r"\x1b[2J\ud800"}
        estimate = report.Estimate(50, 40, 60)
        results = [
            report.Summary(name, 9, "dynamic", name, 0.5, 1, 2, 8, 4, estimate, estimate) for name in shown
        ]
        tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(report.table(results))
        cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.children]
        for column in (0, 3):
            self.assertEqual(cells[10 + column :: 10], [[("text", text)] for text in shown.values()])
        report.plot(results[-1:], "\ud800 $\\x$", self.folder / "plot.png")

    def test_rulers_score(self):
        def score(task, expected, answer):
            return prompts.Prompt("", None, 0, "", "", "", expected, task).score(answer)

        self.assertEqual(score("qa_1", ("paris", "lyon"), "The capital of France is Paris."), 1)
        self.assertEqual(score("vt", ("AB", "cd", "ef", "a\nb"), " ab CD a\tb"), 0.75)
        rows = [row | {"task": task} for row in self.rows[:2] for task in ("qa_2", "a|b $\\frac$")]
        self.ruler.write_text("\n".join(map(json.dumps, rows)))
        table = self.needle("--presses", "Knorm")
        self.assertRegex(table, r"\| qa_2 .* none .*\| 1/2 .*\| 50.0 \(9 to 91\) ")
        self.assertEqual({len(re.split(r"(?<!\\)\|", line)) for line in table.splitlines()[:-2]}, {12})

    def test_each_series_differs_and_starts_at_the_baseline(self):
        def summary(name, ratio):
            estimate = report.Estimate(50 - ratio, 40, 60)
            return report.Summary(None, 99, "dynamic", name, ratio, 1, 2, 8, 8 - ratio, estimate, estimate)

        results = [summary("none", 0), *(summary(f"_$\\x{i}$", 0.5) for i in range(45))]
        with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
            report.plot(results, "$\\x$", Path("plot.png"))
        figure = save.call_args.args[0]
        figure.draw_without_rendering()
        series = figure.axes[0].containers[1:]
        self.assertEqual(len({(bars[0].get_color(), bars[0].get_marker()) for bars in series}), 45)
        self.assertEqual({(*bars[0].get_xdata(), bars.has_yerr) for bars in series}, {(8, 7.5, True)})
        self.assertEqual(len(figure.legends[0].get_texts()), 46)

    def test_ruler_files_as_users_save_them(self):
        clean = prompts.from_ruler(self.ruler)
        self.ruler.write_bytes(f"\n{self.ruler.read_text()}\n".replace("\n", "\r\n \r\n").encode("utf-8-sig"))
        self.assertEqual(
            [one.context for one in prompts.from_ruler(self.ruler)], [one.context for one in clean]
        )
        good = json.dumps(self.rows[0])
        for line, pattern in (
            ("{", "invalid JSON"),
            ("[1]", "got list"),
            ('{"context": "a", "answer": "b"}', "'question', got null"),
            ('{"context": "a", "question": "b", "answer": []}', "'answer'"),
            ('{"context": "a", "question": "b", "answer": "c", "task": 1}', "'task'"),
            *((json.dumps(self.rows[0] | {"max_new_tokens": n}), "'max_new_tokens'") for n in (0, 1.5, True)),
            (json.dumps({"context": "a" * 9999, "question": "b", "answer": "c"}), "at most 512 tokens"),
        ):
            self.write_bytes("bad.jsonl", f"{good}\n\n{line}\n".encode())
            self.assert_refused(
                f"bad.jsonl, line 3: .*{pattern}",
                "needle",
                "--ruler",
                self.folder / "bad.jsonl",
                "--max-new-tokens",
                1,
            )

    def test_bad_options_are_named(self):
        for pattern, *options in (
            ("expected one of AdaKV", "--presses", "Snap"),
            ("'window_size'", "--presses", "SnapKV(window_size=0)"),
            ("--presses: AdaKV", "--presses", "AdaKV"),
            ("--presses: Knorm\\(", "--presses", "Knorm("),
            ("'compression_ratio'", "--ratios", 1),
            ("calibrate", "--presses", "QFilter", "--ruler", self.ruler),
            ("No module named 'nowhere'", "--presses", "nowhere.Press"),
            ("subclass of presses.Press", "--presses", "json.JSONDecoder"),
            ("--data", "--data", self.folder / "none"),
        ):
            self.assert_refused(pattern, "needle", *options)

    def test_missing_data_is_asked_for_before_the_model_loads(self):
        self.model = self.folder / "absent/x/y"
        for press in ("KVzap", "AdaKV(KVzap)"):
            self.assert_refused("expected KVzap.safetensors in --data", "needle", "--presses", press)
