import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, flags, i32, i64, offsets, on_host

PATCH = 9


def ranks(kinds, kind):
    return i32(np.cumsum(kinds == kind) - 1)


class TestTextImageIndexOut(OpCase, PlaceCase):
    op = staticmethod(ops.text_image_index_out)

    @staticmethod
    def reference(token_type_ids, text_input, image_input):
        for kind, rows in enumerate((text_input, image_input)):
            tokens = np.flatnonzero(token_type_ids == kind)
            rows[tokens] = range(len(tokens))

    def example(self, batch):
        stale = {name: i32(self.rng.integers(99, size=batch + 1)) for name in ("text_input", "image_input")}
        return {"token_type_ids": i32(self.rng.choice([0, 0, 1, 1, -1, 2], batch)), **stale}

    def test_known_ranks(self):
        outcome = self.check(
            {"token_type_ids": i32([0, 1, 1, 0]), "text_input": i32([7] * 4), "image_input": i32([7] * 4)}
        )
        self.assertEqual(
            [outcome["text_input"].tolist(), outcome["image_input"].tolist()], [[0, 7, 7, 1], [7, 0, 1, 7]]
        )

    def test_more_tokens_than_all_runs_of_one_pass(self):
        self.check(self.draw(70_001))


class TestTextImageGatherScatter(OpCase, PlaceCase):
    op = staticmethod(ops.text_image_gather_scatter)

    @staticmethod
    def reference(input, text_input, image_input, token_type_ids, text_index, image_index, is_scatter):
        for kind, (apart, rows) in enumerate(((text_input, text_index), (image_input, image_index))):
            for token in np.flatnonzero(token_type_ids[: len(input)] == kind):
                if not 0 <= rows[token] < len(apart):
                    continue
                if is_scatter:
                    apart[rows[token]] = input[token]
                else:
                    input[token] = apart[rows[token]]

    def example(self, batch):
        kinds, dtype = i32(self.rng.choice([0, 0, 1, 1, -1], batch)), self.rng.choice(FLOAT_DTYPES)
        width = self.rng.choice([3, 64, 520])
        counts = {"input": batch, "text_input": batch + 1, "image_input": batch // 3 + 1}
        return {
            name: self.rng.standard_normal((count, width)).astype(dtype) for name, count in counts.items()
        } | {
            "token_type_ids": kinds,
            "text_index": ranks(kinds, 0),
            "image_index": ranks(kinds, 1),
            "is_scatter": self.rng.random() < 0.5,
        }


class TestGetImgBoundaries(OpCase, PlaceCase):
    op = staticmethod(ops.get_img_boundaries)
    has_gpu_twins = False

    @staticmethod
    def reference(task_input_ids, image_patch_id, grid_thw=None, mm_num_token=None):
        sizes = grid_thw.reshape(-1, 3)[:, 1:].prod(1) // 4 if mm_num_token is None else mm_num_token.ravel()
        boundaries, images = [(0, 0)], 0
        for is_image, run in itertools.groupby(task_input_ids.ravel() == image_patch_id):
            end = boundaries[-1][0] + len(list(run))
            while is_image and boundaries[-1][0] < end:
                boundaries.append((boundaries[-1][0] + sizes[images], images := images + 1))
            if not is_image:
                boundaries.append((end, images))
        return i64(boundaries).T

    def example(self, batch):
        grids = np.c_[np.ones(batch, int), 2 * self.rng.integers(1, 4, (batch, 2))]
        sizes = grids[:, 1:].prod(1) // 4
        tokens = [token for size in sizes for token in [3] * self.rng.integers(3) + [PATCH] * size]
        return {
            "task_input_ids": on_host(tokens, np.int64),
            "grid_thw": on_host(grids, np.int64),
            "mm_num_token": on_host(sizes, np.int64),
            "image_patch_id": PATCH,
        }

    def test_an_image_that_is_cut_off_ends_with_the_prompt(self):
        call = self.taken(self.example(1) | {"task_input_ids": on_host([3, 3, PATCH], np.int64)})
        self.assertEqual(self.op(**self.tensors(call)).numpy().tolist(), [[0, 2, 3], [0, 0, 1]])


class TestGetImgBoundariesOfTokenCounts(TestGetImgBoundaries):
    form = "token_counts"


class TestUpdateAttnMaskOffsets(OpCase, PlaceCase):
    op = staticmethod(ops.update_attn_mask_offsets)

    def reference(
        self,
        ids_remove_padding,
        seq_lens_this_time,
        seq_lens_encoder,
        seq_lens_decoder,
        cu_seqlens_q,
        attn_mask_offsets_full,
        is_block_step,
        decode_states,
        attn_mask_offsets_decoder=None,
        mask_rollback=None,
    ):
        ranges = np.zeros((len(ids_remove_padding), 2), np.int32)
        for slot in np.flatnonzero(~is_block_step[: len(seq_lens_this_time)]):
            count, cached, states = seq_lens_this_time[slot], seq_lens_decoder[slot], decode_states[slot]
            ends = ranges[cu_seqlens_q[slot] :][:count, 1]
            if seq_lens_encoder[slot] > 0:
                is_whole = states[0] == 2 and cached > 0
                ends[:] = cached + count if is_whole else attn_mask_offsets_full[slot, :count] + 1
            elif cached > 0:
                if mask_rollback is not None:
                    cached = attn_mask_offsets_decoder[slot] - mask_rollback[slot]
                    attn_mask_offsets_decoder[slot], mask_rollback[slot] = cached + count, 0
                ends[:] = cached + 1 + np.arange(count)
                if self.form or count > 1:
                    is_dropped = (np.arange(len(states)) >= count) | ((states == 1) & bool(self.form))
                    states[:] = np.where(is_dropped, -1, 0)
        return ranges.ravel()

    def example(self, batch):
        def drawn(low, high, *width):
            return i32(self.rng.integers(low, high, (batch, *width)))

        counts = drawn(0, 6)
        return {
            "ids_remove_padding": i64(np.zeros(counts.sum() + 2)),
            "seq_lens_this_time": counts,
            "seq_lens_encoder": counts * drawn(0, 2),
            "seq_lens_decoder": drawn(0, 4) * 30,
            "cu_seqlens_q": offsets(counts),
            "attn_mask_offsets_full": drawn(0, 99, 6),
            "attn_mask_offsets_decoder": drawn(9, 99),
            "is_block_step": flags(drawn(0, 5) == 0),
            "decode_states": drawn(-1, 3, 4),
            "mask_rollback": drawn(0, 3),
        }


class TestUpdateAttnMaskOffsetsOfAllStates(TestUpdateAttnMaskOffsets):
    form = "all_states"


class TestUpdateAttnMaskOffsetsWithoutRollback(TestUpdateAttnMaskOffsets):
    form = "no_rollback"
