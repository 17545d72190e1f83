"""NumPy models of the paged cache's layout and of attention, and random caches for tests."""

import numpy as np

from unittests.support.places import i32

GROUP = 64


NONE_EVICTED = -(2**30)


def evicted_of(table, tokens):
    """FastDeploy's table of a pressed slot ends with the count."""
    count = NONE_EVICTED - int(table[-1]) if len(table) else 0
    return count if 0 < count < tokens else 0


def runs_of(cu_seqlens_q, tokens):
    bounds = np.clip(cu_seqlens_q, 0, tokens)
    return [range(bounds[slot], bounds[slot + 1]) for slot in range(len(bounds) - 1)]


def rows_of(pool, table, first, count):
    """The flat pool rows of `count` tokens from `first` on, with -1 where a token has no block."""
    size = pool.shape[1]
    places = first + np.arange(count)
    blocks = np.append(table, -1).astype(np.int64)[np.minimum(places // size, len(table))]
    return np.where((blocks >= 0) & (blocks < len(pool)), blocks * size + places % size, -1)


def length_of(pool, table, length):
    return int(np.clip(length, 0, len(table) * pool.shape[1]))


def gather(pool, table, count):
    rows = rows_of(pool, table, 0, count)
    found = np.zeros((count, pool.shape[2]), pool.dtype)
    found[rows >= 0] = pool.reshape(-1, pool.shape[2])[rows[rows >= 0]]
    return found


def scatter(pool, table, first, tokens):
    rows = rows_of(pool, table, first, len(tokens))
    pool.reshape(-1, pool.shape[2])[rows[rows >= 0]] = tokens[rows >= 0]


def quantize(numbers):
    """Return the codes, scales and minima of each run of 64 numbers."""
    groups = numbers.astype(np.float32).reshape(-1, GROUP)
    minima = groups.min(1, keepdims=True)
    scales = ((groups.max(1, keepdims=True) - minima) / np.float32(15)).astype(numbers.dtype)
    with np.errstate(all="ignore"):
        codes = np.nan_to_num(np.rint((groups - minima) / scales.astype(np.float32)))
    return codes.clip(0, 15).astype(np.uint8), scales[:, 0], minima[:, 0].astype(numbers.dtype)


def restore(codes, scales, minima):
    return (scales.astype(np.float32)[:, None] * codes + minima.astype(np.float32)[:, None]).astype(
        scales.dtype
    )


def round_trip(numbers):
    return restore(*quantize(numbers)).reshape(numbers.shape)


def pack(keys, values):
    """Return the rows of both packed pools. Of 32 channels, 8j + i is nibble j of 16-bit word i."""
    count, size = keys.shape
    codes, scales, minima = quantize(np.hstack([keys, values]))
    words = (codes.reshape(-1, 4, 8) * 16 ** np.arange(4)[:, None]).sum(1).astype(np.uint16)
    return words.view(np.int32).reshape(count, size // 4), np.stack([scales, minima], 1).reshape(
        count, size // 16
    )


def codes_in(words):
    return (
        (words.view(np.uint16).reshape(-1, 1, 8) >> 4 * np.arange(4)[:, None] & 15)
        .reshape(-1, GROUP)
        .astype(np.uint8)
    )


def head_tokens(cache, slot, head, added=0):
    """The keys and values that attention sees, and how many of them were there before the step."""
    table = cache["block_tables"][slot, head]
    before = length_of(cache["key_cache"], table, cache["cache_lens"][slot, head])
    count = length_of(cache["key_cache"], table, before + added)
    both = np.hstack([gather(cache[pool], table, count) for pool in ("key_cache", "value_cache")])
    if cache["packed_codes"] is not None:
        table = cache["packed_tables"][slot, head]
        count = length_of(cache["packed_codes"], table, cache["packed_lens"][slot, head])
        words, ranges = (gather(cache[pool], table, count) for pool in ("packed_codes", "packed_ranges"))
        restored = restore(codes_in(words), *ranges.reshape(-1, 2).T)
        both, before = np.vstack([restored.reshape(count, both.shape[1]), both]), before + count
    return *np.hsplit(both, 2), before


def attend(queries, keys, values, before):
    """Causal attention in float64, for [tokens, heads, D] queries that share the keys."""
    queries, keys, values = (array.astype(np.float64) for array in (queries, keys, values))
    if not len(keys):
        return np.zeros_like(queries)
    scores = queries @ keys.T / np.sqrt(keys.shape[1])
    hidden = np.arange(len(keys)) > before + np.arange(len(queries))[:, None, None]
    scores = np.where(hidden, -np.inf, scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


def rotate(heads, cos, sin, interleaved=False):
    """RoPE on [tokens, heads, D], with a row of angles for each token."""
    pairs, turned = cos.shape[1], heads.astype(np.float32)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    x, y, cos, sin = turned[..., first], turned[..., second], cos[:, None], sin[:, None]
    turned[..., first], turned[..., second] = x * cos - y * sin, y * cos + x * sin
    return turned.astype(heads.dtype)


def assert_attention_close(got, expected, slack=1):
    # Two units in the last place, or a small share of a value of 1, since a GPU rounds the weights too.
    tolerance = slack * {"float32": 3e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[got.dtype.name]
    assert got.shape == expected.shape
    np.testing.assert_allclose(
        got.astype(np.float64), expected.astype(np.float64), tolerance, tolerance / 2, equal_nan=False
    )


def random_tables(rng, lengths, block_size):
    """Return tables of shuffled blocks that hold `lengths` tokens, and the size of their pool."""
    held = -(-lengths // block_size)
    used = np.arange(held.max(initial=1) + 1) < held[..., None]
    tables, blocks = np.full(used.shape, -1, np.int32), int(held.sum()) + 2
    tables[used] = rng.permutation(blocks)[2:]
    return tables, blocks


def in_use(pool, tables, lengths):
    """Which tokens of the pool belong to a head."""
    used = np.zeros(pool.shape[0] * pool.shape[1], bool)
    for index in np.ndindex(lengths.shape):
        used[rows_of(pool, tables[index], 0, lengths[index])] = True
    return used.reshape(pool.shape[:2])


def random_cache(rng, lengths, added, size, dtype, block_size=16, packed_lengths=None, packed_room=0):
    """A cache whose heads hold `lengths + added` tokens. Every other place holds NaN, as stale memory may."""
    tables, blocks = random_tables(rng, lengths + added, block_size)
    keys, values = rng.standard_normal((2, blocks, block_size, size), np.float32).astype(dtype)
    stale = ~in_use(keys, tables, lengths + added)
    keys[stale] = values[stale] = np.nan
    cache = {"key_cache": keys, "value_cache": values, "block_tables": tables, "cache_lens": i32(lengths)}
    if packed_lengths is None:
        return cache | dict.fromkeys(("packed_codes", "packed_ranges", "packed_tables", "packed_lens"))
    tables, blocks = random_tables(rng, packed_lengths + packed_room, block_size)
    numbers = rng.standard_normal((2, blocks * block_size, size), np.float32).astype(dtype)
    codes, ranges = (rows.reshape(blocks, block_size, -1) for rows in pack(*numbers))
    ranges[~in_use(codes, tables, packed_lengths)] = np.nan
    return cache | {
        "packed_codes": codes,
        "packed_ranges": ranges,
        "packed_tables": tables,
        "packed_lens": i32(packed_lengths),
    }
