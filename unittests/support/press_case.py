"""This test case runs presses on a bare cache of two layers."""

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.cache import PagedCache
from unittests.support import paged
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, f32, to_numpy
from unittests.support.presses import default_presses, stand_in_data, wrapped_presses

LAYERS, HEADS, GROUP, SIZE, WIDTH, BLOCK, BLOCKS = 2, 2, 2, 64, 24, 16, 400
FREQUENCIES = f32(0.8 ** np.arange(SIZE // 2))
ANGLES = f32(np.arange(600))[:, None] * FREQUENCIES
DATA = stand_in_data(LAYERS, HEADS * GROUP, HEADS, SIZE, WIDTH)


class PressCase(PlaceCase):
    dtype = np.dtype("float32")

    def setUp(self):
        super().setUp()
        self.dtype = BFLOAT16 if self.on_gpu else self.dtype

    def presses(self):
        replaying = p.KVzipPress | p.KVComposePress
        return [
            press for press in default_presses(DATA) + wrapped_presses() if not isinstance(press, replaying)
        ]

    def assert_same_marks(self, kept, expected):
        """A GPU's products round, so it may swap a few tokens at the cut."""
        self.assertEqual(kept.sum(), expected.sum())
        self.assertLessEqual((kept != expected).mean(), 0.025 * self.on_gpu)

    def start(self, quantized=False, seed=0, interleaved=False, slots=2, **options):
        pools = (self.tensor(np.full((BLOCKS, BLOCK, SIZE), np.nan, self.dtype)) for _ in range(2))
        sizes = {"layers": LAYERS, "kv_heads": HEADS, "slots": slots, "max_length": 600}
        self.cache = PagedCache(*pools, **sizes, packed_blocks=BLOCKS * quantized)
        self.rng, self.interleaved = np.random.default_rng(1), interleaved
        weights = [self.tensor(f32(self.rng.standard_normal((HEADS * GROUP * SIZE, WIDTH))))] * LAYERS
        model = p.ModelInfo(frequencies=FREQUENCIES, output_weights=weights, interleaved=interleaved)
        self.context, self.fed, self.inputs = p.Context(self.cache, 1, model, seed, **options), 0, {}
        self.slots = np.arange(slots)

    def feed(self, press, tokens, inputs=None, ends=None, **options):
        """Return each layer's values just before the press, which tell the tokens apart."""
        before, tables = [], (self.tensor(np.cos(ANGLES)), self.tensor(np.sin(ANGLES)))
        positions = self.tensor(self.fed + self.context.position_shift + np.arange(tokens))
        for layer in range(LAYERS):
            widths = HEADS * GROUP * SIZE, HEADS * SIZE, HEADS * SIZE, WIDTH
            self.inputs[layer] = [self.rng.standard_normal((tokens, n)).astype(self.dtype) for n in widths]
            self.inputs[layer] = inputs[layer] if inputs else self.inputs[layer]
            q, k, v, hidden = map(self.tensor, self.inputs[layer])
            with self.cache.step(tokens * (self.slots == self.context.slot), layer):
                self.cache.attend(layer, q, k, v, positions, *tables, interleaved=self.interleaved)
            before.append(self.read(layer))
            press.compress(self.context, layer, q, k, hidden, **options)
        if not self.fed if ends is None else ends:
            press.finish(self.context)
        self.fed += tokens
        return before

    def read(self, layer):
        return [to_numpy(dense) for dense in self.cache.read(self.context.slot, layer)]

    def kept(self, before, merges=False):
        """Return marks [layers, heads, tokens]. Survivors must be in order, and unchanged unless merged."""
        if merges:
            return self.context.kept_tokens()
        marks = []
        for layer, (_, values) in enumerate(before):
            after, lengths = self.read(layer)[1], self.cache.lengths(1)[layer]
            marks.append((values[:, :, None] == after[:, None]).all(3).any(2) & values.any(2))
            for head in range(HEADS):
                assert_same_bits(after[head, : lengths[head]], values[head, marks[-1][head]])
        return np.array(
            [np.pad(kept, [(0, 0), (0, max(x.shape[1] for x in marks) - kept.shape[1])]) for kept in marks]
        )

    def press(self, press, tokens=90, **options):
        self.start(**options)
        self.before = self.feed(press, tokens)
        return self.kept(self.before, press._any("merge_fraction"))

    def rotated(self, layer, which):
        """Return [heads, group, tokens, size] of the last call's queries or keys."""
        rows = self.inputs[layer][which]
        angles = ANGLES[self.fed - len(rows) : self.fed]
        heads = paged.rotate(
            rows.reshape(len(rows), -1, SIZE), np.cos(angles), np.sin(angles), self.interleaved
        )
        return np.moveaxis(heads.reshape(len(rows), HEADS, -1, SIZE), 0, 2).astype(np.float64)
