import numpy as np

from fastdeploy_ops._ops import internal
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, i32, i64, offsets

LEAST = np.finfo(np.float32).min


class TestPackLogprobs(OpCase, PlaceCase):
    op = staticmethod(internal.pack_logprobs)

    @staticmethod
    def reference(tokens, logprob, top_ids, top_logprobs, rank, counts, rows, **written):
        top = 0 if top_ids is None else top_ids.shape[-1]
        ids, values, ranks = (
            np.zeros((rows, 1 + top), int),
            f32(np.zeros((rows, 1 + top))),
            np.zeros(rows, int),
        )
        draws = np.ndindex(tokens.shape)
        if counts is not None:
            draws = [(slot, draw) for slot, draw in draws if draw < counts[slot]]
            written["offsets"][:] = offsets(counts)
        for row, draw in zip(range(rows), draws, strict=False):
            ids[row, 0], values[row, 0], ranks[row] = tokens[draw], logprob[draw], rank[draw]
            if top:
                spare = (token for token in range(2 * top) if token not in top_ids[draw])
                ids[row, 1:] = [next(spare) if token < 0 else token for token in top_ids[draw]]
                values[row, 1:] = top_logprobs[draw]
        return ids, values.clip(LEAST), ranks

    def example(self, batch):
        shape, top = (batch, 3), int(self.rng.choice([0, 1, 5]))
        is_listed = np.arange(top) < self.rng.integers(8, size=(*shape, 1))
        has_counts = self.rng.random() < 0.7
        return {
            "tokens": i64(self.rng.integers(9, size=shape)),
            "logprob": f32(self.rng.choice([-np.inf, -1, -2], shape)),
            "top_ids": i64(np.where(is_listed, self.rng.random((*shape, 9)).argsort()[..., :top], -1))
            if top
            else None,
            "top_logprobs": f32(np.where(is_listed, -self.rng.random(is_listed.shape), -np.inf))
            if top
            else None,
            "rank": i64(self.rng.integers(9, size=shape)),
            "counts": i32(self.rng.integers(4, size=batch)) if has_counts else None,
            "offsets": i32([-1] * (batch + 1)) if has_counts else None,
            "rows": int(self.rng.integers(batch, 3 * batch + 2)),
        }
