import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, i32, i64

LARGEST = np.finfo(np.float32).max


def best(scores, exists, count, forced=False):
    ranks = np.where(forced, np.inf, np.nan_to_num(scores, nan=-np.inf, posinf=LARGEST, neginf=-np.inf))
    order = np.argsort(-ranks, None, "stable")
    keep = exists & forced
    keep.flat[order[exists.flat[order]][: max(count, 0)]] = True
    return keep


def flag_unscored(scores, exists, unscored):
    if unscored is not None:
        unscored[(exists.any(2) & (np.isnan(scores) | ~exists).all(2)).any(1)] = 1


class SelectionCase:
    def scores(self, kind, shape):
        normal = f32(self.rng.standard_normal(shape))
        if kind == "special":
            return self.rng.choice(f32([np.nan, np.inf, -np.inf, 0.0, -0.0, LARGEST, 1e-45, -1]), shape)
        return {
            "normal": normal,
            "tied": normal.round(),
            "equal": 0 * normal + 3,
            "close": 11 + normal / 1e5,
        }[kind]

    def flags(self, shape):
        return np.zeros(shape[0], np.int32) if self.rng.random() < 0.8 else None

    def example(self, batch):
        shape = batch, self.rng.choice([1, 3]), self.rng.choice([1, 7, 50])
        return self.batch(self.rng.choice(["normal", "tied", "special"]), shape)

    def test_long_rows_of_every_kind(self):
        for kind in ("normal", "tied", "equal", "close", "special"):
            for shape in ((1, 8, 32_768), (2, 3, 20_001), (40, 4, 3001)):
                with self.subTest(kind=kind, shape=shape):
                    self.check(self.batch(kind, shape))

    def test_no_columns(self):
        self.check(self.batch("normal", (2, 2, 0)))


class TestSelectPerHead(SelectionCase, OpCase, PlaceCase):
    op = staticmethod(ops.select_per_head)

    @staticmethod
    def reference(scores, lens, counts, unscored):
        keep = np.arange(scores.shape[2]) < lens[..., None]
        flag_unscored(scores, keep, unscored)
        for head, count in np.ndenumerate(counts):
            keep[head] = best(scores[head], keep[head], count)
        return keep

    def batch(self, kind, shape):
        lens = i32(self.rng.integers(-1, 2 * shape[2] + 1, shape[:2]))
        counts = i32(self.rng.integers(-1, shape[2] + 2, shape[:2]))
        return {
            "scores": self.scores(kind, shape),
            "lens": lens,
            "counts": counts,
            "unscored": self.flags(shape),
        }


class TestSelectAcrossHeads(SelectionCase, OpCase, PlaceCase):
    op = staticmethod(ops.select_across_heads)

    @staticmethod
    def reference(scores, lens, budgets, forced, unscored):
        keep = np.arange(scores.shape[2]) < lens[..., None]
        flag_unscored(scores, keep, unscored)
        for slot, budget in enumerate(budgets):
            keep[slot] = best(scores[slot], keep[slot], budget, False if forced is None else forced[slot])
        return keep

    def batch(self, kind, shape):
        return {
            "scores": self.scores(kind, shape),
            "lens": i32(self.rng.integers(-1, 2 * shape[2] + 1, shape[:2])),
            "budgets": i64(self.rng.integers(-1, shape[1] * shape[2] + 2, shape[0])),
            "forced": self.rng.random(shape) < 0.2 if self.rng.random() < 0.7 else None,
            "unscored": self.flags(shape),
        }

    def test_forced_tokens_are_kept_past_the_budget(self):
        arguments = self.batch("special", (3, 2, 40)) | {
            "lens": i32([[40, 40]] * 3),
            "budgets": i64([0, 1, 2**62]),
        }
        arguments["forced"] = np.tile(np.arange(40) % 8 == 0, (3, 2, 1))
        self.assertEqual(self.check(arguments)["keep"].sum((1, 2)).tolist(), [10, 10, 80])
