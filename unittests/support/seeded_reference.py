"""The seeded sampler in NumPy: a full sort, float64 weights, and every kept token's noise."""

import numpy as np

WORD = 0xFFFFFFFF
LARGEST = float(np.finfo(np.float32).max)


def philox4(key, counter):
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        left, right = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = right >> 32 ^ c1 ^ k0, right & WORD, left >> 32 ^ c3 ^ k1, left & WORD
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return c0, c1, c2, c3


def philox2(c0, c1):
    for turn in range(10):
        product = 0xD256D193 * c0
        c0, c1 = product >> 32 ^ c1 ^ (turn * 0x9E3779B9 & WORD), product & WORD
    return c0, c1


def waits(seed, position, tokens):
    """An exponential wait for each token."""

    def wait(words):
        return -np.log1p(-np.minimum((words + 0.5) / 2**32, 1 - 2**-24))

    seed, position, tokens = int(seed), int(position), tokens.astype(np.uint64)
    low, high, _, _ = philox4(
        (seed & WORD, seed >> 32 & WORD), (position & WORD, position >> 32 & WORD, 0, 0)
    )
    shortest, holder = philox2(low ^ tokens >> 3, high)
    own, _ = philox2(low ^ tokens, high ^ 1)
    return wait(shortest) / 8 + np.where(tokens % 8 == holder % 8, 0, wait(own))


def pack_mask(allowed):
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)), constant_values=True)
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def setting(settings, name, slot, off):
    value = settings.get(name)
    value = off if value is None else np.ravel(value)[slot if np.ndim(value) else 0]
    return int(value) if name == "top_k" else np.float32(value)


def listed(settings, name, lengths, slot):
    if settings.get(name) is None:
        return np.zeros(0, np.int64)
    return settings[name][slot][: max(setting_length(settings, lengths, slot), 0)]


def setting_length(settings, name, slot):
    return 2**62 if settings.get(name) is None else int(np.ravel(settings[name])[slot])


def adjusted(logits, row, slot, settings, guesses=()):
    """One row after its penalties and masks."""
    values = logits[row].astype(np.float32)

    def counts(tokens):
        return np.bincount(tokens[(tokens >= 0) & (tokens < len(values))], minlength=len(values))

    generated = counts(np.append(listed(settings, "history", "history_lens", slot), np.int64(guesses)))
    seen = generated + counts(listed(settings, "prompt_ids", "prompt_lens", slot)) > 0
    repetition = setting(settings, "repetition_penalty", slot, 1)
    if 0 < repetition < np.inf:
        values[seen] *= np.where(values[seen] < 0, repetition, 1 / repetition)
    loss = generated.astype(np.float32) * setting(settings, "frequency_penalty", slot, 0)
    values -= np.where(generated > 0, loss + setting(settings, "presence_penalty", slot, 0), 0)
    if settings.get("banned_tokens") is not None:
        banned = np.atleast_2d(settings["banned_tokens"])
        values[counts(banned[slot if len(banned) > 1 else 0]) > 0] = -np.inf
    if settings.get("allowed_mask") is not None:
        bits = np.unpackbits(settings["allowed_mask"][row].copy().view(np.uint8), bitorder="little")
        values[bits[: len(values)] == 0] = -np.inf
    return values


def distribution(values, slot, settings):
    """The tokens that the filters keep, likeliest first, and their log-probabilities."""
    tokens = np.flatnonzero(values > -np.inf)
    tokens = tokens[np.argsort(-values[tokens], kind="stable")]
    temperature, top_p = setting(settings, "temperature", slot, 1), setting(settings, "top_p", slot, 1)
    if len(tokens) == 0 or not temperature > 0 or top_p <= 0:
        return tokens[:1], np.zeros(len(tokens[:1]))
    if (top_k := setting(settings, "top_k", slot, 0)) > 0:
        tokens = tokens[:top_k]
    logits = np.minimum(values[tokens].astype(np.float64), LARGEST)
    logs = (logits - logits[0]) / np.clip(float(temperature), 1e-30, 1e30)
    weights = np.exp(logs)
    kept = ~(weights < min(setting(settings, "min_p", slot, 0), 1))
    if top_p < 1:
        kept &= np.cumsum(weights) - weights < float(top_p) * weights.sum()
    return tokens[kept], logs[kept] - np.log(weights[kept].sum())


def draw(tokens, logprobs, seed, position):
    if len(tokens) == 0:
        return 0
    return tokens[np.argmax(logprobs - np.log(waits(seed, position, tokens)))]


def sample_tokens(logits, seeds, positions, num_logprobs=0, return_logprob=False, **settings):
    batch = len(logits)
    drawn, invalid, logprob = np.zeros(batch, np.int64), np.zeros(batch, bool), np.full(batch, -np.inf)
    top_ids, top_logprobs = np.full((batch, num_logprobs), -1), np.full((batch, num_logprobs), -np.inf)
    wants_logprob = num_logprobs or return_logprob
    for row in range(batch):
        tokens, logprobs = distribution(adjusted(logits, row, row, settings), row, settings)
        drawn[row], invalid[row] = draw(tokens, logprobs, seeds[row], positions[row]), len(tokens) == 0
        if wants_logprob and not settings.get("filtered_logprobs"):
            tokens, logprobs = distribution(logits[row].astype(np.float32), row, {})
        logprob[row] = logprobs[tokens == drawn[row]].max(initial=-np.inf)
        count = min(num_logprobs, len(tokens))
        top_ids[row, :count], top_logprobs[row, :count] = tokens[:count], logprobs[:count]
    top = (top_ids, top_logprobs.astype(np.float32)) if num_logprobs else (None, None)
    return drawn, logprob.astype(np.float32) if wants_logprob else None, *top, invalid
