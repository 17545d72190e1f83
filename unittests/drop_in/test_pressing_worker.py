"""A press's worker must leave in each block what NumPy's choice of tokens says, and change nothing else."""

import itertools

import numpy as np

from fastdeploy_ops import presses
from fastdeploy_ops._drop_in.pressing.takeover import read_press
from fastdeploy_ops._library import load_parts
from unittests.drop_in.fake.runner import Request, Runner
from unittests.real_fastdeploy import pressed_judge
from unittests.real_fastdeploy.own_press import OfEveryInput
from unittests.support import paged, served
from unittests.support.places import PlaceCase, to_numpy

LAYERS, HEADS, KV_HEADS, SIZE, BLOCK, WIDTH = 2, 4, 2, 128, 64, 8
BLOCKS, COLUMNS = 12, 8


class Failing(presses.ScorerPress):
    def score(self, layer):
        if layer.length == 100:
            raise KeyError("mine")
        return np.ones((layer.kv_heads, layer.length))


class TestWorker(PlaceCase):
    cards = ()

    def new_cache(self, kind):
        width = SIZE // 2 if kind == "cache_int4_zp" else SIZE
        shape, dtype = (BLOCKS, KV_HEADS, BLOCK, width), np.float16 if kind == "none" else np.uint8
        cache = {name: np.zeros(shape, dtype) for name in ("key_cache", "value_cache")}
        scale = 2.0 if kind == "cache_int4_zp" else 32.0
        for side in "kv":
            given = {"quant_scales": scale, "dequant_scales": 1 / scale, "zp": -0.5}
            for name, value in given.items():
                size = shape[:3] if (kind, name) == ("block_wise_fp8", "quant_scales") else KV_HEADS
                cache[f"cache_{side}_{name}"] = None if kind == "none" else np.full(size, value, np.float16)
        return {name: x if x is None else self.tensor(x) for name, x in cache.items()} | {
            "cache_quant_type": kind
        }

    def start(self, press, kind="none", drafts=0):
        """A twin without a press gets the same steps. Each layer's `qkv` follows from the step's number."""
        load_parts("attention", "arrays", "compression")
        self.rope, self.inputs = served.rotary_table(COLUMNS * BLOCK, SIZE // 2), {}
        self.caches, self.runners = [], []

        def run_layer(index, hidden, attend):
            self.attended = attend(self.tensor(self.step_qkv[index]))
            return hidden

        for _ in range(2):
            self.caches.append([self.new_cache(kind) for _ in range(LAYERS + drafts)])
            sizes = HEADS, "float16", (3, COLUMNS), WIDTH
            self.runners.append(Runner(self.caches[-1], LAYERS, self.tensor(self.rope), *sizes, run_layer))
        self.runner = self.runners[0]
        self.runner.press_with(press)

    def step(self, *tasks):
        rows = sum(task.prefill_end_index - task.prefill_start_index for task in tasks)
        width = (HEADS + 2 * KV_HEADS) * SIZE
        self.step_qkv = self.rng.standard_normal((len(self.caches[0]), rows, width)).astype(np.float16)
        hidden, row = self.rng.standard_normal((rows, WIDTH)).astype(np.float16), 0
        for task in sorted(tasks, key=lambda task: task.idx):
            for position in range(task.prefill_start_index, task.prefill_end_index):
                self.inputs[task.idx, position] = self.step_qkv[:, row], hidden[row]
                row += 1
        for runner in self.runners:
            runner.insert_tasks_v1(tasks)
            runner.execute_model(self.tensor(hidden))

    def read(self, twin, layer, side, head, table, count):
        cache = {
            name: to_numpy(x) if hasattr(x, "place") else x for name, x in self.caches[twin][layer].items()
        }
        return served.Pool(cache | {"qkv": np.zeros(0, np.float16)}, side, head).read(np.array(table), count)

    def kept_places(self, request, layer, head):
        """Tokens are told apart by their values, and each must have brought its key along."""
        table, cut = request.fields.block_tables, request.cut
        keys, values = (self.read(1, layer, side, head, table, cut.tokens) for side in "kv")
        kept_keys, kept_values = (self.read(0, layer, side, head, table, cut.kept) for side in "kv")
        places = np.array([np.flatnonzero((values == row).all(1)).item() for row in kept_values])
        np.testing.assert_array_equal(kept_keys, keys[places])
        self.assertTrue((np.diff(places) > 0).all())
        self.assertEqual(places[: cut.opening].tolist(), [*range(cut.opening)])
        return places, keys

    def assert_best(self, request, score):
        tokens, opening, _ = request.cut
        rows = [self.inputs[request.fields.idx, position] for position in range(opening, tokens)]
        cos, sin = self.rope[:, 0, opening:tokens, 0]
        hidden = np.array([hidden for _, hidden in rows], float)
        for layer, head in itertools.product(range(LAYERS), range(KV_HEADS)):
            places, keys = self.kept_places(request, layer, head)
            q = np.array([qkv[layer] for qkv, _ in rows], np.float32).reshape(len(rows), -1, SIZE)
            q = paged.rotate(q[:, 2 * head : 2 * head + 2], cos, sin, False).astype(float)
            scores, is_kept = score(q, keys[opening:], hidden), np.isin(range(opening, tokens), places)
            slack = 0.02 * np.std(scores[np.isfinite(scores)])
            self.assertGreater(scores[is_kept].min(), scores[~is_kept].max() - slack)

    def test_two_prompts_in_chunks_keep_their_best_tokens_in_each_cache(self):
        chosen = pressed_judge.KEY_DIFF, pressed_judge.SNAP_KV, pressed_judge.OWN
        for judged, kind in itertools.product(chosen, ("none", *served.QUANTIZED)):
            with self.subTest(press=judged.text, cache=kind):
                self.start(press := read_press(judged.text), kind)
                first, second = Request(2, 200, [7, 1, 9, 4], press), Request(0, 181, [3, 0, 8], press, 70)
                self.step(first.task("PREFILL", 0, 195), second.task("PREFILL", 0, 50))
                self.step(first.task("PREFILL", 195, 200), second.task("PREFILL", 50, 120))
                self.step(second.task("PREFILL", 120, 181))
                for request in (first, second):
                    self.assert_best(request, judged.score)
                for name in ("key_cache", "value_cache"):
                    pressed, whole = (to_numpy(caches[1][name]) for caches in self.caches)
                    np.testing.assert_array_equal(pressed[[2, 3, 4, 5, 8, 9]], whole[[2, 3, 4, 5, 8, 9]])

    def test_both_tables_lose_their_ends_and_keep_the_count_until_the_slot_is_reused(self):
        self.start(press := presses.KnormPress(0.5), drafts=1)
        request = Request(1, 200, [7, 1, 9, 4, 2], press)

        def assert_rows(blocks, evicted):
            for state in (self.runner.share_inputs, self.runner.proposer.model_inputs):
                row = to_numpy(state["block_tables"])[1]
                self.assertEqual(row[:-1].tolist(), [*blocks, *[-1] * COLUMNS][: COLUMNS - 1])
                self.assertEqual(row[-1], paged.NONE_EVICTED - evicted if evicted else -1)

        self.step(request.task("PREFILL", 0, 200))
        assert_rows([7, 1, 9], 100)
        for head in range(KV_HEADS):
            last, draft = (self.kept_places(request, layer, head)[0] for layer in (LAYERS - 1, LAYERS))
            np.testing.assert_array_equal(draft, last)
        request.fields.block_tables = [7, 1, 9, 5]
        for task, evicted in (
            (request.task("DECODE"), 100),
            (request.task("PREEMPTED"), 0),
            (request.task("PREFILL", 200, 210), 100),
            (Request(1, 20, [7, 1, 9, 5]).task("PREFILL", 0, 20), 0),
        ):
            self.runner.insert_tasks_v1([task])
            assert_rows([7, 1, 9, 5], evicted)

    def test_every_scorer_without_data_serves(self):
        names = (
            "CUR Cap Compactor ExpectedAttention Knorm LagKV LeverageScore NonCausalAttn ObservedAttention"
        )
        for name in f"{names} Random StreamingLLM TOVA".split():
            with self.subTest(name):
                self.start(press := read_press(f"{name}(0.5)"))
                request = Request(0, 300, [7, 1, 9, 4, 2], press, 9)
                self.step(request.task("PREFILL", 0, 150))
                self.step(request.task("PREFILL", 150, 300))
                self.assertEqual(len(self.kept_places(request, 1, 1)[0]), 154)
                self.assertEqual(self.runner.tally.counts["scorer_failures"], 0)

    def test_a_scorers_error_keeps_the_newest_tokens_and_is_counted(self):
        self.start(press := Failing(0.5))
        request = Request(0, 100, [5, 2], press)
        with self.assertLogs("fastdeploy_ops") as logs:
            self.step(request.task("PREFILL", 0, 100))
        self.assertEqual((len(logs.output), self.runner.tally.counts["scorer_failures"]), (1, LAYERS))
        self.assertIn("KeyError: 'mine'", logs.output[0])
        self.assertEqual(self.kept_places(request, 0, 1)[0].tolist(), [*range(50, 100)])

    def test_a_press_that_cannot_score_the_model_stops_the_start(self):
        with self.assertRaisesRegex(ValueError, r"QFilterPress.*shape \[2, 2, 128\]"):
            self.start(presses.QFilterPress(0.5, data=np.ones((2, 3, SIZE))))
        with self.assertRaisesRegex(ValueError, "FASTDEPLOY_OPS_PRESS.*ScorerPress.*NotImplementedError"):
            self.start(presses.ScorerPress(0.5))

    def test_a_prefill_that_misses_our_attention_raises(self):
        self.start(press := OfEveryInput(0.5))
        self.runner._run_layer = lambda index, hidden, attend: hidden
        with self.assertRaisesRegex(RuntimeError, "each of the 2 layers, got 0 calls"):
            self.step(Request(0, 100, [5, 2], press).task("PREFILL", 0, 100))
