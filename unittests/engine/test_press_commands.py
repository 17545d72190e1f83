"""`calibrate` and `needle`, on tiny models."""

import contextlib
import io
import json
import re
import sys
from unittest import mock

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fastdeploy_ops import presses as p
from fastdeploy_ops.__main__ import main
from fastdeploy_ops._needle import prompts, words
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.presses._calibration import KVzapRecipe, greedy_shares
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import FIXTURES, EngineCase
from unittests.support.numpy_model import NumpyQwen3

TEXT = "\n".join(words.FILLER[:8])


class CommandCase(EngineCase):
    """Calibration needs Paddle's own kernels, and the stored rows are those of float32."""

    has_gpu_twins = False

    def setUp(self):
        super().setUp()
        self.model, self.output = tiny.write_checkpoint(self.folder / "qwen3", "qwen3"), self.folder / "out"

    def run_command(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
            main([*map(str, arguments), "--model", str(self.model), "--output", str(self.output)])
        return printed.getvalue()

    def assert_refused(self, pattern, *arguments):
        with self.assertRaises(SystemExit) as caught:
            self.run_command(*arguments)
        self.assertRegex(caught.exception.code, pattern)

    def write_bytes(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name


class TestCalibrate(CommandCase):
    def calibrate(self, content, *presses):
        self.run_command(
            "calibrate", self.write_bytes("text", content), "--characters", 200, "--presses", *presses
        )
        return [load_file(self.output / f"{name}.safetensors") for name in presses]

    def test_statistics_and_filters_match_numpy(self):
        stats, filters = self.calibrate(TEXT.encode(), "ExpectedAttentionStats", "QFilter")
        seen = []
        for start in (0, len(TEXT) // 2):
            model = NumpyQwen3(False)
            model.feed([tiny.BEGIN, *f"user: {TEXT[start : start + 200].lstrip()}".encode()])
            seen.append(model.seen)
        for layer in range(2):
            raw = np.concatenate([sample[layer].raw_q[4:] for sample in seen])
            np.testing.assert_allclose(stats["mean"][layer], raw.mean(0), atol=1e-4)
            np.testing.assert_allclose(stats["covariance"][layer, 3], np.cov(raw[:, 3].T), atol=1e-4)
            heads = np.concatenate([sample[layer].q for sample in seen]).swapaxes(0, 1)
            directions = np.linalg.svd(heads, full_matrices=False)[2][:, 0]
            directions *= -np.sign(np.median(heads @ directions[..., None], 1))
            np.testing.assert_allclose(
                filters["filters"][layer], directions.reshape(2, 2, 64).mean(1), atol=2e-3
            )

    def test_kvzap_learns_to_keep_the_sinks(self):
        [data] = self.calibrate(TEXT.encode(), "KVzap")
        seen = []

        class Watched(p.KVzapPress):
            def score(self, layer):
                seen.append(super().score(layer).numpy())
                return seen[-1]

        for kind in ("mlp", "linear"):
            LLM(self.model).answer(TEXT[100:400], press=Watched(0.5, kind, data=data), max_new_tokens=1)
        scores = np.stack(seen)
        np.testing.assert_array_less(np.median(scores, -1), scores[..., 0])

    def test_every_file_serves_its_press_and_no_other_model(self):
        self.run_command("calibrate", self.write_bytes("text", TEXT.encode()), "--characters", 200)
        file = lambda name: self.output / f"{name}.safetensors"  # noqa: E731
        presses = [
            p.QFilterPress(0.5, data=file("QFilter")),
            p.ExpectedAttentionStatsPress(0.5, stats_folder=self.output),
            p.DuoAttentionPress(1, data=file("DuoAttention")),
            p.LUKVPress(0.5, data=str(file("LUKV"))),
            *(p.KVzapPress(0.5, kind, data=file("KVzap")) for kind in ("mlp", "linear")),
        ]
        for result in LLM(self.model).compare(TEXT[:480], presses, max_new_tokens=1):
            self.assertLessEqual(result["cache_bytes_after"], 0.75 * result["cache_bytes_before"])
        renamed = LLM(tiny.write_checkpoint(self.folder / "other", "qwen3"))
        weights = load_file(self.model / "model.safetensors")
        weights["model.embed_tokens.weight"][5] *= 2
        save_file(weights, self.model / "model.safetensors")
        impostor = LLM(self.model)
        for press in presses:
            self.assertRaisesRegex(
                ValueError, "for other, got data for qwen3", renamed.answer, TEXT[:99], press=press
            )
            self.assertRaisesRegex(ValueError, "other weights", impostor.answer, TEXT[:99], press=press)
        self.assertRaisesRegex(
            ValueError, "for QFilter, got data for LUKV", p.QFilterPress, data=file("LUKV")
        )

    def test_stored_files(self):
        stored = FIXTURES / "press_data_v1.safetensors"
        self.assertTrue(
            LLM(self.model).answer(TEXT[:99], press=p.QFilterPress(0.5, data=stored))["cache_bytes_after"]
        )
        with safe_open(stored, "np") as file:
            save_file(load_file(stored), self.folder / "later", file.metadata() | {"version": "2"})
        save_file({"filters": np.full((2, 2, 64), np.nan, np.float16)}, self.folder / "nan")
        self.write_bytes("cut", stored.read_bytes()[:-9])
        for name, pattern in (
            ("later", "version 1, got 2"),
            ("nan", "finite"),
            ("cut", "cannot be read"),
            ("none", "cannot be read"),
        ):
            self.assertRaisesRegex(
                ValueError, f"QFilterPress: .*{name}.*{pattern}", p.QFilterPress, data=self.folder / name
            )

    def test_files_as_users_save_them(self):
        [clean] = self.calibrate(TEXT.encode(), "DuoAttention")
        [messy] = self.calibrate(
            f"\n{TEXT}\n\n".replace("\n", "\r\n\r\n").encode("utf-8-sig"), "DuoAttention"
        )
        np.testing.assert_array_equal(clean["scores"], messy["scores"])
        for content, pattern in (
            (TEXT.encode("utf-16"), "line 1: expected UTF-8"),
            (TEXT.encode("utf-16-le"), "UTF-16"),
            (f"{TEXT}\ncaf\xe9".encode("latin-1"), "line 9: expected UTF-8"),
            (b"short", "250 or more characters"),
        ):
            self.assert_refused(pattern, "calibrate", self.write_bytes("text", content))
        self.assert_refused("No such file", "calibrate", self.folder / "none")

    def test_the_budget_goes_where_it_is_used(self):
        uses = np.array([[[1] * 100, [9] * 20 + [0] * 80, [0] * 40 + [10] * 10 + [0] * 50]], float)
        evicted = greedy_shares(uses)[:, 0]
        np.testing.assert_allclose(evicted.mean(1), np.arange(1, 100) / 100)
        np.testing.assert_allclose(evicted[[69, 89]], [[0.8, 0.8, 0.5], [0.99, 0.8, 0.91]])

    def test_both_networks_fit_their_targets(self):
        rng = np.random.default_rng(0)
        x = (5 + 3 * rng.standard_normal((2000, 8))).astype(np.float32)
        y = np.stack([x[:, 0] - 7, abs(x[:, 1] - 5)], 1)
        fit = KVzapRecipe(1)._fit(x, y)
        inner = x @ fit["hidden_weight"] + fit["hidden_bias"]
        mlp = inner / (1 + np.exp(-1.702 * inner)) @ fit["output_weight"] + fit["output_bias"]
        self.assertLess(abs(x @ fit["weight"] + fit["bias"] - y)[:, 0].mean(), 0.05)
        # No linear map explains any of the second target.
        np.testing.assert_array_less(((mlp - y) ** 2).mean(0) / y.var(0), [0.1, 0.5])


class TestNeedle(CommandCase):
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
        self.write("qwen3/tokenizer_config.json", '{"model_max_length": 9999}')
        table = self.run_command(
            "needle", "--lengths", 700, 900, "--samples", 1, "--max-new-tokens", 2, "--caches", "quantized"
        )
        self.assertEqual(
            (table.count("| 700 "), table.count("| 900 "), table.count("quantized")), (13, 13, 26)
        )
        self.assert_refused("room for the needles", "needle", "--lengths", 200)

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
        stored = (FIXTURES / "needle_rows_v1.jsonl").read_bytes()
        self.write_bytes("out/rows.jsonl", stored)
        with mock.patch.object(LLM, "compare", side_effect=AssertionError):
            self.assertIn("none", self.needle("--samples", 1))
        for content, pattern in (
            (stored.replace(b'"version": 1', b'"version": 2'), "line 1: .* version 1, got 2"),
            (stored + b"[]\n", "line 9"),
        ):
            self.write_bytes("out/rows.jsonl", content)
            self.assert_refused(pattern, "needle", "--ruler", self.ruler)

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
            ('{"context": "a", "question": "b", "answer": "c"}', "SnapKVPress.*window_size"),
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
            ("--data", "--data", self.folder / "none"),
        ):
            self.assert_refused(pattern, "needle", *options)
