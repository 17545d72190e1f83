from types import SimpleNamespace

import fastdeploy_ops as ops
from unittests.step.test_reply_limit import draw_limits, is_limited, replacement
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, flags, i32, i64


class LimitRun(OpCase):
    op = staticmethod(ops.speculate_limit_thinking_content_length)

    def reference(self, **arguments):
        s = SimpleNamespace(**arguments)
        for slot, run in enumerate(s.next_tokens):
            count = s.accept_num[slot] if is_limited(s, slot) else 0
            for j in range(count):
                step = s.step_idx[slot] + j - (0 if self.form else count)
                if (replaced := replacement(s, slot, step, run[j])) is not None:
                    run[j], s.accept_num[slot] = replaced, j + 1
                    s.step_idx[slot] -= 0 if self.form else count - j - 1
                    break

    def example(self, batch):
        run = {"next_tokens": self.rng.integers(25, size=(batch, 4))}
        return run | draw_limits(self.rng, batch) | {"accept_num": i32(self.rng.integers(-1, 5, batch + 1))}

    def test_worked_example(self):
        state = {
            "next_tokens": i64([[5] * 3] * 2),
            "accept_num": i32([3, 3]),
            "step_idx": i64([4, 4]),
            "max_think_lens": i32([2, 5]),
            "max_reply_lens": i32([-1, -1]),
            "limit_status": i32([0, 0]),
            "stop_flags": flags([0, 0]),
            "inject_token_ids": i64([7]),
        }
        outcome = self.check(self.example(2) | state)
        expected = [[3, 2], [4, 4]] if self.form else [[2, 3], [3, 4]]
        self.assertEqual([outcome[name].tolist() for name in ("accept_num", "step_idx")], expected)


class TestLimitRun(LimitRun, PlaceCase):
    pass


class TestLimitRunBeforeUpdate(LimitRun, PlaceCase):
    form = "before_update"
