"""The internal ops under the presses, against NumPy."""

import itertools
import math

import numpy as np

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._ops import internal
from fastdeploy_ops.presses import _math as formulas
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    arrays_in,
    assert_same_bits,
    f32,
    i32,
    real_gpu_only,
)
from unittests.support.seeded_reference import WORD, philox4

TENSOR_CORE_KINDS = (BFLOAT16, 128), (np.float16, 64), (np.float16, 128), (BFLOAT16, 64)
KINDS = *TENSOR_CORE_KINDS, (np.float32, 128), (BFLOAT16, 80), (np.float16, 5), (np.float32, 38)


def wide(array):
    return None if array is None else array.astype(np.float64)


def received(queries, keys, lengths, own_keys=None, row_weights=None, chunk=0, scale=None, aggregate="sum"):
    heads, group, rows, size = queries.shape
    results, row = np.zeros((heads, group, keys.shape[1])), np.arange(rows)[:, None]
    for head, length in enumerate(np.clip(lengths, 0, keys.shape[1])):
        rivals = keys[head, :length] if own_keys is None else np.vstack([keys[head, :length], own_keys[head]])
        rivals = np.pad(rivals, [(0, -length % chunk if chunk else 0), (0, 0)])
        column = np.arange(len(rivals))
        sees = column // chunk == row // chunk if chunk else column <= len(rivals) - rows + row
        logits = np.where(sees, queries[head] @ rivals.T * (scale or size**-0.5), -np.inf)
        powers = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e30))
        weights = (
            powers
            / powers.sum(-1, keepdims=True).clip(1e-30)
            * (1 if row_weights is None else row_weights[:, None])
        )
        results[head, :, :length] = getattr(weights, aggregate)(1, initial=0)[:, :length]
    return results


class KernelCase(OpCase):
    """The references compute in float64, and float32 results must be close to them."""

    cards, tolerance = ("Sm86",), 1e-4

    def assert_output(self, name, got, expected):
        if expected.dtype != np.float64:
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (np.float32, expected.shape), name)
        typical = np.nanmean(abs(expected)) if expected.size else 0
        np.testing.assert_allclose(got, expected, self.tolerance, self.tolerance * typical, err_msg=name)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape, dtype=np.float32, mean=0):
        return (self.rng.standard_normal(shape) + mean).astype(dtype)

    def by_token(self, vectors):
        """Return [heads..., T, D] as the presses hold it: as some rows and heads of [T, heads * D]."""
        *heads, tokens, size = vectors.shape
        rows = np.moveaxis(vectors, -2, 0).reshape(tokens, math.prod(heads) * size)
        whole = self.tensor(np.pad(rows, [(3, 0), (size, 0)], constant_values=np.nan))
        strides = [math.prod(heads[axis + 1 :]) * size for axis in range(len(heads))]
        width = whole.shape[1]
        return Array(whole, vectors.shape, (*strides, width, 1), 3 * width + size).view()

    def check_by_token(self, arguments, *names):
        views = {name: self.by_token(x) for name, x in arrays_in(arguments).items() if name in names}
        self.check(arguments, self.tensors(arguments) | views)


class TestMoments(KernelCase, PlaceCase):
    op = staticmethod(internal.moments)

    @staticmethod
    def reference(vectors, centres):
        x = wide(vectors) - (0 if centres is None else centres[:, None])
        return x.swapaxes(1, 2) @ x, wide(vectors).sum(1)

    def assert_output(self, name, got, expected):
        super().assert_output(name, got.sum(0) if name in ("squares", "totals") else got, expected)

    def batch(self, heads, tokens, dtype, size, is_centred=False):
        vectors = self.normal(heads, tokens, size, dtype=dtype, mean=1)
        return {"vectors": vectors, "centres": self.normal(heads, size) if is_centred else None}

    def example(self, batch):
        return self.batch(self.pick([1, 3]), batch, *self.pick(KINDS), self.rng.random() < 0.3)

    def test_views_of_every_dtype_and_size(self):
        for kind, (heads, tokens) in itertools.product(KINDS, ((1, 2), (3, 65), (4, 3001))):
            with self.subTest(kind=kind, tokens=tokens):
                self.check_by_token(self.batch(heads, tokens, *kind), "vectors")

    def test_no_heads(self):
        self.check(self.batch(0, 9, BFLOAT16, 64))

    def test_a_float32_covariance_is_exact_beside_a_large_mean(self):
        x = self.normal(2, 3, 1500, 40, mean=1000)
        mean, covariance = formulas.moments(Array.of(self.tensor(x)))
        x = wide(x).reshape(6, 1500, 40)
        centred = x - x.mean(1, keepdims=True)
        np.testing.assert_allclose(mean.numpy(), x.mean(1), rtol=1e-6)
        np.testing.assert_allclose(covariance.numpy(), centred.swapaxes(1, 2) @ centred / 1500, atol=1e-4)

    def test_a_16_bit_covariance_and_gram_matrix(self):
        x = self.normal(3, 700, 64, dtype=BFLOAT16, mean=1)
        vectors, x = Array.of(self.tensor(x)), wide(x)
        centred = x - x.mean(1, keepdims=True)
        covariance = formulas.moments(vectors)[1].numpy()
        np.testing.assert_allclose(covariance, centred.swapaxes(1, 2) @ centred / 700, atol=1e-4)
        np.testing.assert_allclose(formulas.gram(vectors).numpy(), x.swapaxes(1, 2) @ x, rtol=1e-4)

    def test_sizes_past_the_limits_are_refused(self):
        arguments = self.batch(1, 1, np.float32, 4)
        for shape, axis in ((1, 5, 0), "channels"), ((1, 0, 2**24), "channels"), ((2**24, 0, 128), "heads"):
            self.assert_refused(arguments, "vectors", np.zeros(shape, np.float32), axis)


class FormsCase(KernelCase):
    def example(self, batch):
        return self.batch(batch, *self.pick(KINDS))

    def test_views_of_every_dtype_size_and_scale(self):
        for kind, (tokens, scale) in itertools.product(KINDS, ((1, 1), (97, 1e-7), (2500, 1e6))):
            with self.subTest(kind=kind, tokens=tokens):
                self.check_by_token(self.batch(tokens, *kind, scale=scale), "vectors")


class TestQuadraticForms(FormsCase, PlaceCase):
    op = staticmethod(internal.quadratic_forms)

    @staticmethod
    def reference(vectors, matrices, offsets):
        x = wide(vectors)[:, None]
        return ((x @ matrices.swapaxes(2, 3) + offsets[:, :, None]) * x).sum(-1)

    def batch(self, tokens, dtype, size, scale=1):
        return {
            "vectors": self.normal(2, tokens, size, dtype=dtype),
            "matrices": self.normal(2, 3, size, size) * np.float32(scale),
            "offsets": self.normal(2, 3, size) * np.float32(scale),
        }


class TestProjectedSquares(FormsCase, PlaceCase):
    op = staticmethod(internal.projected_squares)

    @staticmethod
    def reference(vectors, matrices):
        return ((wide(vectors)[:, None] @ matrices.swapaxes(2, 3)) ** 2).sum(-1)

    def batch(self, tokens, dtype, size, scale=1, rows=48):
        matrices = self.normal(2, 3, rows, size) * np.float32(scale)
        return {"vectors": self.normal(2, tokens, size, dtype=dtype), "matrices": matrices}

    def test_fewer_and_more_rows_than_channels(self):
        for dtype, size in KINDS:
            for rows in (1, 5, size, size + 9, 2 * size + 40):
                with self.subTest(dtype=dtype, size=size, rows=rows):
                    self.check(self.batch(300, dtype, size, rows=rows))


class TestWhitening(KernelCase, PlaceCase):
    op = staticmethod(internal.whitening)
    tolerance = 1e-3

    @staticmethod
    def reference(scatters, sketches, ridge):
        turned = np.eye(scatters.shape[2]) if sketches is None else wide(sketches).swapaxes(1, 2)
        sketched = turned @ wide(scatters) @ turned.swapaxes(-2, -1)
        ridges = np.maximum(ridge, 1e-5 * sketched.diagonal(0, 1, 2).max(1))[:, None, None]
        return np.linalg.inv(np.linalg.cholesky(sketched + ridges * np.eye(sketched.shape[2]))) @ turned

    def arguments_for(self, x, columns):
        sketches = self.normal(len(x), x.shape[2], columns) * np.float32(columns**-0.5) if columns else None
        return {"scatters": f32(x.swapaxes(1, 2) @ x), "sketches": sketches, "ridge": 0.01}

    def example(self, batch):
        return self.arguments_for(wide(self.normal(batch, 20, self.pick([2, 5, 8]))), self.pick([0, 3, 9]))

    def leverages(self, x, arguments):
        matrices = self.op(**self.tensors(arguments)).numpy()
        return ((x @ matrices.swapaxes(1, 2)) ** 2).sum(-1)

    def test_the_matrices_give_leverages(self):
        for tokens, size, columns in (300, 64, 48), (500, 128, 0), (40, 16, 48), (7, 64, 48):
            x = self.rng.standard_normal((3, tokens, size))
            arguments = self.arguments_for(x, columns)
            s = x @ arguments["sketches"] if columns else x
            expected = (s @ np.linalg.inv(s.swapaxes(1, 2) @ s + 0.01 * np.eye(s.shape[2])) * s).sum(-1)
            np.testing.assert_allclose(self.leverages(x, arguments), expected, rtol=1e-3)

    def test_leverages_of_few_distinct_large_keys_stay_below_one(self):
        x = np.repeat(self.rng.standard_normal((1, 5, 64)) * 30, [1, 10, 100, 1000, 10_000], 1)
        leverages = self.leverages(x[:, [0, 1, 11, 111, 1111]], self.arguments_for(x, 48))
        np.testing.assert_allclose(leverages[0], [1, 0.1, 0.01, 0.001, 0.0001], rtol=0.05)


class ReceivedCase(KernelCase):
    tolerance = 2e-4

    def vectors(self, rows, tokens, kind=None):
        dtype, size = kind or self.pick(TENSOR_CORE_KINDS if self.on_gpu else KINDS)
        return {
            "queries": self.normal(2, 2, rows, size, dtype=dtype),
            "keys": self.normal(2, tokens, size, dtype=dtype),
            "lengths": i32([tokens, tokens // 3]),
            "scale": size**-0.5,
        }

    def test_lengths_out_of_range_are_clamped(self):
        self.check(self.draw(20) | {"lengths": i32([-5, 2**31 - 1])})

    def test_a_scale_must_be_positive_and_finite(self):
        for scale in (0.0, -1.0, np.inf, np.nan):
            self.assert_refused(self.draw(4), "scale", scale, "above 0")

    @real_gpu_only
    def test_what_tensor_cores_cannot_take_is_named(self):
        for kind, expected in ((np.float32, 64), "float16 or bfloat16"), ((BFLOAT16, 80), "64 or 128"):
            arguments = self.batch(4, 4, kind)
            self.assert_refused(arguments, "queries", arguments["queries"], expected)


class TestReceivedAttention(ReceivedCase, PlaceCase):
    op = staticmethod(internal.received_attention)

    @staticmethod
    def reference(queries, keys, lengths, scale, new_keys, row_weights, takes_maximum):
        options = {"scale": scale, "aggregate": "max" if takes_maximum else "sum"}
        return received(wide(queries), wide(keys), lengths, wide(new_keys), row_weights, **options)

    def batch(self, rows, tokens, kind=None, has_new_keys=False, has_weights=False, takes_maximum=False):
        arguments = self.vectors(rows, tokens, kind)
        keys = arguments["keys"]
        return arguments | {
            "new_keys": self.normal(2, rows, keys.shape[2], dtype=keys.dtype) if has_new_keys else None,
            "row_weights": f32(np.arange(rows)) if has_weights else None,
            "takes_maximum": takes_maximum,
        }

    def example(self, batch):
        return self.batch(self.pick([2, 9, 40]), batch, None, *(self.rng.random(3) < 0.5).tolist())

    def test_views_of_many_rows_and_keys(self):
        cases = [
            (1, 1, {}),
            (1, 2100, {}),
            (37, 700, {"has_weights": True}),
            (1100, 1100, {}),
            (150, 130, {"has_new_keys": True, "takes_maximum": True, "has_weights": True}),
            (1060, 1030, {"has_new_keys": True, "takes_maximum": True}),
            (70, 1200, {"has_new_keys": True}),
        ]
        for (rows, tokens, options), kind in zip(cases * 2, itertools.cycle(TENSOR_CORE_KINDS)):
            with self.subTest(rows=rows, tokens=tokens, options=options, kind=kind):
                self.check_by_token(self.batch(rows, tokens, kind, **options), "queries", "keys", "new_keys")

    def test_no_rows_give_zeros(self):
        self.check(self.batch(0, 50))


class TestReceivedWithinChunks(ReceivedCase, PlaceCase):
    op = staticmethod(internal.received_within_chunks)

    @staticmethod
    def reference(queries, keys, lengths, scale, chunk_size):
        return received(wide(queries), wide(keys), lengths, chunk=chunk_size, scale=scale)

    def batch(self, tokens, chunk_size, kind=None):
        return self.vectors(tokens, tokens, kind) | {"chunk_size": chunk_size}

    def example(self, batch):
        # The reference's time grows with the square of the tokens.
        return self.batch(min(batch, 300), self.pick([1, 7, 64, 256]))

    def test_views_of_long_heads(self):
        cases = [(601, 256, 1.0), (150, 7, 0.3), (1100, 1090, 0.1)]
        for (tokens, chunk_size, scale), kind in zip(cases * 2, itertools.cycle(TENSOR_CORE_KINDS)):
            with self.subTest(tokens=tokens, chunk_size=chunk_size, kind=kind):
                self.check_by_token(
                    self.batch(tokens, chunk_size, kind) | {"scale": scale}, "queries", "keys"
                )


class TestExpectedForms(KernelCase, PlaceCase):
    op = staticmethod(internal.expected_forms)

    @staticmethod
    def reference(squares, totals, rotation, factor, is_centred, interleaved):
        mean, covariance = wide(totals).sum(0) * factor, wide(squares).sum(0) * factor
        if not is_centred:
            covariance -= mean[:, :, None] * mean[:, None]
        size, pairs = mean.shape[1], rotation.shape[1]
        turn = np.eye(size)
        for pair, (cos, sin) in enumerate(rotation.T):
            channels = [2 * pair, 2 * pair + 1] if interleaved else [pair, pairs + pair]
            turn[np.ix_(channels, channels)] = [[cos, -sin], [sin, cos]]
        return turn @ covariance @ turn.T / (2 * size), mean @ turn.T / size**0.5

    def example(self, batch):
        parts, size = self.pick([1, 2, 9]), self.pick([4, 6] if batch > 40 else [4, 10, 64])
        return {
            "squares": self.normal(parts, batch, size, size),
            "totals": self.normal(parts, batch, size),
            "rotation": self.normal(2, self.pick([1, size // 2])),
            "factor": 0.25,
            "is_centred": self.pick([False, True]),
            "interleaved": self.pick([False, True]),
        }

    def test_more_pairs_than_the_channels_have_are_refused(self):
        self.assert_refused(self.draw(2), "rotation", self.normal(2, 33), "pairs")


class TestExpectedScores(KernelCase, PlaceCase):
    op = staticmethod(internal.expected_scores)

    @staticmethod
    def reference(logits, values, lengths, sinks, epsilon):
        scores = np.zeros((len(logits), sinks + logits.shape[2]))
        counts = np.clip(lengths - sinks, 0, logits.shape[2])
        for head, count in enumerate(counts):
            powers = np.exp(wide(logits[head, :, :count]))
            weights = (powers / powers.sum(1, keepdims=True)).mean(0)
            if values is not None:
                weights = (weights + epsilon) * np.linalg.norm(wide(values[head, :count]), axis=1)
            scores[head, sinks : sinks + count] = weights
        scores[:, :sinks] = np.where(counts > 0, scores.max(initial=0) + 1, np.nan)[:, None]
        return scores

    def batch(self, heads, tokens, kind, sinks):
        return {
            "logits": self.normal(heads, self.pick([1, 3, 5]), tokens),
            "values": self.normal(heads, tokens, kind[1], dtype=kind[0]) if kind else None,
            "lengths": i32(sinks + self.rng.integers(1, tokens + 1, heads)),
            "sinks": sinks,
            "epsilon": self.pick([0.0, 0.01]),
        }

    def example(self, batch):
        return self.batch(batch, self.pick([2, 9]), self.pick([None, *KINDS]), self.pick([0, 4]))

    def test_views_of_long_heads(self):
        for kind in KINDS:
            self.check_by_token(self.batch(3, 2100, kind, 4), "values")

    def test_a_head_of_only_sinks_has_no_number(self):
        self.check(self.batch(3, 9, KINDS[0], 4) | {"lengths": i32([13, 4, 2])})

    def test_no_tokens_after_the_sinks_are_refused(self):
        self.assert_refused(self.batch(2, 5, None, 4), "logits", self.normal(2, 1, 0), "tokens")


class TestProjection(KernelCase, PlaceCase):
    op = staticmethod(internal.projection)

    @staticmethod
    def reference(rows, weights, biases, inner_biases):
        x = wide(rows)
        if inner_biases is not None:
            x += inner_biases
            x *= (1 + np.vectorize(math.erf, otypes="d")(x / 2**0.5)) / 2
        return (weights @ x.T + biases[:, None])[None]

    def batch(self, tokens, width, heads, dtype, has_inner_biases):
        return {
            "rows": self.normal(tokens, width, dtype=dtype),
            "weights": self.normal(heads, width),
            "biases": self.normal(heads),
            "inner_biases": self.normal(width) if has_inner_biases else None,
        }

    def example(self, batch):
        return self.batch(batch, *map(self.pick, ([5, 16], [2, 8, 11], FLOAT_DTYPES, [False, True])))

    def test_wide_rows(self):
        sizes = (1, 5, 1), (66, 520, 8), (7, 2056, 11)
        for size, dtype, has_inner_biases in itertools.product(sizes, FLOAT_DTYPES, (False, True)):
            self.check(self.batch(*size, dtype, has_inner_biases))

    def test_rows_without_columns_are_refused(self):
        arguments = self.batch(3, 0, 2, np.float32, False)
        self.assert_refused(arguments, "rows", arguments["rows"], "columns")


class TestRopeTables(KernelCase, PlaceCase):
    op = staticmethod(internal.rope_tables)
    tolerance = 1e-6

    @staticmethod
    def reference(frequencies, first_position, count, gain):
        angles = wide(np.outer(f32(first_position + np.arange(count)), frequencies))
        return np.cos(angles) * gain, np.sin(angles) * gain

    def example(self, batch):
        frequencies = f32(self.pick([1, -1]) * 0.8 ** np.arange(self.pick([2, 32])))
        first = self.pick([0, -7, 130_000, 2**24 + 1])
        return {"frequencies": frequencies, "first_position": first, "count": batch, "gain": 1.25}


class TestStandardScores(KernelCase, PlaceCase):
    op = staticmethod(internal.standard_scores)

    @staticmethod
    def reference(numbers):
        x = wide(numbers)
        return (x - x.mean()) / max(x.std(ddof=1), 1e-6) if x.size > 1 else x * 0

    def example(self, batch):
        return {"numbers": self.normal(self.pick([1, 3, 8]), batch, mean=self.pick([0, 1000]))}

    def test_equal_numbers_give_zeros(self):
        self.check({"numbers": np.full((3, 5000), 7, np.float32)})


class TestFillNormal(KernelCase, PlaceCase):
    op = staticmethod(internal.fill_normal)

    @staticmethod
    def reference(numbers, key, spread):
        index = np.arange(len(numbers), dtype=np.uint64)
        low, high, _, _ = philox4((key & WORD, key >> 32 & WORD), (index, 0 * index, 0 * index, 0 * index))
        radii = np.sqrt(-2 * np.log(((high >> 8) + 1) / 2**24))
        numbers[:] = spread * radii * np.cos(2 * np.pi * (low & 0xFFFFFF) / 2**24)

    def assert_output(self, name, got, expected):
        np.testing.assert_allclose(got, expected, atol=1e-5)

    def example(self, batch):
        key = int(self.rng.integers(-(2**63), 2**63))
        return {"numbers": np.zeros(batch, np.float32), "key": key, "spread": 0.5}

    def test_the_numbers_are_normal(self):
        numbers = self.check(self.draw(100_000))["numbers"]
        shares = [(numbers < bound).mean() for bound in (-1, -0.5, 0, 0.5, 1)]
        np.testing.assert_allclose(shares, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.006)


class TestArgsortDescending(KernelCase, PlaceCase):
    op = staticmethod(internal.argsort_descending)

    @staticmethod
    def reference(numbers):
        return i32(np.argsort(-numbers, 1, "stable"))

    def example(self, batch):
        return {"numbers": f32(self.rng.integers(-9, 9, (batch, self.pick([2, 7, 129]))))}

    def test_any_numbers_give_each_index_once(self):
        numbers = self.rng.choice(f32([np.nan, np.inf, -np.inf, 0, 1]), (3, 5000))
        order = self.op(self.tensor(numbers)).numpy()
        np.testing.assert_array_equal(np.sort(order), np.tile(np.arange(5000), (3, 1)))
