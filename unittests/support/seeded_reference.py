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


def stream_of(seed, position):
    seed, position = int(seed), int(position)
    return philox4((seed & WORD, seed >> 32 & WORD), (position & WORD, position >> 32 & WORD, 0, 0))[:2]


def waits(seed, position, tokens):
    """An exponential wait for each token."""

    def wait(words):
        return -np.log1p(-np.minimum((words + 0.5) / 2**32, 1 - 2**-24))

    (low, high), tokens = stream_of(seed, position), tokens.astype(np.uint64)
    shortest, holder = philox2(low ^ tokens >> 3, high)
    bits, _ = philox2(low ^ tokens, high ^ 1)
    return wait(shortest) / 8 + np.where(tokens % 8 == holder % 8, 0, wait(bits))


def pack_mask(allowed):
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)), constant_values=True)
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def setting(settings, name, slot, off):
    value = settings.get(name)
    value = off if value is None else np.ravel(value)[slot if np.ndim(value) else 0]
    return int(value) if name in ("top_k", "min_dec_len") else np.float32(value)


def entry(settings, name, slot, off):
    return off if settings.get(name) is None else int(np.ravel(settings[name])[slot])


def listed(settings, name, lengths, slot, start=0, slack=0):
    if settings.get(name) is None or start < 0:
        return np.zeros(0, np.int64)
    rows = np.atleast_2d(settings[name])
    return rows[slot if len(rows) > 1 else 0, start:][: max(entry(settings, lengths, slot, 2**62) + slack, 0)]


def adjusted(logits, row, slot, settings, guesses=(), length=0):
    """One row after its bias, penalties and masks. `length` counts the tokens before its guesses."""
    values = logits[row].astype(np.float32)

    def counts(tokens):
        return np.bincount(tokens[(tokens >= 0) & (tokens < len(values))], minlength=len(values))

    if settings.get("bias_ids") is not None:
        ids, biases = settings["bias_ids"][slot], np.zeros_like(values)
        exists = (ids >= 0) & (ids < len(values))
        np.add.at(biases, ids[exists], settings["bias_values"][slot][exists])
        values[ids[exists]] += biases[ids[exists]]
    start, slack = entry(settings, "history_starts", slot, 0), settings.get("history_slack") or 0
    counted = np.int64([] if settings.get("unpenalized_guesses") else guesses)
    generated = counts(np.append(listed(settings, "history", "history_lens", slot, start, slack), counted))
    seen = generated + counts(listed(settings, "prompt_ids", "prompt_lens", slot)) > 0
    repetition = setting(settings, "repetition_penalty", slot, 1)
    if 0 < repetition < np.inf:
        values[seen] *= np.where(values[seen] < 0, repetition, 1 / repetition)
    loss = generated.astype(np.float32) * setting(settings, "frequency_penalty", slot, 0)
    loss = np.where(generated > 0, loss + setting(settings, "presence_penalty", slot, 0), 0)
    if length + len(guesses) < setting(settings, "min_dec_len", slot, 0):
        loss[counts(settings["end_tokens"]) > 0] = 1e10
    values -= loss
    values[counts(listed(settings, "banned_tokens", "banned_lens", slot)) > 0] = -np.inf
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


def unfiltered(values, slot, settings):
    temperature = setting(settings, "temperature", slot, 1)
    return distribution(values, slot, {"temperature": temperature if temperature > 0 else 1})


def choose_candidate(values, slot, settings, guess, seed, position):
    """FastDeploy's default rule: the guess if it is a candidate, and else a drawn candidate."""
    tokens, logprobs = unfiltered(values, slot, settings)
    top_p = min(setting(settings, "top_p", slot, 1), 1)
    kept, _ = distribution(values, slot, settings | {"top_p": 1 if top_p > 0 else 0})
    sums = np.cumsum(np.exp(logprobs))[: min(len(kept), settings["max_candidate_len"])]
    candidates = tokens[: min(np.count_nonzero(sums < top_p) + 1, len(sums))].tolist()
    if guess in candidates or not candidates:
        return guess if candidates else 0
    passes = sums[: len(candidates)] >= (1 - (stream_of(seed, position)[1] >> 8) / 2**24) * top_p
    return candidates[passes.argmax()]


class Reports:
    """The optional results that describe each drawn token."""

    def __init__(self, shape, settings):
        self.settings, self.count = settings, settings.get("num_logprobs") or 0
        self.logprob, self.rank = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
        self.top_ids = np.full((*shape, self.count), -1)
        self.top_logprobs = np.full(self.top_ids.shape, -np.inf, np.float32)
        self.probability = np.zeros(shape, np.float32)

    def _reported_settings(self, slot):
        temperature, reported = setting(self.settings, "temperature", slot, 1), {}
        if self.settings.get("penalized_logprobs") or entry(self.settings, "tempered_logprobs", slot, False):
            reported["temperature"] = temperature if temperature > 0 else 1
        if entry(self.settings, "top_p_logprobs", slot, False):
            reported["top_p"] = setting(self.settings, "top_p", slot, 1)
        return reported

    def add(self, index, token, logits, row, values, slot):
        mask = self.settings.get("allowed_mask") if self.settings.get("masked_logprobs") else None
        raw = adjusted(logits, row, slot, {"allowed_mask": mask})
        if not 0 <= token < len(raw):
            return
        if self.settings.get("return_probability"):
            tokens, logprobs = unfiltered(values, slot, self.settings)
            self.probability[index] = np.exp(logprobs[tokens == token]).sum()
        if not (self.count or self.settings.get("return_logprob") or self.settings.get("return_rank")):
            return
        if self.settings.get("filtered_logprobs"):
            tokens, logprobs = distribution(values, slot, self.settings)
        else:
            values = values if self.settings.get("penalized_logprobs") else raw
            tokens, logprobs = distribution(values, slot, self._reported_settings(slot))
        self.logprob[index] = logprobs[tokens == token].max(initial=-np.inf)
        self.rank[index] = np.count_nonzero(values >= values[token]) * (token in tokens)
        count = min(self.count, len(tokens))
        self.top_ids[index][:count], self.top_logprobs[index][:count] = tokens[:count], logprobs[:count]

    def results(self):
        wanted = self.settings.get
        return (
            self.logprob if self.count or wanted("return_logprob") else None,
            *((self.top_ids, self.top_logprobs) if self.count else (None, None)),
            self.rank if wanted("return_rank") else None,
            self.probability if wanted("return_probability") else None,
        )


def sample_tokens(logits, seeds, positions, **settings):
    batch = len(logits)
    drawn, invalid, reports = np.zeros(batch, np.int64), np.zeros(batch, bool), Reports((batch,), settings)
    for row in range(batch):
        values = adjusted(logits, row, row, settings, length=positions[row])
        tokens, logprobs = distribution(values, row, settings)
        drawn[row], invalid[row] = draw(tokens, logprobs, seeds[row], positions[row]), len(tokens) == 0
        reports.add(row, drawn[row], logits, row, values, row)
    *fields, rank, probability = reports.results()
    return drawn, *fields, invalid, rank, probability


def assert_close_reports(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(np.maximum(got, -1e30), np.maximum(expected, -1e30), 2e-6, 2e-6)
