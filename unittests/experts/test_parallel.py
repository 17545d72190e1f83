"""The ops of expert parallelism, on one rank's share of the tokens."""

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support.float8 import assert_near
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT8,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    f32,
    i32,
    i64,
    to_numpy,
)


def placed(topk_ids, first_rows, rooms):
    """Yield the token, its choice, the expert and the row, for each choice that gets one."""
    for expert, (first, room) in enumerate(zip(first_rows, rooms, strict=False)):
        for rank, token in enumerate(np.flatnonzero((topk_ids == expert).any(1))[:room]):
            yield token, (topk_ids[token] == expert).argmax(), expert, first + rank


class Dispatching(OpCase):
    def received(self, batch):
        experts, choices = self.rng.choice([(1, 1), (4, 2), (9, 8), (40, 3)]).tolist()
        ids = self.rng.integers(-experts, experts + 1, (batch, choices)).clip(-1)
        dtype, width = self.rng.choice([FLOAT8, BFLOAT16, np.float32]), self.rng.choice([6, 128, 528])
        counts = i32([(ids == expert).any(1).sum() for expert in range(experts)])
        scales = self.rng.integers(1, 2**20, (batch, self.rng.choice([1, 5])))
        return {
            "input": (tokens := self.rng.standard_normal((batch, width)).astype(dtype)),
            "x": tokens,
            "scale": scales.astype(self.rng.choice(["float32", "int32"])),
            "topk_ids": i64(ids),
            "topk_weights": f32(self.rng.random(ids.shape)),
            "token_nums_per_expert": counts,
        }

    def assert_output(self, name, got, expected):
        if name in ("permute_input", "permute_x", "permute_scale"):
            self.assertEqual(got.shape, expected.shape)
            got, expected = (rows.reshape(-1, rows.shape[-1])[self.filled] for rows in (got, expected))
        assert_same_bits(got, expected, name)

    def dispatched(self, tokens, scales, ids, weights, counts, rooms, rows):
        moved = (
            np.zeros((rows, tokens.shape[1]), tokens.dtype),
            np.zeros((rows, scales.shape[1]), scales.dtype),
        )
        places, chosen = i32(np.full((len(counts), len(ids)), -1)), i32(np.full((len(ids), len(counts)), -1))
        row_weights, owners = f32(np.zeros(rows)), np.full(rows, -1)
        for token, choice, expert, row in placed(ids, np.cumsum(rooms) - rooms, rooms):
            moved[0][row], moved[1][row] = tokens[token], scales[token]
            places[expert, token], chosen[token, expert] = row, expert
            row_weights[row], owners[row] = weights[token, choice], expert
        self.filled = owners >= 0
        return *moved, places, i64(counts.cumsum()), row_weights, chosen, i32((places >= 0).sum(1)), owners


class TestEpMoeExpertDispatchFp8(Dispatching, PlaceCase):
    op = staticmethod(ops.ep_moe_expert_dispatch_fp8)

    def reference(
        self,
        input,
        scale,
        topk_ids,
        topk_weights,
        token_nums_per_expert,
        token_nums_per_expert_padded,
        use_in_ep,
        token_nums_this_rank_padded,
    ):
        counts, rooms = token_nums_per_expert, token_nums_per_expert_padded
        rows = token_nums_this_rank_padded if use_in_ep else topk_ids.size + 127 * len(counts)
        found = self.dispatched(input, scale, topk_ids, topk_weights, counts, rooms, rows)
        return *found[:4], i64(rooms.cumsum()), *found[4:7], i32(found[7])

    def example(self, batch):
        call = self.received(batch)
        padded = -(-call["token_nums_per_expert"] // 128) * 128
        is_given = self.rng.random() < 0.5
        rows = int(padded.sum()) if is_given else -1
        return call | {
            "token_nums_per_expert_padded": padded,
            "use_in_ep": is_given,
            "token_nums_this_rank_padded": rows,
        }

    def test_packed_scales_have_contiguous_columns(self):
        call = self.draw(9) | {"scale": i32(np.arange(45).reshape(9, 5)), "use_in_ep": False}
        scales = self.op(**self.tensors(call))[1]
        self.assertEqual(list(scales.strides), [1, -(-scales.shape[0] // 4) * 4])


class TestDispatchReceivedTokens(Dispatching, PlaceCase):
    op = staticmethod(internal.dispatch_received_tokens)

    def reference(self, input, topk_ids, topk_weights, token_nums_per_expert, token_nums_this_rank):
        counts = token_nums_per_expert
        found = self.dispatched(input, input, topk_ids, topk_weights, counts, counts, token_nums_this_rank)
        return found[0], *found[2:], f32([1])

    def example(self, batch):
        call = self.received(batch)
        return call | {"token_nums_this_rank": int(call["token_nums_per_expert"].sum())}

    def test_fastdeploys_op_takes_a_list_and_the_combination_undoes_it(self):
        tokens, ids, weights = (
            f32([[1, 2], [3, 4], [5, 6]]),
            i64([[1, -1], [-1, -1], [0, 1]]),
            f32([[2, 9], [9, 9], [1, 3]]),
        )
        given = [self.tensor(array) for array in (tokens, ids, weights)]
        rows, places, ends, row_weights, chosen, *_ = ops.ep_moe_expert_dispatch(
            *given, None, [1, 2], 3, "w16a16"
        )
        self.assertEqual((rows.numpy().tolist(), ends.numpy().tolist()), ([[5, 6], [1, 2], [5, 6]], [1, 3]))
        out = ops.ep_moe_expert_combine(rows, row_weights, places, chosen, None, False, 1.0)
        self.assertEqual(to_numpy(out).tolist(), [[2, 4], [0, 0], [20, 24]])
        for counts, kind, name in (
            ([1, -2], "w16a16", "token_nums_per_expert"),
            ([], "w16a16", "token_nums_per_expert"),
            ([3], "w4a8", "moe_quant_type"),
        ):
            with self.assertRaisesRegex(ValueError, f"^ep_moe_expert_dispatch: argument '{name}': expected"):
                ops.ep_moe_expert_dispatch(*given, None, counts, 3, kind)


class TestPrefillPermuteToMaskedGemm(Dispatching, PlaceCase):
    op = staticmethod(ops.prefill_permute_to_masked_gemm)

    def reference(self, x, scale, topk_ids, num_local_experts, max_token_num):
        shape, places = (num_local_experts, max_token_num), i32(np.full(topk_ids.shape, -1))
        stacks, scales = (np.zeros((*shape, rows.shape[1]), rows.dtype) for rows in (x, scale))
        filled = np.zeros(shape, bool)
        for token, choice, expert, row in placed(topk_ids, [0] * shape[0], [shape[1]] * shape[0]):
            stacks[expert, row], scales[expert, row], filled[expert, row] = x[token], scale[token], True
            places[token, choice] = expert * max_token_num + row
        self.filled = filled.ravel()
        return stacks, scales, places, i32(filled.sum(1, keepdims=True))

    def example(self, batch):
        call = self.received(batch)
        room = int(self.rng.choice([1, batch // 3 + 1, batch + 4]))
        return call | {"num_local_experts": len(call["token_nums_per_expert"]), "max_token_num": room}


class Combining(OpCase):
    def assert_output(self, name, got, expected):
        if name in ("out", "depermuted_x"):
            return assert_near(got, expected, name, absolute=1e-5)
        assert_same_bits(got, expected, name)

    def rows(self, *leading):
        shape = *leading, self.rng.choice([5, 64, 1032])
        return self.rng.standard_normal(shape).astype(self.rng.choice(FLOAT_DTYPES))


class TestEpMoeExpertCombine(Combining, PlaceCase):
    op = staticmethod(ops.ep_moe_expert_combine)

    @staticmethod
    def reference(
        ffn_out, expert_scales_float, permute_indices_per_token, top_k_indices, down_proj_bias, **unread
    ):
        out = np.zeros((len(top_k_indices), ffn_out.shape[1]))
        for (expert, token), row in np.ndenumerate(permute_indices_per_token):
            if 0 <= row < len(ffn_out):
                out[token] += ffn_out[row].astype(np.float64) * expert_scales_float[row]
                if down_proj_bias is not None:
                    out[token] += down_proj_bias[top_k_indices[token, expert]].astype(np.float64)
        return out.astype(ffn_out.dtype)

    def example(self, batch):
        experts, rows = self.rng.choice([1, 5, 40]), self.rows(batch + 2)
        places = np.where(
            self.rng.random((experts, batch)) < 0.3, self.rng.integers(batch + 3, size=(experts, batch)), -1
        )
        bias = self.rng.standard_normal((experts, rows.shape[1])).astype(rows.dtype)
        return {
            "ffn_out": rows,
            "expert_scales_float": f32(self.rng.random(len(rows))),
            "permute_indices_per_token": i32(places),
            "top_k_indices": i32(np.where(places.T >= 0, np.arange(experts), -1)),
            "down_proj_bias": bias if self.rng.random() < 0.5 else None,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.0,
        }


class TestDepermutePrefillCombine(Combining, PlaceCase):
    op = staticmethod(ops.depermute_prefill_combine)

    @staticmethod
    def reference(x, indice_map, topk_weights, num_worst_tokens):
        rows, places = x.reshape(-1, x.shape[2]).astype(np.float64), indice_map[:num_worst_tokens]
        weights = topk_weights[:num_worst_tokens] * (places >= 0)
        return (rows[places] * weights[..., None]).sum(1).astype(x.dtype)

    def example(self, batch):
        choices = self.rng.choice([1, 4, 10])
        return {
            "x": self.rows(3, 7),
            "indice_map": i32(self.rng.integers(-9, 21, (batch + 1, choices)).clip(-1)),
            "topk_weights": f32(self.rng.random((batch + 1, choices))),
            "num_worst_tokens": batch,
        }
