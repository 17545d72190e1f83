import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64

END, LINE_BREAK, EOS = 5, 6, 2


def v1_rule(status, over, token, end_tokens):
    """Return the status, the forced token or None, and whether the stop flag is cleared."""
    if status < 1 and (over >= 0 or token in end_tokens):
        return 2, END, over < 0
    return 2 if status < 2 and token == END else status, None, False


def v2_rule(status, over, token, _):
    if status < 2 and over in range(4):
        return (1, 1, 1, 3)[over], (LINE_BREAK, END, LINE_BREAK, LINE_BREAK)[over], False
    return 3 if (status, token) == (0, END) or status == 2 else status, None, False


class LimitThinking(OpCase):
    def reference(
        self,
        next_tokens,
        max_think_lens,
        step_idx,
        limit_think_status,
        stop_flags,
        eos_token_ids=(),
        **_,
    ):
        for slot in np.flatnonzero(max_think_lens[: len(next_tokens)] >= 0):
            over = step_idx[slot] - max_think_lens[slot]
            limit_think_status[slot], forced, clears = self.rule(
                limit_think_status[slot], over, next_tokens[slot], eos_token_ids
            )
            if forced is not None:
                next_tokens[slot] = forced
            if clears:
                stop_flags[slot] = False

    def example(self, batch):
        slots = batch + 1
        return {
            "next_tokens": self.rng.choice([EOS, END, 9, 3], batch),
            "max_think_lens": i32(self.rng.choice([-1, 0, 4, 4], slots)),
            "step_idx": self.rng.integers(10, size=slots),
            "limit_think_status": i32(self.rng.choice([-1, 0, 0, 1, 2, 3], slots)),
            "stop_flags": self.rng.random(slots) < 0.5,
            "eos_token_ids": i64([3, EOS]),
            "think_end_id": END,
            "line_break_id": LINE_BREAK,
        }


class TestLimitThinkingV1(LimitThinking, PlaceCase):
    op, rule = staticmethod(ops.limit_thinking_content_length_v1), staticmethod(v1_rule)


class TestLimitThinkingV2(LimitThinking, PlaceCase):
    op, rule = staticmethod(ops.limit_thinking_content_length_v2), staticmethod(v2_rule)

    def test_worked_example(self):
        state = {"next_tokens": i64([9] * 4), "max_think_lens": i32([4] * 4), "step_idx": i64([4, 5, 6, 7])}
        outcome = self.check({**self.example(4), **state, "limit_think_status": i32([0, 1, 1, 1])})
        self.assertEqual(outcome["next_tokens"].tolist(), [LINE_BREAK, END, LINE_BREAK, LINE_BREAK])
        self.assertEqual(outcome["limit_think_status"].tolist(), [1, 1, 1, 3])
