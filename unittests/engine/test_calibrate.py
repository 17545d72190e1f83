"""These tests run `calibrate` on tiny models."""

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fastdeploy_ops import presses as p
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._needle import words
from fastdeploy_ops.engine import LLM
from fastdeploy_ops.presses._calibration import greedy_shares
from fastdeploy_ops.presses._network_fit import fit_networks
from unittests.support import tiny_models as tiny
from unittests.support.command_case import CommandCase
from unittests.support.engine_case import FIXTURES
from unittests.support.numpy_model import NumpyQwen3

TEXT = "\n".join(words.FILLER[:8])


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
        slack = 600 if self.on_gpu else 1  # There the model runs in bfloat16.
        for layer in range(2):
            raw = np.concatenate([sample[layer].raw_q[4:] for sample in seen])
            np.testing.assert_allclose(stats["mean"][layer], raw.mean(0), atol=1e-4 * slack)
            np.testing.assert_allclose(stats["covariance"][layer, 3], np.cov(raw[:, 3].T), atol=1e-4 * slack)
            heads = np.concatenate([sample[layer].q for sample in seen]).swapaxes(0, 1)
            directions = np.linalg.svd(heads, full_matrices=False)[2][:, 0]
            directions *= -np.sign(np.median(heads @ directions[..., None], 1))
            np.testing.assert_allclose(
                filters["filters"][layer],
                directions.reshape(2, 2, 64).mean(1),
                atol=0.05 if self.on_gpu else 2e-3,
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
        fit = {
            name: weights[0]
            for name, weights in fit_networks(*(Array.of(self.tensor(rows[None])) for rows in (x, y))).items()
        }
        inner = x @ fit["hidden_weight"] + fit["hidden_bias"]
        mlp = inner / (1 + np.exp(-1.702 * inner)) @ fit["output_weight"] + fit["output_bias"]
        self.assertLess(abs(x @ fit["weight"] + fit["bias"] - y)[:, 0].mean(), 0.05)
        # No linear map explains any of the second target.
        np.testing.assert_array_less(((mlp - y) ** 2).mean(0) / y.var(0), [0.01, 0.05])
