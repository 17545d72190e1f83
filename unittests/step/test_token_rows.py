import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64, offsets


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


class TestAdvanceSlots(OpCase, PlaceCase):
    op = staticmethod(internal.advance_slots)

    @staticmethod
    def reference(
        accept_tokens, accept_num, cu_seqlens_q_output, history_lens, drawn, rejected, draft_tokens, guess
    ):
        rows = np.diff(cu_seqlens_q_output)
        slots = np.flatnonzero(rows)
        history_lens[slots] += accept_num[slots]
        drawn[slots] += accept_num[slots]
        if rejected is not None:
            rejected[slots] = (rows - np.maximum(accept_num, 1))[slots]
        if draft_tokens is not None and guess < draft_tokens.shape[1]:
            draft_tokens[slots, guess] = accept_tokens[slots, 0]

    def example(self, batch):
        rows = self.rng.integers(5, size=batch)
        return {
            "accept_tokens": self.rng.integers(-1, 1000, (batch, 4)),
            "accept_num": i32(self.rng.integers(rows + 1)),
            "cu_seqlens_q_output": offsets(rows),
            "history_lens": self.rng.integers(99, size=batch),
            "drawn": self.rng.integers(99, size=batch),
            "rejected": self.rng.integers(9, size=batch) if self.rng.integers(3) else None,
            "draft_tokens": self.rng.integers(9, size=(batch, 3)) if self.rng.integers(3) else None,
            "guess": int(self.rng.integers(4)),
        }


class TestSettleGuesses(OpCase, PlaceCase):
    op = staticmethod(internal.settle_guesses)

    @staticmethod
    def reference(counters, unsettled, rejected):
        counters -= (surplus := np.minimum(unsettled, rejected))
        return surplus

    def example(self, batch):
        return {
            "counters": self.rng.integers(99, size=(3, batch)),
            "unsettled": self.rng.choice([0, 3, 6], batch),
            "rejected": self.rng.integers(5, size=batch),
        }


class TestGatherDraftTokens(OpCase, PlaceCase):
    op = staticmethod(internal.gather_draft_tokens)

    @staticmethod
    def reference(history, cu_seqlens_q, columns, offset, origins, cache_lens, rows, model_starts, rejected):
        cache_lens[:] = np.maximum(columns + offset - origins, 0)[:, None]
        found = []
        for slot, count in enumerate(np.diff(cu_seqlens_q)):
            end = 0 if model_starts is None else model_starts[slot + 1]
            last = end - 1 - (0 if rejected is None else rejected[slot])
            for column in columns[slot] + offset + np.arange(count):
                found.append((dict(enumerate(history[slot])).get(column, -1), column, last))
        return tuple(i64([*found, *[(-1, 0, -1)] * rows][:rows]).reshape(rows, 3).T)

    def example(self, batch):
        counts, is_mtp = self.rng.choice([0, 1, 2, 9], batch), self.rng.integers(2)
        return {
            "history": self.rng.integers(1000, size=(batch, 12)),
            "cu_seqlens_q": offsets(counts),
            "columns": self.rng.integers(12, size=batch),
            "offset": int(self.rng.integers(-2, 2)),
            "origins": self.rng.integers(3, size=batch),
            "cache_lens": self.rng.integers(99, size=(batch, 2), dtype=np.int32),
            "rows": max(int(counts.sum() + self.rng.integers(-1, 4)), 0),
            "model_starts": offsets(counts + 3) if is_mtp else None,
            "rejected": self.rng.integers(4, size=batch) if is_mtp else None,
        }
