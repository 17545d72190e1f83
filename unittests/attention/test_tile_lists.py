import numpy as np

import fastdeploy_ops as ops
from unittests.attention.served_inputs import ON_HOST, tile_lists
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, arrays_in, gpu_only, i32, on_host, to_numpy


class TestTileLists(OpCase, PlaceCase):
    op = staticmethod(ops.get_block_shape_and_split_kv_block)
    refuses_some_contents = True
    cards = ()
    known_maxima = 20, 20, 60, 80, 9, 80
    known_decoder_slots = 1, 0, 0

    def reference(
        self, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, group_size, block_size, **plan
    ):
        this = seq_lens_this_time.astype(np.int64)
        enc, dec = (lens[: len(this)].astype(np.int64) for lens in (seq_lens_encoder, seq_lens_decoder))
        total = (dec + this) * (this > 0)
        lengths = this, enc, dec, total, dec * (this > 0) * (enc == 0), total * (dec > 0)
        maxima = [each.max(initial=0) for each in lengths]
        if self.form == "step_tokens":
            maxima[5:5] = 0, 0, 0
            plan["decoder_num_blocks_cpu"][:] = plan["decoder_num_blocks_device"][:] = 0
        plan["max_len_tensor_cpu"][: len(maxima)] = maxima
        for name, rows, size, is_due, counts in (
            (
                "decoder",
                this * group_size * (enc == 0),
                plan["decoder_block_shape_q"],
                dec.any(),
                ("cpu", "device"),
            ),
            ("encoder", enc * group_size, plan["encoder_block_shape_q"], enc.any(), ("x_cpu",)),
            ("kv", (enc + dec % block_size) * (enc > 0), block_size, enc.any(), ("x_cpu",)),
        ):
            if not is_due:
                continue
            tiles = [
                (slot, tile) for slot, slot_rows in enumerate(rows) for tile in range(-(-slot_rows // size))
            ]
            slots, numbers = plan[f"{name}_batch_ids"], plan[f"{name}_tile_ids_per_batch"]
            if name == "decoder" and self.form == "marked_padding":
                slots[:] = -1
            else:
                slots[:] = numbers[:] = 0
            for column, entries in enumerate((slots, numbers)):
                entries[: len(tiles)] = [pair[column] for pair in tiles]
            for count in counts:
                plan[f"{name}_num_blocks_{count}"][:] = len(tiles)

    def example(self, batch):
        pick = self.rng.choice
        enc = pick([0, 0, 1, 20, 300], batch + 1) * pick(2)
        dec = pick([0, 5, 64, 1000], batch + 1) * (pick(4) > 0)
        this = np.where(enc > 0, enc, pick([0, 1, 6], batch + 1))[:batch]
        return tile_lists(self.rng, enc, dec, this, room=40 * batch + 3, group=int(pick([1, 4, 7])))

    def as_served(self, arguments):
        return arguments | {name: on_host(arguments[name], np.int32) for name in ON_HOST}

    def test_known_plan(self):
        plan = self.check(self.as_served(tile_lists(self.rng, [20, 0], [60, 9], [20, 1], room=3)))
        self.assertEqual(tuple(plan["max_len_tensor_cpu"][: len(self.known_maxima)]), self.known_maxima)
        self.assertEqual(tuple(plan["decoder_batch_ids"]), self.known_decoder_slots)
        self.assertEqual(plan["decoder_tile_ids_per_batch"][0], 0)
        for name in ("encoder", "kv"):
            self.assertEqual(plan[f"{name}_batch_ids"].tolist(), [0, 0, 0])
            self.assertEqual(plan[f"{name}_tile_ids_per_batch"].tolist(), [0, 1, 0])

    def test_lists_of_many_slices(self):
        self.check(
            self.as_served(
                tile_lists(
                    self.rng, [131_072, 0, 70_000], [0, 9, 5], [131_072, 1, 70_000], room=300_000, group=16
                )
            )
        )

    def test_a_short_list_is_named(self):
        arguments = self.as_served(tile_lists(self.rng, [100, 0], [0, 9], [100, 1]))
        self.assert_refused(arguments, "encoder_batch_ids", i32([0] * 6), "room for 7 tiles")

    def test_the_plan_of_mla_lists_chunks_of_keys(self):
        self.set_environment(FD_ATTENTION_BACKEND="MLA_ATTN", FLAGS_mla_dec_chunk_size="128")
        arguments = tile_lists(self.rng, [0, 30, 0], [256, 9, 5], [1, 30, 1], room=6, group=-1)
        tensors = self.tensors(self.taken(self.as_served(arguments)))
        self.op(**tensors)
        plan = {
            name: to_numpy(value).tolist() for name, value in tensors.items() if name in arrays_in(arguments)
        }
        self.assertEqual(plan["decoder_batch_ids"], [0, 0, 0, 2, 0, 0])
        self.assertEqual(plan["decoder_tile_ids_per_batch"], [0, 1, 2, 0, 0, 0])
        self.assertEqual(plan["decoder_num_blocks_device"] + plan["decoder_chunk_size_device"], [4, 128])
        self.assertEqual(plan["encoder_batch_ids"], arguments["encoder_batch_ids"].tolist())

    @gpu_only
    def test_a_graph_leaves_the_host_alone(self):
        arguments = self.taken(self.as_served(tile_lists(self.rng, [0, 0], [9, 70], [1, 5])))
        tensors = self.tensors(arguments)
        with self.capture() as graph:
            self.op(**tensors)
        graph.replay()
        self.assertEqual(
            to_numpy(tensors["decoder_batch_ids"])[:4].tolist(), [0, 1, 1, self.known_decoder_slots[-1]]
        )
        for name in ON_HOST:
            self.assertEqual(to_numpy(tensors[name]).tolist(), arguments[name].tolist())


class TestTileListsWithStepTokens(TestTileLists):
    form = "step_tokens"
    known_maxima = 20, 20, 60, 80, 9, 0, 0, 0, 80

    def test_without_cached_tokens_the_decoder_has_no_tiles(self):
        plan = self.check(self.as_served(tile_lists(self.rng, [20], [0], [20])))
        self.assertEqual([plan["decoder_num_blocks_cpu"][0], plan["decoder_num_blocks_device"][0]], [0, 0])


class TestTileListsWithMarkedPadding(TestTileLists):
    form = "marked_padding"
    known_decoder_slots = 1, -1, -1
