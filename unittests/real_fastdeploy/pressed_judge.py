"""This judge hides from each later token the prompt's tokens that a head would have evicted."""

import copy
from dataclasses import dataclass

import numpy as np

from unittests.real_fastdeploy.judge import NumpyModel, softmax

MIN_TOKENS, WINDOW, SINKS = 40, 16, 4


def _unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def key_diff(q, k, hidden):
    """Each scorer gets one KV head's rotated queries [T, G, D] and keys [T, D], and the layer's input."""
    return -_unit(k) @ _unit(_unit(k).mean(0))


def snap_kv(q, k, hidden):
    logits = np.einsum("wgd,td->gwt", q[-WINDOW:], k) / k.shape[1] ** 0.5
    weights = softmax(np.where(np.tri(len(k), dtype=bool)[-WINDOW:], logits, -np.inf))
    pooled = np.convolve(weights.mean((0, 1))[:-WINDOW], np.ones(5), "same")
    return np.concatenate([pooled, np.full(WINDOW, np.inf)])


def streaming(q, k, hidden):
    return np.where(np.arange(len(k)) < SINKS, np.inf, np.arange(len(k)))


def of_every_input(q, k, hidden):
    """This is `own_press.OfEveryInput`."""
    return q.mean(1)[:, 1] + k[:, 0] + hidden[:, 0]


@dataclass(frozen=True)
class Press:
    text: str
    score: object
    ratio: float = 0.5

    @property
    def variables(self):
        return {"FASTDEPLOY_OPS_PRESS": self.text, "FASTDEPLOY_OPS_PRESS_MIN_TOKENS": str(MIN_TOKENS)}

    def kept(self, request):
        tokens, opening = len(request["prompt"]), request.get("opening", 0)
        return tokens if tokens < MIN_TOKENS else opening + int((tokens - opening) * (1 - self.ratio))


KEY_DIFF = Press("KeyDiff(0.5)", key_diff)
SNAP_KV = Press(f"SnapKV(0.5, window_size={WINDOW})", snap_kv)
STREAMING = Press("StreamingLLM(0.5)", streaming)
OWN = Press("unittests.real_fastdeploy.own_press.OfEveryInput(0.6)", of_every_input, 0.6)


class PressedModel(NumpyModel):
    def __init__(self, model, press):
        super().__init__(model)
        self.press, self.request = press, None

    def for_request(self, request):
        twin = copy.copy(self)
        twin.request = request
        return twin

    def _visible(self, q, k, hidden):
        visible = np.tile(super()._visible(q, k, hidden), (q.shape[1], 1, 1))
        if self.request is None:
            return visible
        tokens, opening = len(self.request["prompt"]), self.request.get("opening", 0)
        if not (evicted := tokens - self.press.kept(self.request)):
            return visible
        scored, group = slice(opening, tokens), q.shape[1] // k.shape[1]
        for head in range(k.shape[1]):
            heads = slice(head * group, (head + 1) * group)
            scores = self.press.score(q[scored, heads], k[scored, head], hidden[scored])
            visible[heads, tokens:, opening + np.argsort(scores)[:evicted]] = False
        return visible
