"""The judge runs the tiny models in NumPy, without a cache or a batch, on each token of a reply."""

import functools

import numpy as np

from unittests.real_fastdeploy.models import END, text_of


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def frequencies(size, theta):
    return theta ** (-np.arange(0, size, 2) / size)


def turned(heads, angles, pairs_neighbours):
    """A pair is two neighbouring channels, or one of each half."""
    half = heads.shape[-1] // 2
    first, second = (np.s_[0::2], np.s_[1::2]) if pairs_neighbours else (np.s_[:half], np.s_[half:])
    pairs = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles[:, None])
    return np.concatenate([pairs.real, pairs.imag], -1)


def attended(q, k, v, is_causal=True, visible=True):
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / q.shape[2] ** 0.5
    weights = softmax(np.where((np.tri(len(q), dtype=bool) | (not is_causal)) & visible, scores, -np.inf))
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


class NumpyModel:
    def __init__(self, model):
        self.config, self.is_ernie, self.near_tie = model.config, model.is_ernie, model.near_tie
        self._as_input = model.as_input
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): weight.astype(np.float64)
            for name, weight in model.weights.items()
        }

    def for_request(self, request):
        return self

    def _embedded(self, tokens):
        return self.weights["embed_tokens"][tokens]

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[name]

    def _linear(self, x, name):
        return self._as_input(x) @ self.weights[name].T + self.weights.get(f"{name}.bias", 0)

    def _rotated(self, heads):
        angles = np.outer(range(len(heads)), frequencies(heads.shape[-1], self.config["rope_theta"]))
        return turned(heads, angles, self.is_ernie)

    def _attention(self, x, name):
        size = self.config["head_dim"]
        q, k, v = (self._linear(x, f"{name}.{part}_proj").reshape(len(x), -1, size) for part in "qkv")
        if f"{name}.q_norm" in self.weights:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = self._rotated(q), self._rotated(k)
        visible = self._visible(q, k, x)
        k, v = (heads.repeat(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        return self._linear(attended(q, k, v, visible=visible), f"{name}.o_proj")

    def _visible(self, q, k, hidden):
        return np.ones((len(q), len(k)), bool)

    def _mlp(self, x, name):
        gate, up = (self._linear(x, f"{name}.{part}_proj") for part in ("gate", "up"))
        return self._linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    def _mixed(self, x, name, shares):
        return sum(share[:, None] * self._mlp(x, f"{name}.experts.{i}") for i, share in enumerate(shares.T))

    def _experts(self, x, name, rerouted):
        probs = softmax(x @ self.weights[f"{name}.gate"].T)
        scores = probs + self.weights.get(f"{name}.moe_statics.e_score_correction_bias", 0)
        count = self.config["moe_k" if self.is_ernie else "num_experts_per_tok"]
        runner_up, last = (np.sort(scores)[:, rank, None] for rank in (-count - 1, -count))
        is_swapped = rerouted & (last - runner_up < self.near_tie * probs.mean())
        chosen = probs * ((scores > last) | (scores == np.where(is_swapped, runner_up, last)))
        chosen /= chosen.sum(1, keepdims=True)
        out = self._mixed(x, name, chosen)
        return out + self._mlp(x, f"{name}.shared_experts") if self.is_ernie else out

    def logits(self, tokens, rerouted=False):
        """Return the logits of the token after each. `rerouted` flips the router's near-ties."""
        x, experts = self._embedded(tokens), functools.partial(self._experts, rerouted=rerouted)
        for layer in (f"layers.{index}" for index in range(self.config["num_hidden_layers"])):
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            feed = experts if f"{layer}.mlp.gate" in self.weights else self._mlp
            x = x + feed(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return self._norm(x, "norm") @ self.weights["lm_head"].T

    def continuation(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def _penalized(logits, request, earlier):
    counts = np.bincount(np.array(earlier, int), minlength=len(logits))
    is_seen = (counts > 0) | np.isin(np.arange(len(logits)), request["prompt"])
    factor = np.where(is_seen, request.get("repetition_penalty", 1), 1)
    logits = np.where(logits < 0, logits * factor, logits / factor)
    logits -= counts * request.get("frequency_penalty", 0) + (counts > 0) * request.get("presence_penalty", 0)
    logits[request.get("bad_words_token_ids", [])] = -np.inf
    return logits / request["temperature"]


def _is_inside_filters(logits, request, token, near_tie):
    """A greedy request has a top-p of 0. Top-k renormalises before top-p, and a near-tie counts as a tie."""
    probs, better = softmax(logits), logits > logits[token] + near_tie
    if not better.any():
        return True
    top_k = request.get("top_k") or len(probs)
    return bool(
        better.sum() < top_k
        and probs[better].sum() < request["top_p"] * np.sort(probs)[-top_k:].sum()
        and probs[token] * (1 + near_tie) >= request.get("min_p", 0) * probs.max()
    )


def _ends_with_stop(request, tokens):
    at_string = any(text_of(tokens).endswith(stop) for stop in request.get("stop", ()))
    return at_string or (bool(tokens) and tokens[-1] in request.get("stop_token_ids", ()))


def faults(model, request, reply, speculates=False):
    """Return what is wrong with a reply, in words. Each token is judged after the reply's earlier ones.

    FastDeploy ends a reply with the end token. It stands in place of the last that the request may have,
    and after a stop sequence or, under speculation, in place of that sequence's last token.
    """
    tokens, prompt = reply["tokens"], request["prompt"]
    if not tokens or tokens[-1] != END or END in tokens[:-1] or len(tokens) > request["max_tokens"]:
        return [f"{tokens} does not end, once, within {request['max_tokens']} tokens"]
    if "logprobs" in request and len(reply["logprobs"]) != len(tokens):
        return [f"{len(tokens)} tokens have {len(reply['logprobs'])} entries of logprobs"]
    found, model = [], model.for_request(request)
    # The experts are in the last layer, so each token's choice of them changes only its own logits.
    choices = (model.logits([*prompt, *tokens[:-1]], flips)[len(prompt) - 1 :] for flips in (False, True))
    for at, rows in enumerate(zip(*choices, strict=True)):
        wrong = [_faults_at(at, row, request, reply, speculates, model.near_tie) for row in rows]
        if all(wrong):
            found += wrong[0]
    if "text" in reply and reply["text"] != text_of(tokens):
        found.append(f"the text is {reply['text']!r}, not {text_of(tokens)!r}")
    return found


def _faults_at(at, row, request, reply, speculates, near_tie):
    token, earlier, found = reply["tokens"][at], reply["tokens"][:at], []
    if sets := request.get("token_sets"):
        row = np.where(np.isin(range(len(row)), sets[at % len(sets)]), row, -np.inf)
    logits = _penalized(row, request, earlier)
    best = int(logits.argmax())
    may_end = at + 1 == request["max_tokens"] or _ends_with_stop(request, [*earlier, best])
    if _ends_with_stop(request, earlier):
        found += [f"token {at} follows a stop"] * (token != END)
    elif not (token == END and may_end) and not _is_inside_filters(logits, request, token, near_tie):
        found.append(f"token {at} is {token}, {logits[best] - logits[token]:.3f} behind {best}")
    if speculates and at == 0:
        # Such logprobs follow the penalties, which forbid the end token at first.
        row[END] = -np.inf
    # An end token can have another's logprob.
    if "logprobs" in request and token != END:
        found += _logprob_faults(at, row, request["logprobs"], reply, near_tie)
    return found


def _logprob_faults(at, row, count, reply, near_tie):
    """Each entry lists the reply's token, and then the best."""
    token, entry = reply["tokens"][at], reply["logprobs"][at]
    expected = row - np.log(np.exp(row).sum())
    ids, values = entry["ids"][: count + 1], entry["values"][: count + 1]
    best = np.sort(expected)[::-1][:count]
    ranks = [(expected >= expected[token] + slack).sum() for slack in (near_tie, -near_tie)]
    if ids[0] != token or len(set(ids[1:])) != count or not np.allclose(expected[ids[1:]], best, 0, near_tie):
        return [f"token {at} is {token}, and its logprobs are of {ids}"]
    if not np.allclose(values, expected[ids], 0, near_tie):
        return [f"token {at} has the logprobs {values}, not {expected[ids]}"]
    if not ranks[0] < entry["rank"] <= ranks[1]:
        return [f"token {at} has the rank {entry['rank']}, not {ranks[1]}"]
    return []


def greedy_misses(model, request, reply):
    """Count the tokens that are not the model's best."""
    rows = model.logits([*request["prompt"], *reply["tokens"][:-2]])[len(request["prompt"]) - 1 :]
    return int((rows.argmax(1)[: len(reply["tokens"]) - 1] != reply["tokens"][:-1]).sum())
