from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, f32, gpu_only, i32, i64, offsets, on_host
from unittests.support.row_maps import row_map, rows_per_slot


class GetPaddingOffset(OpCase):
    op = staticmethod(ops.get_padding_offset)

    @staticmethod
    def reference(
        input_ids, seq_len, token_num=None, cpu_token_num=None, draft_tokens=None, seq_lens_encoder=None, **_
    ):
        lengths = np.maximum(seq_len, 0)
        total = cpu_token_num if token_num is None else token_num.item()
        tokens = []
        for slot, length in enumerate(lengths):
            source = input_ids if draft_tokens is None or seq_lens_encoder[slot] > 0 else draft_tokens
            tokens += [*source[slot], *[0] * length][:length]
        owners, (token, owner) = (
            np.arange(len(lengths)).repeat(lengths),
            (2, -1) if token_num is None else (0, 0),
        )
        return (
            i64([*tokens, *[token] * total][:total]),
            i32([*owners, *[owner] * total][:total]),
            offsets(lengths),
            offsets(lengths),
        )

    def case(self, lengths, width, total=None):
        lengths = i32(lengths)
        total = int(lengths.sum()) if total is None else total
        return {
            "input_ids": self.rng.integers(-1, 2**40, (len(lengths) + 2, width)),
            "cum_offsets": i32(np.cumsum(width - lengths)),
            "token_num": on_host([total], np.int64),
            "seq_len": lengths,
            "draft_tokens": self.rng.integers(-1, 2**40, (len(lengths) + 1, 4)),
            "seq_lens_encoder": i32(lengths * (lengths > 5)),
            "cpu_token_num": total,
        }

    def example(self, batch):
        width = int(self.rng.integers(2, 20))
        return self.case(self.rng.integers(1, width + 1, batch) * (np.arange(batch) % 4 != 2), width)


class TestGetPaddingOffsetWithoutCumOffsets(GetPaddingOffset, PlaceCase):
    form = "no_cum_offsets"


class TestGetPaddingOffsetSyncFree(GetPaddingOffset, PlaceCase):
    form = "sync_free"

    def test_surplus_positions_belong_to_no_slot(self):
        outcome = self.check({**self.case([1], 2, total=2), "input_ids": i64([[5, 6]]), "draft_tokens": None})
        self.assertEqual(
            [outcome[name].tolist() for name in ("x_remove_padding", "batch_id_per_token")], [[5, 2], [0, -1]]
        )
        self.check(self.case([0, 0], 3, total=700))

    def test_without_drafts(self):
        self.check({**self.example(7), "draft_tokens": None, "seq_lens_encoder": None})

    def test_drafts_need_the_prefill_lengths(self):
        self.assert_refused(self.example(7), "seq_lens_encoder", None, "a tensor")


class TestGetPaddingOffset(GetPaddingOffset, PlaceCase):
    def test_worked_example(self):
        arguments = self.case([2, 0, 1], 3)
        arguments["input_ids"] = i64([[5, 6, 0], [1, 1, 1], [9, 0, 0]])
        outcome = self.check(arguments)
        self.assertEqual(outcome["x_remove_padding"].tolist(), [5, 6, 9])
        self.assertEqual(outcome["batch_id_per_token"].tolist(), [0, 0, 2])
        self.assertEqual(outcome["cu_seqlens_q"].tolist(), [0, 2, 2, 3])

    def test_returns_a_list_of_separate_buffers(self):
        returned = self.op(**self.tensors(self.draw(3)))
        self.assertIsInstance(returned, list)
        self.assertEqual(len({tensor.data_ptr() for tensor in returned}), 4)

    def test_long_prompts(self):
        self.check(self.case([1, 70_001, 0, 1, 131_072, 90_000], 131_072))

    def test_no_tokens(self):
        self.check(self.case([0] * 300, 4))

    def test_token_num_that_disagrees(self):
        for total in (0, 3, 700):
            self.check(self.case([4, 0, 3], 5, total))

    def test_bad_length_leaves_other_slots_whole(self):
        self.check(self.case([2, -5, 9, 3], 4, total=14))

    def test_token_num_in_the_tensors_place_and_without_axes(self):
        for shape in ((), (1,), (1, 1)):
            self.check({**self.case([2, 1], 3), "token_num": np.full(shape, 3)})

    def test_token_num_out_of_range(self):
        for total in (-1, 2**31):
            self.assert_refused(self.example(2), "token_num", i64([total]), "a count from 0")

    @gpu_only
    def test_capture_refuses_token_num_on_the_gpu(self):
        self.assert_capture_refused(self.tensors({**self.draw(2), "token_num": i64([3])}), "token_num")

    def test_unknown_form_lists_the_known_ones(self):
        with self.assertRaisesRegex(
            TypeError, r"expected \(input_ids, cum_offsets, .* or \(input_ids, token_num"
        ):
            self.op(1, 2)


def draw_lengths(rng, batch):
    """Return this_time, decoder and encoder for a mix of prefilling, decoding and empty slots."""
    kind = rng.integers(4, size=batch)
    kind[:2] = np.arange(2)[:batch]
    encoder = np.where(kind == 0, rng.integers(1, 9, batch), 0)
    this_time = np.select([kind == 0, kind == 3], [encoder, 0], rng.integers(1, 4, batch))
    decoder = np.select([kind == 0, kind == 3], [rng.choice([0, 5], batch), 0], rng.integers(1, 99, batch))
    return i32(this_time), i32([*decoder, 7]), i32([*encoder, 7])


class RebuildPadding(OpCase):
    op = staticmethod(ops.rebuild_padding)

    @staticmethod
    def reference(
        tmp_out,
        cu_seqlens_q,
        seq_len_this_time,
        seq_lens_decoder,
        seq_lens_encoder,
        output_padding_offset,
        max_input_length,
        first_token_out,
        enable_logprob,
    ):
        batch = len(cu_seqlens_q) - 1
        last = np.maximum(seq_lens_encoder[:batch] - 1, 0)
        if output_padding_offset is None:
            places, enable_logprob = [(slot, 0) for slot in range(batch)], False
        else:
            rows = len(tmp_out) - last.sum()
            places = [divmod(row + output_padding_offset[row], max_input_length) for row in range(rows)]
        out = np.zeros((len(places), tmp_out.shape[1]), tmp_out.dtype)
        for row, (slot, column) in enumerate(places):
            if (
                0 <= slot < batch
                and seq_len_this_time[slot]
                and (seq_lens_encoder[slot] or seq_lens_decoder[slot])
            ):
                source = cu_seqlens_q[slot] + column + last[slot]
                out[row] = tmp_out[source] if source < len(tmp_out) else 0
                if (
                    enable_logprob
                    and first_token_out is not None
                    and seq_lens_encoder[slot] > 0
                    and source > 0
                ):
                    first_token_out[slot] = tmp_out[source - 1]
        return out

    def case(self, this_time, decoder, encoder, width=None, with_offsets=False):
        batch, dtype = len(this_time), FLOAT_DTYPES[self.rng.integers(3)]
        width = width or self.rng.choice([3, 8, 37])
        rows = np.where(np.array(encoder[:batch]) > 0, 1, this_time).astype(int)
        return {
            "tmp_out": self.rng.standard_normal((sum(this_time), width)).astype(dtype),
            "cu_seqlens_q": offsets(this_time),
            "seq_len_this_time": i32(this_time),
            "seq_lens_decoder": i32(decoder),
            "seq_lens_encoder": i32(encoder),
            "output_padding_offset": i32((16 * np.arange(batch) - offsets(rows)[:-1]).repeat(rows))
            if with_offsets
            else None,
            "first_token_out": np.full((batch + 1, width), 9, dtype) if with_offsets else None,
            "max_input_length": 16,
            "enable_logprob": with_offsets,
        }

    def example(self, batch):
        return self.case(*draw_lengths(self.rng, batch))


class TestRebuildPadding(RebuildPadding, PlaceCase):
    def test_worked_example(self):
        arguments = self.case([3, 0, 1], [0, 0, 7], [3, 0, 0])
        arguments["tmp_out"] = f32([[1], [2], [3], [4]])
        self.assertEqual(self.check(arguments)["out"].tolist(), [[3], [0], [4]])

    def test_hidden_sizes(self):
        for width in (1, 7, 4096, 8191, 16_385):
            for _ in range(3):
                self.check(self.case(*draw_lengths(self.rng, 6), width))


class TestRebuildPaddingWithOffsets(RebuildPadding, PlaceCase):
    capturable = False
    refuses_some_contents = True

    def example(self, batch):
        return self.case(*draw_lengths(self.rng, batch), with_offsets=True)

    def test_one_token_prefill_in_the_first_slot_has_no_row_before_it(self):
        outcome = self.check(self.case([1, 2], [0, 0], [1, 2], with_offsets=True))
        self.assertTrue((outcome["first_token_out"][0] == 9).all())

    def test_logprobs_without_a_buffer(self):
        self.check({**self.example(5), "first_token_out": None})

    def test_offsets_are_applied_literally(self):
        arguments = self.case([3, 2, 2], [0, 4, 4], [3, 0, 0], with_offsets=True)
        self.check({**arguments, "output_padding_offset": i32([0, 0, 15, -9, 99, 0, 0])})

    def test_too_few_rows_or_offsets(self):
        arguments = self.case([5, 2], [0, 4], [5, 0], with_offsets=True)
        self.assert_refused(arguments, "tmp_out", arguments["tmp_out"][:2], "rows or more")
        self.assert_refused(arguments, "output_padding_offset", i32([0, 0]), "each of 3 rows")


class TestRebuildPaddingWithoutFirstToken(RebuildPadding, PlaceCase):
    form = "no_first_token"

    @staticmethod
    def reference(**arguments):
        return RebuildPadding.reference(**arguments | {"enable_logprob": False})

    def test_with_offsets_and_logprobs(self):
        outcome = self.check(self.case(*draw_lengths(self.rng, 9), with_offsets=True))
        self.assertTrue((outcome["first_token_out"] == 9).all())


class TestRebuildPaddingWithSlotIds(RebuildPadding, PlaceCase):
    form = "slot_ids"

    @staticmethod
    def reference(batch_id_per_token_output, cu_seqlens_q_output, **arguments):
        s = SimpleNamespace(**arguments)
        if batch_id_per_token_output is None:
            return RebuildPadding.reference(**arguments, output_padding_offset=None, max_input_length=0)
        out = np.zeros((len(batch_id_per_token_output), s.tmp_out.shape[1]), s.tmp_out.dtype)
        for row, slot in enumerate(batch_id_per_token_output):
            prefill = s.seq_lens_encoder[slot]
            if slot < 0 or not s.seq_len_this_time[slot] or not (prefill or s.seq_lens_decoder[slot]):
                continue
            source = s.cu_seqlens_q[slot] + (prefill - 1 if prefill else row - cu_seqlens_q_output[slot])
            out[row] = s.tmp_out[source]
        return out

    def case(self, this_time, decoder, encoder):
        rows = row_map(rows_per_slot(i32(this_time), i32(encoder)))
        return super().case(this_time, decoder, encoder, with_offsets=True) | rows

    def test_worked_examples(self):
        states = self.tensor(f32([[10], [11], [12]]))
        lengths = (self.tensor(i32(values)) for values in ([0, 3], [3], [0], [3]))
        self.assertEqual(self.op(states, *lengths, None, None, None, False).numpy().tolist(), [[12]])
        arguments = self.case([3, 2], [0, 9], [3, 0]) | {"first_token_out": None}
        outcome = self.check(arguments | {"tmp_out": f32(np.arange(5)[:, None])})
        self.assertEqual(outcome["out"].ravel().tolist(), [2, 3, 4])

    def test_rows_of_no_slot_are_zeros(self):
        arguments = self.case([3, 2], [0, 9], [3, 0])
        self.check(arguments | {"batch_id_per_token_output": i32([0, 1, 1, -1, -1])})

    def test_slots_need_their_first_rows(self):
        self.assert_refused(self.example(3), "cu_seqlens_q_output", None, "a tensor")


class PositionIds(OpCase):
    op = staticmethod(ops.get_position_ids_and_mask_encoder_batch)

    def reference(
        self, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, position_ids, mask_encoder_batch
    ):
        positions, mask = [], []
        for this_time, encoder, decoder in zip(
            seq_lens_this_time, seq_lens_encoder, seq_lens_decoder, strict=False
        ):
            decoded = range(decoder, decoder + this_time) if decoder > 0 else []
            positions += [*range(encoder), *decoded]
            mask += [1] * encoder + [0] * len(decoded)
        for buffer, values in ((position_ids, positions), (mask_encoder_batch, mask)):
            buffer[: len(values)] = values[: len(buffer)]

    def case(self, this_time, decoder, encoder, size):
        return {
            "seq_lens_encoder": i32(encoder),
            "seq_lens_decoder": i32(decoder),
            "seq_lens_this_time": i32(this_time),
            "position_ids": np.full(size, -5, np.int32),
            "mask_encoder_batch": np.full(size, -5, np.int32),
        }

    def example(self, batch):
        return self.case(*draw_lengths(self.rng, batch), size=5 * batch + 2)


class TestPositionIds(PositionIds, PlaceCase):
    def test_worked_example(self):
        outcome = self.check(self.case([2, 0, 1], [0, 0, 6], [2, 0, 0], 4))
        self.assertEqual(outcome["position_ids"].tolist(), [0, 1, 6, -5])
        self.assertEqual(outcome["mask_encoder_batch"].tolist(), [1, 1, 0, -5])

    def test_cache_hit_gives_both_runs_within_the_buffers(self):
        arguments = self.case([2, 1], [8, 3], [2, 0], 3)
        tensors, assert_guards_intact = self.guarded(arguments)
        self.assertEqual(self.check(arguments, tensors)["position_ids"].tolist(), [0, 1, 8])
        assert_guards_intact()

    def test_long_prompts(self):
        self.check(self.case([90_000, 1, 40_001], [0, 9, 0], [90_000, 0, 40_001], 140_000))
