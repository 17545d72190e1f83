import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, i32, i64, offsets

MODULUS = 2**63 - 2


class TestBuildSamplingParams(OpCase, PlaceCase):
    op = staticmethod(ops.build_sampling_params)

    @staticmethod
    def reference(
        top_p,
        top_k,
        infer_seed,
        seq_lens_this_time,
        cu_seqlens_q_output,
        token_num_output_cpu,
        increment_value,
    ):
        rows = []
        for slot in range(len(seq_lens_this_time)):
            seed, count = int(infer_seed[slot]), cu_seqlens_q_output[slot + 1] - cu_seqlens_q_output[slot]
            rows += [(top_p[slot], top_k[slot], (seed + 4 * j) % MODULUS) for j in range(count)]
            infer_seed[slot] = (seed + increment_value) % MODULUS
        rows = [*rows, *[(1, 0, 0)] * token_num_output_cpu][:token_num_output_cpu]
        return [make([row[i] for row in rows]).reshape(-1, 1) for i, make in enumerate((f32, i64, i64))]

    def example(self, batch):
        rows = self.rng.integers(4, size=batch)
        return {
            "top_p": f32(self.rng.random(batch + 1)),
            "top_k": self.rng.integers(99, size=batch + 1),
            "infer_seed": self.rng.choice(i64([-7, 0, 5, 2**40, MODULUS - 3, MODULUS + 1]), batch + 1),
            "seq_lens_this_time": i32(rows),
            "cu_seqlens_q_output": offsets(rows),
            "token_num_output_cpu": max(int(rows.sum()) + batch % 3 - 1, 0),
            "increment_value": 16,
        }

    def test_worked_example(self):
        state = {"infer_seed": i64([10, 20]), "cu_seqlens_q_output": i32([0, 1, 3])}
        outcome = self.check(self.example(2) | state | {"token_num_output_cpu": 3, "increment_value": 8})
        self.assertEqual(
            [outcome[name].ravel().tolist() for name in ("topp_seed", "infer_seed")], [[10, 20, 24], [18, 28]]
        )


class TestBuildSamplingParamsLogprob(OpCase, PlaceCase):
    op = staticmethod(ops.build_sampling_params_logprob)

    @staticmethod
    def reference(input_params, token_num_per_batch, token_num_output_cpu):
        padding = np.full(token_num_output_cpu, input_params.dtype != bool, input_params.dtype)
        repeated = input_params[: len(token_num_per_batch)].repeat(token_num_per_batch)
        return np.concatenate([repeated, padding])[:token_num_output_cpu]

    def example(self, batch):
        counts = i32(self.rng.integers(4, size=batch))
        return {
            "input_params": self.rng.choice([0, 3], batch + 1).astype(
                self.rng.choice(["bool", "int32", "float32"])
            ),
            "token_num_per_batch": counts,
            "token_num_output_cpu": max(int(counts.sum()) + int(self.rng.integers(-2, 4)), 0),
        }
