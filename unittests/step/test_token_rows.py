import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i64, offsets


class TestGatherStepTokens(OpCase, PlaceCase):
    op = staticmethod(ops.gather_step_tokens)

    @staticmethod
    def reference(history, history_lens, draft_tokens, cu_seqlens_q, first_columns, position_shifts, rows):
        tokens, positions = [], []
        for slot, count in enumerate(np.diff(cu_seqlens_q)):
            known = [*history[slot, : history_lens[slot]], *draft_tokens[slot, 1:]]
            for column in range(first_columns[slot], first_columns[slot] + count):
                tokens.append(known[column] if column < len(known) else -1)
                positions.append(column + position_shifts[slot])
        return i64([*tokens, *[-1] * rows][:rows]), i64([*positions, *[0] * rows][:rows])

    def example(self, batch):
        counts = self.rng.choice([0, 0, 1, 3, 9], batch)
        return {
            "history": self.rng.integers(1000, size=(batch, 12)),
            "history_lens": self.rng.integers(13, size=batch),
            "draft_tokens": self.rng.integers(1000, 2000, (batch, 4)),
            "cu_seqlens_q": offsets(counts),
            "first_columns": self.rng.integers(12, size=batch),
            "position_shifts": self.rng.integers(-5, 5, batch),
            "rows": max(int(counts.sum() + self.rng.integers(-1, 4)), 0),
        }


class TestAppendStepTokens(OpCase, PlaceCase):
    op = staticmethod(ops.append_step_tokens)

    @staticmethod
    def reference(history, history_lens, accept_tokens, invalid):
        for (slot, offset), token in np.ndenumerate(accept_tokens):
            if token >= 0 and history_lens[slot] + offset < history.shape[1]:
                history[slot, history_lens[slot] + offset] = token
        if invalid is not None:
            accept_tokens[invalid] = -1

    def example(self, batch):
        accepted = self.rng.integers(1000, 2000, (batch, 4))
        return {
            "history": self.rng.integers(1000, size=(batch, 12)),
            "history_lens": self.rng.integers(14, size=batch),
            "accept_tokens": np.where(np.arange(4) < self.rng.integers(5, size=(batch, 1)), accepted, -1),
            "invalid": self.rng.random(batch) < 0.2 if self.rng.integers(2) else None,
        }

    def test_invalid_may_be_left_out(self):
        history, accepted = self.tensor(i64([[5, 0, 0]])), self.tensor(i64([[6, -1]]))
        self.op(history, self.tensor(i64([1])), accepted)
        self.assertEqual((history.numpy().tolist(), accepted.numpy().tolist()), ([[5, 6, 0]], [[6, -1]]))
