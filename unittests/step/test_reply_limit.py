from types import SimpleNamespace

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64


def is_limited(s, slot):
    return not s.stop_flags[slot] and max(s.max_think_lens[slot], s.max_reply_lens[slot]) >= 0


def replacement(s, slot, step, token):
    """Update the slot's status and reply limit. Return the token that takes this one's place, or None."""
    count, thinking = len(s.inject_token_ids), s.max_think_lens[slot]
    before = status = max(s.limit_status[slot], 0)
    replaced = None
    if status == 0 and token == s.think_end_id:
        status = count + 1
        s.max_reply_lens[slot] += 2 * (s.max_reply_lens[slot] >= 0)
    if thinking >= 0 and status == 0:
        if thinking in (0, step):
            status = 2 if thinking == 0 and s.splitwise_role_is_decode else 1
        elif count and token in s.eos_token_ids:
            status = 1
    if thinking >= 0 and 1 <= status <= count:
        replaced, status = s.inject_token_ids[status - 1], status + 1
    if (reply := s.max_reply_lens[slot]) >= 0 and status > count and (status > count + 1 or before == status):
        replied = max(status - count - 2, 0)
        status = count + 2 + reply if replied >= reply else count + 3 + replied
        if replied >= reply and len(s.eos_token_ids):
            replaced = s.eos_token_ids[0]
    s.limit_status[slot] = status
    return replaced


def draw_limits(rng, batch):
    slots = batch + 1
    return {
        "max_think_lens": i32(rng.integers(-2, 6, slots)),
        "max_reply_lens": i32(rng.integers(-2, 4, slots)),
        "step_idx": rng.integers(8, size=slots),
        "limit_status": i32(rng.choice([-1, 0, 0, 0, 0, 1, 2, 3, 4, 5, 7], slots)),
        "stop_flags": rng.random(slots) < 0.1,
        "eos_token_ids": i64([2, 3][: rng.choice([0, 2, 2, 2])]),
        "inject_token_ids": i64([17, 18, 19][: rng.integers(4)]),
        "think_end_id": 4,
        "splitwise_role_is_decode": bool(rng.integers(2)),
    }


class TestLimitThinkingAndReply(OpCase, PlaceCase):
    op = staticmethod(ops.limit_thinking_content_length)

    @staticmethod
    def reference(**arguments):
        s = SimpleNamespace(**arguments)
        for slot, token in enumerate(s.next_tokens):
            if (
                is_limited(s, slot)
                and (replaced := replacement(s, slot, s.step_idx[slot], token)) is not None
            ):
                s.next_tokens[slot] = replaced

    def example(self, batch):
        return {"next_tokens": self.rng.integers(12, size=batch), **draw_limits(self.rng, batch)}

    def test_worked_example(self):
        limits = {"max_think_lens": i32([3]), "max_reply_lens": i32([1]), "limit_status": i32([0])}
        ids = {"eos_token_ids": i64([2]), "inject_token_ids": i64([7, 8]), "next_tokens": i64([5])}
        arguments, seen = self.example(1) | limits | ids | {"stop_flags": flags([0])}, []
        for step in range(2, 7):
            outcome = self.check(arguments | {"step_idx": i64([step])})
            arguments["limit_status"] = outcome["limit_status"]
            seen.append((outcome["next_tokens"][0], outcome["limit_status"][0]))
        self.assertEqual(seen, [(5, 0), (7, 2), (8, 3), (5, 5), (2, 5)])
